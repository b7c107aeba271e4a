"""The store protocol, with simulated ranks on one real store that outlives their attempts."""

import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainguard.runtime.ranks.comparison import Tally
from trainguard.runtime.ranks.membership import Roster, Seat

pytestmark = pytest.mark.frameworks

WORLD = 4


@pytest.fixture(scope="module")
def dist():
    return pytest.importorskip("torch.distributed")


def arrive(store, rank, attempt, reports, facts=None):
    roster = Roster(store, "tg", rank, WORLD, Seat("", attempt, [rank // 2, "host"]))
    return roster, count_in(roster, reports, facts)


def count_in(roster, reports, facts=None):
    def report(variants, _hosts):
        reports.append(sorted((sorted(each.ranks), each.facts) for each in variants))

    return Tally(roster, "n", facts or {}, report, hosted=False, seals=True)


def some_ranks():
    return st.lists(st.integers(0, WORLD - 1), unique=True)


@settings(max_examples=40)
@given(earlier=st.lists(some_ranks(), max_size=3), order=st.permutations(range(WORLD)))
def test_no_verdict_rests_on_an_earlier_attempt(dist, earlier, order):
    store = dist.HashStore()
    for attempt, ranks in enumerate(earlier, 1):
        for _, tally in [arrive(store, rank, attempt, []) for rank in ranks]:
            tally.close()

    rosters, tallies = [], []
    for rank in order:
        # Until the last rank has arrived, nobody may be told that all have.
        assert not any(store.check([roster.key("s")]) for roster in rosters)
        roster, tally = arrive(store, rank, 99, [])
        rosters.append(roster)
        tallies.append(tally)
    tallies += [count_in(roster, []) for roster in rosters if roster.follow_epoch()]
    for tally in tallies:
        tally.close()

    verdicts = {roster.verdict("topic", give_up=True)[1] for roster in rosters}
    assert len(verdicts) == 1
    nodes = verdicts.pop()
    assert nodes == (((0, 1), (99, 99)), ((2, 3), (99, 99))) or (nodes is None and earlier)


def test_a_rank_that_filled_a_stale_seat_catches_up(dist):
    store = dist.HashStore()
    for _, tally in [arrive(store, rank, 1, []) for rank in (0, 1, 2)]:
        tally.close()
    arrived = [arrive(store, rank, 2, []) for rank in (3, 0, 1, 2)]
    assert arrived[0][0].follow_epoch()
    count_in(arrived[0][0], [])
    for _, tally in arrived:
        tally.close()
    assert arrived[1][0].verdict("topic", give_up=True)[1] == (((0, 1), (2, 2)), ((2, 3), (2, 2)))


def test_a_deadline_cannot_split_the_ranks(dist):
    store = dist.HashStore()
    early = [arrive(store, rank, 1, []) for rank in range(3)]
    assert early[1][0].verdict("topic", give_up=True) == (True, None)
    late, _ = arrive(store, 3, 1, [])
    early[0][1].close()
    assert late.verdict("topic", give_up=False) == (True, None)
    assert late.verdict("later topic", give_up=False)[1] is not None


@settings(max_examples=12)
@given(
    values=st.lists(st.sampled_from("aab"), min_size=WORLD, max_size=WORLD),
    order=st.permutations(range(WORLD)),
)
def test_every_rank_is_listed_under_its_own_facts(dist, values, order):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    store, reports = dist.PrefixStore("job", server), []
    for _, tally in [arrive(store, rank, 1, reports, {"x": values[rank]}) for rank in order]:
        tally.close()
    expected = sorted(
        ([rank for rank in range(WORLD) if values[rank] == value], {"x": value})
        for value in set(values)
    )
    assert reports == ([expected] if len(expected) > 1 else [])
    assert "trainguard" not in [thread.name for thread in threading.enumerate()]
