"""Directories, standard input, the config file's defaults, and the limits."""

import io
import json
import subprocess
import sys

import pytest

import trainguard
from trainguard.checking import inputs, time_limit

GOOD = "torchrun --nproc_per_node 2 t.py\n"
BAD = "torchrun --nnodes 0 t.py\n"


def test_a_directory_is_searched_for_launches(cli, write):
    write("jobs/a.sbatch", BAD)
    write("jobs/deep/run", "#!/bin/bash\n" + GOOD)
    write("jobs/lone.json", '{"zero_optimization": {"stage": 2}}')
    for unrelated in ("data.json", "notes.sh", "README"):
        write(f"jobs/{unrelated}", "[1]")
    write("jobs/hydra.yaml", "train_batch_size: 1024\nprompt_key: prompt\n")
    write("jobs/env/pyvenv.cfg")
    for skipped in (".git/b.sh", "env/bin/b.sh", "notes.txt"):
        write(f"jobs/{skipped}", BAD)
    ran = cli("check", "--format=json", "jobs")
    report = json.loads(ran.out)
    files = [each["file"] for each in report["launches"]]
    assert (ran.status, files) == (1, ["jobs/a.sbatch", "jobs/deep/run", "jobs/lone.json"])
    assert report["unusable"] == []


def test_a_config_in_a_directory_is_judged_only_with_its_launch(write):
    write("a.json", '{"train_batch_size": 8}')
    write("z.sh", "deepspeed --num_gpus 2 t.py --deepspeed_config a.json")
    assert [each.launcher for each in trainguard.check(".").launches] == ["deepspeed"]


def test_a_script_that_cannot_be_read_in_a_directory_is_listed(cli, write):
    write("a.sh", GOOD)
    write("b.sh", "if (")
    ran = cli("check", ".", "--gpus-per-node=2")
    assert ran.status == 0
    assert "not checked in b.sh" in ran.out


def test_a_directory_with_no_launch_is_never_clean(cli):
    ran = cli("check", ".")
    assert ran.status == 2
    assert "no launch found in this directory" in ran.out


def test_a_huge_directory_is_refused(cli, write, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_FILES", 1)
    write("a.sh", GOOD)
    write("b.sh", GOOD)
    ran = cli("check", ".")
    assert (ran.status, "more than the limit" in ran.err) == (2, True)


@pytest.mark.parametrize(
    ("data", "status", "said"),
    [
        (BAD.encode(), 1, f"1 | {BAD}"),
        (b"# trainguard: ignore[torchrun-invalid-arguments]\n" + BAD.encode(), 0, "no faults"),
        (b'\xef\xbb\xbf{"zero_optimization": {"stage": 5}}\r\n', 1, "<stdin>:1"),
        (b"", 2, "the file is empty"),
        (b"#" * 2**21, 2, "<stdin>: larger than the limit"),
    ],
    ids=range(5),
)
def test_standard_input(data, status, said, cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    ran = cli("check", "-")
    assert ran.status == status
    assert said in ran.out + ran.err


def test_the_config_file_gives_defaults_and_options_win(judge, write):
    write("trainguard.toml", 'gpu = "H100"\ngpus_per_node = 1\nassume = {torch = "2.5.1"}\n')

    def facts(script=GOOD, **options):
        (launch,) = judge(script, **options).launches
        gpus = launch.topology.gpus_per_node.value
        return launch.gpu.value.family, gpus, launch.versions.text("torch")

    assert facts() == ("H100", 1, "2.5.1")
    assert facts(gpu="A100", gpus_per_node=4, assume=["torch==2.8"]) == ("A100", 4, "2.8")
    assert facts("#!/bin/bash\n#SBATCH --gres=gpu:b200:1\n" + GOOD)[0] == "B200"


@pytest.mark.parametrize(
    "line", ['gpu = "H1OO"', "gpus_per_node = 5000", 'assume = {deepspeed = "new"}']
)
def test_a_bad_default_names_its_file_and_key(line, cli, write):
    write("trainguard.toml", line)
    ran = cli("check", write("a.sh", GOOD))
    assert ran.status == 2
    assert f"trainguard.toml: {line.split()[0]}" in ran.err


def test_the_time_limit_covers_reading_a_launch(cli, write, monkeypatch):
    monkeypatch.setattr(time_limit, "MAX_SECONDS", -1)
    ran = cli("check", write("a.sh", GOOD))
    assert (ran.status, "a.sh: takes more than the limit" in ran.err) == (2, True)


def test_the_time_limit_covers_judging_and_is_never_clean(write, monkeypatch):
    def use_up_the_time(launch):
        monkeypatch.setattr(time_limit, "MAX_SECONDS", -1)

    report = trainguard.check(write("a.sh", GOOD), on_launch=use_up_the_time)
    assert (report.exit_status(), report.launches) == (2, [])
    assert "time limit" in report.not_checked[0].reason


def test_a_huge_count_builds_no_list_of_ranks(judge):
    script = """accelerate launch --use_fsdp --fsdp_version 1 --fsdp_sharding_strategy HYBRID_SHARD
        --num_machines 29500000000 --num_processes 59000000000 --machine_rank 0
        --main_process_ip h --main_process_port 1 train.py"""
    assert judge(" ".join(script.split()), gpus_per_node=8).not_checked


@pytest.mark.parametrize(
    ("redirection", "status", "said"),
    [
        (">&-", 1, ""),
        (">/dev/full", 2, "trainguard: cannot write the output: No space left on device\n"),
        ("absent.sh >/dev/null 2>&-", 2, ""),
        ("- <&- >/dev/null", 2, "trainguard: standard input cannot be read\n"),
    ],
)
def test_a_closed_or_full_stream_gives_no_traceback(redirection, status, said, write):
    command = f"{sys.executable} -m trainguard check {write('a.sh', BAD)} {redirection}"
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (status, said)
