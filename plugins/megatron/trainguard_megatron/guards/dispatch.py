"""Checks a flex dispatcher against the job, and changes it where the rules say so."""

from __future__ import annotations

import importlib
import sys
from types import SimpleNamespace
from typing import Any

from trainguard.api import Launch, Setting
from trainguard.hardware import gpu_from_properties
from trainguard.live import agreed_nodes, enforce, unanimous
from trainguard.topology import Topology
from trainguard_megatron.phases import BRIDGE_TESTED_GPU, DISPATCHER_CHOSEN
from trainguard_megatron.rules.bridge import gpu_name
from trainguard_megatron.rules.flex import flex_unfit
from trainguard_megatron.sections import DISPATCH, GATE, BridgeGate, DispatchFacts

# The attribute in which a config remembers, through copies, what it held before our switch.
BEFORE_SWITCH = "_trainguard_before_deepep"
_SWITCH_TOPIC = "megatron-switch"
# Whether Bridge refused DeepEP on this rank and no repair followed. Other ranks may have switched.
refused_here = False


def is_flex(config: Any) -> bool:
    flex = getattr(config, "moe_token_dispatcher_type", None) == "flex"
    return flex and bool(getattr(config, "num_moe_experts", getattr(config, "num_experts", None)))


def in_process_group() -> bool:
    dist = sys.modules["torch.distributed"]
    return bool(dist.is_available() and dist.is_initialized())


def add_job(launch: Launch, group: tuple[int, ...] | None = None) -> None:
    """Add what only the running job knows. `group` is this rank's real dispatch group."""
    all_guarded = True
    if in_process_group():
        nodes = agreed_nodes("megatron-flex")
        all_guarded = nodes is not None or sys.modules["torch.distributed"].get_backend() == "fake"
        launch.topology = launch.topology._replace(listed_nodes=nodes)
    if group and group != tuple(range(group[0], group[0] + len(group))):
        launch.topology = Topology()  # groups of the user's own making
    library = importlib.import_module("megatron.core.transformer.moe.fused_a2a")
    launch[DISPATCH] = DispatchFacts(
        all_guarded, library.HAVE_DEEP_EP, len(group) if group else None
    )


def change(config: Any, changes: Any) -> None:
    for name, value in changes.items():
        setattr(config, name, value)


def settle(config: Any, launch: Launch, group: tuple[int, ...] | None = None) -> None:
    """Take a config off the flex dispatcher if that cannot run the job."""
    add_job(launch, group)
    if was_switched(config):
        _undo_switch_if_unfit(config, launch)
        return
    for repair in enforce(launch, phase=DISPATCHER_CHOSEN, repairs=[flex_unfit]):
        change(config, repair.changes)


def vote_against_switch() -> None:
    """If Bridge refused DeepEP on this rank, vote no at once.

    Otherwise the ranks that switched to DeepEP would wait for this rank's vote."""
    if refused_here and in_process_group():
        unanimous(_SWITCH_TOPIC, consent=False)


def was_switched(config: Any) -> bool:
    return hasattr(config, BEFORE_SWITCH) and config.moe_flex_dispatcher_backend == "deepep"


def remember_switch(config: Any, properties: Any) -> None:
    """Plain values only, since checkpoints may pickle the config."""
    fields = "moe_token_dispatcher_type", "moe_flex_dispatcher_backend", "moe_shared_expert_overlap"
    probe = {name: getattr(properties, name, 0) for name in ("name", "major", "minor")}
    setattr(config, BEFORE_SWITCH, ({name: getattr(config, name) for name in fields}, probe))


def _undo_switch_if_unfit(config: Any, launch: Launch) -> None:
    before, probe = getattr(config, BEFORE_SWITCH)
    launch.gpu = Setting("GPU", gpu_from_properties(SimpleNamespace(**probe)))
    # Another rank may lack DeepEP or have another GPU, and would stay on its dispatcher.
    all_switched = not in_process_group() or unanimous(_SWITCH_TOPIC)
    launch[GATE] = BridgeGate(
        "switched", "deepep", before["moe_token_dispatcher_type"], all_switched
    )
    if not enforce(launch, phase=BRIDGE_TESTED_GPU, repairs=[gpu_name]):
        return
    # These exclude the overlap, so a job that has them would have switched it off itself.
    excluded = getattr(config, "overlap_moe_expert_parallel_comm", False)
    excluded |= "shared_experts" in (getattr(config, "recompute_modules", None) or ())
    overlap = config.moe_shared_expert_overlap or (
        before["moe_shared_expert_overlap"] and not excluded
    )
    change(config, {**before, "moe_shared_expert_overlap": overlap})
    delattr(config, BEFORE_SWITCH)
