"""How the ranks of one process group compare facts and reach a common decision.

Ranks use the job's own store. They never use a collective, because a rank without trainguard
would answer it with the job's next collective. Everything runs in the caller's thread.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from trainguard import __version__
from trainguard.runtime import rank_info, session
from trainguard.runtime.ranks.store import JobStore, StoreGone
from trainguard.topology.outliers import Variant

# The total time that a rank may wait in one process group while no fault is known.
SHORT_WAIT_SECONDS = 1.8
# How long a rank that knows of a fault waits for the others to reach the same point.
LONG_WAIT_SECONDS = 180.0
# A rank that has not registered this long after it joined the group does not run trainguard.
REGISTRATION_SECONDS = 15.0
_EXPLAIN_AFTER_SECONDS = 2.0
_POLL_SECONDS = 0.02

# Every rank posts a digest of its configuration under this topic. That registers it.
_REGISTERED = "registered"


class _Wait(NamedTuple):
    topic: str
    # The most seconds to wait, which applies only while `fault_is_known` returns True.
    limit: float
    fault_is_known: Callable[[], bool]


class Exchange:
    """This rank's part in one default process group. Its methods may raise `StoreGone`."""

    def __init__(self, *, all_joined: bool) -> None:
        """`all_joined` says that init_process_group returns only once all ranks have called it."""
        self.store = JobStore()
        self._all_joined = all_joined
        self._joined_at = time.monotonic()
        self._short_wait_left = SHORT_WAIT_SECONDS
        self._comparisons: collections.Counter[str] = collections.Counter()
        self._outcomes: dict[str, Any] = {}
        self._register()

    def _register(self) -> bool:
        """Register in the newest generation of keys. Return False if that was already done."""
        if not self.store.enter_newest_generation():
            return False
        rank = self.store.rank
        self.store.append("ranks", [rank, rank_info.visible_devices(), rank_info.node_marks(rank)])
        self.store.post(_REGISTERED, _config_digest())
        return True

    def _rank_records(self) -> list[Any]:
        """Return each rank's number, count of visible devices and node marks."""
        return sorted(self.store.read_list("ranks"))

    def claim(self, name: str) -> bool | None:
        """Return whether this rank is the first to ask for `name`, or None if the store is gone."""
        with contextlib.suppress(StoreGone):
            return self.store.claim(name)
        return None

    def compare(self, topic: str, facts: dict[str, str]) -> None:
        """Post facts without waiting. The rank that posts last reports any difference."""
        self._comparisons[topic] += 1
        topic = f"compare/{topic}/{self._comparisons[topic]}"
        if self.store.post(topic, facts) and len(values := self.store.values(topic)) > 1:
            variants = [Variant(each, self.store.ranks_that_posted(topic, each)) for each in values]
            hosts = {rank: marks[-1] for rank, _, marks in self._rank_records()}
            _report_differences(variants, hosts)

    def agree_on_nodes(self, topic: str, *, in_doubt: bool) -> Any:
        """Return the ranks' nodes and their hosts, as `_group_by_node` gives them, or None."""
        wait = _Wait(topic, LONG_WAIT_SECONDS, lambda: in_doubt)
        return self._decide(
            f"nodes/{topic}", _REGISTERED, lambda: _group_by_node(self._rank_records()), wait
        )

    def agree_on_values(
        self, topic: str, value: object, shows_fault: Callable[[list[Any]], bool], patient: bool
    ) -> tuple[list[Any], bool, int]:
        """Return the distinct values, whether every rank posted in time, and how many posted."""
        key = f"values/{topic}"
        values = functools.partial(self.store.values, key)
        limit = max(LONG_WAIT_SECONDS, self.store.timeout if patient else 0)
        wait = _Wait(topic, limit, lambda: shows_fault(values()))
        if agreed := self._decide(key, key, values, wait, lambda: self.store.post(key, value)):
            return agreed, True, self.store.world_size
        return values() or [value], False, self.store.count_posts(key)

    def refuse(self, topic: str) -> Any:
        """End the wait of the ranks in `agree_on_values`. Return the outcome that stands."""
        key = f"values/{topic}"
        if key not in self._outcomes:
            self._outcomes[key] = self.store.decide(key, None)
        return self._outcomes[key]

    def _decide(
        self,
        key: str,
        needed: str,
        conclude: Callable[[], Any],
        wait: _Wait,
        post: Callable[[], object] = lambda: None,
    ) -> Any:
        """Return `conclude()` once all ranks have posted `needed`, or None if one gave up first.

        One atomic key holds the outcome, so a rank that gives up and a rank that arrives a moment
        later still get the same answer.
        """
        if key in self._outcomes:
            return self._outcomes[key]
        store, start, proposal = self.store, time.monotonic(), None
        post()
        while True:
            # Once a rank has acted on an outcome, the others count on it in this generation.
            if not self._outcomes and self._register():
                post()
            if store.is_decided(key):
                break
            gives_up = not self._may_go_on(wait, time.monotonic() - start)
            # One rank works out the answer for all, unless it is too slow.
            if store.all_posted(needed) and (gives_up or store.claim(f"{key}/writer")):
                proposal = conclude() if self._configs_match() else None
                break
            if gives_up:
                break
            self._pause(time.monotonic() - start)
        self._short_wait_left -= time.monotonic() - start
        self._outcomes[key] = store.decide(key, proposal)
        return self._outcomes[key]

    def _may_go_on(self, wait: _Wait, waited: float) -> bool:
        if not _may_repair(wait.topic):
            return False
        if waited < self._short_wait_left:
            return True
        if not wait.fault_is_known() or not self._configs_match():
            return False
        limit = wait.limit
        if not self.store.all_posted(_REGISTERED):
            overdue = time.monotonic() - self._joined_at > REGISTRATION_SECONDS
            limit = 0 if overdue and self._others_have_joined() else LONG_WAIT_SECONDS
        if _EXPLAIN_AFTER_SECONDS < waited < limit:
            from trainguard.runtime.reporter import print_once

            print_once(
                "trainguard: waiting for the other ranks to reach the same point, because the "
                f"repair for {wait.topic.partition('/')[0]} needs all of them."
            )
        return waited < limit

    def _pause(self, waited: float) -> None:
        # The ranks of a large job poll less often, to keep the load on the store the same.
        pause = _POLL_SECONDS * (1 + self.store.world_size // 32)
        left = self._short_wait_left - waited
        time.sleep(min(pause, left) if left > 0 else 5 * pause)

    def _configs_match(self) -> bool:
        return len(self.store.values(_REGISTERED)) == 1

    def _others_have_joined(self) -> bool:
        """An NCCL group is created without the other ranks. Its first collective needs them."""
        with contextlib.suppress(RuntimeError, AttributeError):  # Not every backend counts them.
            world = sys.modules["torch.distributed"].group.WORLD
            return self._all_joined or bool(world._get_sequence_number_for_group() > 0)
        return False


def current() -> Exchange | None:
    """Return the exchange of the default process group, if it has one."""
    exchange = session.current().exchange
    return exchange if exchange and exchange.store.is_current else None


def _may_repair(topic: str) -> bool:
    """A topic that starts with a rule's id has that rule's mode."""
    config, rule_id = session.current().config, topic.partition("/")[0]
    if config.mode_of(rule_id) == "repair":
        return True
    # Another topic may serve any rule.
    some_rule_repairs = "repair" in config.rule_modes.values()
    return some_rule_repairs and rule_id not in session.current().registry.rules


def _config_digest() -> int:
    """Ranks with another version or configuration would not make the same repairs."""
    config = session.current().config
    state = __version__, config.mode, sorted(config.disabled), sorted(config.rule_modes.items())
    return zlib.crc32(repr(state).encode())


def _group_by_node(records: list[Any]) -> dict[str, list[Any]]:
    """Group the ranks by the launcher's "nodes", and by "hosts".

    Two launchers on one machine are two nodes but one host. A count that is not known becomes 0.
    """

    def grouped(marks: tuple[object, ...]) -> list[Any]:
        groups: dict[object, tuple[list[int], list[int]]] = {}
        for (rank, visible, _), mark in zip(records, marks, strict=True):
            ranks, counts = groups.setdefault(mark, ([], []))
            ranks.append(rank)
            counts.append(visible or 0)
        return list(groups.values())

    kinds = list(zip(*(marks for _, _, marks in records), strict=True))
    nodes = grouped(next(kind for kind in kinds if None not in kind))
    return {"nodes": nodes, "hosts": min(nodes, grouped(kinds[-1]), key=len)}


def _report_differences(variants: list[Variant], hosts: dict[int, str]) -> None:
    from trainguard.model.settings import Settings
    from trainguard.runtime.live_launch import live_launch
    from trainguard.runtime.policy import enforce

    section = Settings.of({"variants": variants, "hosts": hosts})
    enforce(live_launch(ranks=section), only=["ranks-differ"], sole_witness=True)
