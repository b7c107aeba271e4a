"""Allows for what a training program may do to its config, so as to raise no false alarm."""

from __future__ import annotations

import math
import re
from typing import Any

from trainguard.api import NotKnown, Setting, Settings, Unknown, derive
from trainguard_deepspeed.coercion import to_int
from trainguard_deepspeed.config import BATCH_KEYS, MICRO, Block, Config
from trainguard_deepspeed.program import Program
from trainguard_deepspeed.readers import auto_values

_INFERS = r"chat|infer|generat|serv(e|ing)|demo|eval|bench"
_TRAINER_RUNS = r"^do_(train|eval|predict)$|^per_device_|^learning_rate$|^num_train_epochs$"
# Megatron-DeepSpeed's sizes, by which it divides the world.
_MEGATRON_SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "ds_sequence_parallel_size",
    "context_parallel_size",
)
_SPLITS = r"(?<!expert_)(?<!data_)parallel|(^|_)([tpscm]p|stages|ulysses|pipe\w*)(_|$)|^p$"
_CHANGES_THE_CONFIG = r"batch|bsz|accum|(^|_)lr(_|$)|learning|zero|[bf]f?p?16|precision|model|cfg"
_HAS_OWN_DEFAULTS = r"(?i)(^|[^a-z])(trl|sft|[dkcr][pt]o|grpo|orpo|swift|llamafactory|axolotl)"


def only_borrows_the_flag(program: Program) -> bool:
    """Inference scripts take `--deepspeed FILE` too, and hand it to DeepSpeed with no Trainer."""
    name = program.name.rpartition("/")[2]
    infers = re.search(_INFERS, name) is not None and not re.search("train|tun", name)
    return infers and not program.mentions("Trainer") and not program.has_flag(_TRAINER_RUNS)


def under_deepspeed(config: Config, flag: Setting[Any]) -> None:
    program = config.program
    if program.mentions(r"deepspeed\.initialize\("):
        from trainguard_deepspeed.arguments import passes_config_beside_arguments

        config.named_twice = flag if passes_config_beside_arguments(program) else None
    if program.source is None:
        wraps = program.has_flag(_CHANGES_THE_CONFIG) or program.flags.gap is not None
    else:
        wraps = not program.mentions(r"deepspeed\.initialize\(") or program.mentions(
            r"""["']auto["']|HfDeepSpeedConfig|DeepSpeedPlugin|\.update\("""
        )
    if wraps:
        if any(setting.raw == "auto" for setting in config.entries.values()):
            config.launch.unread.append(Unknown(f'{program.name} may fill in the "auto" values'))
        auto_values.leave_to_the_job(config)
        if not any(key in config.entries for key in BATCH_KEYS[:2]):
            config.entries[MICRO] = Setting(MICRO, Unknown("the program may set the batch size"))
    megatron = "micro_batch_size" in program.flags and "num_layers" in program.flags
    config.may_resize = wraps and program.has_flag("batch|bsz|accum") and not megatron
    for block in ("optimizer", "scheduler"):
        if megatron or program.mentions(rf"\b(lr_)?{block}\s*=\s*(?!None)[\w.]+\s*[,)]"):
            config.overridden.add(block)
    config.partitioned = program.mentions(r"zero\.Init")
    forget_what_the_program_assigns(config)
    _count_replicas(config, megatron)


def _count_replicas(config: Config, megatron: bool) -> None:
    program, world = config.program, config.replicas
    sizes = [program.flags[key] for key in _MEGATRON_SIZES if key in program.flags]
    others = [
        key for key in program.flags if re.search(_SPLITS, key) and key not in _MEGATRON_SIZES
    ]
    harmless = ("no_pipeline_parallel", "sequence_parallel", "moe_expert_parallel_size")
    config.may_split = (
        any(key not in harmless and program.flags[key].raw != "1" for key in others)
        or program.flags.gap is not None
        or program.mentions(r"\bmpu\b|PipelineModule|mesh_param")
        or "pipeline" in config.entries
    )
    if sizes or (megatron and not config.may_split):

        def divided() -> int:
            split = math.prod(to_int(size.value) or 0 for size in sizes)
            if split < 1 or world.value % split:
                raise NotKnown(Unknown("the parallel sizes do not divide the world"))
            return world.value // split

        config.replicas = derive("data-parallel size", divided, world.origin)
        config.sources.update({size.name: size for size in sizes})


def forget_what_the_program_assigns(config: Config) -> None:
    assigned = config.program.assigned_keys
    unknown = Unknown(f"{config.program.name} rewrites the DeepSpeed config")
    for path in [*config.entries, *BATCH_KEYS] if assigned else ():
        if path.rpartition(".")[2] in assigned and not _is_inside_unknown(config, path):
            config.entries[path] = Setting(path, unknown, config.origin)
    for path in [path for path in config.entries if assigned and _is_inside_unknown(config, path)]:
        del config.entries[path]


def _is_inside_unknown(config: Config, path: str) -> bool:
    while path := path.rpartition(".")[0]:
        if path in config.entries and not isinstance(config.entries[path].raw, Block):
            return True
    return False


def without_doubtful_values(program: Program, trainer: Settings) -> Settings:
    """A script may give TrainingArguments other defaults, or set its fields."""
    if program.source is None:
        doubt_all = bool(re.search(_HAS_OWN_DEFAULTS, program.name))
    else:
        doubt_all = not program.mentions("TrainingArguments")
    assigned = re.findall(r"args\.(\w+)\s*[*/+-]{0,2}=(?!=)", program.source or "")
    redefined = re.findall(r"(?m)^[ \t]*(\w+) *(?::[^=\n]+)?=(?!=)", program.source or "")
    kept = Settings(trainer.entries, trainer.origin, trainer.gap)
    for key in auto_values.TRAINER_ARGUMENTS & trainer.entries.keys():
        setting = trainer[key]
        if key in assigned or (not setting.given and (doubt_all or key in redefined)):
            kept[key] = setting.holding(Unknown(f"{program.name} may set {key} itself"))
    return kept
