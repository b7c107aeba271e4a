"""The values that FullyShardedDataParallelPlugin accepts, and the variables that it reads."""

from __future__ import annotations

from trainguard.api import ValueType, boolean, either, one_of

STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
POLICIES = ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP")

_IRREGULAR_VARIABLES = {
    "cpu_offload": "FSDP_OFFLOAD_PARAMS",
    "transformer_cls_names_to_wrap": "FSDP_TRANSFORMER_CLS_TO_WRAP",
}


def _enum_member(names: tuple[str, ...], **aliases: str) -> ValueType:
    """Accelerate accepts a member of torch's enums by its name in any case, or by its number."""
    known = {str(number): name for number, name in enumerate(names, 1)}
    known |= {name: name for name in names} | aliases
    choices = (*names, *(alias for alias in aliases if alias[0] != "_"))
    return ValueType(lambda value: known[str(value).upper()], either(choices), choices)


STRATEGY = _enum_member(STRATEGIES, _HYBRID_SHARD_ZERO2="HYBRID_SHARD_ZERO2")
PREFETCH = _enum_member(("BACKWARD_PRE", "BACKWARD_POST"), NO_PREFETCH="NO_PREFETCH")
STATE_DICT = _enum_member(("FULL_STATE_DICT", "LOCAL_STATE_DICT", "SHARDED_STATE_DICT"))
POLICY = one_of(POLICIES, lambda value: str(value).upper())
SWITCH = boolean("on", "off")


def variable_of(field: str) -> str:
    """Return the environment variable from which the plugin reads a field."""
    return _IRREGULAR_VARIABLES.get(field, f"FSDP_{field.upper()}")
