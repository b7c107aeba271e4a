"""The part of the report that describes the job, ahead of the findings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from trainguard.doctor.outcome import AllReduce, Outcome, PairTimes
from trainguard.doctor.probes.guard_status import GUARD
from trainguard.doctor.probes.host_facts import INTERFACE_VARIABLES, MUST_AGREE
from trainguard.doctor.protocol.merged_facts import MergedFacts
from trainguard.doctor.protocol.rank_sets import RankSet
from trainguard.runtime.rank_info import ROLE, UNSET
from trainguard.topology.outliers import name_ranks
from trainguard.util.wording import counted

_MOST_VALUES = 4
_SIZES = ("shared memory", "locked memory")
_HOST_FACTS = ("visible GPUs", "driver", "interfaces", *INTERFACE_VARIABLES, "RDMA ports", *_SIZES)


def _facts(outcome: Outcome) -> Iterator[tuple[str, list[tuple[str, RankSet]]]]:
    """Yield each fact with its values, the most common value first."""
    topics = outcome.survey.topics
    for topic in [*(each for each in topics if each.startswith(MUST_AGREE)), *_HOST_FACTS]:
        name = topic.removeprefix(MUST_AGREE)
        if set(topics.get(topic, ())) - {UNSET} and name not in (ROLE, "WORLD_SIZE"):
            values = sorted(topics[topic].items(), key=lambda item: -len(item[1]))
            yield name, [(_size(v) if name in _SIZES else v, ranks) for v, ranks in values]


def _size(mib: str) -> str:
    if not mib.isdecimal():
        return mib
    return f"{int(mib) / 1024:.3g} GiB" if int(mib) >= 1024 else f"{int(mib) or 'under 1'} MiB"


def _guards(outcome: Outcome) -> dict[str, list[str]]:
    topics = outcome.guards.topics if isinstance(outcome.guards, MergedFacts) else {}
    return {t.removeprefix(GUARD): sorted(topics[t]) for t in topics if t.startswith(GUARD)}


def _timed(outcome: Outcome) -> dict[str, float]:
    result = outcome.all_reduce
    if not isinstance(result, AllReduce) or not result.seconds or len(result.ranks) < 2:
        return {}
    timed = {"seconds": result.seconds, "bus_bandwidth": result.bus_bandwidth(result.seconds)}
    if result.estimate:
        timed["estimated_bus_bandwidth"] = result.bus_bandwidth(result.estimate)
    return timed


def as_json(outcome: Outcome) -> dict[str, Any]:
    record: dict[str, Any] = {
        "world_size": outcome.world_size,
        "heard": len(outcome.survey.ranks),
        "nodes": outcome.host_count,
        "reported_by": outcome.rank,
        "facts": {
            name: [{"value": value, "ranks": list(ranks.listed())} for value, ranks in values]
            if len(values[0][1]) < len(outcome.survey.ranks)
            else values[0][0]
            for name, values in _facts(outcome)
        },
        "guards": _guards(outcome),
        "all_reduce": None,
        "pairs": None,
    }
    if isinstance(result := outcome.all_reduce, AllReduce):
        record["all_reduce"] = {
            "backend": result.backend,
            "bytes": result.size,
            "ranks": len(result.ranks),
            "correct": not result.wrong and not result.unfinished,
            **_timed(outcome),
        }
    if isinstance(times := outcome.pair_times, PairTimes):
        record["pairs"] = {
            "backend": times.backend,
            "bytes": times.size,
            "median_seconds": times.median,
        }
    return record


def as_lines(outcome: Outcome) -> list[str]:
    ranks, nodes = outcome.survey.ranks, outcome.host_count
    if not ranks:
        return []
    rows = [("ranks", f"{len(ranks)} of {outcome.world_size}, on {counted(nodes, 'node')}")]
    for name, values in _facts(outcome):
        parts = [v if r == ranks else f"{v} ({name_ranks(r.listed())})" for v, r in values]
        if len(parts) > _MOST_VALUES:
            parts[_MOST_VALUES:] = [f"and {len(parts) - _MOST_VALUES} more"]
        rows.append((name, "; ".join(parts)))
    if states := Counter(max(each).partition(":")[0] for each in _guards(outcome).values()):
        text = ", ".join(f"{state}: {n}" for state, n in sorted(states.items()))
        rows.append(("guards", f"{text} (see `trainguard status`)" if len(states) > 1 else text))
    if isinstance(result := outcome.all_reduce, AllReduce):
        state = "failed" if result.unfinished else "wrong sum" if result.wrong else "sum correct"
        text = f"{result.backend}, {result.size >> 20} MiB, {state}"
        if timed := _timed(outcome):
            text += f", {timed['seconds'] * 1e3:.1f} ms, {timed['bus_bandwidth'] / 1e9:.3g} GB/s"
        if estimate := timed.get("estimated_bus_bandwidth"):
            text += f" (estimate {estimate / 1e9:.3g})"
        rows.append(("all-reduce", text))
    if isinstance(times := outcome.pair_times, PairTimes):
        text = f"{times.backend}, {times.size >> 20} MiB, median {times.median * 1e3:.1f} ms"
        rows.append(("node pairs", text))
    width = max(len(name) for name, _ in rows)
    return [f"{name:<{width}}  {text}" for name, text in rows]
