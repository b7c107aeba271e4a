"""Stands for `torch.cuda` and `torch.accelerator`: devices, streams, events and statistics."""

from __future__ import annotations

import collections
import contextlib
import sys
import time
from typing import Any

import torch

from trainguard.rehearsal.rank import devices, gpu_random, memory
from trainguard.rehearsal.rank.memory import Pool
from trainguard.rehearsal.rank.patching import always, nothing
from trainguard.rehearsal.rank.state import Unsupported, rank, thread

_RealGenerator = torch.Generator
_WITHOUT_EFFECT = """init _lazy_init empty_cache ipc_collect set_stream set_sync_debug_mode _sleep
    reset_accumulated_memory_stats set_per_process_memory_fraction seed seed_all
    _record_memory_history _dump_snapshot _set_allocator_settings reset_peak_host_memory_stats
    reset_accumulated_host_memory_stats""".split()  # noqa: SIM905
_STATISTICS = """allocated_bytes reserved_bytes active_bytes requested_bytes inactive_split_bytes
    allocation segment active inactive_split""".split()  # noqa: SIM905
_COUNTERS = """num_alloc_retries num_ooms num_sync_all_streams num_device_alloc num_device_free
    max_split_size""".split()  # noqa: SIM905


def _index(device: Any = None) -> int:
    if isinstance(device, DeviceScope):
        return device.idx
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return thread.current_gpu if index is None else int(index)


def _pool(device: Any = None) -> Pool:
    return devices.gpu_pool(_index(device))


def set_device(device: Any) -> None:
    if not isinstance(device, int):
        torch.cuda._utils._get_device_index(device)  # It refuses "cpu", and "cuda" with no index.
    if _index(device) >= 0:
        thread.current_gpu = _pool(device).device.index
        rank.has_chosen_gpu = True


def _is_initialized() -> bool:
    """Until this is true, a DeviceMesh chooses the rank's GPU itself."""
    return rank.has_chosen_gpu or any(pool.peak for pool in memory.gpus.values())


def _exchange_device(index: int) -> int:
    before = thread.current_gpu
    set_device(index)
    return before if index >= 0 else -1


class DeviceScope:
    def __init__(self, device: Any) -> None:
        device = device.device if isinstance(device, torch.Tensor) else device
        self.idx = -1 if str(device) == "cpu" else _index(device)

    def __enter__(self) -> None:
        self._before = _exchange_device(self.idx)

    def __exit__(self, *error: object) -> None:
        set_device(self._before)


class Event:
    _time = 0.0
    cuda_event = 0
    wait = synchronize = nothing
    query = always(True)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        return max(1000 * (end._time - self._time), 0.001)


class Stream:
    cuda_stream = stream_id = priority = 0
    device_type = 1
    wait_stream = wait_event = synchronize = __exit__ = nothing
    query, is_capturing = always(True), always(False)
    priority_range = staticmethod(always((0, -5)))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> Stream:
        return self

    @property
    def device_index(self) -> int:
        return thread.current_gpu

    @property
    def device(self) -> torch.device:
        return _pool().device

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event


class StreamScope(contextlib.nullcontext[None]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


class DeviceProperties:
    multi_processor_count = 132
    max_threads_per_multi_processor = 2048
    max_threads_per_block = 1024
    regs_per_multiprocessor = 65536
    warp_size = 32
    L2_cache_size = 50 << 20
    shared_memory_per_block = 48 << 10
    shared_memory_per_block_optin = shared_memory_per_multiprocessor = 227 << 10
    clock_rate, memory_clock_rate, memory_bus_width = 1980000, 2619000, 5120
    is_integrated = is_multi_gpu_board = pci_domain_id = pci_device_id = 0

    def __init__(self, device: Any = None) -> None:
        model = rank.job.gpu
        self.name = self.gcnArchName = model.name
        self.major, self.minor = model.capability
        self.total_memory = model.memory_bytes
        self.pci_bus_id = _index(device)
        self.uuid = f"00000000-0000-0000-0000-{rank.report.rank:012}"


class _AnyGenerator(type(_RealGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _RealGenerator)


class Generator(_RealGenerator, metaclass=_AnyGenerator):  # type: ignore[misc,valid-type]
    """A generator that the program has asked for on a GPU. It draws on the CPU."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if not devices.pool_named(device).is_gpu:
            return _RealGenerator(device)
        return super().__new__(cls)

    def __init__(self, device: Any = "cpu") -> None:
        pass

    @property
    def device(self) -> torch.device:
        return torch.device("cuda")


def _memory_stats(device: Any = None) -> dict[str, int]:
    pool = _pool(device)
    stats = collections.OrderedDict.fromkeys(_COUNTERS, 0)
    for name in _STATISTICS:
        counts = name.endswith("_bytes") and not name.startswith("inactive")
        peak = max(pool.recent_peak, pool.used)
        figures = {"current": pool.used, "peak": peak, "allocated": peak, "freed": 0}
        for part in ("all", "large_pool", "small_pool"):
            for figure, value in figures.items():
                stats[f"{name}.{part}.{figure}"] = value if counts and part != "small_pool" else 0
    for name in ("oversize_allocations", "oversize_segments"):
        stats.update({f"{name}.{figure}": 0 for figure in figures})
    return stats


def _nested_memory_stats(device: Any = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in _memory_stats(device).items():
        *path, last = key.split(".")
        level = nested
        for name in path:
            level = level.setdefault(name, {})
        level[last] = value
    return nested


def _reset_peak(device: Any = None) -> None:
    pool = _pool(device)
    pool.recent_peak = pool.used


def _free_and_total(device: Any = None) -> tuple[int, int]:
    pool = _pool(device)
    return max(pool.capacity - pool.used, 0), pool.capacity


class Graph:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise Unsupported("The rehearsal cannot capture and replay a CUDA graph.")


def _cuda_functions(stream: Stream) -> dict[str, Any]:
    model, generator = rank.job.gpu, gpu_random.generator

    def used(device: Any = None) -> int:
        return _pool(device).used

    def peak(device: Any = None) -> int:
        return max(_pool(device).recent_peak, used(device))

    return {
        **dict.fromkeys(_WITHOUT_EFFECT, nothing),
        **dict.fromkeys(("memory_allocated", "memory_reserved", "device_memory_used"), used),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), peak),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), _reset_peak),
        **dict.fromkeys(("utilization", "memory_usage", "temperature", "power_draw"), always(50)),
        **dict.fromkeys(("current_stream", "default_stream"), always(stream)),
        **dict.fromkeys(("stream", "StreamContext", "use_mem_pool"), StreamScope),
        "is_available": lambda: bool(devices.visible_gpus()),
        "is_initialized": _is_initialized,
        "device_count": lambda: len(devices.visible_gpus()),
        "current_device": _index,
        "set_device": set_device,
        "device": DeviceScope,
        "device_of": DeviceScope,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "_lazy_call": nothing,
        "get_device_properties": DeviceProperties,
        "get_device_name": always(model.name),
        "get_device_capability": always(model.capability),
        "get_arch_list": always(["sm_{}{}".format(*model.capability)]),
        "is_bf16_supported": lambda including_emulation=True: (
            including_emulation or model.capability >= (8, 0)
        ),
        "is_tf32_supported": always(model.capability >= (8, 0)),
        "can_device_access_peer": always(True),
        "clock_rate": always(1980),
        "Stream": Stream,
        "ExternalStream": Stream,
        "Event": Event,
        "CUDAGraph": Graph,
        "make_graphed_callables": lambda callables, *args, **kwargs: callables,
        "is_current_stream_capturing": always(False),
        "synchronize": nothing,
        "get_sync_debug_mode": always(0),
        "default_generators": (generator,) * 16,
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "initial_seed": generator.initial_seed,
        "get_rng_state": lambda device="cuda": generator.get_state(),
        "get_rng_state_all": lambda: [generator.get_state() for _ in devices.visible_gpus()],
        "set_rng_state": lambda new_state, device="cuda": generator.set_state(new_state),
        "set_rng_state_all": lambda new_states: generator.set_state(next(iter(new_states))),
        "memory_stats": _memory_stats,
        "memory_stats_as_nested_dict": _nested_memory_stats,
        "host_memory_stats": lambda: collections.defaultdict(int),
        "memory_snapshot": always([]),
        "_snapshot": always({"segments": [], "device_traces": []}),
        "mem_get_info": _free_and_total,
        "get_allocator_backend": always("native"),
        "get_per_process_memory_fraction": always(1.0),
        "list_gpu_processes": always("no processes are running"),
        "cudart": always(_Runtime()),
    }


class _Runtime:
    cudaProfilerStart = cudaProfilerStop = always(0)
    cudaHostRegister = cudaHostUnregister = always(0)


def _accelerator_functions(stream: Stream) -> dict[str, Any]:
    return {
        "getAccelerator": always(torch.device("cuda")),
        "getDeviceIndex": _index,
        "setDeviceIndex": set_device,
        "exchangeDevice": _exchange_device,
        "maybeExchangeDevice": _exchange_device,
        "getStream": always(stream),
        "isAllocatorInitialized": always(True),
        "getDeviceStats": _nested_memory_stats,
        "resetPeakStats": _reset_peak,
        "getMemoryInfo": _free_and_total,
        **dict.fromkeys(("setStream", "synchronizeDevice", "emptyCache"), nothing),
        **dict.fromkeys(("emptyHostCache", "resetAccumulatedStats"), nothing),
    }


def install() -> None:
    stream = Stream()
    modules = [sys.modules[f"torch.cuda{name}"] for name in ("", ".random", ".memory", ".streams")]
    for name, function in _cuda_functions(stream).items():
        for module in modules:
            if hasattr(module, name):
                setattr(module, name, function)
    for name, function in _accelerator_functions(stream).items():
        setattr(torch._C, f"_accelerator_{name}", function)
    torch._C._get_accelerator = always(torch.device("cuda"))
    torch._C._cuda_getDevice, torch._C._cuda_setDevice = _index, set_device
    torch._C._cuda_getCurrentRawStream = always(0)
    torch._C._cuda_clearCublasWorkspaces = torch._C._host_emptyCache = nothing
    torch.Generator, torch.Stream, torch.Event = Generator, Stream, Event
    torch.get_device_module.cache_clear()

    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        setattr(torch.cuda.nvtx, name, always(0))
    torch.cuda.profiler.start = torch.cuda.profiler.stop = nothing
    torch.cuda.nccl.version = always((2, 28, 3))
    torch.version.cuda = torch.version.cuda or "12.8"
    torch.backends.cuda.is_built = always(True)
    torch.backends.cudnn.version = always(91002)
    torch.backends.cudnn.is_acceptable = always(False)


def install_without_gpus() -> None:
    """Hide the GPUs that a CUDA build of torch would look for."""
    torch.cuda.is_available, torch.cuda.device_count = always(False), always(0)
    torch._C._get_accelerator = always(torch.device("cpu"))
    torch._C._accelerator_getAccelerator = always(None)
