"""Gives FSDP1's hybrid sharding process groups that fit the job."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

from trainguard.api import Repair, Settings
from trainguard.live import (
    Call,
    agreed_hosts,
    agreed_nodes,
    agreed_values,
    contained,
    enforce,
    live_launch,
    may_repair,
)
from trainguard.topology import Node
from trainguard_accelerate.rules.hybrid import FLAT, LIVE_FACTS, LiveFacts, fsdp_hybrid_shard

_RULE = fsdp_hybrid_shard.id
_NOT_ALL_GUARDED = (
    "the ranks could not agree on a repair. Every rank needs the same trainguard with the same "
    "configuration, and a process group that was started with env:// or tcp://"
)


def before_wrap(call: Call) -> None:
    import torch.distributed as dist

    strategy = call.get("sharding_strategy")
    name = getattr(strategy, "name", "").lstrip("_")
    # torch builds groups only for a root with a wrap policy. Its children get the root's groups.
    builds_groups = call.get("auto_wrap_policy") is not None and all(
        call.get(argument) is None for argument in ("process_group", "device_mesh")
    )
    if name not in FLAT or not builds_groups or not dist.is_initialized():
        return
    if not (visible := _device_count(call.get("device_id"))):
        return
    world, syncs = dist.get_world_size(), bool(call.get("sync_module_states"))

    def cannot_build_groups(counts: list[int]) -> bool:
        return len(counts) > 1 or world % counts[0] != 0

    def needs_repair_now(counts: list[int]) -> bool:
        # With one GPU for each rank, torch does not send rank 0's weights to the others.
        return cannot_build_groups(counts) or (syncs and counts == [1])

    counts, agreed, _ = agreed_values(f"{_RULE}/{syncs}", visible, needs_repair_now, patient=True)
    can_repair = agreed and may_repair(_RULE)
    if counts == [1] and world > 1 and not (syncs and can_repair):
        call.state = name  # A job that computes no gradients works as it is.
        return
    # Sharding across two nodes on one host is harmless, so the warning is about hosts.
    find_nodes = agreed_nodes if cannot_build_groups(counts) else agreed_hosts
    nodes = find_nodes(_RULE, in_doubt=can_repair)
    # If the store has just gone, another rank may know the nodes while this one does not.
    agreed &= nodes is not None or world == 1
    for _, _, changes in _enforce(name, counts, nodes, None if agreed else _NOT_ALL_GUARDED):
        if "sharding_strategy" in changes:
            call.set("sharding_strategy", type(strategy)[changes["sharding_strategy"]])
        elif changes:
            # A device mesh in place of groups would change the format of sharded checkpoints.
            shard, replicas = (
                dist.new_subgroups_by_enumeration([list(ranks) for ranks in changes[kind]])[0]
                for kind in ("shard_groups", "replica_groups")
            )
            call.set("process_group", (shard, replicas))


def after_wrap(call: Call) -> None:
    """If each rank is alone in its shard group, leave the model as it is until it is trained."""
    if (strategy := call.state) is None:
        return
    model, syncs = weakref.ref(call.get("self")), bool(call.get("sync_module_states"))

    def on_first_gradient(_gradient: object) -> None:
        # After `eval()`, gradients usually serve to analyse the model on each rank's own data.
        if (root := model()) is None or not root.training:
            return
        while hooks:
            hooks.pop().remove()
        with contained(f"the guard {_RULE}"):
            _before_first_reduction(root, strategy, syncs)

    hooks = [
        unit._flat_param.register_hook(on_first_gradient)
        for unit in _units(model())
        if unit._flat_param.requires_grad
    ]


def _before_first_reduction(root: Any, strategy: str, syncs: bool) -> None:
    import torch.distributed as dist
    from torch.distributed.algorithms._comm_hooks.default_hooks import allreduce_hook

    units = _units(root)
    if not dist.is_initialized() or any(unit._comm_hook for unit in units):
        return  # The user's own hook decides how gradients are exchanged.
    # If the weights should have been synchronised, it is too late: this pass has used wrong ones.
    _, agreed, arrived = agreed_values(f"{_RULE}/backward", 1, shows_fault=lambda _: not syncs)
    nodes = agreed_nodes(_RULE, in_doubt=agreed)
    # All ranks run trainguard, and no other has computed a gradient. Perhaps none ever will.
    alone = nodes is not None and arrived == 1
    obstacle = None if agreed and not syncs else _NOT_ALL_GUARDED
    if obstacle and nodes is not None:
        obstacle = "not every rank reached the same point in time"
    if not _enforce(strategy, [1], nodes, obstacle, stops=not alone):
        return
    for unit in units:
        # Real sharding would have made one model of the ranks' weights, even with different seeds.
        weights = unit._flat_param._local_shard
        on_device = weights.to(unit.compute_device)
        dist.broadcast(on_device, 0, group=unit._inter_node_pg)
        weights.copy_(on_device)
        # The group of replicas holds every rank, and torch has built it but does not use it.
        unit._comm_hook, unit._comm_hook_state = allreduce_hook, unit._inter_node_state


def _units(root: Any) -> list[Any]:
    """Return the FSDP modules that hold parameters and have the root's groups."""
    return [
        unit
        for unit in root.fsdp_modules(root)
        if unit._flat_param is not None and vars(unit).get("_inter_node_pg") is root._inter_node_pg
    ]


def _enforce(
    strategy: str,
    counts: list[int],
    nodes: tuple[Node, ...] | None,
    obstacle: str | None,
    *,
    stops: bool = True,
) -> list[Repair]:
    launch = live_launch(fsdp=Settings.of({"version": 1, "sharding_strategy": strategy}))
    launch.topology = launch.topology._replace(listed_nodes=nodes)
    launch[LIVE_FACTS] = LiveFacts(set(counts), obstacle if may_repair(_RULE) else None, stops)
    return enforce(launch, only=[_RULE], repairs=[_RULE])


def _device_count(device_id: Any) -> int | None:
    """Count the devices as FSDP will. Return None if this torch sizes its groups another way."""
    import torch
    from torch.distributed.fsdp import _init_utils

    build_groups = inspect.unwrap(_init_utils._init_process_group_state_for_hybrid_shard)
    if "device_count" not in build_groups.__code__.co_names:
        return None
    device = torch._C._get_accelerator() if device_id is None else torch.device(device_id)
    if device_id is None and device.type == "cpu":
        return None  # FSDP refuses to run.
    return int(getattr(torch, device.type).device_count())
