import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from trainguard.topology.fanout import FanoutTree, bounded_shape

shapes = st.lists(st.integers(1, 70), min_size=1, max_size=3).filter(lambda s: math.prod(s) < 400)
fanouts = st.integers(2, 17)


def test_extents_are_split_in_place():
    assert bounded_shape([1024, 8], 8) == [8, 8, 8, 2, 8]
    assert bounded_shape([13, 1], 8) == [8, 2, 1]
    assert bounded_shape([1024, 8], 0) == [1024, 8]


@given(st.integers(1, 10**9), fanouts)
def test_no_dimension_exceeds_the_limit_and_none_is_wasted(extent, fanout):
    parts = bounded_shape([extent], fanout)
    assert max(parts) <= fanout and math.prod(parts) >= extent
    assert extent == 1 or fanout ** (len(parts) - 1) < extent


@given(shapes, fanouts)
@example([1021, 7], 8)
@example([509], 2)
def test_every_rank_is_reached_once_within_the_limit_at_logarithmic_depth(shape, fanout):
    tree, reached, level, depth = FanoutTree(shape, fanout), [], [0], -1
    while level:
        reached += level
        depth += 1
        families = {rank: tree.family(rank)[1] for rank in level}
        assert all(len(children) <= fanout for children in families.values())
        assert all(tree.family(child)[0] == rank for rank in level for child in families[rank])
        level = [child for children in families.values() for child in children]
    assert sorted(reached) == list(range(math.prod(shape)))
    assert depth <= math.log(tree.size, fanout) + len(shape)


@given(shapes, st.just(0) | fanouts)
def test_the_walk_gives_the_tree_that_each_rank_finds(shape, fanout):
    tree = FanoutTree(shape, fanout)
    edges = sorted(tree.edges(), key=lambda edge: edge[1])
    assert edges == [(tree.family(rank)[0], rank) for rank in range(1, tree.size)]


def test_one_link_enters_each_host():
    entering = [
        child for parent, child in FanoutTree([37, 8], 8).edges() if parent // 8 != child // 8
    ]
    assert sorted(entering) == list(range(8, 37 * 8, 8))


def test_with_no_limit_rank_0_leads_every_rank():
    assert FanoutTree([3, 4], 0).family(0) == (None, list(range(1, 12)))


@pytest.mark.parametrize(("shape", "fanout"), [([4], 1), ([4], -2), ([0], 8)])
def test_what_cannot_be_split_is_refused(shape, fanout):
    with pytest.raises(ValueError, match="cannot split"):
        FanoutTree(shape, fanout)
