"""Faults in job specs, each with the nearest spec that does not have the fault."""

import pytest

from tests.jobs.specs import (
    field,
    indexed_job,
    job_set,
    manifest,
    pbs_script,
    pod,
    pytorch_job,
    resource,
    sky_task,
    train_job,
    volcano_job,
)
from tests.support.checking import alarms, job
from tests.support.rule_cases import RuleCase, each_case

BARE = pod(["torchrun", "train.py"])
INDEX = "$JOB_COMPLETION_INDEX"
SUBDOMAIN = {"subdomain": "pods"}
TRAINER = "train.py --output_dir out --per_device_train_batch_size 1 --bf16"
HEAD = 'HEAD=$(echo "$SKYPILOT_NODE_IPS" | head -n1)\n'
C10D = "--nproc_per_node 4 --rdzv_backend c10d --rdzv_endpoint $HEAD:29400 train.py"
TIME_LIMIT = "env: [{name: LIMIT, value: 12:30:00}]"
GLOBAL_INDEX = {"J": field("metadata.labels['jobset.sigs.k8s.io/job-index']")}


def static(rank, address, nodes=2):
    flags = f"--nnodes {nodes} --node_rank {rank} --master_addr {address}"
    return f"torchrun {flags} --nproc_per_node 4 train.py"


def no_shell(*flags, **options):
    return pod(["torchrun", *flags, "train.py"], **options)


def service(**spec):
    return [resource("v1", "Service", spec, name="pods")]


INDEXED = pod(static(INDEX, "tune-0.pods"), spec=SUBDOMAIN)
GOOD_PYTORCH = pytorch_job(BARE)
GOOD_TRAIN = train_job(["torchrun", "train.py"])
GOOD_INDEXED = indexed_job(INDEXED, also=service(clusterIP="None"))
GOOD_SET = job_set(pod(static(INDEX, "tune-workers-0-0.tune")))
GOOD_VOLCANO = volcano_job(pod(static("$RANK", "$MASTER_ADDR", "$WORLD_SIZE")), "pytorch")
GOOD_SKY = sky_task(HEAD + static("$SKYPILOT_NODE_RANK", "$HEAD"))
GOOD_PBS = pbs_script(f"mpiexec -n 2 --ppn 1 torchrun --nnodes 2 {C10D}")


def cases(rule, *rows, severity="error"):
    return [RuleCase(rule, severity, *row) for row in rows]


CASES = [
    *cases(
        "job-command-items-ignored",
        (
            pytorch_job(pod(["bash", "-c", "pip list", "torchrun train.py"])),
            pytorch_job(pod(["bash", "-c", 'torchrun "$@"', "--", "train.py"])),
            "bash",
        ),
        severity="warning",
    ),
    *cases(
        "job-spec-refused",
        (pytorch_job(no_shell(name="train"), workers=0), GOOD_PYTORCH, "pytorch"),
        (pytorch_job(BARE, nprocPerNode=8), pytorch_job(BARE, nprocPerNode="8"), "nprocPerNode"),
        (pytorch_job(no_shell(env={"SEED": 1})), pytorch_job(no_shell(env={"SEED": "1"})), "SEED"),
        (
            pytorch_job(no_shell(resources={"requests": {"nvidia.com/gpu": 8}})),
            GOOD_PYTORCH,
            "limits",
        ),
        (
            train_job("torchrun train.py", env=[{"name": "PET_NNODES", "value": "2"}]),
            GOOD_TRAIN,
            "PET_NNODES",
        ),
        (sky_task("torchrun train.py", num_nodes=1, num_node=2), GOOD_SKY, "num_nodes"),
        (pbs_script("torchrun train.py", select="$N:ngpus=4"), GOOD_PBS, "select"),
    ),
    *cases(
        "job-command-not-split",
        (pytorch_job(no_shell("--nnodes 2")), pytorch_job(no_shell("--nnodes", "2")), "--nnodes"),
        (pytorch_job(pod(["torchrun train.py"])), pytorch_job(pod("torchrun train.py"))),
    ),
    *cases(
        "job-variable-not-expanded",
        (
            pytorch_job(no_shell("--master_addr", "$MASTER_ADDR")),
            pytorch_job(no_shell("--master_addr", "$(MASTER_ADDR)")),
            "--master_addr $(MASTER_ADDR)",
        ),
        (
            pytorch_job(pod("torchrun --node_rank $R train.py", env={"R": "$(RANK)"})),
            pytorch_job(pod("torchrun --node_rank $(R) train.py", env={"R": "$RANK"})),
            "--node_rank later",
        ),
        (
            train_job(["torchrun", "--nnodes=$(WORLD_SIZE)", "train.py"]),
            train_job(["torchrun", "--nnodes=$(WORLD_SIZE)", "train.py"], runtime="site"),
            "--nnodes 2",
        ),
    ),
    *cases(
        "job-variable-not-expanded",
        (
            pytorch_job(pod(["torchrun", "train.py", "--out=/o/$RUN"], env={"RUN": "a"})),
            pytorch_job(pod(["torchrun", "train.py", "--out=/o/$UNRELATED"])),
            "--out",
        ),
        severity="warning",
    ),
    *cases(
        "job-variable-not-set",
        (
            train_job("torchrun --node_rank $RANK train.py"),
            train_job("source /etc/site.sh; torchrun --node_rank $RANK train.py"),
            "--node_rank PET_NODE_RANK",
        ),
        (sky_task(static("$SKYPILOT_NODE_RANK", "$MASTER_ADDR")), GOOD_SKY, "--master_addr"),
        (
            volcano_job(pod(static("$VC_TASK_INDEX", "$MASTER_ADDR")), "pytorch"),
            GOOD_VOLCANO,
            "VC_TASK_INDEX",
        ),
        (indexed_job(pod(static(INDEX, "head")), completionMode="NonIndexed"), GOOD_INDEXED),
        (
            pbs_script(f"mpirun -N 1 {static('$OMPI_COMM_WORLD_RANK', '$HEAD')}"),
            pbs_script(f"export HEAD; mpirun -N 1 bash -c '{static('$PBS_NODENUM', '$HEAD')}'"),
        ),
        (pbs_script(f"mpirun -N 1 torchrun --nnodes $PBS_NUM_NODES {C10D}"), GOOD_PBS, "--nnodes"),
    ),
    *cases(
        "job-address-lists-all-nodes",
        (sky_task(HEAD.replace('"', "") + static("$SKYPILOT_NODE_RANK", '"$HEAD"')), GOOD_SKY),
        (
            sky_task(static("$SKYPILOT_NODE_RANK", '"$SKYPILOT_NODE_IPS"')),
            sky_task(static("$SKYPILOT_NODE_RANK", "$(echo $SKYPILOT_NODE_IPS | cut -d' ' -f1)")),
            "--master_addr",
        ),
    ),
    *cases(
        "job-nodes-disagree",
        (
            pytorch_job(no_shell("--node_rank=0"), no_shell("--node_rank=0", "--nnodes=2")),
            pytorch_job(no_shell("--node_rank=0"), no_shell("--node_rank=1")),
            "tune-master-0 tune-worker-0",
        ),
        (
            pytorch_job(no_shell("--master_port=1234"), BARE),
            pytorch_job(no_shell("--master_addr=localhost"), BARE),
            "1234 23456",
        ),
        (pytorch_job(pod("torchrun --master_addr $(hostname) train.py")), GOOD_PYTORCH, "own"),
        (
            job_set(pod(static(INDEX, "tune-workers-0-0.tune", 4)), replicas=2),
            job_set(
                pod(static(f"$((J * 2 + {INDEX}))", "tune-workers-0-0.tune", 4), env=GLOBAL_INDEX),
                replicas=2,
            ),
            "--node_rank",
        ),
        (sky_task(HEAD + static("$((SKYPILOT_NODE_RANK + 1))", "$HEAD")), GOOD_SKY, "high"),
        (
            sky_task(f'{HEAD}if [ "$SKYPILOT_NODE_RANK" = 0 ]; then {static(0, "$HEAD")}; fi'),
            sky_task(
                f'{HEAD}if [ "$SKYPILOT_NODE_RANK" = 0 ]; then {static(0, "$(hostname -i)")}\n'
                f"else {static('$SKYPILOT_NODE_RANK', '$HEAD')}; fi"
            ),
            "--nnodes",
        ),
    ),
    *cases(
        "job-address-not-found",
        (job_set(pod(static(INDEX, "tune-workers-0-0"))), GOOD_SET, "tune-workers-0-0.tune"),
        (job_set(pod(static(INDEX, "tune-workers-0.tune"))), GOOD_SET),
        (job_set(pod(static(INDEX, "old-workers-0-0.old"))), job_set(pod(static(INDEX, "head")))),
        (indexed_job(pod(static(INDEX, "tune-0.pods"))), indexed_job(INDEXED), "subdomain"),
        (indexed_job(INDEXED, also=service()), GOOD_INDEXED, "clusterIP"),
        (
            pytorch_job(no_shell("--master_addr=old-master-0")),
            pytorch_job(no_shell("--master_addr=tune-master-0.team.svc.cluster.local")),
        ),
    ),
    *cases(
        "job-without-launcher",
        (train_job(f"python {TRAINER}"), pytorch_job(pod(f"python {TRAINER}", gpus=1)), "torchrun"),
        (
            pytorch_job(pod(f"python {TRAINER}"), nprocPerNode="8"),
            indexed_job(pod(f"python {TRAINER} --seed {INDEX}", gpus=1)),
            "nprocPerNode",
        ),
        severity="warning",
    ),
    *cases(
        "job-shared-memory-small",
        (
            pytorch_job(no_shell(volumeMounts=[])),
            pytorch_job(no_shell(volumeMounts=[], spec={"hostIPC": True})),
            "/dev/shm",
        ),
        severity="warning",
    ),
    *cases(
        "job-efa-not-requested",
        (
            pytorch_job(no_shell(env={"FI_PROVIDER": "efa"})),
            pytorch_job(
                no_shell(
                    env={"FI_PROVIDER": "efa"}, resources={"limits": {"vpc.amazonaws.com/efa": 4}}
                )
            ),
            "vpc.amazonaws.com/efa",
        ),
        severity="warning",
    ),
    *cases(
        "pbs-directive-ignored",
        (job("#PBS -N a\ncd .\n#PBS -l select=2\ntorchrun train.py"), GOOD_PBS, "select=2"),
        severity="warning",
    ),
    *cases(
        "mpirun-exceeds-job",
        (
            pbs_script(
                f"mpirun -np $(wc -l <$PBS_NODEFILE) -npernode 1 torchrun --nnodes 2 {C10D}"
            ),
            GOOD_PBS,
            "-np",
        ),
    ),
    # The core's rules, in each format's own terms.
    *cases(
        "ranks-exceed-gpus",
        (
            train_job("torchrun train.py", numProcPerNode=8),
            GOOD_TRAIN,
            "numProcPerNode nvidia.com/gpu",
        ),
        (
            pytorch_job(no_shell(), no_shell(gpus=4), nprocPerNode="8"),
            pytorch_job(no_shell(), no_shell(gpus=4)),
            "nprocPerNode",
        ),
        (
            sky_task("torchrun --nproc_per_node 8 train.py", ["L4:4", "A10:4"], num_nodes=1),
            sky_task("torchrun --nproc_per_node 8 train.py", ["L4:4", "A10:8"], num_nodes=1),
        ),
        (
            pbs_script("torchrun --nproc_per_node 8 train.py", select="1:ngpus=4"),
            pbs_script("torchrun --nproc_per_node 8 train.py", place="pack"),
            "ngpus=4",
        ),
    ),
    *cases(
        "nodes-never-start",
        (
            pytorch_job(None, BARE, 2, elasticPolicy={"minReplicas": 3, "maxReplicas": 4}),
            pytorch_job(None, BARE, 2, elasticPolicy={"minReplicas": 1, "maxReplicas": 4}),
            "minReplicas",
        ),
        (indexed_job(INDEXED, parallelism=1), GOOD_INDEXED, "parallelism"),
        (indexed_job(pod(static(0, "head")), completionMode=None, parallelism=1), GOOD_INDEXED),
        (
            pbs_script(f"torchrun --nnodes 2 {C10D}", place=None),
            pbs_script("torchrun --nproc_per_node 8 train.py", place=None),
            "mpirun",
        ),
    ),
    *cases(
        "nodes-never-meet",
        (pytorch_job(no_shell("--rdzv_backend=c10d")), GOOD_PYTORCH, "--rdzv_endpoint"),
        (volcano_job(pod("torchrun --nnodes 2 --node_rank $RANK t.py"), "pytorch"), GOOD_VOLCANO),
        (sky_task(static("$SKYPILOT_NODE_RANK", "$(hostname -I | awk '{print $1}')")), GOOD_SKY),
        (pytorch_job(BARE, no_shell("--master_addr=localhost")), GOOD_PYTORCH, "localhost"),
    ),
    *cases(
        "node-rank-repeated",
        (pbs_script(f"mpirun -N 1 {static('$PBS_NODENUM', '$HEAD')}"), GOOD_PBS, "OMPI"),
        (job_set(pod(static(0, "tune-workers-0-0.tune"))), GOOD_SET, INDEX),
        (pytorch_job(BARE, no_shell("--node_rank=1"), workers=2), pytorch_job(BARE, workers=2)),
    ),
    *cases(
        "launcher-repeated-on-node",
        (
            pbs_script(f"pbsdsh -- torchrun --nnodes 2 {C10D}"),
            pbs_script(f"pbsdsh -- torchrun --nnodes 2 {C10D}", select="2:ngpus=4"),
            "mpiprocs",
        ),
        (pbs_script(f"mpirun torchrun --nnodes 2 {C10D}"), GOOD_PBS, "-npernode"),
        (pbs_script(f"mpirun torchrun --nnodes $(wc -l <$PBS_NODEFILE) {C10D}"), GOOD_PBS, "16"),
    ),
]


@each_case(CASES)
def test_rule(case):
    finding = case.verify()
    assert "srun" not in finding.message + finding.fix
    assert "SLURM" not in finding.fix


def test_too_few_nodes_in_a_static_rendezvous_is_an_error():
    report = pytorch_job(no_shell("--nnodes=2"), workers=3).check()
    assert "error job-nodes-disagree" in alarms(report)


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        (pytorch_job(no_shell("--node_rank=0")), "--node_rank $(RANK) "),
        (pytorch_job(pod("torchrun --node_rank=0 train.py")), "--node_rank $RANK "),
        (job_set(pod(static(INDEX, "tune-workers-0-0.tune")), 2, 1), "a different number"),
        (train_job("torchrun --node_rank $RANK train.py"), "--node_rank to $PET_NODE_RANK."),
        (train_job("torchrun --master_addr $MASTER_ADDR train.py"), "tune-node-0-0.tune as"),
        (pbs_script(f"mpirun -npernode 1 torchrun --nnodes $SLURM_NNODES {C10D}"), "--nnodes to 2"),
    ],
)
def test_the_fix_works_in_this_kind_of_job(spec, advice):
    (finding,) = spec.check().findings
    assert advice in finding.fix


def test_an_unknown_variable_is_to_be_set_in_the_spec():
    report = pytorch_job(pod("torchrun --nproc_per_node $GPUS train.py")).check()
    assert "set GPUS under the container's env" in [each.remedy for each in report.not_checked]


def test_a_command_after_a_container_is_not_said_to_run_in_it():
    report = job(
        "srun --container-image x true\naccelerate launch --config_file a.yaml t.py"
    ).check()
    reasons = [each.reason for each in report.not_checked if "a.yaml" in each.reason]
    assert reasons
    assert "container" not in str(reasons)


def test_a_launch_behind_an_init_process_is_read():
    report = pytorch_job(pod(["tini", "--", "torchrun", "--nnodes=3", "train.py"])).check()
    assert alarms(report) == ["error nodes-never-start"]


def first_pod_uses(address, command):
    return pod(f"HEAD=tune-0.pods; [ {INDEX} = 0 ] && HEAD={address}\n{command}", spec=SUBDOMAIN)


def single_job(name, rank):
    return resource("batch/v1", "Job", {"template": pod(static(rank, "head"))}, name)


@pytest.mark.parametrize(
    "spec",
    [
        manifest(single_job("a", 0), single_job("b", 1)),
        manifest(single_job("b", 1)),
        job_set(pod(static(INDEX, "tune-workers-$J-0.tune"), env=GLOBAL_INDEX), replicas=2),
        pytorch_job(pod("eval $CMD", env={"CMD": "torchrun --node_rank $RANK train.py"})),
        pytorch_job(no_shell("--nnodes=$(N)", envFrom=[{"configMapRef": {"name": "elsewhere"}}])),
        pytorch_job(None, no_shell("--nnodes=3"), 2, elasticPolicy={"metrics": [{}]}),
        pytorch_job(pod("accelerate launch --multi_gpu --num_processes 8 train.py")),
        train_job("mpirun torchrun train.py", runtime="deepspeed-distributed"),
        volcano_job(pod("mpirun -np 16 --host $VC_WORKER_HOSTS python train.py"), "mpi"),
        sky_task(f"{HEAD}python prepare.py\ntorchrun --nnodes 2 {C10D}", {"H100": 4}),
        pbs_script(f"for h in $(uniq $PBS_NODEFILE); do ssh $h torchrun --nnodes 2 {C10D} & done"),
        pbs_script(f"for i in 0 1; do pbsdsh -n $i -- torchrun --nnodes 2 {C10D} & done; wait"),
        pbs_script(f"mpirun -np 8 --hostfile $PBS_NODEFILE python {TRAINER}"),
        indexed_job(first_pod_uses("$(hostname)", static(INDEX, "$HEAD"))),
        indexed_job(first_pod_uses("localhost", f"torchrun --nnodes 2 {C10D}")),
        sky_task(HEAD + "torchrun --nnodes 2 --master_port $SKYPILOT_INTERNAL_JOB_ID " + C10D),
        sky_task(static("$SKYPILOT_NODE_RANK", "$MASTER_ADDR"), setup="./env >> ~/.profile"),
        job(None, {"job.yaml": GOOD_PYTORCH.files["job.yaml"].replace("env: []", TIME_LIMIT)}),
        job(f"#PBS -l nodes=2:ppn=1:gpus=4\npbsdsh -u torchrun --nnodes $PBS_NUM_NODES {C10D}"),
    ],
)
def test_an_unusual_but_healthy_job_draws_no_alarm(spec):
    report = spec.check()
    assert report.launches
    assert alarms(report) == []
