"""Hosts in network namespaces of their own, joined by a bridge that reaches nothing else."""

import contextlib
import json
import secrets
import subprocess

import pytest

from tests.doctor.jobs import job, message, named, run_job, side_by_side, the_report

pytestmark = pytest.mark.frameworks


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, capture_output=True)


@contextlib.contextmanager
def three_hosts():
    """Three hosts, 10.77.0.1 to 10.77.0.3 on eth0."""
    switch = f"trainguard-{secrets.token_hex(4)}"
    names = [f"{switch}-{index}" for index in range(3)]
    try:
        try:
            ip(f"netns add {switch}")
            ip(f"-n {switch} link add name br0 up type bridge")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces are not available")
        for index, name in enumerate(names):
            ip(f"netns add {name}")
            ip(f"-n {switch} link add name port{index} type veth peer name eth0 netns {name}")
            ip(f"-n {switch} link set port{index} master br0 up")
            ip(f"-n {name} addr add 10.77.0.{index + 1}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in (switch, *names):
            with contextlib.suppress(OSError, subprocess.CalledProcessError):
                ip(f"netns del {name}")


def job_on(hosts, per_node=1, timeout=24):
    ranks = job(3, per_node, "--fanout", "2", timeout=timeout, master="10.77.0.1")
    for index, rank in enumerate(ranks):
        rank["namespace"] = hosts[index // per_node]
        rank["env"]["GLOO_SOCKET_IFNAME"] = "eth0"
    return ranks


def cut(host, address):
    """Packets go to a hardware address that nobody has, so they vanish without an error."""
    ip(f"-n {host} neigh add {address} lladdr 02:00:00:00:00:99 dev eth0")


def a_link_cut_between_two_hosts_names_both_ends():
    with three_hosts() as hosts:
        cut(hosts[1], "10.77.0.3")
        report = the_report(run_job(job_on(hosts)))
    assert named(report) == {"rank-unreachable": [1, 2]}
    assert message(report, "rank-unreachable") == (
        "No gloo link works between rank 1 on node-1 (10.77.0.2 on eth0) "
        "and rank 2 on node-2 (10.77.0.3 on eth0)."
    )


def a_host_that_never_reaches_the_master():
    with three_hosts() as hosts:
        cut(hosts[2], "10.77.0.1")
        results = run_job(job_on(hosts, timeout=20))
    assert named(the_report(results)) == {"rank-missing": [2]}
    text = message(json.loads(results[2].stderr), "master-unreachable")
    assert "rank 2 on node-2 cannot reach the master at 10.77.0.1:" in text
    assert text.endswith("from 10.77.0.3 on interface eth0: timed out.")


def a_cable_pulled_during_the_run():
    with three_hosts() as hosts:
        ranks = job_on(hosts)
        ranks[1]["faults"] = {"at": "survey", "command": ["ip", "link", "set", "eth0", "down"]}
        results = run_job(ranks)
    assert named(the_report(results)) == {"rank-dead": [1]}
    assert "rank 1 on node-1 lost the master" in results[1].stderr
    assert [each.returncode for each in results] == [1] * 3


def a_killed_rank():
    with three_hosts() as hosts:
        ranks = job_on(hosts)
        ranks[1]["faults"] = {"at": "pairs", "signal": "SIGKILL"}
        assert named(the_report(run_job(ranks))) == {"rank-dead": [1]}


def a_host_on_the_wrong_interface():
    with three_hosts() as hosts:
        # gloo has the higher address dial the lower, so the others try this one.
        ip(f"-n {hosts[1]} link add name docker0 up type bridge")
        ip(f"-n {hosts[1]} addr add 10.1.0.1/24 dev docker0")
        ranks = job_on(hosts)
        ranks[1]["env"]["GLOO_SOCKET_IFNAME"] = "docker0"
        ranks[2]["env"]["NCCL_ALGO"] = "Ring"
        report = the_report(run_job(ranks))
    assert named(report) == {"rank-unreachable": [1], "ranks-differ": [2]}
    assert "on node-1 (10.1.0.1 on docker0)" in message(report, "rank-unreachable")


test_broken_networks = side_by_side(
    a_link_cut_between_two_hosts_names_both_ends,
    a_host_that_never_reaches_the_master,
    a_cable_pulled_during_the_run,
    a_killed_rank,
    a_host_on_the_wrong_interface,
)


def healthy_hosts():
    with three_hosts() as hosts:
        report = the_report(run_job(job_on(hosts, per_node=2, timeout=120)))
    assert (named(report), report["not_checked"], report["nodes"]) == ({}, [], 3)


def a_host_on_loopback_works_only_by_luck():
    with three_hosts() as hosts:
        ranks = job_on(hosts, timeout=120)
        ranks[1]["env"]["GLOO_SOCKET_IFNAME"] = "lo"
        report = the_report(run_job(ranks))
    assert named(report) == {"interface-wrong": [1]}
    assert report["all_reduce"]["correct"]


def a_throttled_host_is_singled_out():
    with three_hosts() as hosts:
        limit = f"tc -n {hosts[1]} qdisc add dev eth0 root tbf rate 10mbit burst 16k latency 100ms"
        if subprocess.run(limit, shell=True, capture_output=True).returncode:
            pytest.skip("traffic shaping is not available")
        ranks = job_on(hosts, per_node=2, timeout=120)
        assert named(the_report(run_job(ranks))) == {"slow-host": [2, 3]}


test_working_networks = side_by_side(
    healthy_hosts, a_host_on_loopback_works_only_by_luck, a_throttled_host_is_singled_out
)
