import pytest

import trainguard
from trainguard.checking.report import summary

BATCH = "#!/bin/bash\n#SBATCH -N 2\n#SBATCH --gpus-per-node=4\n"


def shape(launch):
    counts = launch.topology.nodes, launch.topology.ranks_per_node, launch.topology.world_size
    return launch.launcher, *(each.value if each.known else None for each in counts)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("torchrun t.py", ("torchrun", 1, 1, 1)),
        ("/opt/bin/torchrun --nnodes=2 --nproc-per-node 3 t.py", ("torchrun", 2, 3, 6)),
        ("python3.11 -W ignore -um torch.distributed.run --nproc_p 2 t.py", ("torchrun", 1, 2, 2)),
        ("$PY -m torch.distributed.launch t.py", ("torch.distributed.launch", 1, 1, 1)),
        ("PET_NNODES=3 PET_NPROC_PER_NODE=4 torchrun --nnodes 2 t.py", ("torchrun", 2, 4, 8)),
        ("PET_NNODES=3; torchrun t.py", ("torchrun", 1, 1, 1)),
        ("torchrun --nproc_per_node gpu t.py", ("torchrun", 1, 8, 8)),
        ("CUDA_VISIBLE_DEVICES=4,5 torchrun --nproc_per_node auto t.py", ("torchrun", 1, 2, 2)),
        ("torchrun --nproc_per_node cpu t.py", ("torchrun", 1, None, None)),
        ("torchrun --nproc_per_node $N t.py", ("torchrun", 1, None, None)),
        ("torchrun $OPTIONS t.py", ("torchrun", None, None, None)),
        ("torchrun --nnodes 1:4 t.py", ("torchrun", 4, 1, 4)),
        ("torchrun --nnodes 1:4 --rdzv_backend c10d t.py", ("torchrun", None, 1, None)),
        (BATCH + "srun torchrun --nnodes 1:4 --rdzv_backend c10d t.py", ("torchrun", 2, 1, 2)),
        (BATCH + "srun --ntasks-per-node 4 python t.py", ("srun", 2, 4, 8)),
        (BATCH + "export WORLD_SIZE=8; srun python t.py", ("srun", None, None, None)),
        ("mpirun -np 4 -npernode 2 python t.py", ("mpirun", 2, 2, 4)),
        ("python prepare.py; python -m pkg.train", ("python", 1, 1, 1)),
        ("python main.py --learning_rate 1e-4", ("python", 1, 1, 1)),
        ("python train_tokenizer.py; torchrun t.py", ("torchrun", 1, 1, 1)),
        ("ray job submit -- python -m a.b", ("ray job submit", None, None, None)),
    ],
)
def test_the_launch_that_is_read(script, expected, judge):
    assert [shape(each) for each in judge(script, gpus_per_node=8).launches] == [expected]


@pytest.mark.parametrize(
    "script",
    [
        "echo torchrun train.py",
        "python prepare.py --out data",
        "python -m pip install trainer",
        "python -c 'import train'",
        "swift export --model m",
        "torchrun --help",
        "cp train.py old.py",
    ],
)
def test_what_is_no_launch(script, judge):
    report = judge(script)
    assert report.launches == []
    assert report.exit_status() == 2


@pytest.mark.parametrize("script", ["axolotl train a.yaml", "python train.py", "$RUN train.py"])
def test_settings_that_are_not_read_are_not_called_clean(script, judge):
    report = judge(script)
    assert len(report.launches) == 1
    assert report.not_checked


def test_a_program_is_judged_behind_an_unknown_launcher(judge, write):
    write("ds.json", '{"fp16": {"enabled": true}, "bf16": {"enabled": true}}')
    assert judge("$RUN main.py --deepspeed_config ds.json").exit_status() == 1


@pytest.mark.parametrize(("flag", "added"), [("", ["--local-rank=0"]), ("--use_env", [])])
def test_the_legacy_launcher_passes_the_local_rank(flag, added, judge):
    (launch,) = judge(f"python -m torch.distributed.launch {flag} t.py --lr 1").launches
    assert [word.text for word in launch.program.words] == ["t.py", *added, "--lr", "1"]


def test_a_command_line_is_summed_up():
    words = ["torchrun", "--nnodes=2", "--nproc_per_node=8", "t.py"]
    (launch,) = trainguard.check(args=words, gpus_per_node=8, gpu="H100").launches
    assert summary(launch) == "2 nodes x 8 H100, 16 ranks"


@pytest.mark.parametrize("spawner", ["mpirun -np 6", "srun -n 6", "srun -N 4 -n 6"])
def test_the_task_count_is_the_world_size_however_it_is_spread(spawner, judge):
    (launch,) = judge(f"{spawner} python train.py").launches
    assert (launch.topology.world_size.raw, launch.topology.ranks_per_node.known) == (6, False)
