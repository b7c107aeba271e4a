"""The protocol between simulated ranks, on one real store that outlives their attempts."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainguard.runtime import rank_info
from trainguard.runtime.ranks import exchange

pytestmark = pytest.mark.frameworks

WORLD = 4
orders = st.permutations(range(WORLD))


class Group:
    pass


@pytest.fixture(scope="module")
def new_store():
    with mock.patch.object(exchange, "SHORT_WAIT_SECONDS", 0):
        yield pytest.importorskip("torch.distributed").HashStore


def join(store, rank, attempt=1):
    """The number of the attempt stands in for the rank's count of GPUs."""
    dist = SimpleNamespace(
        get_rank=lambda: rank,
        get_world_size=lambda: WORLD,
        group=SimpleNamespace(WORLD=Group()),
        distributed_c10d=SimpleNamespace(_get_default_store=lambda: store),
    )
    real, sys.modules["torch.distributed"] = sys.modules["torch.distributed"], dist
    try:
        with describing(attempt):
            return exchange.Exchange(all_joined=True)
    finally:
        sys.modules["torch.distributed"] = real


def describing(attempt):
    return mock.patch.multiple(
        rank_info, visible_devices=lambda: attempt, node_marks=lambda rank: [rank // 2, "host"]
    )


def nodes(rank, topic="topic", attempt=1):
    with describing(attempt):
        found = rank.agree_on_nodes(topic, in_doubt=False)
    return found and found["nodes"]


@settings(max_examples=60)
@given(
    earlier=st.lists(st.lists(st.integers(0, WORLD - 1), unique=True), max_size=3),
    joining=orders,
    asking=orders,
)
def test_all_ranks_get_one_answer_and_it_is_not_from_an_earlier_attempt(
    new_store, earlier, joining, asking
):
    store = new_store()
    for attempt, ranks in enumerate(earlier, 1):
        for rank in ranks:
            join(store, rank, attempt)
    ranks = {rank: join(store, rank, 99) for rank in joining}
    first, *others = [nodes(ranks[rank], attempt=99) for rank in asking]
    assert others == [first] * 3
    assert first == [[[0, 1], [99, 99]], [[2, 3], [99, 99]]] or (first is None and earlier)


def test_a_rank_that_entered_an_old_generation_catches_up(new_store):
    store = new_store()
    for rank in (0, 1, 2):
        join(store, rank)
    ranks = [join(store, rank, 2) for rank in (3, 0, 1, 2)]
    assert [nodes(rank, attempt=2) for rank in ranks] == [[[[0, 1], [2, 2]], [[2, 3], [2, 2]]]] * 4


def test_a_deadline_cannot_split_the_ranks(new_store):
    store = new_store()
    early = [join(store, rank) for rank in range(3)]
    assert nodes(early[1]) is None
    late = join(store, 3)
    assert nodes(late) is None
    assert nodes(late, "a later topic") is not None


@given(values=st.lists(st.sampled_from("aab"), min_size=WORLD, max_size=WORLD), order=orders)
def test_the_last_rank_lists_every_rank_under_its_own_facts(new_store, values, order):
    store, reports = new_store(), []

    def report(variants, _hosts):
        reports.append({each.facts["x"]: sorted(each.ranks) for each in variants})

    with mock.patch.object(exchange, "_report_differences", report):
        for rank in order:
            assert reports == []
            join(store, rank).compare("topic", {"x": values[rank]})
    expected = {value: [rank for rank in range(WORLD) if values[rank] == value] for value in values}
    assert reports == ([expected] if len(expected) > 1 else [])
