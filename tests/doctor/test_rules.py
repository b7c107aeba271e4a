"""Each rule on a simulated cluster, beside the near miss that must stay silent."""

import json
from collections import Counter

import pytest

from tests.doctor.jobs import message, named
from tests.doctor.simulation import Cluster
from trainguard.cli.doctor_report import render
from trainguard.doctor.probes import guard_status
from trainguard.doctor.protocol.merged_facts import MergedFacts
from trainguard.runtime import session

GPU = {"=GPU": "NVIDIA H100 80GB HBM3", "backend": "nccl"}


def cluster(facts=None, odd=None, shape=(4, 2), **faults):
    """Every rank has `facts`, and rank 5 has `odd` too."""
    made = Cluster(*shape)
    made.survey = lambda rank: {**(facts or {}), **((odd or {}) if rank == 5 else {})}
    made.bytes_per_second = lambda ends: 2e11 if facts else 1e9
    vars(made).update(faults)
    return made


def report(*arguments, **options):
    return json.loads(render(cluster(*arguments, **options).run(), "json", False)[0])


def severities(found):
    return {each["rule"]: each["severity"] for each in found["findings"]}


def test_healthy_gpus_show_the_bandwidth_beside_the_estimate():
    text, status = render(cluster(GPU).run(), "text", False)
    assert status == 0 and text.endswith("Found no faults in 8 ranks.\n")
    assert "nccl, 256 MiB, sum correct, 1.3 ms, 350 GB/s (estimate " in text


def test_bandwidth_far_below_the_estimate():
    assert severities(report(GPU, bytes_per_second=lambda ends: 1e9)) == {"bandwidth-low": "note"}


def test_a_network_with_a_quarter_of_the_estimate_may_be_healthy():
    timed = report(GPU)["all_reduce"]
    quarter = 2e11 * timed["estimated_bus_bandwidth"] / timed["bus_bandwidth"] / 4
    assert report(GPU, bytes_per_second=lambda ends: quarter)["findings"] == []


@pytest.mark.parametrize(("facts", "severity"), [(GPU, "warning"), (None, "error")])
def test_a_gloo_failure_is_only_a_warning_where_nccl_works(facts, severity):
    found = report(facts, {"=torch": "2.9"}, connects=lambda backend, *_: backend == "nccl")
    assert severities(found)["rank-unreachable"] == severity
    assert named(found)["ranks-differ"] == [5]


def test_hosts_whose_names_resolve_to_loopback_are_told_so():
    fixes = [
        report(facts, connects=lambda *_: False)["findings"][0]["fix"]
        for facts in ({"gloo loopback": "127.0.1.1"}, None)
    ]
    assert ["loopback" in fix for fix in fixes] == [True, False]


def test_a_host_that_nccl_cannot_reach():
    found = report(GPU, connects=lambda backend, *ends: backend == "gloo" or 4 not in ends)
    assert named(found) == {"rank-unreachable": [4, 5]}
    assert severities(found) == {"rank-unreachable": "error"}


def test_a_link_that_fails_once_blames_no_host():
    tries = Counter()

    def connects(backend, *ends):
        tries[ends] += 1
        return ends not in ((0, 2), (4, 6)) or tries[ends] > 2  # each end asks once a try

    found = report(connects=connects)
    assert named(found) == {} and found["all_reduce"]["correct"]
    assert tries[0, 2] > 2 and tries[4, 6] > 2


def test_a_node_that_sees_no_gpu_is_an_error_unless_its_role_differs():
    made = cluster(GPU)
    made.survey = lambda rank: {"=GPU": "none"} if rank > 5 else GPU
    found = json.loads(render(made.run(), "json", False)[0])
    assert (named(found), severities(found)["gpu-unusable"]) == ({"gpu-unusable": [6, 7]}, "error")
    made = cluster(GPU)
    made.survey = lambda r: {"=GPU": "none", "=role": "a"} if r > 5 else GPU | {"=role": "b"}
    assert render(made.run(), "text", False)[0].endswith("Found no faults in 8 ranks.\n")


def test_strict_fails_on_a_warning():
    outcome = cluster(GPU, {"=torch": "2.9"}).run()
    assert [render(outcome, "text", False, strict)[1] for strict in (False, True)] == [0, 1]


def test_the_rank_that_raised_is_named_with_nccls_own_words():
    def sum_is_correct(rank):
        advice = "NCCL error in: x.cpp:94, invalid usage\nncclInvalidUsage: " + "advice " * 40
        raise RuntimeError(f"{advice}\nLast error:\nDuplicate GPU") if rank == 3 else TimeoutError

    text = message(report(GPU, sum_is_correct=sum_is_correct), "all-reduce-failed")
    assert text.endswith(": Duplicate GPU (raised by rank 3 on node-1).")


def test_a_wrong_sum():
    found = report(GPU, sum_is_correct=lambda rank: rank != 3)
    assert message(found, "all-reduce-failed").endswith("a wrong sum for rank 3 on node-1.")


def test_an_all_reduce_that_raises():
    def sum_is_correct(rank):
        raise RuntimeError("[/src/pair.cc:12] unhandled system error.\nException raised from x")

    text = message(report(GPU, sum_is_correct=sum_is_correct), "all-reduce-failed")
    assert text.startswith("The nccl all-reduce failed for ranks 0-7 on node-0, ")
    assert text.endswith(": unhandled system error.")


@pytest.mark.parametrize(
    ("facts", "usual", "slowed", "fires"),
    [
        (GPU, 2e11, 2e10, True),
        (GPU, 2e11, 1.5e11, False),
        (None, 1e9, 1e8, True),
        (None, 1e9, 3e8, False),
        (None, 1e10, 1e9, False),  # ten times as long, but by under 4 ms
    ],
)
def test_a_slow_host(facts, usual, slowed, fires):
    found = report(facts, bytes_per_second=lambda ends: slowed if 4 in ends else usual)
    assert named(found) == ({"slow-host": [4, 5]} if fires else {})


@pytest.mark.parametrize("model", ["NVIDIA GB200", "NVIDIA Graphics Device"])
def test_a_host_in_another_rack_is_not_called_slow(model):
    speed = lambda ends: 2e10 if 4 in ends or not ends else 5e11  # noqa: E731
    found = report(GPU | {"=GPU": model}, bytes_per_second=speed)
    assert found["findings"] == []
    assert any("node-2" in each["reason"] for each in found["not_checked"])


def test_one_slow_pair_or_one_slow_pass_blames_no_host():
    assert named(report(bytes_per_second=lambda ends: 1e7 if ends == (2, 4) else 1e9)) == {}
    busy = cluster()
    first_pass = lambda: "trainguard-doctor/step/5" not in busy.keys  # noqa: E731
    busy.bytes_per_second = lambda ends: 1e7 if 4 in ends and first_pass() else 1e9
    assert busy.run().pair_times.slow == {}
    assert b'"slow"' in busy.keys["trainguard-doctor/step/5"]


def test_a_second_pass_that_is_slow_for_all_blames_no_host():
    busy = cluster()
    first_pass = lambda: "trainguard-doctor/step/5" not in busy.keys  # noqa: E731
    busy.bytes_per_second = lambda ends: 1e9 if 4 not in ends and first_pass() else 1e7
    assert busy.run().pair_times.slow == {}


@pytest.mark.parametrize(
    ("facts", "odd", "expected"),
    [
        (GPU, {"shared memory": "64"}, {"shared-memory-small": "warning"}),
        (None, {"shared memory": "64"}, {"shared-memory-small": "note"}),
        (GPU, {"shared memory": "1024"}, {}),
        (GPU, {"locked memory": "8", "RDMA ports": "8 of 8"}, {"locked-memory-low": "warning"}),
        (GPU, {"locked memory": "unlimited", "RDMA ports": "8 of 8"}, {}),
        (GPU, {"locked memory": "8"}, {}),
        (GPU, {"locked memory": "8", "RDMA ports": "0 of 2"}, {}),
        (None, {"locked memory": "8", "RDMA ports": "8 of 8"}, {}),
        (None, {"gpu failure": "the driver is too old"}, {"gpu-unusable": "error"}),
        (GPU, {"nccl mismatch": "ib9 selects none"}, {"interface-wrong": "error"}),
        (None, {"nccl mismatch": "ib9 selects none"}, {"interface-wrong": "warning"}),
        ({"gloo loopback": "127.0.0.1"}, {}, {}),
        (GPU, {"=deepspeed": "0.20.4"}, {"ranks-differ": "warning"}),
        (GPU, {"interfaces": "ens5", "driver": "580.1"}, {}),
    ],
)
def test_the_faults_of_one_host(facts, odd, expected):
    found = report(facts, odd)
    assert severities(found) == expected
    assert all(each["ranks"] == [5] and "node-2" in each["message"] for each in found["findings"])


@pytest.mark.parametrize(("state", "fires"), [("failed: no x", True), ("stands down: old", False)])
def test_a_guard_that_does_not_attach(state, fires):
    outcome = cluster().run()
    outcome.guards = MergedFacts.of(0, {"guard batch": state})
    found = json.loads(render(outcome, "json", False)[0])
    assert named(found) == ({"guard-not-attached": [0]} if fires else {})


def test_a_node_that_was_too_slow_to_try_its_guards_is_not_checked():
    outcome = cluster().run()
    outcome.guards.merge(MergedFacts.of(2, {guard_status.LATE: ""}))
    (late,) = json.loads(render(outcome, "json", False)[0])["not_checked"]
    assert late["reason"] == "rank 2 did not import the frameworks in time"


def test_a_rule_can_be_switched_off(monkeypatch):
    monkeypatch.setattr(session.current().config, "disabled", frozenset({"gpu-unusable"}))
    assert report(None, {"gpu failure": "busy"})["findings"] == []


def test_a_value_cannot_drive_the_terminal():
    text, _ = render(
        cluster({"=NCCL_ALGO": "Ring"}, {"=NCCL_ALGO": "\x1b[2J"}).run(), "text", False
    )
    assert "\\x1b[2J" in text and "\x1b" not in text


def test_the_busiest_rank_does_not_grow_with_the_job():
    small, large = (cluster(GPU, {"=GPU": "other"}, shape=(nodes, 4)) for nodes in (16, 64))
    small.fanout = large.fanout = 4
    small.run()
    large.run()
    assert max(large.links.values()) == max(small.links.values()) == 5
    assert max(large.bytes.values()) < 1.25 * max(small.bytes.values())
