"""The sizes of a ParallelismConfig."""

from __future__ import annotations

from trainguard.api import INTEGER, Launch, Setting, Settings, ValueType, one_of
from trainguard_accelerate.diagnostics import PARALLELISM_INVALID_VALUE
from trainguard_accelerate.messages import converted
from trainguard_accelerate.readers.fsdp import worker_variables
from trainguard_accelerate.releases import RELEASES
from trainguard_accelerate.sections import ParallelSizes

SIZES = ("dp_replicate_size", "dp_shard_size", "cp_size", "sp_size", "tp_size")


def _positive(value: object) -> int:
    size: int = INTEGER.parse(value)
    if size < 1:
        raise ValueError(size)
    return size


_SIZE = ValueType(_positive, "a whole number of at least 1")


def read_parallelism(launch: Launch, arguments: Settings) -> ParallelSizes:
    """`arguments` are those of the constructor, which replace the environment's values."""
    sizes, env = ParallelSizes(), worker_variables(launch)

    def read(name: str, default: object, expected: ValueType) -> None:
        variable = f"PARALLELISM_CONFIG_{name.upper()}"
        setting = arguments.entries.get(name) or env.setting(variable, default)
        sizes[name] = converted(launch, PARALLELISM_INVALID_VALUE, setting, expected)

    for name in SIZES:
        if f"--parallelism_config_{name}" in RELEASES.of(launch).entries:
            read(name, 1, _SIZE)
        else:
            sizes[name] = Setting(name, 1, given=False)
    if sizes.cp_size.known and sizes.cp_size.value > 1 and "cp_handler" not in arguments:
        read("cp_comm_strategy", "allgather", one_of(("allgather", "alltoall")))
    return sizes
