"""What ranks tell each other, through the job's own store and never through a collective."""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import re
import sys
import time
import zlib
from collections.abc import Mapping
from typing import Any

from trainguard import __version__
from trainguard.model.topology import Node
from trainguard.runtime import rank_info, session
from trainguard.runtime.calls import Call
from trainguard.runtime.ranks.comparison import Tally
from trainguard.runtime.ranks.membership import Roster, Seat, innermost
from trainguard.topology.outliers import Variant

# How long after its own init_process_group a rank waits for the others to post. NCCL's returns
# without the other ranks, which may then be late rather than unguarded.
PATIENCE_SECONDS = 15.0
LAZY_PATIENCE_SECONDS = 180.0
# The share of that for a rank that sees nothing wrong itself, and so is likely in a healthy job.
_HASTE = 0.2
# How long a rank that votes waits for the others to reach the same point.
VOTE_SECONDS = 90.0
# If rank 0 ends the group at once, its store stays this long for ranks that are about to post.
_LINGER_SECONDS = 1.0
_SECRET = re.compile(r"(^|[._-])(token|secret|password|key|credentials?)$", re.IGNORECASE)

_groups_by_size: collections.Counter[int] = collections.Counter()


class Exchange:
    """This rank's part in one default process group."""

    def __init__(self, facts: dict[str, str], *, hosted: bool, all_arrived: bool) -> None:
        import torch.distributed as dist

        rank, size = dist.get_rank(), dist.get_world_size()
        _groups_by_size[size] += 1
        self.process = os.getpid()
        self._facts, self._hosted, self._all_arrived = facts, hosted, all_arrived
        self._joined = time.monotonic()
        self._topics: collections.Counter[str] = collections.Counter()
        self._tallies: list[Tally] = []
        seat = Seat(_toggles_digest(), rank_info.visible_devices(), rank_info.node_marks(rank))
        store = dist.distributed_c10d._get_default_store()
        self.roster = Roster(store, f"tg{size}.{_groups_by_size[size]}", rank, size, seat)
        self._tally("n", facts, seals=True)

    def _tally(self, topic: str, facts: dict[str, str], *, seals: bool = False) -> None:
        tally = Tally(self.roster, topic, facts, _report, hosted=self._hosted, seals=seals)
        self._tallies.append(tally)

    def compare(self, topic: str, facts: dict[str, str]) -> None:
        self._topics[topic] += 1
        # The key travels with every rank's operation, so it is kept short.
        self._tally(f"{zlib.crc32(topic.encode()) % 2**16:x}.{self._topics[topic]}", facts)

    def nodes(self, topic: str, *, in_doubt: bool) -> tuple[Node, ...] | None:
        patience = PATIENCE_SECONDS if self._others_arrived() else LAZY_PATIENCE_SECONDS
        patience *= 1 if in_doubt else _HASTE
        # A rank that is past its deadline still gives the leader a moment to seal.
        deadline = max(self._joined + patience, time.monotonic() + 1.0)
        while True:
            if self.roster.follow_epoch():
                self._tally("n", self._facts, seals=True)
            decided, nodes = self.roster.verdict(topic, give_up=time.monotonic() > deadline)
            if decided:
                return nodes

    def _others_arrived(self) -> bool:
        with contextlib.suppress(RuntimeError, AttributeError):  # not every backend counts
            world = sys.modules["torch.distributed"].group.WORLD
            return self._all_arrived or bool(world._get_sequence_number_for_group() > 0)
        return False

    def close(self) -> None:
        for index, tally in enumerate(self._tallies):
            tally.close(_LINGER_SECONDS if self._hosted and index == 0 else 0.0)


def current() -> Exchange | None:
    """None in a forked child, which must not use its parent's connection."""
    exchange = session.current().exchange
    return exchange if exchange and exchange.process == os.getpid() else None


def before_init(call: Call) -> None:
    if not sys.modules["torch.distributed"].is_initialized():
        leave()
    call.state = rank_info.rank_facts(imported_only=True)


def after_init(call: Call) -> None:
    backend = str(call.get("backend") or "").lower()
    torch = sys.modules["torch"]
    uses_gloo = "gloo" in backend or (not backend and not torch.distributed.is_nccl_available())
    eager_gloo = uses_gloo and os.environ.get("TORCH_GLOO_LAZY_INIT", "0") == "0"
    own_server = call.get("store") is None and not str(call.get("init_method")).startswith("file:")
    join(
        call.state,
        hosted=own_server and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        all_arrived=eager_gloo or call.get("device_id") is not None,
    )


def before_destroy(call: Call) -> None:
    if call.get("group") in (None, sys.modules["torch.distributed"].group.WORLD):
        leave()


def join(facts: dict[str, str] | None, *, hosted: bool = False, all_arrived: bool = False) -> None:
    import torch.distributed as dist

    if _has_peers() and current() is None and _has_own_store(dist):
        # A rank 0 that has already left takes its store along, and leaves nobody to agree with.
        with contextlib.suppress(dist.DistError):
            facts = facts or rank_info.rank_facts(imported_only=True)
            session.current().exchange = Exchange(facts, hosted=hosted, all_arrived=all_arrived)
            # Registered last, so that it runs before a job's own handler ends the store.
            atexit.unregister(leave)
            atexit.register(leave)


def leave() -> None:
    try:
        # It stays current while it closes, since the leader's last report claims its turn there.
        if exchange := current():
            with contextlib.suppress(sys.modules["torch.distributed"].DistError):
                exchange.close()
    finally:
        session.current().exchange = None


def agreed_nodes(topic: str, *, in_doubt: bool = True) -> tuple[Node, ...] | None:
    """Every node's ranks, or None if some rank lacks trainguard or has other toggles.

    All ranks that ask about a topic get the same answer, so a repair that needs every rank can
    rest on it. It may wait for late ranks, and less long if this rank is not `in_doubt`. With no
    other ranks to ask, the answer comes at once from the launcher's variables.
    """
    if exchange := current():
        return exchange.nodes(topic, in_doubt=in_doubt)
    if _has_peers():
        return None
    from trainguard.runtime.live_launch import live_topology

    topology = live_topology()
    if not (topology.nodes.known and topology.ranks_per_node.known):
        return None
    return topology._replace(visible_gpus=topology.visible_gpus.holding(0)).each_node()


def unanimous(topic: str, consent: bool = True) -> bool:
    """Whether every rank consents in time. All that ask get the same answer, now and later.

    It is for a change that rests on what only each rank knows. A refusal never waits.
    """
    if (exchange := current()) is None:
        return consent and not _has_peers()
    consent = consent and exchange.nodes(topic, in_doubt=True) is not None
    return exchange.roster.vote(topic, consent, time.monotonic() + VOTE_SECONDS)


def must_agree(topic: str, settings: Mapping[str, Any]) -> None:
    """Name the ranks whose settings differ from the others'. Every rank calls this alike.

    It never waits. Without a process group it does nothing.
    """
    if (exchange := current()) and session.current().config.mode_of("ranks-differ") != "off":
        facts = {key: str(value) for key, value in settings.items() if not _SECRET.search(key)}
        exchange.compare(topic, {**facts, rank_info.ROLE: rank_info.role()})


def _has_peers() -> bool:
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return False
    # Under the other backends the store is a placeholder, or the ranks are threads.
    return dist.get_backend() not in ("fake", "mpi", "threaded", "xla")


def _has_own_store(dist: Any) -> bool:
    """A store that is written in Python need have only what torch itself asks of it."""
    store = innermost(dist.distributed_c10d._get_default_store())
    return type(store) in (dist.TCPStore, dist.FileStore, dist.HashStore)


def _toggles_digest() -> str:
    config = session.current().config
    state = __version__, config.mode, sorted(config.disabled), sorted(config.rule_modes.items())
    return format(zlib.crc32(repr(state).encode()) % 2**24, "x")


def _report(variants: list[Variant], hosts: dict[int, str]) -> None:
    from trainguard.model.settings import Settings
    from trainguard.runtime.live_launch import live_launch
    from trainguard.runtime.policy import enforce

    section = Settings.of({"variants": variants, "hosts": hosts})
    enforce(live_launch(ranks=section), only=["ranks-differ"])
