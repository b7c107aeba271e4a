"""Allows for what a training program may do to its config, so that no false alarm is raised."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, Any

from trainguard.api import (
    Launch,
    NotKnown,
    ScriptSource,
    Setting,
    Settings,
    Unknown,
    derive,
    source_of,
)
from trainguard_deepspeed.coercion import to_int
from trainguard_deepspeed.config import BATCH, BATCH_KEYS, CONFIG, MICRO, Block, Config, ConfigValue
from trainguard_deepspeed.readers import auto_values
from trainguard_deepspeed.usage import USAGE, has_flag, program_flags, program_name
from trainguard_transformers.sections import RECIPE

if TYPE_CHECKING:
    import ast

_INFERENCE_NAME = r"chat|infer|generat|serv(e|ing)|demo|eval|bench"
_TRAINER_FLAG = r"^do_(train|eval|predict)$|^per_device_|^learning_rate$|^num_train_epochs$"
# Megatron-DeepSpeed divides the world size by these.
_MEGATRON_SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "ds_sequence_parallel_size",
    "context_parallel_size",
)
_PARALLEL_FLAG = r"(?<!expert_)(?<!data_)parallel|(^|_)([tpscm]p|stages|ulysses|pipe\w*)(_|$)|^p$"
_KEEP_THE_REPLICAS = ("no_pipeline_parallel", "sequence_parallel", "moe_expert_parallel_size")
_CHANGES_THE_CONFIG = r"batch|bsz|accum|(^|_)lr(_|$)|learning|zero|[bf]f?p?16|precision|model|cfg"
_HAS_OWN_DEFAULTS = r"(?i)(^|[^a-z])(trl|sft|[dkcr][pt]o|grpo|orpo|swift|llamafactory|axolotl)"
_INITIALIZE = r"deepspeed\.initialize\("
_HARMLESS_CALLS = {"open", "Path", "print", "str", "exists", "isfile", "abspath", "expanduser"}


def is_inference_script(launch: Launch) -> bool:
    """Inference scripts also take `--deepspeed FILE`, and pass it on without a Trainer."""
    name = program_name(launch).rpartition("/")[2]
    if not re.search(_INFERENCE_NAME, name) or re.search("train|tun", name):
        return False
    return not source_of(launch).mentions("Trainer") and not has_flag(launch, _TRAINER_FLAG)


def passes_config_to_other_file(source: ScriptSource) -> bool:
    """Return whether the config's path goes to code in another file, which may change anything."""
    functions = set(re.findall(r"\b(\w+)\(\w+\.deepspeed_config\b", source.text))
    return any(not source.mentions(rf"def {name}\(") for name in functions - _HARMLESS_CALLS)


def under_deepspeed(launch: Launch, flag: Setting[Any]) -> None:
    """Describe a program that takes `--deepspeed_config`."""
    config, usage = launch[CONFIG], launch[USAGE]
    source, flags = source_of(launch), program_flags(launch)
    if source.mentions(_INITIALIZE) and _passes_config_twice(source):
        usage.named_twice = flag
    if source:
        fills_in = r"""["']auto["']|HfDeepSpeedConfig|DeepSpeedPlugin|\.update\("""
        completes_config = not source.mentions(_INITIALIZE) or source.mentions(fills_in)
    else:
        completes_config = has_flag(launch, _CHANGES_THE_CONFIG) or flags.gap is not None
    if completes_config:
        if any(map(config.is_auto, config.entries)):
            launch.unread.append(Unknown(f'{program_name(launch)} may fill in the "auto" values'))
        auto_values.leave_to_the_job(config)
        if BATCH not in config.entries and MICRO not in config.entries:
            unknown = Unknown("the program may set the batch size")
            config.entries[MICRO] = ConfigValue(MICRO, unknown, config.origin)
    megatron = "micro_batch_size" in flags and "num_layers" in flags
    usage.may_resize = completes_config and has_flag(launch, "batch|bsz|accum") and not megatron
    for block in ("optimizer", "scheduler"):
        if megatron or source.mentions(rf"\b(lr_)?{block}\s*=\s*(?!None)[\w.]+\s*[,)]"):
            usage.overridden.add(block)
    usage.is_pipeline = source.mentions("PipelineModule")
    usage.partitioned = source.mentions(r"zero\.Init")
    forget_assigned_keys(launch)
    _count_replicas(launch, megatron)


def _passes_config_twice(source: ScriptSource) -> bool:
    """Return whether every `deepspeed.initialize` gets both the parsed flags and a config."""
    clears = r"""deepspeed_config\s*=(?!=)|\bdel\b.*deepspeed_config|(del|set)attr\(|dest\s*="""
    if not source.mentions(r"\bconfig(_params)?\s*=") or source.mentions(clears):
        return False
    import ast

    calls = [c for c in source.calls("initialize") if ast.unparse(c.func) == "deepspeed.initialize"]
    return bool(calls) and all(_passes_both(call, source) for call in calls)


def _passes_both(call: ast.Call, source: ScriptSource) -> bool:
    import ast

    given = {keyword.arg: keyword.value for keyword in call.keywords}
    arguments = call.args[0] if call.args else given.get("args")
    config = given.get("config") or given.get("config_params")
    if not isinstance(arguments, ast.Name) or config is None:
        return False
    if not source.mentions(rf"\b{arguments.id}\s*=\s*[\w.]*(parse_args|add_argument)\w*\("):
        return False
    if isinstance(config, ast.Name):
        return not source.mentions(rf"\b{config.id}\s*=.*\bNone\b")
    return isinstance(config, ast.Dict) or ast.unparse(config).endswith(".deepspeed_config")


def _count_replicas(launch: Launch, megatron: bool) -> None:
    usage, flags, world = launch[USAGE], program_flags(launch), launch.topology.world_size
    sizes = [flags[key] for key in _MEGATRON_SIZES if key in flags]
    others = set(flags) - {*_MEGATRON_SIZES, *_KEEP_THE_REPLICAS}
    usage.may_split = (
        any(re.search(_PARALLEL_FLAG, key) and flags[key].raw != "1" for key in others)
        or flags.gap is not None
        or source_of(launch).mentions(r"\bmpu\b|PipelineModule|mesh_param")
        or "pipeline" in launch[CONFIG].entries
    )

    def divided() -> int:
        split = math.prod(to_int(size.value) or 0 for size in sizes)
        if split < 1 or world.value % split:
            raise NotKnown(Unknown("the parallel sizes do not divide the world size"))
        return world.value // split

    if sizes or (megatron and not usage.may_split):
        usage.replicas = derive("data-parallel size", divided, world.origin)
        usage.parallel_flags = sizes


def forget_assigned_keys(launch: Launch) -> None:
    """Make each key unknown that the script assigns to, as in `config["stage"] = 3`."""
    config, assigned = launch[CONFIG], source_of(launch).assigned_keys
    if not assigned:
        return
    unknown = Unknown(f"{program_name(launch)} rewrites the DeepSpeed config")
    for path in [*config.entries, *BATCH_KEYS]:
        if path.rpartition(".")[2] in assigned and not _is_inside_unknown(config, path):
            config.entries[path] = ConfigValue(path, unknown, config.origin)
    for path in [path for path in config.entries if _is_inside_unknown(config, path)]:
        del config.entries[path]


def forget_later_changes(launch: Launch) -> None:
    """In a worker, the Trainer has copied the config. Only a change to that copy still counts."""
    if source_of(launch).mentions(r"\.(deepspeed_config|hf_deepspeed_config|hf_ds_config)\b"):
        forget_assigned_keys(launch)
        # The Trainer compares the step counts only in train(). It has already compared the rest.
        launch[USAGE].mismatches = [
            each for each in launch[USAGE].mismatches if not each.fixed.name.endswith("_num_steps")
        ]


def _is_inside_unknown(config: Config, path: str) -> bool:
    while path := path.rpartition(".")[0]:
        if path in config.entries and not isinstance(config.entries[path].raw, Block):
            return True
    return False


def without_doubtful_values(launch: Launch, trainer: Settings) -> Settings:
    """A script may give TrainingArguments other defaults, or set its fields."""
    source, name = source_of(launch), program_name(launch)
    if RECIPE in launch:
        doubt_defaults = False  # the recipe holds the tool's own defaults
    elif source:
        doubt_defaults = not source.mentions("TrainingArguments")
    else:
        doubt_defaults = bool(re.search(_HAS_OWN_DEFAULTS, name))
    assigned = re.findall(r"args\.(\w+)\s*[*/+-]{0,2}=(?!=)", source.text)
    redefined = re.findall(r"(?m)^[ \t]*(\w+) *(?::[^=\n]+)?=(?!=)", source.text)
    kept = Settings(trainer.entries, trainer.origin, trainer.gap)
    for key in auto_values.TRAINER_ARGUMENTS & trainer.entries.keys():
        setting = trainer[key]
        if key in assigned or (not setting.given and (doubt_defaults or key in redefined)):
            kept[key] = setting.holding(Unknown(f"{name} may set {key} itself"))
    return kept
