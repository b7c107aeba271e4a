"""Checks a flex dispatcher against the job, and changes it where the rules say so."""

from __future__ import annotations

import contextlib
import importlib
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from trainguard.api import Launch, NotKnown, Rule, Setting
from trainguard.hardware import gpu_from_properties
from trainguard.live import agreed_hosts, enforce, may_repair, plugin_state, unanimous
from trainguard.topology import Topology
from trainguard_megatron.args import Args
from trainguard_megatron.phases import BRIDGE_TESTED_GPU, DISPATCHER_CHOSEN
from trainguard_megatron.rules.bridge import gpu_name, is_wrongly_refused
from trainguard_megatron.rules.deepep_limits import LIBRARIES, broken_limits
from trainguard_megatron.rules.flex import flex_unfit
from trainguard_megatron.sections import DISPATCH, GATE, BridgeGate, DispatchFacts
from trainguard_megatron.sizes import flex_backend

# In this attribute a config and its copies remember what they held before we switched to DeepEP.
BEFORE_SWITCH = "_trainguard_before_deepep"
_SWITCH_TOPIC = f"{gpu_name.id}/switch"


@dataclass
class SwitchState:
    # Bridge refused DeepEP on this rank and no repair followed. Other ranks may have switched.
    refused_here: bool = False


def is_flex(config: Any) -> bool:
    flex = getattr(config, "moe_token_dispatcher_type", None) == "flex"
    return flex and bool(getattr(config, "num_moe_experts", getattr(config, "num_experts", None)))


def in_process_group() -> bool:
    dist = sys.modules["torch.distributed"]
    return bool(dist.is_available() and dist.is_initialized())


def add_job(launch: Launch, rule: Rule, group: tuple[int, ...] | None = None) -> None:
    """Add the facts that only the running job has, for a repair by `rule`.

    `group` holds the ranks of this rank's real dispatch group, once that exists.
    """
    library = importlib.import_module("megatron.core.transformer.moe.fused_a2a")
    if group and group != tuple(range(group[0], group[0] + len(group))):
        launch.topology = Topology()  # The user has made their own groups.
    launch[DISPATCH] = DispatchFacts(True, library.HAVE_DEEP_EP, len(group) if group else None)
    if not in_process_group() or sys.modules["torch.distributed"].get_backend() == "fake":
        return
    in_doubt = _may_need_repair(launch, rule)
    # An answer is final for its topic, and a rank that has no reason to wait may get none.
    hosts = agreed_hosts(f"{rule.id}/{in_doubt}/{bool(group)}", in_doubt=in_doubt)
    # The launcher's variables do not say for certain which ranks share a host.
    world = launch.topology.world_size
    launch.topology = Topology(world_size=world, listed_nodes=hosts if world.known else None)
    if hosts is None and may_repair(rule):
        launch[DISPATCH] = launch[DISPATCH]._replace(all_ranks_guarded=False)


def _may_need_repair(launch: Launch, rule: Rule) -> bool:
    """Judge by this rank's own facts whether it is worth waiting for the other ranks."""
    if rule is gpu_name:
        return is_wrongly_refused(launch) and launch[DISPATCH].can_import_deepep
    with contextlib.suppress(NotKnown):
        if (backend := flex_backend(args := Args(launch))) and backend in LIBRARIES:
            return any(limit.firm for limit in broken_limits(args, backend)[0])
    return False


def change(config: Any, changes: Any) -> None:
    for name, value in changes.items():
        setattr(config, name, value)


def repair_if_unfit(config: Any, launch: Launch, group: tuple[int, ...] | None = None) -> None:
    """Switch a config to another dispatcher if the flex dispatcher cannot run the job."""
    if was_switched(config):
        _undo_switch_if_unfit(config, launch, group)
        return
    add_job(launch, flex_unfit, group)
    for repair in enforce(launch, phase=DISPATCHER_CHOSEN, repairs=[flex_unfit]):
        change(config, repair.changes)


def vote_against_switch() -> None:
    """If Bridge refused DeepEP on this rank, vote no at once.

    Otherwise the ranks that switched to DeepEP would wait for this rank's vote.
    """
    if plugin_state(SwitchState).refused_here and in_process_group():
        unanimous(_SWITCH_TOPIC, consent=False)


def was_switched(config: Any) -> bool:
    return hasattr(config, BEFORE_SWITCH) and config.moe_flex_dispatcher_backend == "deepep"


def remember_switch(config: Any, properties: Any) -> None:
    """Store only plain values, because a checkpoint may pickle the config."""
    fields = "moe_token_dispatcher_type", "moe_flex_dispatcher_backend", "moe_shared_expert_overlap"
    probe = {name: getattr(properties, name, 0) for name in ("name", "major", "minor")}
    setattr(config, BEFORE_SWITCH, ({name: getattr(config, name) for name in fields}, probe))


def _undo_switch_if_unfit(config: Any, launch: Launch, group: tuple[int, ...] | None) -> None:
    before, probe = getattr(config, BEFORE_SWITCH)
    launch.gpu = Setting("GPU", gpu_from_properties(SimpleNamespace(**probe)))
    # Another rank may lack DeepEP or have another GPU, and would stay on its dispatcher.
    all_switched = not in_process_group() or unanimous(_SWITCH_TOPIC)
    launch[GATE] = BridgeGate(
        "switched", "deepep", before["moe_token_dispatcher_type"], all_switched
    )
    add_job(launch, gpu_name, group)
    if not enforce(launch, phase=BRIDGE_TESTED_GPU, repairs=[gpu_name]):
        return
    # These settings rule out the overlap, so a job that has them would have switched it off.
    excluded = getattr(config, "overlap_moe_expert_parallel_comm", False)
    excluded |= "shared_experts" in (getattr(config, "recompute_modules", None) or ())
    overlap = config.moe_shared_expert_overlap or (
        before["moe_shared_expert_overlap"] and not excluded
    )
    change(config, {**before, "moe_shared_expert_overlap": overlap})
    delattr(config, BEFORE_SWITCH)
