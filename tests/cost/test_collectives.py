import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import nccl_fit
from benchmarks.collectives import CUTS, flat_ring
from tests.cost.cases import run_json
from trainguard.cli.main import main
from trainguard.cost.collectives import estimate as collectives
from trainguard.cost.collectives.algorithms import Constants
from trainguard.cost.collectives.estimate import COLLECTIVES, bus_bytes, collective_time
from trainguard.cost.collectives.network import FABRICS, Network
from trainguard.cost.units import parse_bytes
from trainguard.hardware import find_gpu
from trainguard.hardware.catalogue import entries

ROWS = nccl_fit.healthy_rows()
TWO_NODES = "--gpu h100 --nodes 2 --gpus-per-node 8"


def estimate(words):
    return run_json("estimate", *words.split())


def test_the_published_bandwidths_follow_from_their_times():
    for row in ROWS:
        derived = bus_bytes(row.collective, row.bytes, row.network.ranks) / row.seconds / 1e9
        assert derived == pytest.approx(row.bus_gbs, rel=0.003, abs=0.01), row.run


def test_the_shipped_constants_are_the_fit():
    assert Constants() == pytest.approx(nccl_fit.fit(ROWS), rel=0.02)


def test_accuracy_and_ranges_with_each_site_held_out():
    unseen = nccl_fit.held_out(ROWS)

    def errors(cut, times):
        pairs = [pair for pair in zip(ROWS, times, strict=True) if CUTS[cut](pair[0])]
        return nccl_fit.errors(*zip(*pairs, strict=True))

    assert errors("all-reduce", unseen)[0] < 12
    assert errors("from 128 MiB", unseen)[1] < 27
    ring = [flat_ring(row, all_nics=True) for row in ROWS]
    assert all((errors(cut, unseen) < errors(cut, ring)).all() for cut in CUTS)
    for large, shipped in ((False, collectives.SPREAD_SMALL), (True, collectives.SPREAD_LARGE)):
        assert nccl_fit.spread(ROWS, unseen, large) == pytest.approx(shipped, rel=0.04)


def test_the_stated_reach_is_that_of_the_data():
    def reach(kind, collective):
        networks = (row.network for row in ROWS if row.collective == collective)
        return max((n.domains for n in networks if FABRICS.get(n.fabric) == kind), default=1)

    stated = collectives.MEASURED_DOMAINS
    assert {kind: tuple(reach(kind, c) for c in COLLECTIVES) for kind in stated} == stated
    assert {row.network.gpu.family for row in ROWS} == collectives.MEASURED_FAMILIES
    assert (min(r.bytes for r in ROWS), max(r.bytes for r in ROWS)) == collectives.MEASURED_BYTES


def test_the_command_takes_every_published_run():
    first = {row.run: row for row in ROWS}
    with open(nccl_fit.DATA / "nccl_runs.csv") as file:
        runs = [run for run in csv.DictReader(file) if run["run"] in first]
    for run in runs:
        row = first[run["run"]]
        keys = "gpu", "nodes", "gpus_per_node", "nic_gbps", "nics_per_node", "fabric"
        options = (f"--{key.replace('_', '-')}={run[key]}" for key in keys)
        record = run_json("estimate", row.collective, "--bytes", row.bytes, *options)
        assert record["seconds"] == pytest.approx(nccl_fit.predict(row, Constants()))


def test_three_phases_each_on_its_own_traffic_and_overlapped():
    record = estimate(f"all_reduce --bytes 32GB {TWO_NODES}")
    scatter, across, gather = record["phases"]
    assert record["seconds"] == pytest.approx(0.128, rel=0.05)
    assert across["bytes"] == 32e9 / 8
    assert 32e9 * 7 / 8 <= gather["bytes"] == scatter["bytes"] <= 32e9
    assert record["seconds"] < 0.7 * sum(phase["seconds"] for phase in record["phases"])
    assert record["range_seconds"][0] < record["seconds"] < record["range_seconds"][1]


def test_the_limiting_link():
    slow = "--nics-per-node 1 --nic-gbps 100"
    assert estimate(f"all_reduce --bytes 1GiB {TWO_NODES} {slow}")["limiting_link"] == "network"
    assert estimate(f"all_reduce --bytes 1KiB {TWO_NODES}")["limiting_link"] == "latency"


def test_a_rack_shares_nvlink_unless_told_otherwise():
    def links(options):
        record = estimate(f"alltoall --bytes 1GiB --gpu gb200 --gpus-per-node 4 {options}")
        return {phase["link"] for phase in record["phases"]}

    assert links("--nodes 18") == {"NVLink"}
    assert links("--nodes 19") == links("--nodes 18 --rack-nodes 1") == {"NVLink", "network"}


def test_extrapolation_is_said(capsys):
    assert not estimate(f"all_gather --bytes 1GiB {TWO_NODES}")["extrapolations"]
    assert main(f"estimate all_gather --bytes 1GiB {TWO_NODES} --nodes 64".split()) == 0
    assert "Extrapolated: no published all_gather spans more than 10" in capsys.readouterr().out
    for options in ("--gpus-per-node 64", "--fabric tcp", "--gpu v100", "--gpu a100-oam"):
        assert estimate(f"all_reduce --bytes 1GiB {TWO_NODES} {options}")["extrapolations"]


@given(
    st.sampled_from(COLLECTIVES),
    st.sampled_from([entry.gpu for entry in entries()]),
    st.integers(1, 2000),
    st.integers(1, 8),
    st.sampled_from(sorted(FABRICS)),
    st.integers(1, 2**40),
)
def test_more_bytes_or_slower_nics_never_take_less_time(collective, gpu, nodes, gpus, fabric, size):
    network = Network.usual(gpu, nodes, gpus)._replace(fabric=fabric)
    seconds = collective_time(collective, size, network).seconds
    assert (seconds > 0) == (network.ranks > 1)
    assert collective_time(collective, 2 * size, network).seconds >= seconds
    assert collective_time(collective, size, network._replace(nic_gbps=25)).seconds >= seconds


def test_a_lone_gpu_cannot_use_more_nics_than_its_slot_carries():
    network = Network.usual(find_gpu("h100"), 2, 1)._replace(nics_per_node=8)
    assert collective_time("all_reduce", 2**33, network).bus_bandwidth < 64e9


def test_gb_and_gib_are_never_mixed():
    sizes = [parse_bytes(text) for text in ("32GB", "32 GiB", "1.5mib", "1e9", "7")]
    assert sizes == [32 * 10**9, 32 * 2**30, 3 * 2**19, 10**9, 7]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("all_reduce --bytes 1GB --nodes 0", "use at least 1"),
        ("all_reduce --bytes 1GB --gpus-per-node -1", "use at least 1"),
        ("all_reduce --bytes 1GB --nic-gbps 0", "use at least 1"),
        ("all_reduce --bytes 1GB --nodes 1 --nic-gbps -4", "use at least 1"),
        ("broadcast --bytes 1GB", "only memory, time, all_reduce"),
        ("all_reduce --bytes 1GB --nic-gbps nan", "is impossible"),
        ("all_reduce --bytes 1GB --gpu h1000", "did you mean 'H100'"),
        ("all_reduce --bytes 1GB --fabric rocee", "did you mean 'roce'"),
        ("all_reduce --bytes 1GB --fabric nvlink", "--fabric ib"),
        ("all_reduce --bytes 8G", "nccl-tests means 8GiB"),
        ("all_reduce --bytes 8Gb", "did you mean '8GB'"),
        ("all_reduce --bytes 8GiBB", "did you mean 'GiB'"),
        ("all_reduce --bytes 0", "not between"),
        ("all_reduce --bytes 1e999", "not between"),
        ("all_reduce --bytes lots", "is not a size"),
        ("allreduce --bytes 1GB", "did you mean 'all_reduce'"),
    ],
)
def test_impossible_input_names_the_nearest_choice(words, message, capsys):
    what, *options = words.split()
    assert main(["estimate", what, *TWO_NODES.split(), *options]) == 2
    assert message in capsys.readouterr().err
