"""Expected values follow sbatch(1), srun(1) and Slurm's option parsers."""

import json
from pathlib import Path

import pytest

from tests.shell import slurm_oracle
from tests.support.scripts import findings, launch, launches, line, surroundings
from trainguard.shell.script import read_command_line


def job(directives, body):
    return "\n".join(["#!/bin/bash", *(f"#SBATCH {each}" for each in directives.split(";")), body])


def counts(command):
    """Nodes that run it, tasks per node, GPUs per node and GPUs per task."""
    at = command.placement
    settings = (at.nodes, at.tasks_per_node, at.gpus_per_node, at.gpus_per_task)
    return tuple(each and (each.value if each.known else "?") for each in settings)


def varying(command):
    return [word.text for word in command.words if word.varies]


@pytest.mark.parametrize(
    ("directives", "srun", "expected"),
    [
        ("-N3 --gres=gpu:a100:4,nvme:1 # --nodes=9", "", (3, 1, 4, None)),
        ("--nodes 2;--nodes=4;--gpus-per-node=h100:8", "-l -K1 --wait=60", (4, 1, 8, None)),
        ("-J 'a b' -N 2;--ntasks-per-node=8;--gpus-per-task=1", "", (2, 8, 8, 1)),
        ("-N 2;--tasks-per-node 8;--gpus-per-task=1", "--gpu-bind=none", (2, 8, 8, 8)),
        ("-N 2;-n 16;-G 16", "--gpu-bind single:1", (2, 8, 8, 1)),
        ("-n 16;--ntasks-per-node=4", "", (4, 4, "?", None)),
        ("-N 4;--ntasks-per-node=8;--gres=gpu:8", "--ntasks-per-node=1 -n 4", (4, 1, 8, None)),
        ("-N 4;--ntasks-per-node=8;--gres=gpu:8", "--ntasks-per-node=1", (4, "?", 8, None)),
        ("-N 4;--ntasks-per-node=1;--gres=gpu:8", "-N 2 -n 2 --gres=gpu:2", (2, 1, 2, None)),
        ("-N 4;--gres=gpu", "-n1", (1, 1, 1, None)),
        ("-N 2-4;--gres=gpu:8", "", ("?", 1, 8, None)),
        ("--gres=gpu:8", "", ("?", 1, 8, None)),
        ("-N 2;-n 3", "", (2, "?", "?", None)),
        ("-N 2;--gres=gpu:1;--exclusive", "", (2, 1, "?", None)),
        ("-N 2;--gres=gpu:8", "$EXTRA -l", ("?", "?", 8, None)),
        ("-N 2;hetjob;-N 1", "", ("?", 1, "?", None)),
    ],
)
def test_layout(directives, srun, expected):
    assert counts(launch(job(directives, f"srun {srun} torchrun t.py"))) == expected


def test_precedence():
    script = job("-N 2;--gpus-per-node=2", "srun torchrun $SLURM_NNODES $SLURM_GPUS_ON_NODE")
    assert line(launch(script, env={"SBATCH_GPUS_PER_NODE": "4", "SLURM_NNODES": "9"})) == "2 4"
    assert line(launch(script, nodes=3, gpus=8)) == "3 2"
    assert line(launch(script, gpus=1)) == "2 1"


def test_the_batch_script_runs_once_on_the_first_node():
    variables = "$SLURM_PROCID $SLURM_NTASKS ${SLURM_GPUS_PER_NODE:-none} $CUDA_VISIBLE_DEVICES"
    command = launch(job("-N 2;--ntasks-per-node=2;--gres=gpu:2", f"torchrun {variables}"))
    assert line(command) == "0 4 none 0,1"
    assert (command.placement.batch, command.placement.allocated_nodes.value) == (True, 2)
    assert counts(command) == (1, 1, 2, None)
    assert command.env.get("CUDA_VISIBLE_DEVICES") is None


def test_a_step_with_gpus_gets_its_own_device_list():
    script = job("-N 1;--gres=gpu:8", "CUDA_VISIBLE_DEVICES=0\ntorchrun\nsrun torchrun")
    assert [each.env.value("CUDA_VISIBLE_DEVICES") for each in launches(script)] == ["0", None]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("srun torchrun $SLURM_NODEID $(hostname)", []),
        ('srun bash -c "torchrun $SLURM_NODEID"', []),
        ("srun bash -c 'torchrun $SLURM_NODEID $SLURM_LOCALID $SLURM_NNODES'", ["0"]),
        ("srun bash -c 'torchrun $((SLURM_PROCID * 8 + 1))'", ["1"]),
        ("srun bash -c 'torchrun $(scontrol show hostnames | head -n1) $(probe)'", []),
        ("srun bash -c 'if ((SLURM_NODEID)); then torchrun b; else torchrun a; fi'", ["a"]),
    ],
)
def test_what_varies_between_tasks(body, expected):
    assert varying(launch(job("-N 2", body))) == expected


def test_host_names_and_variables_vary_even_if_the_nodes_are_not_counted():
    command = launch(job("-J x", "srun bash -c 'R=$SLURM_NODEID A=1 torchrun $(hostname)'"))
    assert (command.env["R"].varies, command.env["A"].varies) == (True, False)
    assert command.words[1].varies


def test_a_launch_on_some_tasks_only_is_not_placed():
    body = "srun bash -c '[ $SLURM_LOCALID = 0 ] && torchrun'"
    assert counts(launch(job("-N 2;--ntasks-per-node=8", body)))[0] == "?"


@pytest.mark.parametrize("start", ["srun -N1 -n1 -w $node", "ssh -p 22 $node"])
def test_a_loop_over_the_nodes_is_not_placed(start):
    loop = f"for node in $(scontrol show hostnames); do {start} torchrun $i & ((i++)); done"
    commands = launches(job("-N 3", f"i=0; {loop}"))
    assert [line(each) for each in commands] == ["0", "1", "2"]
    assert all(counts(each)[0] == "?" and not each.placement.batch for each in commands)


def test_sbatch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.sh").write_text(job("-N 2", "sbatch $0\nsrun torchrun $SLURM_NNODES $1 $V"))
    assert line(launch("sbatch -N 4 --export=ALL,V=v a.sh x")) == "4 x v"
    assert counts(launch("sbatch -N 3 --wrap 'srun torchrun'"))[0] == 3
    assert (
        counts(launch("N=5; sbatch <<EOF\n#!/bin/bash\n#SBATCH -N $N\nsrun torchrun\nEOF"))[0] == 5
    )


def test_export_none_drops_the_environment():
    env = launch(job("-N 1;--export=NONE", "torchrun"), env={"A": "1"}).env
    assert "A" not in env
    assert env.gap


@pytest.mark.parametrize(
    "container",
    [
        "srun --container-image=x.sqsh --container-mounts {cwd}:/w --container-workdir=/w",
        "srun singularity exec --nv -B /data x.sif",
        "srun docker run --rm -it --gpus all -e A -v {cwd}:/w -w /w image",
        "srun conda run -n x --no-capture-output apptainer run $IMAGE",
    ],
)
def test_containers(container, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds.json").write_text("{}")
    command = launch(job("-N 2", f"export A=1\n{container.format(cwd=tmp_path)} torchrun t.py"))
    assert (counts(command)[0], command.env.value("A")) == (2, "1")
    assert command.files.read("ds.json").text == "{}"
    assert command.files.doubt
    assert command.env.gap


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-np 16 -H a:8,b:8 --mca btl ^openib -bind-to none", (2, 8)),
        ("-np 8 --map-by ppr:4:node --allow-run-as-root", (2, 4)),
        ("-n 16 -ppn 8", (2, 8)),
        ("-np 8", ("?", "?")),
        ("-H a:8,b:8", (2, 8)),
        ("-H a,b", (2, "?")),
        ("-H a:8,b:8 --map-by socket:PE=4", (2, "?")),
    ],
)
def test_mpirun(options, expected):
    command = launch(f"mpirun {options} -x A=1 torchrun t.py")
    assert (counts(command)[:2], command.env.value("A")) == (expected, "1")
    assert command.env["OMPI_COMM_WORLD_RANK"].varies


def test_a_command_line_is_not_expanded_again():
    words = ["A=1", "srun", "-N2", "uv", "run", "torchrun", "$HOME *"]
    (command,) = read_command_line(words, {}, *surroundings(gpus=8)).commands
    assert (line(command), command.env.value("A")) == ("$HOME *", "1")
    assert counts(command) == (2, 1, 8, None)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (job("-J x", "set -e\n#SBATCH -N 2"), [("slurm-directive-ignored", "warning", 4)]),
        (job("-N 2", "set -e\n#SBATCH -N 1"), []),
        (job("-J x", "cat > b <<EOF\n#SBATCH -N 2\nEOF"), []),
        ("\n" + job("-N 1", ""), [("slurm-no-interpreter", "error", 1)]),
        ("#SBATCH -N 1", [("slurm-no-interpreter", "warning", 1)]),
        (job("--nodes=$N", ""), [("slurm-directive-variable", "error", 2)]),
        (job("-o $HOME/log", ""), []),
        (job("--nodes = 2", ""), [("slurm-directive-invalid", "error", 2)]),
        (job("-A <your account>;--exclusive # all of it", ""), []),
        (job("-N 2;-n 17;--ntasks-per-node=8", ""), [("slurm-task-count", "error", 3)]),
        (job("-N 2;-n 12;--ntasks-per-node=8", ""), []),
        (job("-N 2", "srun -N 4 torchrun"), [("slurm-step-exceeds-job", "error", 3)]),
        (job("-N 2", "srun -N 2 torchrun"), []),
        (job("-N 2;-n 2", "srun -N 4 torchrun"), []),
        (job("--gres=gpu:2", "srun --gres=gpu:4 a"), [("slurm-step-exceeds-job", "error", 3)]),
        (job("--gres=gpu:2;--exclusive", "srun --gres=gpu:4 a"), []),
        (job("--ntasks_per_node=2", ""), [("slurm-directive-invalid", "error", 2)]),
        (job("--gres=GPU:2", ""), [("slurm-directive-invalid", "error", 2)]),
        (job("--site_option=2", "srun --resv-ports a"), []),
        ("#!/bin/bash\n #SBATCH -N 2", [("slurm-directive-ignored", "warning", 2)]),
        ("#!/bin/bash\n#sbatch --gres=gpu:2", [("slurm-directive-ignored", "warning", 2)]),
        ("#!/bin/bash\n##SBATCH -N 2\n# SBATCH -N 2\n# sbatch -N 2 job.sh", []),
    ],
)
def test_faults(script, expected):
    assert findings(script) == expected


def test_the_reader_agrees_with_runs_of_a_real_slurm():
    runs = map(json.loads, Path(__file__).with_name("slurm_runs.jsonl").read_text().splitlines())
    judged = [(each["script"], *claim) for each in runs for claim in slurm_oracle.claims(each)]
    assert len(judged) > 1000
    assert [each for each in judged if each[2] != each[3]] == []


def test_the_given_nodes_reach_a_script_that_requires_them():
    assert line(launch("torchrun $SLURM_JOB_NUM_NODES", nodes=3)) == "3"
    assert line(launch("torchrun ${SLURM_NNODES:-1}", nodes=3)) == "1"
