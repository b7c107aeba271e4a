"""Tells the plugin's commands, programs and files from others, before any reader is imported."""

from __future__ import annotations

import re
from typing import NamedTuple

from trainguard.api import Command, Word
from trainguard.launchers import invocation

RECIPE_SUFFIXES = (".yaml", ".yml", ".json")

# Each command's reader, if it has one, and its subcommands that train. With none, it always does.
_COMMANDS: dict[str, tuple[str | None, tuple[str, ...]]] = {
    "trl": ("trl_cli", ("sft", "dpo", "grpo", "kto", "reward", "rloo", "distillation")),
    "llamafactory-cli": ("llamafactory_cli", ("train",)),
    "lmf": ("llamafactory_cli", ("train",)),
    "swift": ("swift", ("sft", "pt", "rlhf", "dpo")),
    "megatron": ("swift", ("sft", "pt", "rlhf")),
    "axolotl": ("axolotl_cli", ("train",)),
    "tune": ("torchtune", ("run",)),
    "ray": (None, ("job submit", "submit")),
    "xtuner": (None, ("train",)),
    "litgpt": (
        None,
        ("pretrain", "finetune", "finetune_lora", "finetune_full", "finetune_adapter"),
    ),
    "oumi": (None, ("train", "distributed")),
    "ilab": (None, ("model train",)),
    "nemo": (None, ("llm pretrain", "llm finetune")),
    "colossalai": (None, ("run",)),
    "fabric": (None, ("run",)),
    "lightning": (None, ("run model",)),
    "torchx": (None, ("run",)),
    "composer": (None, ()),
    "horovodrun": (None, ()),
    "ft_launcher": (None, ()),
    "fairseq-train": (None, ()),
    "fairseq-hydra-train": (None, ()),
}
_MODULES = {
    "llamafactory.cli": "llamafactory-cli",
    "swift.cli.main": "swift",
    "axolotl.cli.main": "axolotl",
}

_TRL_KEYS = {
    "dataset_name",
    "output_dir",
    "learning_rate",
    "per_device_train_batch_size",
    "num_train_epochs",
    "gradient_accumulation_steps",
    "lr_scheduler_type",
}
_AXOLOTL_KEYS = {"datasets", "micro_batch_size", "sequence_len", "adapter", "learning_rate"}
_LLAMAFACTORY_KEYS = {"stage", "finetuning_type", "cutoff_len", "template", "lora_target"}
_SWIFT_KEYS = {
    "tuner_type",
    "train_type",
    "sft_type",
    "rlhf_type",
    "ENV",
    "split_dataset_ratio",
    "attn_impl",
    "freeze_vit",
    "tensor_model_parallel_size",
}


class ToolCommand(NamedTuple):
    executable: str
    subcommand: str
    arguments: tuple[Word, ...]
    # The module under `readers` that expands it.
    reader: str | None

    def __str__(self) -> str:
        return f"{self.executable} {self.subcommand}".strip()


def tool_command(command: Command) -> ToolCommand | None:
    """Return the training tool that a command runs, if any."""
    found = invocation(command.words)
    name = found and _MODULES.get(found.name, found.name)
    if found is None or name not in _COMMANDS:
        return None
    reader, subcommands = _COMMANDS[name]
    texts = [word.text for word in found.arguments]
    for subcommand in subcommands or ("",):
        count = len(subcommand.split())
        if texts[:count] == subcommand.split() and texts[count:] not in (["-h"], ["--help"]):
            return ToolCommand(name, subcommand, found.arguments[count:], reader)
    return None


def read_commands() -> tuple[str, ...]:
    """Return the commands whose settings are read, such as "swift sft"."""
    return tuple(
        f"{name} {subcommand}"
        for name, (reader, subcommands) in _COMMANDS.items()
        for subcommand in subcommands
        if reader
    )


def top_level_keys(text: str) -> frozenset[str]:
    """Find the keys without a parser, so that a file with a syntax error is still recognized."""
    text = text.lstrip("\ufeff").replace("\r", "\n")
    first = re.search(r"(?m)^(?!---|%YAML)([ \t]*)([^#\s].*)", text)
    if first is None or text.startswith("#!"):
        return frozenset()
    if first[2].startswith("{"):
        return _json_keys(text)
    key = r"""["']?([\w.-]+)["']?[ \t]*:(?=\s|$)"""
    if not re.match(key, first[2]):
        return frozenset()
    return frozenset(re.findall(rf"(?m)^{first[1]}{key}", text))


def _json_keys(text: str) -> frozenset[str]:
    keys, depth = set(), 0
    for name, colon, bracket in re.findall(r'"((?:[^"\\\n]|\\.)*)"?(\s*:)?|([{}])', text):
        depth += {"{": 1, "}": -1}.get(bracket, 0)
        if colon and depth == 1:
            keys.add(name)
    return frozenset(keys)


def tool_of_recipe(keys: frozenset[str]) -> str | None:
    """Return the reader for a file with these keys, if it is a recipe for training."""
    if "base_model" in keys and len(keys & _AXOLOTL_KEYS) > 1:
        return "axolotl"
    if "model_name_or_path" in keys and len(keys & _LLAMAFACTORY_KEYS) > 1:
        return "llamafactory" if keys & {"stage", "do_train", "learning_rate"} else None
    if {"model", "dataset"} <= keys and keys & _SWIFT_KEYS:
        # ms-swift saves its arguments beside each checkpoint, and its Ray mode has other keys.
        return None if keys & {"swift_version", "model_info", "rollout", "train"} else "swift"
    if "model_name_or_path" in keys and len(keys & _TRL_KEYS) > 1:
        return "trl"
    return None
