"""What the rehearsal knows about each tensor's storage.

Every tensor is a real CPU tensor. A Tag on its storage says which device it stands for, and
whether its values were computed. The storage of a large tensor is reserved but never touched, so
it takes no real memory. In place of values it has a fingerprint of how they came about.
"""

from __future__ import annotations

import bisect
import ctypes
import mmap
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from trainguard.rehearsal.rank.memory import BLOCK_BYTES, HOST, NOWHERE, Pool
from trainguard.rehearsal.rank.state import rank

# The values are those of the real job; are plausible but made up; or do not exist.
EXACT, INVENTED, ABSENT = range(3)
# The bit of `Tag.sources` for values selected from a dataset. The other bits are for parameters.
FROM_DATASET = 1

CPU = torch.device("cpu")
_storage_of = torch._C.TensorBase.untyped_storage
_UNRESERVED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
_MAP_FIXED = 0x10
_map = ctypes.CDLL(None).mmap
_map.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_map.restype = ctypes.c_void_p


class Tag:
    pool: Pool = NOWHERE
    # True if C++ code made the storage, so that its device is a guess.
    guessed = False
    grade = EXACT
    nbytes = 0
    counted = 0
    # The optimizer steps taken before it was made.
    step = 0
    # The number of writes so far.
    version = 0
    fingerprint = 0
    # After writes to parts of the storage: where each part starts, and for each part its
    # fingerprint and the range that the fingerprint was made for.
    starts: list[int] | None = None
    parts: list[tuple[int, int, int]]
    # A set of bits: the parameters that the values were computed from, and FROM_DATASET.
    sources = 0
    # For a parameter, its own bit.
    bit = 0
    # True if the values are one rank's shard of a parameter.
    is_shard = False
    # The value of every element, if they were all set to one value and that was skipped.
    constant: float | None = None
    pinned = False
    hashed: tuple[Any, int] | None = None

    def __del__(self) -> None:
        self.pool.used -= self.counted

    def resize(self, nbytes: int) -> None:
        counted = -(-nbytes // BLOCK_BYTES) * BLOCK_BYTES
        self.pool.add(counted - self.counted)
        self.nbytes, self.counted = nbytes, counted

    def move(self, pool: Pool) -> None:
        self.pool.used -= self.counted
        self.pool, self.counted, self.guessed = pool, 0, False
        self.resize(self.nbytes)

    def holds_dataset_of(self, nbytes: int) -> bool:
        """Whether a batch of this size would be a small part of data that outlives the step."""
        return self.nbytes >= 3 * nbytes and self.sources <= FROM_DATASET and self.step < rank.steps

    def read(self, start: int, end: int) -> int:
        """Return the fingerprint of a range of bytes."""
        if self.starts is None:
            whole = start == 0 and end == self.nbytes
            return self.fingerprint if whole else hash((self.fingerprint, start, end - start))
        first = bisect.bisect_right(self.starts, start) - 1
        last = max(bisect.bisect_left(self.starts, end), first + 1)
        edges = [start, *self.starts[first + 1 : last], end]
        found = [
            value if (low, high) == (begin, stop) else hash((value, low - begin, high - low))
            for (value, begin, stop), low, high in zip(
                self.parts[first:last], edges, edges[1:], strict=False
            )
        ]
        return found[0] if len(found) == 1 else hash(tuple(found))

    def write(self, start: int, end: int, fingerprint: int) -> None:
        if self.starts is None:
            self.starts, self.parts = [0], [(self.fingerprint, 0, self.nbytes)]
        first, last = bisect.bisect_left(self.starts, start), bisect.bisect_right(self.starts, end)
        self.parts[first:last] = [(fingerprint, start, end), self.parts[last - 1]]
        self.starts[first:last] = [start, end]


def tag_storage(storage: Any) -> Tag:
    """Return the tag of a storage. One that torch did not allocate for us holds true host data."""
    tag: Tag | None = getattr(storage, "tag", None)
    if tag is None:
        tag = storage.tag = Tag()
        tag.nbytes = storage.nbytes()
        if storage.device == CPU:
            tag.pool = HOST
            if storage.resizable():  # Otherwise it is a mapped file, or an array of numpy's.
                tag.resize(tag.nbytes)
    return tag


def tag_of(tensor: torch.Tensor) -> Tag:
    """Return the tag of a tensor that is not a wrapper around other tensors."""
    try:
        storage = _storage_of(tensor)
    except RuntimeError:
        return Tag()
    return getattr(storage, "tag", None) or tag_storage(storage)


def tag_new(tensor: torch.Tensor, pool: Pool, grade: int) -> Tag:
    """Tag an operator's result, unless it shares the storage of an input."""
    try:
        storage = _storage_of(tensor)
    except RuntimeError:
        return Tag()
    tag: Tag | None = getattr(storage, "tag", None)
    if tag is None:
        tag = storage.tag = Tag()
        tag.pool, tag.grade, tag.step = pool, grade, rank.steps
        tag.resize(storage.nbytes())
    return tag


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor inside a wrapper such as a DTensor."""
    while type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__"):
        names = tensor.__tensor_flatten__()[0]
        tensor = getattr(tensor, names[0])
    return tensor


def tensors_in(values: Iterable[Any], found: list[torch.Tensor]) -> list[torch.Tensor]:
    """Append the tensors in nested lists and tuples to `found`, and return it."""
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            tensors_in(value, found)
    return found


def reserve(shape: Any, stride: Any, dtype: torch.dtype, nbytes: int) -> torch.Tensor:
    """Return a tensor whose memory is not touched, however large it is."""
    try:
        tensor = torch.empty_strided(shape, stride, dtype=dtype, device=CPU)
    except RuntimeError:  # Linux refuses one ordinary allocation that exceeds the machine's memory.
        pages = mmap.mmap(-1, nbytes, flags=_UNRESERVED)
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=dtype, device=CPU).set_(storage, 0, shape, stride)
    if nbytes > 1 << 24:
        release_pages(_storage_of(tensor))
    return tensor


def release_pages(storage: Any) -> None:
    """Stop Linux from counting a large storage, or it would refuse to fork this process."""
    start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (storage.nbytes() // mmap.PAGESIZE - 1) * mmap.PAGESIZE
    _map(start, length, mmap.PROT_READ | mmap.PROT_WRITE, _UNRESERVED | _MAP_FIXED, -1, 0)


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    size = tensor.element_size()
    start = tensor.storage_offset() * size
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return start, start + (1 + sum((length - 1) * step for length, step in steps)) * size


def _hash_memory(address: int, nbytes: int) -> int:
    if nbytes <= 1 << 22:
        return zlib.crc32(ctypes.string_at(address, nbytes))
    # Large weights are mapped from their files, and reading all of them would take minutes.
    offsets = (part * (nbytes - 4096) // 3 for part in range(4))
    return zlib.crc32(b"".join(ctypes.string_at(address + offset, 4096) for offset in offsets))


def fingerprint_of(tensor: torch.Tensor, tag: Tag) -> int:
    """Return a number that is equal on two ranks if the tensor's values would be.

    Call it only where operators are not intercepted.
    """
    if tag.grade:
        if tag.starts is None and tensor.nbytes == tag.nbytes:
            return tag.fingerprint
        start, end = byte_range(tensor)
        value = tag.read(start, end)
        return value if end - start == tensor.nbytes else hash((value, tensor.shape))
    if tag.pool is NOWHERE or not tensor.numel():
        return 0
    start, end = byte_range(tensor)
    if end > _storage_of(tensor).nbytes():
        return 0
    if end - start > tensor.nbytes and tensor.nbytes <= 1 << 22:
        packed = tensor.detach().contiguous()
        return _hash_memory(packed.data_ptr(), packed.nbytes)
    if end - start < 1 << 16:  # Not remembered, because numpy may write to it unseen.
        return _hash_memory(tensor.data_ptr(), end - start)
    key = (tag.version, start, end)
    if not tag.hashed or tag.hashed[0] != key:
        tag.hashed = (key, _hash_memory(tensor.data_ptr(), end - start))
    return tag.hashed[1]


def record_write(tensor: torch.Tensor, tag: Tag, grade: int, fingerprint: int | None) -> None:
    """Note that all of `tensor` has new values. Exact values need no fingerprint."""
    tag.version += 1
    tag.constant = None
    if not (grade or tag.grade) or not tensor.numel():
        return
    start, end = byte_range(tensor)
    dense = end - start <= tensor.nbytes
    if fingerprint is None:
        fingerprint = fingerprint_of(tensor, _EXACT_TAG)
        _EXACT_TAG.hashed = None
    if dense and start == 0 and end >= tag.nbytes:
        tag.grade, tag.fingerprint, tag.starts = grade, fingerprint, None
        return
    if not tag.grade:
        storage = _storage_of(tensor)
        tag.fingerprint, tag.starts = _hash_memory(storage.data_ptr(), storage.nbytes()), None
    tag.grade = max(grade, tag.grade)
    tag.write(start, end, fingerprint if dense else hash((fingerprint, tag.read(start, end))))


_EXACT_TAG = Tag()
_EXACT_TAG.pool = HOST


class unobserved:
    """A context in which the rehearsal's own operators run for real, and are not counted."""

    def __enter__(self) -> None:
        self._guards = (torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction())
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
