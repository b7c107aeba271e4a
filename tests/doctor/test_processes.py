"""Real processes on loopback, started by plain variables and by Slurm's."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys

import pytest

from tests.doctor.jobs import job, message, named, run_job, side_by_side, stall, the_report
from tests.support.processes import environment, free_port
from tests.support.relay import Relay

pytestmark = pytest.mark.frameworks


def test_a_healthy_job_draws_no_finding():
    results = run_job(job(4, 3, "--fanout", "2", timeout=120))
    report = the_report(results)
    assert named(report) == {}
    assert report["not_checked"] == []
    assert (report["heard"], report["nodes"], report["reported_by"]) == (12, 4, 0)
    assert report["all_reduce"]["correct"] and report["all_reduce"]["ranks"] == 12
    assert report["pairs"]["median_seconds"] > 0
    assert [each.returncode for each in results] == [0] * 12


def a_token_is_neither_sent_nor_printed():
    """Where gloo cannot start, every fact passes through the store, and so through the relay."""
    ranks = job(3, 1, timeout=60)
    with contextlib.closing(Relay(ranks[0]["env"]["MASTER_PORT"])) as relay:
        ranks[1]["faults"] = {"after": ranks[0]["env"]["MASTER_PORT"]}
        ranks[1]["env"] |= {"MASTER_PORT": relay.port, "GLOO_SOCKET_IFNAME": "ib9"}
        ranks[1]["env"] |= {"NCCL_ALGO": "Ring", "HF_TOKEN": "secret", "NCCL_TOKEN": "secret"}
        results = run_job(ranks)
    report, sent = the_report(results), b"".join(relay.chunks)
    assert b"Ring" in sent and b"secret" not in sent
    assert not any("secret" in each.output for each in results)
    assert named(report) == {"rank-unreachable": [1], "ranks-differ": [1]}
    assert message(report, "ranks-differ").startswith(
        "Values differ for rank 1 on node-1: NCCL_ALGO is Ring; the other 2 have unset."
    )
    assert "Unable to find address for: ib9" in message(report, "rank-unreachable")
    assert "all-reduce-failed" in [each["rule"] for each in report["not_checked"]]


def the_subtree_of_a_missing_inner_rank_is_heard():
    ranks = job(3, 2, "--fanout", "2", timeout=16)
    ranks[5]["env"]["NCCL_PROTO"] = "LL"
    results = run_job(ranks[:2] + ranks[3:])
    report = the_report(results)
    assert named(report) == {"rank-missing": [2], "ranks-differ": [5]}
    assert report["all_reduce"]["correct"] and report["all_reduce"]["ranks"] == 5
    assert {each.returncode for each in results} == {1}


def the_subtrees_of_a_killed_and_a_frozen_rank_are_heard():
    ranks = job(3, 2, "--fanout", "2", timeout=32)
    ranks[2]["faults"] = {"at": "survey", "signal": "SIGKILL"}
    ranks[4]["faults"] = {"at": "survey", "signal": "SIGSTOP"}
    ranks[5]["env"]["NCCL_PROTO"] = "LL"
    report = the_report(run_job(ranks))
    assert named(report) == {"rank-dead": [2, 4], "ranks-differ": [5]}
    assert message(report, "rank-dead").endswith(
        "ranks 2, 4 on node-1, node-2 arrived, then stopped answering during the survey step."
    )


test_inner_ranks = side_by_side(
    a_token_is_neither_sent_nor_printed,
    the_subtree_of_a_missing_inner_rank_is_heard,
    the_subtrees_of_a_killed_and_a_frozen_rank_are_heard,
)


def a_rank_that_stalls_as_links_open_is_not_accused():
    ranks = job(3, 1, timeout=64)
    ranks[1]["faults"] = stall("survey", 9)  # a merge gets 8 s, and the roll call 4 more
    results = run_job(ranks)
    assert named(the_report(results)) == {}
    assert [each.returncode for each in results] == [0] * 3


def a_rank_that_stalls_as_pairs_are_timed_is_not_accused():
    ranks = job(3, 1, timeout=48)
    ranks[1]["faults"] = stall("pairs", 9)  # each of the three rounds gets 4 s
    assert named(the_report(run_job(ranks))) == {}


def a_slow_starter_is_not_accused_when_the_launcher_ends_the_job():
    ranks = job(2, 2, timeout=120)
    ranks[0]["faults"] = {"at": "call", "signal": "SIGTERM"}
    ranks[3]["faults"] = {"late": 6}
    assert named(the_report(run_job([ranks[0], *ranks[2:]]))) == {"rank-missing": [1]}


def another_rank_reports_if_rank_0_is_too_late():
    """As under torchrun, the store is not rank 0's."""
    from torch.distributed import TCPStore

    store, ranks = TCPStore("127.0.0.1", 0, is_master=True), job(3, 1, timeout=4)
    for rank in ranks:
        rank["env"] |= {"MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
    report = the_report(run_job(ranks[1:]))
    assert named(report) == {"rank-missing": [0]}
    assert report["all_reduce"]["correct"] and report["heard"] == 2
    (late,) = run_job(ranks[:1])
    assert (late.returncode, late.stdout) == (1, "") and "it was not tested" in late.stderr


def the_store_goes_with_rank_0(signal="SIGKILL"):
    ranks = job(2, 1, timeout=16)
    ranks[0]["faults"] = {"at": "survey", "signal": signal}
    result = run_job(ranks)[1]
    assert (result.returncode, result.stdout) == (1, "")
    assert "rank 1 on node-1 lost the master at 127.0.0.1:" in result.stderr


def the_store_freezes_with_rank_0():
    the_store_goes_with_rank_0("SIGSTOP")


test_delays = side_by_side(
    a_rank_that_stalls_as_links_open_is_not_accused,
    a_rank_that_stalls_as_pairs_are_timed_is_not_accused,
    a_slow_starter_is_not_accused_when_the_launcher_ends_the_job,
    another_rank_reports_if_rank_0_is_too_late,
    the_store_goes_with_rank_0,
    the_store_freezes_with_rank_0,
)


def a_cancelled_job_accuses_nobody_and_does_not_pass():
    ranks = job(2, 2, timeout=120)
    for rank in ranks:
        rank["faults"] = {"at": "survey", "command": ["sh", "-c", "kill -TERM $PPID; sleep 1"]}
    results = run_job(ranks)
    report = the_report(results)
    assert named(report) == {} and report["not_checked"]
    assert [each.returncode for each in results] == [143] * 4


def a_rank_with_no_master_says_what_it_tried():
    rank = job(2, 1, timeout=1)[1]
    (result,) = run_job([rank])
    report = json.loads(result.stderr)
    assert (result.returncode, named(report)) == (1, {"master-unreachable": [1]})
    assert message(report, "master-unreachable").endswith(
        f"rank 1 on node-1 cannot reach the master at 127.0.0.1:{rank['env']['MASTER_PORT']} "
        "from 127.0.0.1 on interface lo: Connection refused."
    )


def a_port_that_is_taken():
    rank = job(2, 1)[0]
    with socket.create_server(("127.0.0.1", rank["env"]["MASTER_PORT"])):
        report = the_report(run_job([rank]))
    assert "address already in use" in message(report, "master-unreachable").lower()


def two_nodes_with_one_rank():
    ranks = job(3, 1, timeout=16)
    ranks[2]["env"]["RANK"] = 1
    ranks[2]["faults"] = {"late": 3}
    results = run_job(ranks)
    report = the_report(results)
    assert named(report) == {"rank-conflict": [1], "rank-missing": [2]}
    assert "rank 1 is claimed on node-1 and again on node-2" in message(report, "rank-conflict")
    # On a busy host, the run and its store may end before this process reads the last step.
    assert re.search("so it was not tested|lost the master", results[2].stderr)


def bare_srun_names_the_host_that_never_came():
    ranks, port = job(3, 2, timeout=16)[:4], free_port()
    for rank, each in enumerate(ranks):
        each["host"] = ["localhost", "gpu07"][rank // 2]
        each["env"] = {
            "SLURM_PROCID": rank,
            "SLURM_LOCALID": rank % 2,
            "SLURM_NODEID": rank // 2,
            "SLURM_NTASKS": 6,
            "SLURM_NNODES": 3,
            "SLURM_STEP_ID": 0,
            "SLURM_STEP_NODELIST": "localhost,gpu[07-08]",
            "MASTER_PORT": port,
        }
    report = the_report(run_job(ranks))
    assert named(report) == {"rank-missing": [4, 5]}
    assert message(report, "rank-missing").endswith("(4 of 6 did). No rank came from gpu08.")


test_starts = side_by_side(
    a_cancelled_job_accuses_nobody_and_does_not_pass,
    a_rank_with_no_master_says_what_it_tried,
    a_port_that_is_taken,
    two_nodes_with_one_rank,
    bare_srun_names_the_host_that_never_came,
)


def test_alone_it_tries_the_real_guards_and_shows_progress_on_a_terminal():
    reader, terminal = os.openpty()
    with open(reader, "rb", buffering=0) as screen, open(terminal, "wb") as stderr:
        done = subprocess.run(
            [sys.executable, "-m", "trainguard", "doctor"],
            env=environment(TRAINGUARD_DISABLE="deepspeed,megatron"),
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )
        shown = screen.read(4096)
    assert b"all-reduce: 1 rank" in shown and shown.endswith(b"\r\x1b[K")
    assert done.stdout.startswith("ranks ") and "\x1b" not in done.stdout
    assert done.returncode == 0 and "sum correct" in done.stdout
    assert re.search(r"^guards +attached: [1-9]", done.stdout, re.MULTILINE)
