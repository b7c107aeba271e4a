"""Decides whether a program passes its flags to the Trainer."""

from __future__ import annotations

import re

from trainguard.api import Command, CommandLine, ScriptSource, dest_of

# Training loops without the Trainer copy many of its flags, but not these.
_ONLY_THE_TRAINER = {
    "eval_strategy",
    "evaluation_strategy",
    "save_strategy",
    "logging_strategy",
    "load_best_model_at_end",
    "save_only_model",
    "fsdp_config",
}
_ONLY_OTHER_PARSERS = {
    "deepspeed_config",
    "zero_stage",
    "max_train_steps",
    "num_warmup_steps",
    "checkpointing_steps",
    "with_tracking",
    "micro_batch_size",
}
_SWITCHES = ("bf16", "fp16", "gradient_checkpointing", "activation_checkpointing")
_FSDP_OPTION = r"\b(full_shard|shard_grad_op|no_shard|hybrid_shard|hybrid_shard_zero2)\b"


def takes_trainer_flags(
    program: Command, line: CommandLine, foreign: set[str], source: ScriptSource
) -> bool:
    """`foreign` holds the `dest` of each flag that no release of the Trainer has had."""
    if source.mentions("HfArgumentParser|TrlParser"):
        return source.mentions(r"TrainingArguments|Trainer\b")
    if source.mentions(r"""add_argument\(\s*["']--(output.dir|learning.rate|deepspeed)["']"""):
        return False
    bare = {dest_of(each.name) for each in line.problems if each.kind == "malformed"}
    if (
        foreign & _ONLY_OTHER_PARSERS
        or "deepspeed" in bare
        or "no_trainer" in program.words[0].text
    ):
        return False
    flags = line.settings
    used = {*flags, *(dest_of(each.name) for each in line.problems if each.is_missing_flag)}
    if "deepspeed" in flags or used & _ONLY_THE_TRAINER:
        return True
    if "fsdp" in flags and re.search(_FSDP_OPTION, str(flags["fsdp"].raw)):
        return True
    # argparse scripts make switches of these, while HfArgumentParser also takes `--bf16 True`.
    with_value = _switches_with_a_value(program)
    if "gradient_checkpointing" in with_value and not foreign:
        return True
    batch, half = "per_device_train_batch_size" in flags, "bf16" in flags or "fp16" in flags
    typical = batch and (half or bool(with_value & used))
    typical = typical or ("model_name_or_path" in foreign and "bf16" in flags)
    return "output_dir" in flags and len(used | bare) > 1 and (typical or not foreign)


def _switches_with_a_value(program: Command) -> set[str]:
    texts = [word.text for word in program.words]
    return {
        dest_of(text)
        for text, following in zip(texts, [*texts[1:], "-"], strict=True)
        if text.startswith("--") and dest_of(text) in _SWITCHES
        if "=" in text or not following.startswith("-")
    }
