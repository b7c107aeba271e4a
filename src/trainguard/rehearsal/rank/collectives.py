"""Collectives among the ranks that run. The nearest live rank plays each absent one.

Every call is posted to the supervisor, which matches it with the other ranks' calls. Small tensors
really travel. A large one only gets a fingerprint that is equal on all ranks that receive it.
"""

from __future__ import annotations

import collections
import ctypes
import os
import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from trainguard.rehearsal.protocol import NeedsRanks, Post, Wait
from trainguard.rehearsal.rank import channel, devices, memory, values
from trainguard.rehearsal.rank.frames import user_place
from trainguard.rehearsal.rank.memory import HOST
from trainguard.rehearsal.rank.patching import wrap
from trainguard.rehearsal.rank.state import Unsupported, rank, refuse, thread
from trainguard.rehearsal.rank.storages import (
    ABSENT,
    CPU,
    EXACT,
    INVENTED,
    byte_range,
    record_write,
    tag_of,
    tensors_in,
    unobserved,
)

# The names of c10d's operators, without underscores around them, and what users call them.
_NAMES = {
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce",
    "allgather": "all_gather",
    "allgather_coalesced": "all_gather",
    "allgather_base": "all_gather_into_tensor",
    "allgather_into_tensor_coalesced": "all_gather_into_tensor",
    "reduce_scatter_base": "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_tensor",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all_single",
}
_ONE_SENDER = ("broadcast", "scatter", "send", "recv")
_SAME_RESULT_EVERYWHERE = ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast")
_USED_BY_SHARDING = ("all_gather_into_tensor", "reduce_scatter_tensor", "broadcast")
_REDUCTIONS = {
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "PRODUCT": torch.mul,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_counts: collections.Counter[Hashable] = collections.Counter()
# Calls that have been posted and not completed, by the identity of the Work that stands for them.
_pending: dict[int, tuple[Any, Call]] = {}
_members: dict[str, tuple[int, ...]] = {}


class Payload(NamedTuple):
    grade: int
    tensors: list[bytes]
    splits: list[int]


class Call:
    """One call of a collective on this rank."""

    def __init__(self, name: str, given: dict[str, Any]) -> None:
        self.name, self.given = name, given
        self.group = dist.ProcessGroup.unbox(given["process_group"])
        self.members = members_of(self.group)
        self.me = rank.report.rank
        self.inputs, self.outputs = self._tensors("input"), self._tensors("output")
        self.root = self.members[given["root_rank"]] if "root_rank" in given else None
        self.is_point_to_point = name in ("send", "recv")
        self.backend = str(dist.distributed_c10d._world.pg_map.get(self.group, ("gloo",))[0])
        lane: tuple[Any, ...] = (self.group.group_name, self.members)
        if self.is_point_to_point:
            peer = self.members[given["dst" if name == "send" else "src"]]
            self.members = (self.me, peer) if name == "send" else (peer, self.me)
            self.root = self.members[0]
            lane = (lane[0], self.members, given["tag"] if self.backend == "gloo" else 0)
        if name == "send" or (name == "reduce" and self.me != self.root):
            self.outputs = []
        _counts[lane] += 1
        self.key = (lane, _counts[lane])
        self.reduction = _reduction_name(given.get("reduce_op"))
        self.in_reducer = thread.in_reducer
        # With no live peer, there is nothing for the supervisor to match.
        self._is_alone = not any(other != self.me and other in self.members for other in rank.live)
        self._own_payload: Payload | None = None

    def _tensors(self, prefix: str) -> list[torch.Tensor]:
        names = (name for name in self.given if name.startswith(prefix) or name == "tensors")
        return tensors_in([self.given[name] for name in names], [])

    def post(self) -> None:
        sends = self.name not in _ONE_SENDER or self.me == self.root
        self._check_arguments()
        self._note_traits()
        payload, gpu = self._payload() if sends else None, self._nccl_gpu()
        if self._is_alone:
            self._own_payload = payload
            return
        post = Post(
            self.key,
            self.members,
            self.name,
            self._describe_arguments(),
            user_place(),
            payload,
            gpu,
            0 if self.is_point_to_point else memory.take_host_peak(),
            self.is_point_to_point,
        )
        channel.tell(post)

    def _check_arguments(self) -> None:
        if any(tensor.layout != torch.strided for tensor in self.inputs):
            raise Unsupported("The rehearsal cannot send sparse tensors between ranks.")
        count = len(self.members)
        sent, received = (
            sum(tensor.numel() for tensor in side) for side in (self.inputs, self.outputs)
        )
        problem = None
        if self.name == "all_gather" and len(self.outputs) != count * len(self.inputs):
            problem = f"needs a list of {count} tensors, but was given {len(self.outputs)}"
        elif self.name == "all_gather_into_tensor" and received != count * sent:
            problem = f"needs an output {count} times the size of its input"
        elif self.name == "reduce_scatter_tensor" and sent != count * received:
            problem = f"needs an input {count} times the size of its output"
        if problem:
            refuse(ValueError(f"{self.name} over {count} ranks {problem}."), needs_gpu=False)
        if self.backend == "nccl" and self.name in ("all_reduce", "broadcast"):
            for tensor in self.inputs:
                start, end = byte_range(tensor)
                if tensor.numel() and end - start > tensor.nbytes:
                    refuse(ValueError("Tensors must be contiguous"))

    def _describe_arguments(self) -> str:
        if self.name.startswith("all_to_all"):
            return ""
        # The ranks may give inputs of different sizes to these, but must agree about the outputs.
        sized = self.outputs if self.name in ("all_gather", "scatter") else self.inputs
        runs: list[list[Any]] = []
        for tensor in sized:
            text = f"{tensor.numel()} {str(tensor.dtype).removeprefix('torch.')}"
            if runs and runs[-1][0] == text:
                runs[-1][1] += 1
            else:
                runs.append([text, 1])
        sizes = ", ".join(text if count == 1 else f"{count} x {text}" for text, count in runs)
        has_root = self.root is not None and not self.is_point_to_point
        return (f" of {sizes} values" if sizes else "") + (f" with root {self.root}" * has_root)

    def _payload(self) -> Payload | None:
        grade = EXACT
        for tensor in self.inputs:
            tag = tag_of(tensor)
            if values.too_large(tensor.numel(), tensor.dtype) and tensor.dtype != torch.uint8:
                return None
            if tensor.numel():
                grade = max(grade, tag.grade)
        if grade == ABSENT and sum(tensor.numel() for tensor in self.inputs) > values.READABLE:
            return None
        packed = [values.plausible(t, tag_of(t)).detach().contiguous() for t in self.inputs]
        contents = [ctypes.string_at(tensor.data_ptr(), tensor.nbytes) for tensor in packed]
        return Payload(min(grade, INVENTED), contents, self._splits())

    def _splits(self) -> list[int]:
        """Return how many elements all_to_all_single sends to each member."""
        if self.name != "all_to_all_single":
            return []
        tensor, count = self.inputs[0], len(self.members)
        rows = self.given["input_split_sizes"] or [len(tensor) // count] * count
        return [length * tensor.shape[1:].numel() for length in rows]

    def _nccl_gpu(self) -> str | None:
        """Check the devices as NCCL does, and return the GPU that it would use."""
        tags = [tag_of(tensor) for tensor in (*self.inputs, *self.outputs)]
        known = [tag.pool for tag in tags if not tag.guessed]
        if self.backend in ("nccl", "cuda:nccl") and HOST in known and not self.in_reducer:
            refuse(RuntimeError("No backend type associated with device type cpu"))
        if not known or not known[0].is_gpu or self.backend == "gloo":
            return None
        if rank.job.launcher in ("slurm", "mpi") and rank.job.visible_gpus == 1:
            return None  # The scheduler gives each task a GPU of its own.
        visible, index = devices.visible_gpus(), known[0].device.index
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
        return visible[index] if chosen and index < len(visible) else str(index)

    def _note_traits(self) -> None:
        tensors = self.inputs or self.outputs
        floats = sum(tensor.numel() for tensor in tensors if tensor.is_floating_point())
        training = rank.forward_calls or rank.backward_calls
        if floats > 8 and training and not self.in_reducer:
            rank.report.traits.add("exchanges_tensors")
            if thread.module_depth and self.name not in _USED_BY_SHARDING:
                rank.report.traits.add("exchanges_in_forward")

    def complete(self, optional: bool = False) -> bool:
        """Wait for the other ranks and write the results. Return False if the wait was put off."""
        own = {self.me: self._own_payload}
        payloads = own if self._is_alone else channel.ask(Wait(self.key, optional))
        if payloads is None:
            return False
        if self.outputs:
            with unobserved():
                self._receive(payloads)
        return True

    def _receive(self, payloads: dict[int, Payload | None]) -> None:
        if self.root is not None and self.name in _ONE_SENDER:
            if self.root not in payloads:
                self._receive_from_absent_root()
                return
            payloads = {self.root: payloads[self.root]}
        heard = {member: payload for member, payload in payloads.items() if payload}
        large = any(
            values.too_large(tensor.numel(), tensor.dtype) and tensor.dtype != torch.uint8
            for tensor in self.outputs
        )
        if large or len(heard) < len(payloads):
            self._store([None] * len(self.outputs), ABSENT)
            return
        grade = max(payload.grade for payload in heard.values())
        if self.name not in _ONE_SENDER and len(heard) < len(self.members):
            grade = INVENTED
        self._store(self._results(heard), grade)

    def _receive_from_absent_root(self) -> None:
        assert self.root is not None
        for tensor in self.outputs:
            if not tensor.is_floating_point() and not values.too_large(
                tensor.numel(), tensor.dtype
            ):
                if self.in_reducer:
                    return  # DDP's own bookkeeping is the same on every rank.
                # Lengths, token ids or a pickle cannot be invented.
                whole_pipeline = members_of(self.group) if self.is_point_to_point else ()
                needed = whole_pipeline if 0 < len(whole_pipeline) <= 8 else (self.root,)
                channel.ask(NeedsRanks(needed, user_place()))
        self._store([None] * len(self.outputs), ABSENT)

    def _results(self, heard: dict[int, Payload]) -> list[torch.Tensor | None]:
        position, count = self.members.index(self.me), len(self.members)

        def part(member: int, index: int, like: torch.Tensor) -> torch.Tensor:
            data = bytearray(heard[member].tensors[index])
            if not data:
                return torch.empty(0, dtype=like.dtype, device=CPU)
            return torch.frombuffer(data, dtype=like.dtype)

        if self.root is not None and self.name in _ONE_SENDER:
            first = position if self.name == "scatter" else 0
            return [part(self.root, first + i, out) for i, out in enumerate(self.outputs)]
        # The first rank often has a role of its own, so it plays nobody else unless it must.
        actors = [member for member in heard if member != self.members[0]] or list(heard)
        cast = [
            member if member in heard else min(actors, key=lambda actor: abs(actor - member))
            for member in self.members
        ]

        def column(index: int, like: torch.Tensor) -> list[torch.Tensor]:
            parts = {member: part(member, index, like) for member in heard}
            return [parts[actor] for actor in cast]

        outputs = self.outputs
        if self.name in ("all_gather", "gather"):
            columns = [column(index, like) for index, like in enumerate(self.inputs)]
            return [tensor for row in zip(*columns, strict=True) for tensor in row]
        if self.name == "all_gather_into_tensor":
            return [torch.cat(column(index, out)) for index, out in enumerate(outputs)]
        if self.name == "all_to_all":
            return list(column(position, outputs[0]))
        if self.name == "all_to_all_single":
            parts = zip(cast, column(0, outputs[0]), strict=True)
            return [torch.cat([data.split(heard[actor].splits)[position] for actor, data in parts])]
        if self.name == "reduce_scatter":
            return [self._reduce(column(position, outputs[0]))]
        reduced = [self._reduce(column(index, out)) for index, out in enumerate(outputs)]
        if self.name == "reduce_scatter_tensor":
            return [tensor.view(count, len(tensor) // count)[position] for tensor in reduced]
        return list(reduced)

    def _reduce(self, parts: list[torch.Tensor]) -> torch.Tensor:
        repeats = collections.Counter(map(id, parts))
        distinct = list({id(part): part for part in parts}.values())
        combine = _REDUCTIONS.get(self.reduction)
        if combine is None:
            combine = torch.add
            if len(distinct) < len(parts) and parts[0].dtype != torch.bool:
                distinct = [part * repeats[id(part)] for part in distinct]
        total = distinct[0]
        for part in distinct[1:]:
            total = combine(total, part)
        return total / len(parts) if self.reduction == "AVG" else total

    def _store(self, results: list[torch.Tensor | None], grade: int) -> None:
        receiver = None if self.name in _SAME_RESULT_EVERYWHERE else self.me
        sources = 0
        for tensor in self.inputs:
            sources |= tag_of(tensor).sources
        for index, (tensor, result) in enumerate(zip(self.outputs, results, strict=True)):
            tag, stored = tag_of(tensor), grade
            if result is not None and result.numel() == tensor.numel():
                tensor.data.copy_(result.view(tensor.shape))
            elif result is not None and not grade:
                text = f"{self.name} receives {result.numel()} values in place of {tensor.numel()}"
                refuse(RuntimeError(f"The ranks disagree about sizes: {text}."), needs_gpu=False)
            else:
                stored = values.invent(tensor.data)
            record_write(tensor, tag, stored, hash((self.key, index, receiver)))
            if not tag.bit:
                tag.sources |= sources
            if self.name.startswith(("all_gather", "gather")) and tensor.nbytes == tag.nbytes:
                tag.is_shard = False


def members_of(group: Any) -> tuple[int, ...]:
    if group.group_name not in _members:
        _members[group.group_name] = tuple(dist.get_process_group_ranks(group))
    return _members[group.group_name]


def forget_groups() -> None:
    _members.clear()


def _reduction_name(reduction: Any) -> str:
    if reduction is None:
        return ""
    if hasattr(reduction, "op"):
        return str(dist.ReduceOp.RedOpType(reduction.op()).name)
    # Older releases of torch do not show the operation to a dispatch mode.
    frame = _python_caller()
    operation = frame.f_locals.get("op", frame.f_locals.get("reduceOp"))
    return str(getattr(getattr(operation, "op", operation), "name", operation)).upper()


def _python_caller() -> Any:
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stand for one of c10d's operators."""
    name = func._opname.strip("_")
    if name == "check_for_nan":
        return None
    if name == "recv_any_source":
        raise Unsupported("The rehearsal cannot match a recv that names no source.")
    given = {formal.name: formal.default_value for formal in func._schema.arguments}
    given.update(zip(given, args, strict=False), **kwargs)
    caller = _python_caller()
    from_python = caller.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
    with unobserved():
        call = Call(_NAMES.get(name, name), given)
        # During the backward pass, no Python code lies between autograd and DDP's reducer.
        call.in_reducer |= caller.f_globals.get("__name__") == "torch.autograd.graph"
        call.post()
    done = torch.futures.Future()
    done.set_result(call.outputs)
    work = _create_work_from_future(done)
    if call.is_point_to_point:
        completed = not from_python and call.complete(optional=True)
    else:
        completed = call.complete(optional=from_python and bool(caller.f_locals.get("async_op")))
    if not completed:
        _pending[id(work)] = (work, call)
    returns = len(func._schema.returns)
    return None if not returns else work.boxed() if returns == 1 else (args[0], work.boxed())


def complete_all() -> None:
    """Wait for every asynchronous call, as a GPU does when it is synchronized."""
    for identity in list(_pending):
        if (entry := _pending.get(identity)) and entry[1].complete(optional=True):
            del _pending[identity]


def install() -> None:
    def finish(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if entry := _pending.pop(id(self), None):
            entry[1].complete()
        return original(self, *args, **kwargs)

    for name in ("wait", "get_future", "result"):
        wrap(dist.Work, name)(finish)

    @wrap(dist.Work, "is_completed")
    def _(original: Any, self: Any) -> bool:
        complete_all()
        return id(self) not in _pending

    if rank.plan.has_gpus:
        torch.cuda.synchronize = lambda device=None: complete_all()
