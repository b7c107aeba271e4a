"""Options, the dry run, and the launchers' variables. Nothing here loads torch."""

import json
import os
import sys

import pytest

from trainguard.cli.main import main
from trainguard.doctor.hostlist import expand_hosts
from trainguard.doctor.job import Job, find_job
from trainguard.model.files import InputError

SRUN = {
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_NTASKS": "16",
    "SLURM_NNODES": "2",
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_JOB_NODELIST": "gpu[09-10]",
}
PLAIN = {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}


@pytest.fixture
def job_in(monkeypatch):
    def find(variables):
        monkeypatch.setattr(os, "environ", {k: v for k, v in variables.items() if v is not None})
        return find_job()

    return find


def test_bare_srun_gives_ranks_and_address(job_in):
    job = job_in(SRUN)
    assert (job.rank, job.local_rank, job.shape, job.master[0]) == (9, 1, [2, 8], "gpu09")
    assert job_in({**SRUN, "SLURM_STEP_ID": "1"}).master != job.master
    assert job_in({**SRUN, "WORLD_SIZE": "128"}) == job
    assert job_in({**SRUN, "WORLD_SIZE": "128", "PMI_RANK": "9", "PMI_SIZE": "16"}) == job
    assert job_in({**SRUN, "MASTER_ADDR": "head", "MASTER_PORT": "5"}).master == ("head", 5)


def test_torchrun_under_srun_has_the_last_word(job_in):
    job = job_in({**SRUN, **PLAIN, "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_USE_AGENT_STORE": "True"})
    assert (job.rank, job.shape, job.serves) == (0, [2, 2], False)
    assert job_in(PLAIN).serves


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"MASTER_ADDR": "head"},
        {**SRUN, "SLURM_PROCID": "0", "SLURM_STEP_ID": None, "ENVIRONMENT": "BATCH"},
        {**SRUN, "SLURM_PROCID": "0", "SLURM_STEP_ID": "4294967290", "WORLD_SIZE": "16"},
    ],
)
def test_a_shell_that_srun_did_not_start_is_alone(job_in, variables):
    assert job_in(variables) == Job()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"RANK": "one"}, "RANK is 'one'"),
        ({"RANK": "4"}, "more than rank 4"),
        ({"RANK": None}, "RANK is not set"),
        ({"WORLD_SIZE": None}, "WORLD_SIZE is not set"),
        ({"WORLD_SIZE": "9" * 12}, "at most"),
        ({"MASTER_ADDR": None}, "MASTER_ADDR is not set"),
        ({"MASTER_PORT": None}, "MASTER_PORT is not set"),
        ({"MASTER_PORT": "70000"}, "from 1 to 65535"),
    ],
)
def test_bad_variables_are_named(job_in, change, cause):
    with pytest.raises(InputError, match=cause):
        job_in({**PLAIN, **change})


def test_host_lists():
    assert expand_hosts("gpu[08-10,3],login") == ["gpu08", "gpu09", "gpu10", "gpu3", "login"]
    assert expand_hosts("r[1-2]n[1-2]-ib") == ["r1n1-ib", "r1n2-ib", "r2n1-ib", "r2n2-ib"]
    for bad in ("gpu[1-", "gpu[a]", "gpu[3-1]", "gpu[1-999999999]", "r[1-9999]n[1-9999]"):
        with pytest.raises(InputError, match="node list"):
            expand_hosts(bad)


def dry_run(capsys, *options):
    assert main(["doctor", "--dry-run", "--nodes=128", "--gpus-per-node=8", *options]) == 0
    return capsys.readouterr().out


def test_the_dry_run_shows_the_tree_and_the_load(capsys, monkeypatch):
    planned = json.loads(dry_run(capsys, "--format=json"))
    tree = planned["tree"]
    assert (tree["ranks"], tree["depth"], planned["load"]["links"]) == (1024, 4, 9)
    assert tree["parents"][0] is None and tree["parents"][128] == 0
    assert "  rank 128 (node 16) merges ranks 129-255\n" in dry_run(capsys)
    monkeypatch.setenv("TRAINGUARD_FANOUT", "0")
    assert json.loads(dry_run(capsys, "--format=json"))["load"]["links"] == 1023
    assert json.loads(dry_run(capsys, "--format=json", "--fanout=2"))["load"]["links"] == 3


@pytest.mark.parametrize(("fanout", "depth", "links"), [(0, 1, 65520), (8, 6, 9)])
def test_a_dry_run_of_a_large_prime_size(fanout, depth, links, capsys):
    shown = dry_run(capsys, "--nodes=65521", "--gpus-per-node=1", f"--fanout={fanout}")
    assert f"depth: {depth}\n" in shown and "rank 0 (node 0) merges ranks 1-65520\n" in shown
    assert shown.split("\n\n")[-2].splitlines()[-1].split()[0] == str(links)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--fanout=1", "--fanout must be"),
        ("--timeout=0", "--timeout must be"),
        ("--timeout=nan", "--timeout must be"),
        ("--nodes=2", "need --dry-run"),
        ("--dry-run", "needs --nodes"),
        ("--dry-run --nodes=0 --gpus-per-node=8", "at least 1"),
        ("--dry-run --nodes=99999999 --gpus-per-node=8", "at most"),
        ("", "doctor needs torch"),
    ],
)
def test_what_cannot_run_is_refused(options, cause, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["doctor", *options.split()]) == 2
    assert cause in capsys.readouterr().err
