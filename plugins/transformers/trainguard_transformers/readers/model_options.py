"""Reads what a Hugging Face training program says about its model in flags of its own.

The spellings are those of transformers' examples and of the many scripts that follow them.
"""

from __future__ import annotations

import functools
import re

from trainguard.api import Command, FlagTable, Setting, Settings, boolean
from trainguard_transformers.sections import ModelOptions

_VALUES = {
    "model": "model_name_or_path model_name model_path model_id pretrained_model_name_or_path",
    "seq_len": "block_size max_seq_length max_seq_len max_length model_max_length cutoff_len",
    "attn_implementation": "attn_implementation",
    "dtype": "torch_dtype dtype",
    "lora_rank": "lora_r lora_rank lora_dim",
    "finetuning_type": "finetuning_type",
    "quantization_bits": "quantization_bit",
}
_SWITCHES = {
    "lora": "use_peft use_lora use_peft_lora lora_enable",
    "4": "load_in_4bit use_4bit_quantization",
    "8": "load_in_8bit use_8bit_quantization",
    "fused_loss": "use_liger_kernel enable_liger_kernel use_liger",
}
_LISTS = {"lora_targets": "lora_target_modules lora_target target_modules"}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_LARGEST_COUNT = 10**8


@functools.cache
def _table() -> FlagTable:
    entries = {
        f"--{name}": {"dest": key, "nargs": nargs}
        for group, nargs in ((_VALUES, 1), (_SWITCHES, "?"), (_LISTS, "+"))
        for key, names in group.items()
        for name in names.split()
    }
    return FlagTable(entries, dashes=True)


def read_model_options(program: Command) -> ModelOptions:
    """An option whose value is malformed is unknown."""
    flags = _table().parse(program.words[1:]).settings
    options = ModelOptions(origin=program.origin, gap=flags.gap)
    conversions = {
        "model": str,
        "attn_implementation": str,
        "dtype": lambda name: _DTYPES.get(name, name),
        "seq_len": positive_count,
        "lora_rank": positive_count,
        "lora_targets": _module_names,
        "fused_loss": boolean().parse,
    }
    for key, convert in conversions.items():
        if key in flags:
            options[key] = flags[key].convert(convert)
    for bits in ("4", "8"):
        if _is_on(flags, bits):
            options["quantization_bits"] = flags[bits].holding(int(bits))
    if _is_on(flags, "quantization_bits"):
        options["quantization_bits"] = flags["quantization_bits"].convert(positive_count)
    _add_tuning(options, flags)
    return options


def _add_tuning(options: ModelOptions, flags: Settings) -> None:
    kind = flags.entries.get("finetuning_type")
    if "lora" in flags:
        if _is_on(flags, "lora"):
            options["tuning"] = flags["lora"].holding("lora")
    elif kind:
        options["tuning"] = kind.convert(lambda name: name if name in ("full", "lora") else "other")
    elif "lora_rank" in options and options.lora_rank.known:
        options["tuning"] = options.lora_rank.holding("lora")
    if kind and options.tuning.raw == "lora":  # the defaults that go with this spelling
        options.entries.setdefault("lora_rank", Setting("--lora_rank", 8, given=False))
        targets = Setting("--lora_target", ["all-linear"], given=False)
        options.entries.setdefault("lora_targets", targets)


def _is_on(flags: Settings, key: str) -> bool:
    off = ("none", "false", "f", "no", "n", "0")
    return key in flags and flags[key].known and str(flags[key].value).lower() not in off


def _module_names(words: list[str]) -> list[str]:
    names = re.split(r"[,\s]+", ",".join(words))
    return ["all-linear" if name == "all" else name for name in names]


def positive_count(value: object) -> int:
    """Convert a length, a rank or a batch size. Raises ValueError if it cannot be one."""
    count = int(str(value))
    if not 0 < count <= _LARGEST_COUNT:
        raise ValueError(count)
    return count
