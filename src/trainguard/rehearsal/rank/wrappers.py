"""Learns from torch's DDP and FSDP which ranks hold replicas or shards."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from trainguard.rehearsal.rank import training, weights
from trainguard.rehearsal.rank.collectives import members_of
from trainguard.rehearsal.rank.devices import pool_of
from trainguard.rehearsal.rank.patching import after_import, wrap
from trainguard.rehearsal.rank.state import Unsupported, rank, refuse, thread
from trainguard.rehearsal.rank.storages import local_part, tag_of


def declare_replicas(module: torch.nn.Module, group: Any = None, *, sharded: bool = False) -> None:
    """Note that the ranks of `group` train `module` together, each on data of its own.

    Their parameters must stay equal, unless each rank holds a shard of them.
    """
    members = members_of(group or dist.group.WORLD)
    training.declare_data_parallel(module, (members.index(rank.report.rank),), len(members))
    if sharded:
        rank.report.traits.add("sharded")
    else:
        weights.declare_replicas(module.parameters(), members)


@contextlib.contextmanager
def _in_reducer(module: torch.nn.Module) -> Iterator[None]:
    """DDP's reducer is C++ code. What it allocates is on the device of the parameters."""
    before = thread.implied, thread.in_reducer
    first = next(module.parameters(), None)
    if first is not None and pool_of(first).is_gpu:
        thread.implied = pool_of(first)
    thread.in_reducer = True
    try:
        yield
    finally:
        thread.implied, thread.in_reducer = before


def _observe_ddp() -> None:
    @wrap(DistributedDataParallel, "__init__")
    def _(original: Any, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        group = kwargs.get("process_group")
        on_host = any(parameter.is_cpu for parameter in module.parameters())
        names_gpu = (args and args[0]) or kwargs.get("device_ids")  # Then DDP itself objects.
        if (
            on_host
            and not names_gpu
            and dist.is_initialized()
            and dist.get_backend(group) == "nccl"
        ):
            refuse(RuntimeError("No backend type associated with device type cpu"))
        with _in_reducer(module):
            original(self, module, *args, **kwargs)
        members = members_of(self.process_group)
        training.declare_data_parallel(self, (members.index(rank.report.rank),), len(members))
        weights.declare_replicas(self._module_parameters, members)
        for name, parameter in module.named_parameters():
            if name in self.parameters_to_ignore:
                weights.watch(parameter).is_local = True
        if self.find_unused_parameters or self.static_graph:
            rank.report.traits.add("finds_unused_parameters")

    @wrap(DistributedDataParallel, "_pre_forward")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            _note_training_forward(self)
        with _in_reducer(self):
            return original(self, *args, **kwargs)

    @wrap(DistributedDataParallel, "_post_forward")
    def _(original: Any, self: Any, output: Any) -> Any:
        with _in_reducer(self):
            return original(self, output)

    @wrap(DistributedDataParallel, "register_comm_hook")
    def _(original: Any, self: Any, state: Any, hook: Any) -> Any:
        if not hook.__module__.endswith(
            ("default_hooks", "powerSGD_hook", "mixed_precision_hooks")
        ):
            rank.report.traits.add("local_updates")
        return original(self, state, hook)


def _note_training_forward(wrapper: Any) -> None:
    rank.report.traits.add("wrapper_called")
    step, synchronized = vars(wrapper).get("_trainguard_step", (rank.steps, False))
    if step != rank.steps:
        if not synchronized:
            rank.report.traits.add("no_sync")
        synchronized = False
    elif not synchronized:
        members = members_of(wrapper.process_group)
        for name, parameter in wrapper.module.named_parameters():
            if parameter.requires_grad and not weights.watch(parameter, name).history.group:
                history = weights.watch(parameter).history
                history.group, history.missed_by_wrapper = members, True
    synchronized = synchronized or wrapper.require_backward_grad_sync
    vars(wrapper)["_trainguard_step"] = (rank.steps, synchronized)


def _observe_fsdp1(module: Any) -> None:
    @wrap(module.FullyShardedDataParallel, "__init__")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        declare_replicas(self, self.process_group, sharded=True)

    @wrap(module, "_optim_state_dict")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        if rank.all_live:
            return original(*args, **kwargs)
        # Putting the state together needs the true sizes of every rank's shards.
        dist.barrier(kwargs.get("group"))
        state = kwargs["optim_state_dict"]
        return {**state, "state": {}}


def _observe_flat_parameters(module: Any) -> None:
    @wrap(module.FlatParamHandle, "init_flat_param_attributes")
    def _(original: Any, self: Any) -> None:
        original(self)
        is_shard = self.uses_sharded_strategy and self.world_size > 1
        tag_of(self.flat_param._local_shard).is_shard = is_shard


def _observe_fsdp2(module: Any) -> None:
    @wrap(module.FSDPParamGroup, "lazy_init")
    def _(original: Any, self: Any) -> None:
        original(self)
        if getattr(self.mesh_info, "shard_mesh_size", 1) > 1:
            for parameter in self.fsdp_params:
                tag_of(local_part(parameter.sharded_param)).is_shard = True

    @wrap(module.FSDPParamGroup, "__init__")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        mesh = self.mesh_info.mesh
        rank.report.traits.add("sharded")
        for each in self.modules:
            training.declare_data_parallel(each, tuple(mesh.get_coordinate() or ()), mesh.size())


def _relax_checkpoint_planner(module: Any) -> None:
    @wrap(module, "_validate_global_plan")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        answer = original(*args, **kwargs) if rank.all_live else None
        if answer is not None:
            return answer
        # The shards of the absent ranks are missing. Releases differ in how they say "no errors".
        return True if original.__annotations__.get("return") in (bool, "bool") else []


def _skip_missing_shards(module: Any) -> None:
    @wrap(module.FileSystemReader, "read_data")
    def _(original: Any, self: Any, plan: Any, planner: Any) -> Any:
        if rank.report.departures.files_missing:  # Only the live ranks have written theirs.
            items = [item for item in plan.items if item.storage_index in self.storage_data]
            plan = dataclasses.replace(plan, items=items)
        return original(self, plan, planner)


def _data_parallel_forward(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if len(self.device_ids) > 1:
        raise Unsupported("The rehearsal cannot run torch.nn.DataParallel on several GPUs.")
    return original(self, *args, **kwargs)


def install() -> None:
    _observe_ddp()
    after_import("torch.distributed.fsdp.fully_sharded_data_parallel", _observe_fsdp1)
    after_import("torch.distributed.fsdp._flat_param", _observe_flat_parameters)
    after_import("torch.distributed.fsdp._fully_shard._fsdp_param_group", _observe_fsdp2)
    after_import("torch.distributed.checkpoint.default_planner", _relax_checkpoint_planner)
    after_import("torch.distributed.checkpoint.filesystem", _skip_missing_shards)
    if rank.plan.has_gpus:
        wrap(torch.nn.DataParallel, "forward")(_data_parallel_forward)
        torch.nn.parallel.scatter_gather.Scatter.apply = _scatter_to_one_gpu


def _scatter_to_one_gpu(gpus: Any, sizes: Any, dim: int, tensor: torch.Tensor) -> Any:
    return (tensor.to(gpus[0]),)
