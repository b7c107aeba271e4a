"""Rewritten loops do what the originals do, and fingerprints follow partial writes."""

import ast
import builtins
import types

from hypothesis import given, settings
from hypothesis import strategies as st

from trainguard.hardware.catalogue import find_gpu
from trainguard.rehearsal.job import GpuModel

SIZE = 32
WRITES = st.lists(
    st.tuples(st.integers(0, SIZE - 1), st.integers(1, SIZE), st.integers()), max_size=6
)
LOOPS = """
def run(limit):
    seen = []
    for outer in range(4):
        while len(seen) < limit + outer:
            seen.append(outer)
            if len(seen) % 3 == 0:
                continue
            if len(seen) > 7:
                break
        else:
            seen.append("else")
        while seen.count(outer) % 2 != 0:
            seen.append(outer)
    else:
        seen += [str(each) for each in seen if each]
    return seen
"""


@given(WRITES, WRITES, st.integers(0, SIZE - 1), st.integers(1, SIZE))
@settings(derandomize=True, deadline=None)
def test_range_that_two_ranks_overwrite_alike_has_one_fingerprint(first, second, start, length):
    from trainguard.rehearsal.rank.storages import Tag

    end, tags = min(start + length, SIZE), (Tag(), Tag())
    for tag, writes in zip(tags, (first, second), strict=True):
        tag.nbytes = SIZE
        for begin, count, fingerprint in writes:
            tag.write(begin, min(begin + count, SIZE), fingerprint)
        outside = tag.read(end, SIZE) if end < SIZE else None
        tag.write(start, end, 12345)
        assert outside is None or tag.read(end, SIZE) == outside
    assert tags[0].read(start, end) == tags[1].read(start, end) == 12345
    assert tags[0].read(start, start + 1) == tags[1].read(start, start + 1)


def test_rewritten_loops_give_the_same_result():
    import itertools

    from trainguard.rehearsal.rank import source

    helper = types.SimpleNamespace(
        iterate=lambda items, site: items,
        repeat=lambda site: itertools.repeat(None),
        remainder=lambda counter, period, site: counter % period,
    )
    original, rewritten = {}, {"__builtins__": {**vars(builtins), source.HELPER: helper}}
    exec(LOOPS, original)
    exec(source.rewrite(ast.parse(LOOPS), "loops.py"), rewritten)
    assert source.HELPER in rewritten["run"].__code__.co_names
    for limit in range(10):
        assert rewritten["run"](limit) == original["run"](limit)


def test_the_assumed_gpu_has_the_capacity_of_a_named_h100():
    assert GpuModel().memory_bytes == find_gpu("H100").capacity_bytes
