"""Rank sets, summaries, the pairing of hosts, and interface names."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainguard.doctor.pairs import partner, round_count
from trainguard.doctor.probes.network import nccl_selects
from trainguard.doctor.protocol.merged_facts import MAX_VALUES, OTHERS, MergedFacts
from trainguard.doctor.protocol.rank_sets import RankSet


def merged(summaries):
    """Each passes over the wire first."""
    total = MergedFacts()
    for each in summaries:
        total.merge(MergedFacts.decode(each.encode()))
    return total


@given(st.sets(st.integers(0, 9000)))
def test_a_rank_set_survives_the_wire(ranks):
    assert list(RankSet.decode(RankSet.of(ranks).encode()).listed()) == sorted(ranks)


def test_regular_rank_sets_are_small():
    assert RankSet.span(0, 8192).encode() == "0-8192"
    assert len(RankSet.of(range(3, 8192, 8)).encode()) < 40


@given(st.lists(st.text(max_size=3), min_size=1, max_size=60), st.integers(0, 60))
def test_merging_loses_no_rank_and_gives_none_a_wrong_value(values, cut):
    own = [MergedFacts.of(rank, {"topic": value}) for rank, value in enumerate(values)]
    topic = merged([merged(own[:cut]), merged(own[cut:])]).values("topic")
    assert len(topic) <= MAX_VALUES + 1
    held = sorted((rank, value) for value, ranks in topic.items() for rank in ranks.listed())
    assert [rank for rank, _ in held] == list(range(len(values)))
    assert all(value in (values[rank], OTHERS) for rank, value in held)


def test_a_summary_stays_small_when_every_rank_differs():
    total = merged(MergedFacts.of(rank, {"topic": "x" * 5000 + str(rank)}) for rank in range(500))
    assert len(total.values("topic")) == MAX_VALUES + 1
    assert len(total.encode()) < 5000


@pytest.mark.parametrize("hosts", [2, 3, 4, 5, 8, 9, 64, 101])
def test_hosts_pair_off_and_up_to_eight_all_meet(hosts):
    met = []
    for turn in range(round_count(hosts, "gloo")):
        chosen = {host: partner(host, hosts, turn) for host in range(hosts)}
        paired = {host: other for host, other in chosen.items() if other is not None}
        assert len(paired) == hosts - hosts % 2
        assert all(paired[other] == host != other for host, other in paired.items())
        met += [(host, other) for host, other in paired.items() if host < other]
    assert len(set(met)) == len(met)
    assert hosts > 8 or set(met) == set(itertools.combinations(range(hosts), 2))


@pytest.mark.parametrize(
    ("setting", "selects"),
    [
        *[
            (each, True)
            for each in ("", "eth", "ib,eth0", "=eth0", "^docker,lo", "^=eth", "eth0:9")
        ],
        *[(each, False) for each in ("ib", "=eth", "^eth,lo", "eth01")],
    ],
)
def test_what_nccl_socket_ifname_selects(setting, selects):
    assert nccl_selects(setting, ["eth0", "lo"]) == selects
