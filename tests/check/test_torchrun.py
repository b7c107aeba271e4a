"""The torchrun reader and the rendezvous rules, held to torch itself."""

import argparse
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainguard
from tests.check import torchrun_oracle
from tests.check.test_rules import PARSER
from tests.support import processes
from trainguard.launchers.devices import parse_devices
from trainguard.launchers.torchrun_flags import LEGACY_FLAGS

pytestmark = pytest.mark.frameworks

# Each job's launchers are forked from one import of torch, and meet on loopback.
FORKS = """
import json, os, sys
from torch.distributed.run import main
children = []
for words in json.loads(sys.argv[1]):
    if not (child := os.fork()):
        try:
            main(words)
        except BaseException:
            os._exit(1)
        os._exit(0)
    children.append(child)
print(json.dumps([os.waitpid(child, 0)[1] == 0 for child in children]))
"""


def test_the_flags_are_those_of_the_real_parser():
    from torch.distributed import launch

    with mock.patch.object(argparse.ArgumentParser, "parse_args", lambda parser, _: parser):
        actions = launch.parse_args([])._actions
    real = {
        n: (a.dest, 1 if a.nargs is None else a.nargs) for a in actions for n in a.option_strings
    }
    assert {name: flag[:2] for name, flag in LEGACY_FLAGS.items()} == real


def test_generated_command_lines():
    tally, disagreements = torchrun_oracle.compare(300)
    assert [each for each in disagreements if each[0] != "missed"] == []
    assert tally["accepted"] > 100
    assert tally["caught"] >= 0.98 * (tally["caught"] + tally["missed"]) > 50


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="newer argparse leaves the script's alone")
def test_an_ambiguous_flag_of_the_script_stops_torchrun_unless_separated():
    assert torchrun_oracle.torchrun_says(False, ["t.py", "--r", "8"], {}) is None
    assert torchrun_oracle.torchrun_says(False, ["--", "t.py", "--r", "8"], {}) is not None


ENTRIES = st.sampled_from(["0", "1", "2", "7", " 3", "-1", "", "a", "1x", "0-3", "GPU-a", "GPU-b"])


@given(entries=st.lists(ENTRIES, max_size=5))
def test_visible_devices_are_read_as_torch_reads_them(entries):
    import torch

    text = ",".join(entries)
    with mock.patch.dict("os.environ", CUDA_VISIBLE_DEVICES=text):
        assert list(parse_devices(text, None).devices) == torch.cuda._parse_visible_devices()


def test_launchers_on_loopback_meet_only_where_check_finds_no_error(write):
    worker = "--no-python true"
    static = "--nnodes 2 --master_addr HOST --master_port PORT --rdzv_conf timeout=4"
    c10d = "--nnodes 2 --rdzv_backend c10d --rdzv_conf join_timeout=4"
    # The rule, the tasks that srun starts on each of how many nodes, and their arguments.
    jobs = [
        (None, 2, 1, f"{static} --node_rank $SLURM_PROCID --rdzv_conf timeout=90"),
        ("node-rank-repeated", 2, 1, f"{static} --node_rank 0"),
        ("node-rank-out-of-range", 2, 1, f"{static} --node_rank $((SLURM_PROCID + 2))"),
        ("nodes-never-start", 1, 1, f"{static} --node_rank $SLURM_PROCID"),
        ("nodes-never-meet", 2, 1, f"{c10d} --standalone"),
        ("nodes-never-meet", 2, 1, f"{c10d} --rdzv_endpoint HOST:0"),
        ("launcher-repeated-on-node", 2, 2, f"{static} --node_rank $SLURM_NODEID"),
    ]
    launchers, owners = [], []
    for index, (rule, nodes, tasks, arguments) in enumerate(jobs):
        line = f"{arguments} {worker}".replace("PORT", str(processes.free_port()))
        header = f"#!/bin/bash\n#SBATCH -N {nodes}\n#SBATCH --ntasks-per-node {tasks}\n"
        script = write("job.sh", f"{header}srun bash -c 'torchrun {line.replace('HOST', 'head')}'")
        assert [each.rule for each in trainguard.check(script).findings] == [rule] * bool(rule)
        for task in range(nodes * tasks):
            env = {"SLURM_PROCID": str(task), "SLURM_NODEID": str(task // tasks)}
            echo = ["/bin/bash", "-c", f"echo {line.replace('HOST', '127.0.0.1')}"]
            launchers.append(subprocess.check_output(echo, env=env, text=True).split())
            owners.append(index)

    # The launcher that has the port keeps it for long enough that the other must clash with it.
    line = f"--master_port {processes.free_port()} --no-python sleep 3"
    script = write("job.sh", f"torchrun {line} &\ntorchrun {line}")
    assert [each.rule for each in trainguard.check(script).findings] == ["rendezvous-port-shared"]
    launchers += [line.split()] * 2
    owners += [len(jobs)] * 2

    env = processes.environment(TRAINGUARD="off", TMPDIR=os.getcwd())
    done = processes.python("-c", FORKS, json.dumps(launchers), env=env, timeout=120)
    ended_well = json.loads(done.stdout.splitlines()[-1])
    failed = {owner for owner, well in zip(owners, ended_well, strict=True) if not well}
    assert failed == {index for index, job in enumerate(jobs) if job[0]} | {len(jobs)}, done.stderr


def test_launches_whose_ranks_never_start(write):
    write("old.py", PARSER)
    write("run.sh", "echo hello world")
    port = processes.free_port()
    apart = f"--nnodes 2 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:{port}"
    apart += " --rdzv_conf join_timeout=4 --rdzv_id"
    # The last of these is what torch.distributed.launch starts.
    lines = ["old.py", "python old.py", "run.sh", "-m absent.py", "old.py --local-rank=0"]
    lines = [f"--standalone {each}" for each in lines] + [f"{apart} {n} old.py" for n in "ab"]
    env = processes.environment(TRAINGUARD="off", TMPDIR=os.getcwd())
    launchers = json.dumps([each.split() for each in lines])
    done = processes.python("-c", FORKS, launchers, env=env, timeout=120)
    assert json.loads(done.stdout.splitlines()[-1]) == [True] + [False] * 6, done.stderr
    assert "unrecognized arguments: --local-rank=0" in done.stderr
