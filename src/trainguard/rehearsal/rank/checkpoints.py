"""Saves and loads tensors that have no values, and notes what each checkpoint holds."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import serialization

from trainguard.rehearsal.protocol import Save
from trainguard.rehearsal.rank import devices, progress, values, weights
from trainguard.rehearsal.rank.frames import calling_frame, is_user_frame, user_place
from trainguard.rehearsal.rank.memory import HOST, NOWHERE
from trainguard.rehearsal.rank.patching import after_import, wrap
from trainguard.rehearsal.rank.state import rank
from trainguard.rehearsal.rank.storages import (
    ABSENT,
    Tag,
    local_part,
    reserve,
    tag_of,
    tag_storage,
    unobserved,
)

_LARGEST_WRITTEN = 1 << 26
# In place of a storage with no values, a checkpoint holds a record with this suffix.
_FINGERPRINT = ".fingerprint"


def _named_tensors(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, torch.nn.Module):
        yield from value.named_parameters(name)
    elif depth < 6 and isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_tensors(item, f"{name}.{key}" if name else str(key), depth + 1)


def _is_partial(tensor: torch.Tensor) -> bool:
    if hasattr(tensor, "_local_shards"):
        return len(tensor.metadata().shards_metadata) > len(tensor._local_shards)
    part = local_part(tensor)
    return bool(part.numel() < tensor.numel() or (part is tensor and tag_of(part).is_shard))


def _is_empty(name: str, tensor: torch.Tensor) -> bool:
    if hasattr(tensor, "_local_shards") or not tensor.is_floating_point():
        return False
    if tensor.shape == (0,):  # ZeRO-3 and FSDP leave this in place of a parameter.
        return name.endswith(("weight", "bias"))
    part = local_part(tensor)
    has_no_memory = part.layout == torch.strided and not part.untyped_storage().nbytes()
    return bool(part.numel() and (part.is_meta or has_no_memory))


def note_save(contents: Any, path: Any) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        tensors = list(_named_tensors(contents))
        empty = tuple(name for name, tensor in tensors if _is_empty(name, tensor))
        partial = tuple(name for name, tensor in tensors if _is_partial(tensor))
    if rank.backward_calls:
        weights.take_snapshot()
        progress.enter_phase("save")
    place, departures = user_place(), rank.report.departures
    if not rank.all_live:
        departures.files_missing = departures.files_missing or place
    by_user = is_user_frame(calling_frame())
    # A distributed checkpoint writes each shard as a bare tensor.
    if by_user or (tensors and not isinstance(contents, torch.Tensor)):
        save = Save(os.path.abspath(path), place, empty, partial, by_user, bool(tensors))
        rank.report.saves.append(save)


class _Writer:
    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)

    def write_record(self, name: str, data: Any, size: int) -> None:
        if isinstance(data, torch.UntypedStorage):
            tag = tag_storage(data)
            grade = ABSENT if size > _LARGEST_WRITTEN and values.is_full_size() else tag.grade
            if grade:
                record = struct.pack("qq", grade, tag.read(0, tag.nbytes))
                self._writer.write_record(name + _FINGERPRINT, record, len(record))
            if grade == ABSENT:
                data, size = b"", 0
        self._writer.write_record(name, data, size)


class _Reader:
    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def get_storage_from_record(self, name: str, nbytes: int, kind: Any) -> torch.Tensor:
        tag = Tag()
        values.charge(nbytes, 0)
        if self._reader.has_record(name + _FINGERPRINT):
            record = self._reader.get_record(name + _FINGERPRINT)
            tag.grade, tag.fingerprint = struct.unpack("qq", record)
        elif nbytes > 1 << 22 and values.is_full_size() and not _holds_integers():
            tag.grade, tag.fingerprint = ABSENT, hash((name, nbytes))
        with unobserved():
            if tag.grade == ABSENT:
                tensor = reserve((nbytes,), (1,), torch.uint8, nbytes)
            else:
                tensor = self._reader.get_storage_from_record(name, nbytes, kind)
        tag.pool, tensor.untyped_storage().tag = HOST, tag
        tag.resize(nbytes)
        return tensor


def _holds_integers() -> bool:
    """Whether torch is loading something like a tokenized dataset. Only its caller has the type."""
    dtype = calling_frame().f_locals.get("dtype")
    return dtype is not None and not dtype.is_floating_point


def _location(storage: Any) -> str | None:
    pool = tag_storage(storage).pool
    return str(pool.device) if pool.is_gpu else None


def _restore(storage: Any, location: str) -> Any:
    if not location.startswith("cuda") or tag_storage(storage).pool is NOWHERE:
        return None
    tag_storage(storage).move(devices.pool_named(location))
    return storage


def _patch_safetensors(module: Any) -> None:
    @wrap(module, "save_file")
    def _(original: Any, tensors: Any, filename: Any, metadata: Any = None, **kwargs: Any) -> None:
        note_save(tensors, filename)
        plain = all(
            type(tensor) is not torch.Tensor or not tensor.is_meta for tensor in tensors.values()
        )
        if not plain or not values.is_full_size():
            return original(tensors, filename, metadata, **kwargs)  # type: ignore[no-any-return]
        if shared := [names for names in module._find_shared_tensors(tensors) if len(names) > 1]:
            return original({name: tensors[name] for name in shared[0]}, filename)  # type: ignore[no-any-return]
        for name, tensor in tensors.items():
            if not tensor.is_contiguous():
                return original({name: tensor}, filename)  # type: ignore[no-any-return]
        names = {dtype: name for name, dtype in module._TYPES.items()}
        write_empty_safetensors(
            filename,
            {name: (names[t.dtype], t.shape, t.nbytes) for name, t in tensors.items()},
            metadata,
        )
        return None


def write_empty_safetensors(path: Any, tensors: dict[str, Any], metadata: Any) -> None:
    """Write a true header and a hole. `tensors` has each name's type, shape and size in bytes."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, (dtype, shape, nbytes) in tensors.items():
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [end, end + nbytes]}
        end += nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def install() -> None:
    @wrap(torch, "save")
    def _(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        path = f if isinstance(f, (str, os.PathLike)) else getattr(f, "name", None)
        if isinstance(path, (str, os.PathLike)):
            note_save(obj, path)
        if isinstance(path, (str, os.PathLike)) and values.is_full_size():
            kwargs.pop("_use_new_zipfile_serialization", None)
        original(obj, f, *args, **kwargs)

    @wrap(serialization, "_save")
    def _(original: Any, obj: Any, writer: Any, *args: Any, **kwargs: Any) -> None:
        original(obj, _Writer(writer), *args, **kwargs)

    @wrap(serialization, "_load")
    def _(original: Any, reader: Any, *args: Any, **kwargs: Any) -> Any:
        if any(name.endswith(_FINGERPRINT) for name in reader.get_all_records()):
            kwargs["overall_storage"] = None  # A mapped file would lack the tensors' bytes.
        return original(_Reader(reader), *args, **kwargs)

    if rank.plan.has_gpus:
        serialization._package_registry.insert(0, (0, _location, _restore))
    after_import("safetensors.torch", _patch_safetensors)

    def observe_distributed_checkpoint(module: Any) -> None:
        @wrap(module, "_save_state_dict")
        def _(original: Any, *args: Any, **kwargs: Any) -> Any:
            note_save({}, "")
            return original(*args, **kwargs)

    after_import("torch.distributed.checkpoint.state_dict_saver", observe_distributed_checkpoint)
