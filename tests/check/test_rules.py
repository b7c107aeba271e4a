"""Each core rule: launches that fire it, and near misses that draw no alarm at all."""

import tracemalloc

import pytest

from tests.support.checking import job
from tests.support.rule_cases import RuleCase, each_case
from trainguard.builtin.rules import environment, program, rendezvous, topology, torchrun
from trainguard.engine.rule import rules_in


def batch(command, nodes=2, tasks=1):
    header = f"#SBATCH -N {nodes}\n#SBATCH --ntasks-per-node={tasks}\n#SBATCH --gpus-per-node=4"
    return f"#!/bin/bash\n{header}\n{command}\n"


STATIC = "torchrun --nnodes 2 --master_addr head"
C10D = "torchrun --nnodes 2 --rdzv_backend c10d --rdzv_endpoint head:29400"
ACCELERATE = "accelerate launch --multi_gpu --num_machines 2 --num_processes 8"
PORT = "torchrun --master_port 29501 t.py"
LEGACY = "python -m torch.distributed.launch"
PARSER = """import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int)
parser.parse_args()
"""
OWN = "--node_rank $SLURM_NODEID"
DEEPSPEED = "python t.py --deepspeed_config ds.json"

FIRING = {
    "error ranks-exceed-gpus": [
        "CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node 4 t.py",
        "CUDA_VISIBLE_DEVICES=0-3 torchrun --nproc_per_node 4 t.py",
        "CUDA_VISIBLE_DEVICES=0,1 accelerate launch --multi_gpu --num_processes 4 t.py",
        batch(f"srun {C10D} --nproc_per_node 8 t.py"),
        batch(f"srun {C10D} --nproc_per_node 4 t.py").replace("per-node=4", "per-task=1"),
        batch(f"srun {DEEPSPEED}", tasks=8),
    ],
    "error nodes-never-start": [
        batch(f"{C10D} t.py"),
        batch(f"srun hostname\n{C10D} t.py"),
        batch(f"srun {C10D} t.py", nodes=1),
        batch(f"{ACCELERATE} --main_process_ip head --machine_rank 0 t.py"),
        f"mpirun -np 1 {C10D} t.py",
    ],
    "error launcher-repeated-on-node": [
        batch(f"srun {C10D} --nproc_per_node 4 t.py", tasks=4),
        batch(f"srun bash -c '{STATIC} {OWN} t.py'", tasks=4),
        batch(f"srun bash -c '{STATIC} --node_rank $SLURM_PROCID t.py'", tasks=4),
        batch("srun torchrun --master_port 29501 t.py", nodes=1, tasks=2),
    ],
    "warning launcher-repeated-on-node": [
        batch("srun torchrun --standalone t.py", nodes=1, tasks=2),
        batch("srun accelerate launch --multi_gpu --num_processes 4 t.py", nodes=1, tasks=4),
    ],
    "warning nodes-unused": [
        batch("torchrun --nproc_per_node 4 t.py"),
        batch("srun torchrun --nproc_per_node 4 t.py"),
        batch(f"srun {C10D} t.py", nodes=4),
    ],
    "error node-rank-repeated": [
        batch(f"srun {STATIC} t.py"),
        batch(f"srun {STATIC} {OWN} t.py"),
        batch(f'srun bash -c "{STATIC} {OWN} t.py"'),
        batch("srun torchrun --nnodes 2 --rdzv_endpoint head:29400 t.py"),
        batch(f"srun {ACCELERATE} --main_process_ip head --machine_rank $SLURM_PROCID t.py"),
        batch("export NNODES=2 NODE_RANK=$SLURM_NODEID MASTER_ADDR=head\nsrun swift sft"),
        f"mpirun -np 2 -npernode 1 {STATIC} t.py",
        batch(f"for i in 0 1; do srun -N1 -n1 {STATIC} --node_rank 0 t.py & done; wait"),
        batch(2 * "srun -N1 -n1 torchrun --nnodes 2 --master_addr $HEAD --node_rank 0 t.py &\n"),
        f"for host in a b; do ssh $host '{STATIC} --node_rank 0 t.py' & done; wait",
    ],
    "note node-rank-repeated": [f"{STATIC} t.py"],
    "error node-rank-out-of-range": [
        f"{STATIC} --node_rank 2 t.py",
        "torchrun --node_rank 1 --master_port 29500 t.py",
    ],
    "error rendezvous-port-zero": [
        "torchrun --nproc_per_node 2 --master_port 0 t.py",
        "torchrun --nproc_per_node 2 --rdzv_endpoint localhost:0 t.py",
    ],
    "error nodes-never-meet": [
        "torchrun --standalone --nnodes 2 t.py",
        f"{STATIC}:29500 --node_rank 1 t.py",
        f"{STATIC} --node_rank 0 --master_port 0 t.py",
        f"{ACCELERATE} --machine_rank 1 t.py",
        "export MASTER_ADDR=head\ntorchrun --nnodes 2 --node_rank $R t.py",
        batch(f"export MASTER_ADDR=head\nsrun bash -c 'torchrun --nnodes 2 {OWN} t.py'"),
        batch("srun torchrun --nnodes 2 --rdzv_backend c10d --master_addr head t.py"),
        batch(f"srun {C10D.replace('head', 'localhost')} t.py"),
        batch(f"srun bash -c '{C10D.replace('head', '$(hostname)')} t.py'"),
        batch(f"srun bash -c '{STATIC} {OWN} --master_port $((29500 + SLURM_NODEID)) t.py'"),
        batch(f"srun bash -c '{STATIC} {OWN} --master_port $RANDOM t.py'"),
        batch(f"srun bash -c '{C10D} --rdzv_id $RANDOM t.py'"),
        batch(f"srun {C10D.replace('head', '$SLURM_NODELIST')} t.py"),
    ],
    "error tasks-never-meet": [
        batch(f"export MASTER_ADDR=localhost\nsrun bash -c 'RANK=$SLURM_PROCID {DEEPSPEED}'")
    ],
    "note tasks-never-meet": [batch("export MASTER_ADDR=127.0.0.1\nsrun python t.py")],
    "error torchrun-not-a-script": [
        "torchrun python3 t.py",
        "torchrun run.sh",
        "torchrun -m t.py",
    ],
    "error local-rank-flag-refused": [f"{LEGACY} old.py"],
    "note nodes-never-meet": ["torchrun --nnodes 2 --node_rank 1 --master_addr localhost t.py"],
    "error rendezvous-port-shared": [
        f"{PORT} &\n{PORT}",
        "deepspeed --include localhost:0 a.py & deepspeed --include localhost:1 b.py",
        f"for i in 0 1; do CUDA_VISIBLE_DEVICES=$i nohup {PORT} > $i.log & done; wait",
    ],
    "error task-rank-repeated": [
        batch(f"export RANK=$SLURM_PROCID WORLD_SIZE=8\nsrun {DEEPSPEED}", tasks=4)
    ],
    "error visible-devices-invalid": [
        "CUDA_VISIBLE_DEVICES=0,1,1 torchrun --nproc_per_node 3 t.py",
        "CUDA_VISIBLE_DEVICES=all torchrun t.py",
        "CUDA_VISIBLE_DEVICES=[0,1] torchrun t.py",
    ],
    "warning visible-devices-invalid": [
        "CUDA_VISIBLE_DEVICES='0 1' torchrun --nproc_per_node gpu t.py",
        batch("CUDA_VISIBLE_DEVICES=3,4 torchrun t.py", nodes=1),
    ],
    "error nccl-loopback-interface": [batch(f"export NCCL_SOCKET_IFNAME=lo\nsrun {C10D} t.py")],
    "note nccl-loopback-interface": [f"NCCL_SOCKET_IFNAME=lo {C10D} t.py"],
    "note nccl-transport-disabled": [
        f"NCCL_IB_DISABLE=1 {C10D} t.py",
        "NCCL_P2P_DISABLE=1 torchrun --nproc_per_node 2 t.py",
    ],
    "note cuda-launch-blocking": [f"CUDA_LAUNCH_BLOCKING=1 {C10D} t.py"],
    "error torchrun-invalid-arguments": [
        "torchrun --nproc_per_nodes 2 t.py",
        "torchrun --use_env t.py",
        batch(f"N=4\nsrun bash -c '{C10D} --nproc_per_node $N t.py'"),
        "N=\ntorchrun --nproc_per_node $N t.py",
        "torchrun --nproc_per_node 0,1 t.py",
        "torchrun --nnodes 2 --rdzv_endpoint head --node_rank 0 t.py",
        "torchrun --nproc_per_node 2",
    ],
    "warning torchrun-flag-after-script": ["torchrun t.py --nproc_per_node=8"],
    "note torchrun-ambiguous-script-flag": ["torchrun t.py --r 8"],
}

SILENT = [
    "CUDA_VISIBLE_DEVICES=4,5,6,7 torchrun --nproc_per_node 4 t.py",
    "CUDA_VISIBLE_DEVICES='0, 1,' torchrun --nproc_per_node 2 t.py",
    "CUDA_VISIBLE_DEVICES=GPU-1a2,GPU-3b4 torchrun --nproc_per_node 2 t.py",
    "CUDA_VISIBLE_DEVICES= torchrun --nproc_per_node 4 t.py",
    "CUDA_VISIBLE_DEVICES=-1 torchrun --nproc_per_node 4 t.py",
    "CUDA_VISIBLE_DEVICES=0; torchrun --nproc_per_node 4 t.py",
    batch("accelerate launch --cpu --num_processes 16 t.py", nodes=1),
    batch(f"srun --gpus-per-task 1 {DEEPSPEED}", tasks=4),
    batch("srun python tokenize.py", tasks=32),
    batch(f"srun {C10D} --nproc_per_node 4 t.py"),
    batch(f"srun bash -c '{STATIC} {OWN} t.py'"),
    batch(f"srun bash -c '{STATIC} --node_rank ${{SLURM_PROCID:-0}} t.py'"),
    batch(f"srun {C10D.replace('head', '$(hostname)')} t.py"),
    batch(f'srun bash -c "{STATIC} --node_rank \\$SLURM_NODEID --master_port $RANDOM t.py"'),
    batch(f"srun {C10D.replace('nnodes 2', 'nnodes 1:4')} t.py"),
    batch(f"srun {C10D.replace('nnodes 2', 'nnodes 8')} t.py", tasks=4),
    batch(f"for i in 0 1; do srun -N1 -n1 {STATIC} --node_rank $i t.py & done; wait"),
    batch(f"for i in 0 1; do PET_NODE_RANK=$i srun -N1 -n1 {STATIC} t.py & done; wait"),
    "for h in a b; do ssh $h torchrun --nnodes 2 --node_rank 0 --master_addr $h t.py & done",
    f"if [ $X = 1 ]; then {STATIC} --node_rank 0 a.py & else {STATIC} --node_rank 0 b.py & fi",
    batch(f"for i in a b; do srun -N1 -n1 {STATIC}$NET$i --node_rank 0 t.py & done"),
    batch(f"ssh other '{STATIC} --node_rank 1 t.py' &\n{STATIC} --node_rank 0 t.py"),
    batch("srun -N1 -n1 vllm serve m &\ntorchrun --nproc_per_node 4 t.py"),
    batch("srun bash -c 'torchrun --standalone t.py --seed $SLURM_PROCID'", tasks=2),
    batch(f"export WORLD_SIZE=8\nsrun bash -c 'RANK=$SLURM_PROCID {DEEPSPEED}'", tasks=4),
    batch(f"export NCCL_SOCKET_IFNAME=^lo NCCL_IB_DISABLE=0\nsrun {C10D} t.py"),
    f"{STATIC} --node_rank 1 t.py",
    f"{STATIC} --node_rank ${{RANK:-0}} t.py",
    "torchrun --standalone --nnodes 1 --master_port 0 t.py",
    "torchrun --nproc_per_node 2 --rdzv_backend c10d --rdzv_endpoint localhost:0 t.py",
    "accelerate launch --multi_gpu --num_processes 2 --main_process_port 0 t.py",
    "NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 torchrun --nproc_per_node 2 t.py",
    "CUDA_LAUNCH_BLOCKING=1 torchrun t.py",
    "torchrun --nproc_per_node 2 t.py --nproc_per_node 2 --master_port 1",
    "torchrun $ARGUMENTS",
    "torchrun --nnodes 2 --node_rank 1 --master_addr fd00::1 t.py",
    batch(f"N=${{N:-4}}\nsrun bash -c '{C10D} --nproc_per_node $N t.py'"),
    batch(f"source site.sh; N=4\nsrun bash -c '{C10D} --nproc_per_node $N t.py'"),
    f"{PORT}\n{PORT}",
    "deepspeed --master_port 29501 a.py & deepspeed b.py",
    f"{PORT} &\nwait\n{PORT}",
    f"({PORT}; {PORT}) &",
    f"{PORT} &\n{PORT.replace('29501', '29502')}",
    f"ssh a '{PORT}' &\nssh b '{PORT}' &",
    f"docker run image {PORT} &\ndocker run image {PORT} &",
    f"if nvidia-smi; then {PORT} & else {PORT} & fi",
    "torchrun -- t.py --r 8",
    batch(f"srun {C10D} --rdzv_id $RANDOM t.py"),
    batch(f"srun bash -c '{C10D} --rdzv_id $SLURM_JOB_ID t.py'"),
    batch("srun torchrun --master_addr $SLURM_NODELIST t.py", nodes=1),
    batch(f"export MASTER_ADDR=localhost\nsrun {DEEPSPEED}", nodes=1, tasks=4),
    "torchrun --no-python python t.py; torchrun --no_python run.sh; torchrun -m t",
    f"{LEGACY} --use_env old.py; torchrun old.py; {LEGACY} both.py; {LEGACY} lenient.py",
    f"{LEGACY} extended.py; {LEGACY} absent.py",
    "NCCL_P2P_LEVEL=loc torchrun --nproc_per_node 2 t.py",
]
MODULES = (environment, program, rendezvous, topology, torchrun)


@pytest.fixture
def found(judge, write):
    write("ds.json", '{"train_micro_batch_size_per_gpu": 1}')
    write("old.py", PARSER)
    write("both.py", PARSER.replace('"--local_rank"', '"--local_rank", "--local-rank"'))
    write("lenient.py", PARSER.replace("parse_args", "parse_known_args"))
    write("extended.py", PARSER.replace("parser.parse", "add_more(parser)\nparser.parse"))
    ours = {rule.id for rule in rules_in(*MODULES)}
    return lambda script, **options: [
        f"{each.severity} {each.rule}"
        for each in judge(script, **options).findings
        if each.rule in ours
    ]


@pytest.mark.parametrize(
    ("expected", "script"), [(name, each) for name, scripts in FIRING.items() for each in scripts]
)
def test_one_fault_gives_one_finding(expected, script, found):
    assert found(script) == [expected]


@pytest.mark.parametrize("script", SILENT)
def test_a_near_miss_is_silent(script, found):
    assert found(script) == []


def case(rule, severity, script, wrong, right, **options):
    """The near miss is the script with `wrong` replaced by `right`."""
    files = {"old.py": PARSER, "ds.json": '{"train_micro_batch_size_per_gpu": 1}'}
    fault, near_miss = (
        job(each, files, **options) for each in (script, script.replace(wrong, right))
    )
    return RuleCase(rule, severity, fault, near_miss)


TWO = "torchrun --nproc_per_node 2 t.py"
TASKS = "export MASTER_ADDR=head WORLD_SIZE=2\nsrun bash -c 'RANK=$SLURM_PROCID " + DEEPSPEED + "'"
CASES = [
    case("ranks-exceed-gpus", "error", f"CUDA_VISIBLE_DEVICES=0 {TWO}", "=0", "=0,1"),
    case(
        "ranks-exceed-gpus",
        "error",
        f"CUDA_VISIBLE_DEVICES=0 {TWO}",
        "=0",
        "=0 NCCL_MULTI_RANK_GPU_ENABLE=1",
    ),
    case("ranks-exceed-gpus", "error", f"CUDA_VISIBLE_DEVICES=0 {TWO}", "CUDA", "HIP", gpu="H100"),
    case(
        "ranks-exceed-gpus",
        "error",
        f"CUDA_VISIBLE_DEVICES=0 {TWO}",
        "=0",
        "=0 HIP_VISIBLE_DEVICES=0,1",
        gpu="MI300X",
    ),
    case(
        "rendezvous-port-zero",
        "error",
        TWO.replace(" t.py", " --master_port 0 t.py"),
        " 0",
        " 1234",
    ),
    case("nodes-never-start", "error", batch(f"{C10D} t.py"), "torchrun", "srun torchrun"),
    case(
        "nodes-never-start",
        "error",
        batch(f"{STATIC} --node_rank 0 t.py", nodes=1).replace("head", "$(hostname)"),
        "$(hostname)",
        "head",
    ),
    case(
        "nodes-never-meet",
        "error",
        batch(f"{STATIC} --node_rank 1 t.py", nodes=1).replace("head", "localhost"),
        "localhost",
        "head",
    ),
    case(
        "launcher-repeated-on-node",
        "error",
        batch(f"srun {C10D} t.py", tasks=4),
        "srun",
        "srun -n 2 --ntasks-per-node 1",
    ),
    case("nodes-unused", "warning", batch(f"srun {C10D} t.py", nodes=4), "-N 4", "-N 2"),
    case("node-rank-repeated", "error", batch(f'srun bash -c "{STATIC} {OWN} t.py"'), '"', "'"),
    case("node-rank-out-of-range", "error", f"{STATIC} --node_rank 2 t.py", "rank 2", "rank 1"),
    case("rendezvous-port-shared", "error", f"{PORT} &\n{PORT}", " &", ""),
    case("visible-devices-invalid", "error", "CUDA_VISIBLE_DEVICES=0,0 torchrun t.py", ",0", ",1"),
    case(
        "nccl-loopback-interface",
        "error",
        batch(f"NCCL_SOCKET_IFNAME=lo srun {C10D} t.py"),
        "=lo",
        "=^lo",
    ),
    case("nccl-transport-disabled", "note", f"NCCL_P2P_DISABLE=1 {TWO}", "=1", "=0"),
    case("cuda-launch-blocking", "note", f"CUDA_LAUNCH_BLOCKING=1 {TWO}", "=1", "=0"),
    case("torchrun-not-a-script", "error", "torchrun python t.py", "python", ""),
    case("local-rank-flag-refused", "error", f"{LEGACY} old.py", LEGACY, "torchrun"),
    case(
        "tasks-never-meet", "error", batch(TASKS.replace("head", "localhost")), "localhost", "head"
    ),
    case("task-rank-repeated", "error", batch(TASKS.replace("'", '"')), '"', "'"),
    case("torchrun-invalid-arguments", "error", "torchrun --nnodes two t.py", "two", "1"),
    case(
        "torchrun-flag-after-script", "warning", "torchrun t.py --nnodes 1", "run", "run --nnodes 1"
    ),
    case("torchrun-ambiguous-script-flag", "note", "torchrun t.py --r 8", "t.py", "-- t.py"),
]


@each_case(CASES)
def test_rule(case):
    case.verify()


@pytest.mark.parametrize(
    "script",
    [
        "torchrun --nnodes 29500000 --nproc_per_node 99999999999 --node_rank 0 t.py",
        "accelerate launch --use_fsdp --fsdp_sharding_strategy HYBRID_SHARD --num_machines 29500000"
        " --num_processes 236000000 --main_process_ip head t.py",
        "#!/bin/bash\n#SBATCH -N 9999999 --gpus-per-node 9999999\n"
        "srun torchrun --nproc_per_node gpu t.py $(scontrol show hostnames)",
    ],
)
def test_a_huge_count_allocates_nothing_for_each_node(script, judge):
    judge("torchrun t.py; accelerate launch t.py")  # imports are not counted
    tracemalloc.start()
    try:
        assert judge(script).launches
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        ("torchrun --nproc_per_node 8 t.py", {"gpus_per_node": 4}, "error ranks-exceed-gpus"),
        (
            "CUDA_VISIBLE_DEVICES=4 torchrun t.py",
            {"gpus_per_node": 4},
            "error visible-devices-invalid",
        ),
        ("torchrun --nnodes 2 --node_rank 1 t.py", {"nodes": 2}, "error nodes-never-meet"),
        (f"{C10D} t.py", {"nodes": 1}, "error nodes-never-start"),
        ("torchrun t.py", {"nodes": 2}, "note nodes-unused"),
        (
            "accelerate launch --multi_gpu --num_processes 2 t.py &\n" * 2,
            {"assume": ["accelerate==1.7.0"]},
            "error rendezvous-port-shared",
        ),
    ],
)
def test_an_option_settles_it(script, options, expected, found):
    assert expected not in found(script)
    assert found(script, **options) == [expected]


def test_a_job_has_only_the_gpus_that_it_asks_for(found):
    launch = "torchrun --nproc_per_node 8 t.py"
    assert found(batch(launch, nodes=1), gpus_per_node=8) == ["error ranks-exceed-gpus"]
    assert found(batch(f"#SBATCH --exclusive\n{launch}", nodes=1), gpus_per_node=8) == []


def test_a_job_that_asks_for_no_gpu_may_need_none(found):
    script = "#!/bin/bash\n#SBATCH -N 1\ntorchrun --nproc_per_node 40 "
    assert found(script + "tokenize.py", gpus_per_node=8) == []
    assert found(script + "train.py", gpus_per_node=8) == ["error ranks-exceed-gpus"]


def test_a_flag_of_a_newer_torch_is_not_checked(judge):
    script = "torchrun --flight-recorder on t.py"
    assert judge(script, assume={"torch": "2.13.0"}).exit_status() == 1
    assert judge(script, assume={"torch": "2.14.0"}).findings == []
