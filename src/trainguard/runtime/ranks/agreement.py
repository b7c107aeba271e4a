"""The functions with which guards ask the other ranks, and the guard that starts the exchange.

In all of them, a topic should be the id of the rule whose repair is at stake, optionally followed
by a slash and a detail. A rank waits only if that rule's mode is `repair`.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from trainguard.model.topology import Node
from trainguard.runtime import rank_info, session
from trainguard.runtime.calls import Call
from trainguard.runtime.ranks import store
from trainguard.runtime.ranks.exchange import Exchange, current
from trainguard.runtime.ranks.store import StoreGone


class PostedValues(NamedTuple):
    """The answer of `agreed_values`."""

    # The distinct values. Unless they are `agreed`, they come from only some of the ranks.
    values: list[Any]
    # Whether every rank posted in time. If so, they all have this same answer.
    agreed: bool
    # How many ranks are known to have posted.
    ranks: int = 1


def must_agree(topic: str, settings: Mapping[str, Any]) -> None:
    """Warn if these settings differ between ranks. This never waits.

    Each rank's first call for a topic is compared with the others' first call, and so on. Nothing
    is compared unless every rank makes the call. Secrets are not sent.
    """
    if (exchange := current()) and _compares_ranks():
        from trainguard.util.redaction import Secrets, is_secret_name

        hide = Secrets((), os.environ).hide
        facts = {
            key: hide(str(value)) for key, value in settings.items() if not is_secret_name(key)
        }
        with contextlib.suppress(StoreGone):
            exchange.compare(topic, {**facts, rank_info.ROLE: rank_info.role_in_job()})


def agreed_nodes(topic: str, *, in_doubt: bool = True) -> tuple[Node, ...] | None:
    """Return the ranks of every node, or None if not every rank can take part in a repair.

    All ranks that ask about a topic get the same answer. Pass `in_doubt=False` unless this rank's
    own facts show a fault. It then waits less than two seconds for ranks that have not started.
    If there are no other ranks to ask, the answer comes from the launcher's variables.
    """
    return _agreed_groups("nodes", topic, in_doubt)


def agreed_hosts(topic: str, *, in_doubt: bool = True) -> tuple[Node, ...] | None:
    """Do as `agreed_nodes`, but separate two ranks only if their host names differ too."""
    return _agreed_groups("hosts", topic, in_doubt)


def agreed_values(
    topic: str, value: object, shows_fault: Callable[[list[Any]], bool], *, patient: bool = False
) -> PostedValues:
    """Post a value that JSON can hold, and return what all ranks have posted for the topic.

    This rank waits longer than two seconds only while `shows_fault` is true of the values posted
    so far. It then waits three minutes, or with `patient` until the process group's timeout. Use
    that only at a point that every rank must reach. Only the first call for a topic posts a value.
    """
    if exchange := current():
        with contextlib.suppress(StoreGone):
            return PostedValues(*exchange.agree_on_values(topic, value, shows_fault, patient))
    return PostedValues([value], agreed=not _has_peers())


def unanimous(topic: str, consent: bool = True) -> bool:
    """Return whether every rank consents in time. All ranks get the same answer, now and later.

    Use it for a change that depends on what only each rank itself knows. A refusal never waits.
    """
    if consent:
        return agreed_values(topic, True, shows_fault=lambda _: True).agreed
    with contextlib.suppress(StoreGone):
        if exchange := current():
            return exchange.refuse(topic) is not None
    return False


def before_init(call: Call) -> None:
    # The facts are gathered now, so that they can be posted before a quick rank 0 has exited.
    call.state = _facts_at_start()


def after_init(call: Call) -> None:
    dist = sys.modules["torch.distributed"]
    backend = str(call.get("backend") or "").lower()
    uses_gloo = "gloo" in backend or (not backend and not dist.is_nccl_available())
    is_lazy = os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0"
    join(call.state, all_joined=uses_gloo and not is_lazy)


def join(facts: dict[str, str] | None = None, *, all_joined: bool = False) -> None:
    """Register this rank in the default process group, if that is safe, and compare its facts."""
    if _has_peers() and current() is None and store.is_usable():
        with contextlib.suppress(StoreGone):
            exchange = session.current().exchange = Exchange(all_joined=all_joined)
            if _compares_ranks():
                exchange.compare("start", facts or _facts_at_start())


def _facts_at_start() -> dict[str, str]:
    return rank_info.facts_to_compare() if _compares_ranks() else {}


def _compares_ranks() -> bool:
    return session.current().config.mode_of("ranks-differ") != "off"


def _agreed_groups(kind: str, topic: str, in_doubt: bool) -> tuple[Node, ...] | None:
    with contextlib.suppress(StoreGone):
        if (exchange := current()) and (found := exchange.agree_on_nodes(topic, in_doubt=in_doubt)):
            return tuple(Node(tuple(ranks), tuple(counts)) for ranks, counts in found[kind])
    if _has_peers():
        return None
    from trainguard.runtime.live_launch import live_topology

    topology = live_topology()
    if not (topology.nodes.known and topology.ranks_per_node.known):
        return None
    return topology._replace(visible_gpus=topology.visible_gpus.holding(0)).each_node()


def _has_peers() -> bool:
    dist = rank_info.initialized_distributed()
    # A fake group plays one rank alone.
    return dist is not None and dist.get_world_size() > 1 and dist.get_backend() != "fake"
