"""ms-swift: `swift sft`, `pt` and `rlhf`, their `megatron` counterparts, and a lone recipe."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

from trainguard.api import (
    Command,
    ConfigFile,
    Document,
    Files,
    Launch,
    NotKnown,
    Origin,
    Section,
    Setting,
    Settings,
    Unknown,
    Word,
    derive,
    described,
    error,
    hole,
    warning,
)
from trainguard_megatron.sections import TOOL_SETTINGS
from trainguard_recipes.diagnostics import INVALID_VALUE, MISPLACED_ARGUMENT
from trainguard_recipes.readers.arguments import (
    REFUSED,
    TOLERATED,
    Arguments,
    LoneProgram,
    is_placeholder,
    keys_in,
)
from trainguard_recipes.readers.hand_over import (
    first_of,
    hand_over,
    implied_by,
    module_names,
    trainer_fields,
)
from trainguard_recipes.readers.launcher_line import (
    TORCHRUN_VARIABLES,
    as_flag,
    imply_absent_variables,
    leave_ranks_to_ray,
    start,
    variable,
    with_variables,
)
from trainguard_recipes.readers.schema import Schema, presets_of
from trainguard_recipes.readers.swift_sharding import deepspeed_config, fsdp_arguments
from trainguard_recipes.readers.values import unconverted
from trainguard_recipes.recognition import RECIPE_SUFFIXES
from trainguard_recipes.releases import SWIFT_RELEASES, behaves_since
from trainguard_recipes.sections import SWIFT, ToolSettings

# What `expand` has read so far. The recipe reaches the ranks as flags.
_STARTED = Section[Arguments]("recipes.swift")
_MEGATRON_KEYS = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "micro_batch_size",
    "global_batch_size",
)
_ATTENTION = {"flash_attn": "flash_attention_2"}


def _since(launch: Launch, first: str) -> bool:
    return behaves_since(launch, SWIFT_RELEASES, first)


def _arguments(launch: Launch, subcommand: str, origin: Origin) -> Arguments:
    return Arguments(launch, Schema(launch, SWIFT_RELEASES, [subcommand]), origin)


def expand(
    command: Command, subcommand: str, words: Sequence[Word], launch: Launch
) -> Command | None:
    uses_ray = any(word.flag_name == "--use_ray" for word in words)
    if uses_ray or subcommand not in SWIFT_RELEASES.of(launch).entries:
        return None
    arguments = launch[_STARTED] = _arguments(launch, subcommand, command.origin)
    words, variables = _with_recipe(arguments, command.files, list(words))
    unset = [(name, setting) for name, setting in variables if name not in command.env]
    command = command._replace(env=with_variables(command.env, unset))
    if arguments.settings.gap and _since(launch, "4.1"):
        # The ENV block of a file that was not read may set any variable.
        env = Settings(command.env.entries, command.env.origin, arguments.settings.gap)
        command = command._replace(env=env)

    module = _module_of(subcommand)
    settings = {name: variable(command, name) for name in TORCHRUN_VARIABLES.values()}
    if settings["NPROC_PER_NODE"].raw is None and settings["NNODES"].raw is None:
        return start(command, "python", [], module, words)
    if not settings["NNODES"].known and settings["NPROC_PER_NODE"].raw is None:
        # A platform that supplies the number of nodes, such as PAI-DLC, also sets this one.
        settings["NPROC_PER_NODE"] = settings["NPROC_PER_NODE"].holding(hole("NPROC_PER_NODE"))
    imply_absent_variables(launch, command.env)
    given = [setting for setting in settings.values() if setting.raw is not None]
    flags = [word for each in given for word in as_flag(f"--{each.name.lower()}", each)]
    return start(command, "torchrun", flags, module, words)


def _with_recipe(
    arguments: Arguments, files: Files, words: list[Word]
) -> tuple[list[Word], list[tuple[str, Setting[Any]]]]:
    """Return the words with the recipe file turned into flags, and the variables that it sets."""
    launch, release = arguments.launch, arguments.schema.release
    index = next((i for i, word in enumerate(words[:-1]) if word.text == "--config"), None)
    first = words[0].text if words else ""
    if index is not None:
        path, others = words[index + 1].setting("--config"), words[:index] + words[index + 2 :]
        accepted = _since(launch, "3.10") and not _since(launch, "4.1")
    elif first.endswith(RECIPE_SUFFIXES) and not first.startswith("-"):
        path, others = words[0].setting("The recipe"), words[1:]
        accepted = _since(launch, "4.1")
        if first.endswith(".json") and not accepted:
            return words, []  # each rank reads it
    else:
        return words, []
    if release.version and not accepted:
        message = f"{release} does not take a recipe in this way, so {REFUSED.outcome}."
        fix = "Give the settings as flags, or install ms-swift>=4.1."
        if _since(launch, "3.10"):
            way = "as the first argument" if index is not None else "after --config"
            fix = f"Give {path.raw} {way}."
        launch.report(MISPLACED_ARGUMENT, error(message, fix, path))
    with arguments.unless_unknown():
        config = arguments.open(files, path, omegaconf=index is not None)
        if index is not None:
            return [*others, *_as_flags(arguments, config)], []
        return [*_as_flags(arguments, config), *others], keys_in(config, "ENV")
    return [Word(described("the content of the recipe"), path.origin), *others], []


def _as_flags(arguments: Arguments, config: ConfigFile) -> list[Word]:
    words = []
    for key, setting in keys_in(config):
        value, facts = setting.raw, arguments.schema.facts.get(key)
        if key == "ENV":
            continue
        if value is None and facts is not None and not {"type", "choices"} & facts.keys():
            message = f"{key} has no value, and ms-swift passes it on as the text 'None'."
            fix = f"Give {key} a value, or remove the line."
            arguments.launch.report(INVALID_VALUE, warning(message, fix, setting))
        if isinstance(value, dict):
            value = json.dumps(value, ensure_ascii=False, default=str)
        elif is_placeholder(arguments.launch, value):
            value = hole(key)
        texts = list(map(str, value if isinstance(value, list) else [value]))
        words += as_flag(f"--{key}", setting, *texts)[: len(texts) + 1]
    return words


def read_program(launch: Launch, program: Command, subcommand: str) -> None:
    if subcommand not in SWIFT_RELEASES.of(launch).entries:
        return
    arguments = launch.get(_STARTED) or _arguments(launch, subcommand, program.origin)
    words = program.words[1:]
    if words and words[0].text.endswith(".json") and not _since(launch, "4.1"):
        with arguments.unless_unknown():
            config = arguments.open(program.files, words[0].setting("The recipe"))
            for setting in arguments.add_keys(keys_in(config), unconverted):
                arguments.reject(setting, REFUSED)
    else:
        _add_flags(arguments, words)
    _finish(launch, arguments, subcommand, program.files)


def _subcommand_of(keys: frozenset[str]) -> str:
    megatron = any(key.endswith(("_model_parallel_size", "global_batch_size")) for key in keys)
    name = "rlhf" if "rlhf_type" in keys else "sft"
    return f"megatron-{name}" if megatron else name


def _module_of(subcommand: str) -> str:
    return "swift.cli." + subcommand.replace("megatron-", "_megatron.")


def command_for(launch: Launch, path: str, keys: frozenset[str]) -> list[str]:
    executable, _, name = _subcommand_of(keys).rpartition("-")
    return [executable or "swift", name, *([] if _since(launch, "4.1") else ["--config"]), path]


def read_lone(
    document: Document, launch: Launch, files: Files, keys: frozenset[str]
) -> LoneProgram:
    subcommand, words = _subcommand_of(keys), []
    arguments = _arguments(launch, subcommand, document.start)
    with arguments.unless_unknown():
        words = _as_flags(arguments, arguments.load(document))
        _add_flags(arguments, words)
    _finish(launch, arguments, subcommand, files)
    return _module_of(subcommand), words


def _add_flags(arguments: Arguments, words: Sequence[Word]) -> None:
    leftovers = arguments.add_flags(words)
    lenient = arguments.settings.entries.get("ignore_args_error")
    arguments.reject_words(leftovers, TOLERATED if lenient and lenient.raw else REFUSED)


def _finish(launch: Launch, arguments: Arguments, subcommand: str, files: Files) -> None:
    settings = launch[SWIFT] = arguments.finish(subcommand)
    option = settings.setting
    if option("use_ray").is_known_true():
        leave_ranks_to_ray(launch)
    if subcommand.startswith("megatron"):
        launch[TOOL_SETTINGS] = _megatron_settings(settings)
        return
    trainer = trainer_fields(arguments)
    trainer |= _derived_defaults(launch, settings)
    presets = presets_of(arguments.schema.release)
    if "deepspeed" in trainer:
        zero = {name: config for name, config in presets.items() if name.startswith("zero")}
        trainer["deepspeed"] = deepspeed_config(arguments, option("deepspeed"), zero, files)
    if option("fsdp").raw and "fsdp" in trainer and _since(launch, "3.12"):
        trainer |= fsdp_arguments(arguments, option("fsdp"), presets, files)
    hand_over(launch, arguments, trainer, _model_options(launch, settings))


def _megatron_settings(settings: ToolSettings) -> Settings:
    """The model's shape comes from --model, so only the layout and the batch are known."""
    known = {key: settings[key] for key in _MEGATRON_KEYS if key in settings}
    known = {key: setting for key, setting in known.items() if setting.raw is not None}
    return Settings(known, settings.origin, settings.gap)


def _derived_defaults(launch: Launch, settings: ToolSettings) -> dict[str, Setting[Any]]:
    option = settings.setting

    def precision() -> str:
        if option("torch_dtype").value is None:
            raise NotKnown(Unknown("ms-swift takes the precision from the model", "--torch_dtype"))
        return "bf16" if option("torch_dtype").value == "bfloat16" else "fp16"

    def accumulation() -> int:
        if option("rlhf_type").value == "grpo":
            return 1
        samples = option("per_device_train_batch_size").value * launch.topology.world_size.value
        return max(1, math.ceil(16 / max(samples, 1)))

    defaults = {
        "bf16": lambda: precision() == "bf16",
        "fp16": lambda: precision() == "fp16",
        "gradient_accumulation_steps": accumulation,
        "learning_rate": lambda: 1e-5 if tuner_of(settings).value == "full" else 1e-4,
        "eval_strategy": lambda: option("save_strategy").value,
        "eval_steps": lambda: option("save_steps").value,
        "metric_for_best_model": lambda: "loss",
    }
    return {
        key: implied_by(option(key), compute)
        for key, compute in defaults.items()
        if option(key).raw is None
    }


def tuner_of(settings: ToolSettings) -> Setting[Any]:
    return first_of(settings, "tuner_type", "train_type")


def gpus_and_ranks(launch: Launch) -> tuple[Setting[int], Setting[int]] | None:
    """Return what ms-swift compares to decide whether each model is spread over several GPUs.

    Return None where it does not compare them, or where it does not count CUDA devices.
    """
    env, option = launch.env, launch[SWIFT].setting
    if launch.is_lone_config:
        return None
    single = "SWIFT_SINGLE_DEVICE_MODE" in env and env["SWIFT_SINGLE_DEVICE_MODE"].raw != "0"
    if single or "ASCEND_RT_VISIBLE_DEVICES" in env or option("use_ray").value:
        return None
    # Old releases keep some of the GPUs for generation.
    generates = option("use_vllm").value or option("use_lmdeploy").value
    if generates and not SWIFT_RELEASES.of(launch).since("3.5"):
        return None
    ranks = launch.topology.ranks_per_node
    if launch.launcher in ("python", launch.placement.spawner):
        ranks = env.setting("LOCAL_WORLD_SIZE", "1", "NPROC_PER_NODE").convert(int)
    return launch.topology.visible_gpus, ranks


def _model_options(launch: Launch, settings: ToolSettings) -> dict[str, Setting[Any]]:
    option, tuner = settings.setting, tuner_of(settings)

    def spread() -> bool:
        gpus, ranks = gpus_and_ranks(launch) or (Setting("", 1), Setting("", 1))
        return gpus.value >= 2 * ranks.value

    def tuning() -> str:
        if derive("", spread).raw is True or (option("sequence_parallel_size").value or 1) > 1:
            raise NotKnown(Unknown("ms-swift spreads each model or sequence over several GPUs"))
        partial = (
            "freeze_parameters",
            "freeze_parameters_ratio",
            "use_galore",
            "lisa_activated_layers",
        )
        other = tuner.value not in ("lora", "full") or any(option(key).value for key in partial)
        return "other" if other else str(tuner.value)

    method = option("rlhf_type") if settings.command == "rlhf" else tuner.holding("sft")
    if option("task_type").raw not in (None, "causal_lm") and option("task_type").given:
        method = option("task_type").holding("classification")
    return {
        "model": option("model"),
        "seq_len": option("max_length"),
        "dtype": option("torch_dtype").convert(lambda name: name or "auto"),
        "attn_implementation": option("attn_impl").convert(lambda name: _ATTENTION.get(name, name)),
        "tuning": implied_by(tuner, tuning),
        "lora_rank": option("lora_rank"),
        "lora_targets": option("target_modules").convert(module_names),
        "quantization_bits": option("quant_bits"),
        "fused_loss": option("use_liger_kernel"),
        "objective": method,
    }
