"""`trainguard rehearse` and `trainguard.rehearse`, from a launch script to an outcome."""

import json
import os
import pty
import subprocess
import sys
import textwrap

import pytest

import trainguard
from tests.rehearsal.frameworks.jobs import MEGATRON_8B
from tests.support.checking import check_script, write_files
from trainguard.cli.main import main
from trainguard.model.settings import NotKnown
from trainguard.rehearsal import api
from trainguard.rehearsal.confinement import run as confinement
from trainguard.rehearsal.from_launch import prepare
from trainguard.rehearsal.result import Fault, Place, Result

PASSED = Result(steps=3, phases=("loading", "training"), tensor_bytes=2**30, finished=True)
TORCHRUN = "torchrun --nproc_per_node 2 train.py"
SBATCH = "#!/bin/bash\n#SBATCH --nodes=4\n#SBATCH --gpus-per-node=8\n#SBATCH --mem=200G\n"
JOB_SPEC = """\
apiVersion: kubeflow.org/v1
kind: PyTorchJob
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: pytorch
              image: trainer
              workingDir: /in-the-image
              command: [torchrun, train.py]
              env: [{name: MODE, value: fast}]
              resources: {limits: {nvidia.com/gpu: 8, memory: 64Gi}}
"""


def crash(*classes, text="no"):
    message = f"The program raises {classes[0]}: {text}"
    place = Place(os.path.abspath("train.py"), 1)
    fault = Fault("exception", message, place, exception=(*classes, "BaseException"))
    return Result(faults=(fault,), output=text)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, {"train.py": "import torch\n"})
    return tmp_path


def prepared(script, files=None, **options):
    (launch,) = check_script(script, files, folder=os.getcwd(), **options).launches
    return prepare(launch, {"HF_HOME": "/cache"})


class TestTheJob:
    def test_a_batch_script_gives_sizes_files_and_environment(self, project):
        made = prepared(
            SBATCH
            + 'export RUN=out/$SLURM_JOB_ID\nmkdir -p $RUN\necho "{}" > $RUN/config.json\n'
            + "srun torchrun --nnodes 4 --nproc_per_node 8 --rdzv_backend c10d"
            + " --rdzv_endpoint $(hostname):29500 train.py --config $RUN/config.json\n",
            gpu="A100-40GB",
        )
        job, folder = made.job, made.environment["RUN"]
        assert (job.nodes, job.ranks_per_node, job.visible_gpus) == (4, 8, 8)
        assert (job.program, job.launcher) == (f"{project}/train.py", "torchrun")
        assert job.arguments == ("--config", f"{folder}/config.json")
        assert job.generated_files == {f"{project}/{folder}/config.json": "{}\n"}
        assert made.folders == (f"{project}/{folder}",)
        assert job.host_memory_bytes == 200 * 2**30
        assert job.gpu.stated and job.gpu.capability == (8, 0)

    @pytest.mark.parametrize(
        ("command", "launcher", "flag", "module"),
        [
            ("python train.py", "none", None, False),
            ("python -m pkg.train", "none", None, True),
            ("torchrun --nproc_per_node 2 -m pkg.train", "torchrun", None, True),
            ("torchrun --nproc_per_node 2 --no-python python -u train.py", "torchrun", None, False),
            ("python -m torch.distributed.launch train.py", "torchrun", "--local-rank", False),
            ("deepspeed --num_gpus 2 train.py", "deepspeed", "--local_rank", False),
            ("deepspeed --num_gpus 2 --no_local_rank --module pkg.train", "deepspeed", None, True),
            ("accelerate launch --multi_gpu --num_processes 2 train.py", "torchrun", None, False),
            ("accelerate launch --num_processes 1 train.py", "none", None, False),
            ("mpirun -np 2 python train.py", "mpi", None, False),
            ("srun -N 2 --ntasks-per-node 2 python train.py", "slurm", None, False),
        ],
    )
    def test_each_launcher(self, command, launcher, flag, module):
        job = prepared(f"{command} --lr 1", {"pkg/train.py": ""}).job
        assert (job.launcher, job.local_rank_flag, job.is_module) == (launcher, flag, module)
        assert job.arguments == ("--lr", "1")

    def test_the_job_starts_in_the_scripts_folder_if_only_that_has_the_program(self, project):
        write_files(project, {"sub/job.sh": "torchrun tune.py", "sub/tune.py": ""})
        (launch,) = trainguard.check("sub/job.sh").launches
        assert prepare(launch, {}).job.directory == f"{project}/sub"

    def test_a_job_spec_runs_the_local_copy_of_a_program_in_its_image(self, project):
        made = prepared(None, {"job.yaml": JOB_SPEC})
        assert (made.job.world_size, made.job.host_memory_bytes) == (16, 64 * 2**30)
        assert (made.job.program, made.job.launcher) == (f"{project}/train.py", "torchrun")
        assert made.links == {"/in-the-image": str(project)}
        assert made.environment.items() >= {"MODE": "fast", "HF_HOME": "/cache"}.items()

    def test_a_recipe_alone_needs_the_number_of_gpus(self):
        recipe = "model_name_or_path: m\nstage: sft\ndo_train: true\nfinetuning_type: lora\n"
        job = prepared(None, {"sft.yaml": recipe}, gpus_per_node=4).job
        assert (job.program, job.is_module, job.world_size) == ("llamafactory.launcher", True, 4)
        with pytest.raises(NotKnown, match="GPUs per node"):
            prepared(None, {"sft.yaml": recipe})

    def test_unknown_values_that_only_name_things_get_substitutes(self):
        made = prepared(
            "export PYTHONPATH=src:$PYTHONPATH\n"
            f"{TORCHRUN} --output_dir $SCRATCH/out --seed $RANDOM --bf16 $EXTRA_ARGS"
        )
        assert made.job.arguments == ("--output_dir", "rehearsal/out", "--seed", "29500", "--bf16")
        assert made.environment["PYTHONPATH"] == "src"
        assert "EXTRA_ARGS" in made.left_out[0].reason

    @pytest.mark.parametrize(
        ("script", "mentions"),
        [
            (f"{TORCHRUN} --batch_size $BATCH", "BATCH"),
            (f"{TORCHRUN} --model $MODELS/llama", "MODELS"),
            (f"{TORCHRUN} --lr $(./choose_rate)", "choose_rate"),
            (f'echo "{{$STAGE}}" > ds.json\n{TORCHRUN} --config ds.json', "STAGE"),
            ("torchrun --nproc_per_node gpu train.py", "GPUs per node"),
            ("torchrun /nowhere/tune.py", "not here"),
        ],
    )
    def test_unknown_values_that_decide_the_run_are_not_guessed(self, script, mentions):
        with pytest.raises(NotKnown, match=mentions):
            prepared(script)


class TestTheOutcome:
    """The engine is replaced here by the results that it would send."""

    @pytest.fixture
    def command(self, project, monkeypatch, capsys):
        def run(script, *results, options=("--format", "json")):
            answers = iter(results)
            monkeypatch.setattr(api._Rehearser, "_run", lambda *_: (next(answers), "namespaces"))
            (project / "job.sh").write_text(script)
            status = main(["rehearse", "job.sh", *options])
            assert next(answers, None) is None
            output = capsys.readouterr().out
            return status, json.loads(output) if "json" in options else output

        return run

    def test_the_json_has_the_keys_of_check_and_its_own(self, command):
        status, report = command(TORCHRUN, PASSED)
        assert status == 0
        assert report.items() >= trainguard.check("job.sh").as_json().items()
        wanted = {"outcome": "passed", "steps": 3, "phases": ["loading", "training"]}
        assert report.items() >= {**wanted, "tensor_bytes": 2**30, "host_bytes": 0}.items()

    def test_an_error_of_check_fails_a_program_that_trains(self, command):
        status, report = command(f"export CUDA_VISIBLE_DEVICES=0\n{TORCHRUN}", PASSED)
        assert (status, report["outcome"], report["steps"]) == (1, "failed", 3)

    def test_a_warning_passes_unless_strict(self, command):
        result = Result(faults=(Fault("same-samples", "Same.", certain=False),), finished=True)
        assert command(TORCHRUN, result)[0] == 0
        assert command(TORCHRUN, result, options=["--strict"])[0] == 1

    def test_an_ignored_fault_passes_only_if_the_program_got_to_its_end(self, command, project):
        (project / "train.py").write_text("x()  # trainguard: ignore[rehearse-exception]\n")
        status, report = command(TORCHRUN, crash("NameError"))
        assert (status, report["outcome"], report["findings"]) == (3, "incomplete", [])
        silent = Result(faults=(Fault("same-samples", "Same."),), finished=True)
        assert command(TORCHRUN, silent)[0] == 1
        assert command(f"{TORCHRUN}  # trainguard: ignore[rehearse-same-samples]", silent)[0] == 0

    def test_what_the_engine_could_not_look_for_is_listed(self, command):
        result = Result(finished=True, not_checked={"same-samples": "the reason"})
        status, report = command(TORCHRUN, result)
        listed = [(each["rule"], each["reason"]) for each in report["not_checked"]]
        assert status == 0 and ("rehearse-same-samples", "the reason") in listed

    def test_gpus_that_are_hidden_on_this_machine_are_not_hidden_from_the_job(self, monkeypatch):
        seen = []

        def run(_, job, made):
            seen.append((job.visible_gpus, made.environment.get("CUDA_VISIBLE_DEVICES")))
            return PASSED, "namespaces"

        monkeypatch.setattr(api._Rehearser, "_run", run)
        for before in ([], ["CUDA_VISIBLE_DEVICES="]):
            trainguard.rehearse(args=[*before, *TORCHRUN.split()], env={"CUDA_VISIBLE_DEVICES": ""})
        assert seen == [(None, None), (0, "")]

    def test_a_measured_peak_that_fits_outweighs_the_estimate(self, command, project):
        script = f"torchrun pretrain_gpt.py {MEGATRON_8B} --micro-batch-size 1 --bf16"
        script += " --tokenizer-type NullTokenizer --mock-data --train-iters 10 --lr 1e-4"
        write_files(project, {"pretrain_gpt.py": "from megatron.training import pretrain"})
        options = ["--format", "json", "--gpu", "A10"]
        for result, severity in ((Result(), "error"), (PASSED, "warning")):
            findings = command(script, result, options=options)[1]["findings"]
            assert {each["rule"]: each["severity"] for each in findings}["gpu-memory"] == severity

    def test_a_disabled_rule_is_not_reported(self, command, monkeypatch):
        monkeypatch.setenv("TRAINGUARD_DISABLE", "rehearse-same-samples")
        result = Result(faults=(Fault("same-samples", "Same."),), finished=True)
        assert command(TORCHRUN, result)[0] == 0

    def test_a_file_that_an_earlier_command_may_make_is_not_missed(self, command):
        missing = crash("FileNotFoundError", "OSError")
        assert command(TORCHRUN, missing)[0] == 1
        assert command(f"./download.sh\n{TORCHRUN}", missing)[0] == 3
        assert command(f"./download.sh\n{TORCHRUN}", crash("NameError"))[0] == 1

    def test_an_unknown_value_ends_as_incomplete_and_says_what_to_do(self, command):
        status, text = command(f"{TORCHRUN} --lr $RATE", options=[])
        assert status == 3 and "export RATE" in text
        assert "export RATE" in command(f"{TORCHRUN} --lr $RATE")[1]["not_checked"][-1]["reason"]

    def test_each_different_launch_is_rehearsed(self, command):
        script = f"{TORCHRUN} --lr 1\n{TORCHRUN} --lr 1\n{TORCHRUN} --lr 2\n"
        status, report = command(script, PASSED, Result(steps=1))
        assert (status, report["steps"], len(report["rehearsals"])) == (3, 4, 2)

    @pytest.mark.parametrize("options", [[], ["--format", "json"], ["--format", "github"]])
    @pytest.mark.parametrize("before", ["", "./download.sh\n"])
    def test_no_secret_is_printed(self, command, project, options, before):
        (project / "train.py").write_text("API_KEY = 'from-program-1'\n")
        script = f"export DB_PASSWORD=from-script-1\n{before}{TORCHRUN} --hub_token from-flag-1"
        leak = crash("OSError", text="sent from-script-1 from-flag-1 from-program-1")
        printed = str(command(script, leak, options=options)[1])
        assert "sent ***" in printed and "from-" not in printed

    @pytest.mark.parametrize(
        ("script", "options"),
        [("echo hello", []), (TORCHRUN, ["--steps", "0"]), (TORCHRUN, ["--timeout", "nan"])],
    )
    def test_unusable_input(self, command, script, options):
        assert command(script, options=options)[0] == 2


TRAIN = """
    import argparse, json, os, torch
    parser = argparse.ArgumentParser()
    parser.add_argument("--config")
    config = json.load(open(parser.parse_args().config))
    torch.distributed.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    model = torch.nn.Linear(config["width"], config["width"]).cuda()
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        model(torch.randn(2, config["width"], device="cuda")).sum().backward()
        optimizer.step()
        if torch.distributed.get_rank() == 0:
            torch.save(model.state_dict(), "checkpoint.pt")
            torch.save(model.state_dict(), os.environ["OUT"] + "/last.pt")
"""
JOB = (
    SBATCH
    + "export OUT=$PWD/runs/$SLURM_JOB_ID\nmkdir -p $OUT\n"
    + """echo '{"width": 16384}' > config.json\n"""
    + "srun torchrun --nnodes 4 --nproc_per_node 8 --rdzv_backend c10d"
    + " --rdzv_endpoint $(hostname):29500 train.py --config config.json\n"
)


@pytest.mark.frameworks
class TestForReal:
    @pytest.fixture(autouse=True)
    def files(self, project):
        files = {"train.py": textwrap.dedent(TRAIN), "job.sh": JOB, "checkpoint.pt": "real"}
        write_files(project, files)

    def test_on_a_terminal(self, project):
        terminal, its_end = pty.openpty()
        done = subprocess.Popen(
            [sys.executable, "-m", "trainguard", "rehearse", "job.sh", "--steps", "2"],
            stdout=subprocess.PIPE,
            stderr=its_end,
            text=True,
        )
        os.close(its_end)
        with open(terminal, "rb", buffering=0) as screen, pytest.raises(OSError):
            shown = b""
            while True:
                shown += screen.read(4096)
        output = done.communicate()[0]
        if b"cannot confine" in shown:
            pytest.skip(shown.decode())
        assert done.returncode == 0, output
        assert b"rehearsing: loading" in shown
        assert "phases reached: loading, setup, training, save" in output
        assert "optimizer steps: 2" in output and output.endswith("The rehearsal passed.\n")
        assert sorted(os.listdir()) == ["checkpoint.pt", "job.sh", "train.py"]
        assert (project / "checkpoint.pt").read_text() == "real"

    def test_a_fault_under_landlock_points_to_its_line(self, project, monkeypatch):
        monkeypatch.setattr(confinement, "confining_modes", lambda: ["landlock"])
        with open("train.py", "a") as program:
            program.write("        torch.distributed.barrier()\n")
        try:
            report = trainguard.rehearse("job.sh")
        except trainguard.api.InputError as error:
            pytest.skip(str(error))
        (finding,) = [each for each in report.findings if each.severity == "error"]
        assert (finding.rule, finding.origin) == ("rehearse-hang", ("train.py", 17))
        assert (report.outcome, "save" in report.phases) == ("failed", True)
        assert (project / "checkpoint.pt").read_text() == "real"

    def test_without_confinement_it_runs_only_when_told_to(self, monkeypatch, capsys):
        monkeypatch.setattr(confinement, "confining_modes", list)
        assert main(["rehearse", "job.sh"]) == 2
        assert "--unconfined" in capsys.readouterr().err
        assert not os.path.exists("runs")
        monkeypatch.setattr(api, "_GRACE_SECONDS", 0)
        assert main(["rehearse", "job.sh", "--unconfined", "--timeout", "1"]) == 3
        output = capsys.readouterr().out
        assert "was not confined" in output and "time" in output
