"""axolotl's settings: those of the module axolotl.cli.train, or of a lone recipe."""

from __future__ import annotations

import re
from typing import Any

from trainguard.api import (
    Command,
    ConfigFile,
    Document,
    Files,
    Flag,
    Launch,
    NotKnown,
    Setting,
    Unknown,
    dest_of,
    looks_like_flag,
    parse_flags,
    warning,
)
from trainguard_deepspeed.sections import EmbeddedConfig
from trainguard_recipes.diagnostics import MISPLACED_ARGUMENT, UNKNOWN_KEY
from trainguard_recipes.readers.arguments import DROPPED, Arguments, LoneProgram, keys_in, path_word
from trainguard_recipes.readers.hand_over import (
    hand_over,
    implied_by,
    module_names,
    quantization_bits,
)
from trainguard_recipes.readers.launcher_line import leave_ranks_to_ray, with_variables
from trainguard_recipes.readers.schema import Schema, keys_of
from trainguard_recipes.readers.values import by_pydantic
from trainguard_recipes.releases import AXOLOTL_RELEASES, behaves_since
from trainguard_recipes.sections import AXOLOTL, ToolSettings

MODULE = "axolotl.cli.train"
# The options of the command that are not keys of the recipe.
OWN_SWITCHES = ("debug", "debug_text_only", "shard")
OWN_OPTIONS = ("debug_num_examples", "prompter")
# The Trainer's fields, and the keys that set them.
_TRAINER_KEYS = {
    "per_device_train_batch_size": "micro_batch_size",
    "num_train_epochs": "num_epochs",
}
_SAME_NAME = (
    *("learning_rate", "weight_decay", "max_grad_norm", "adam_beta1", "adam_beta2"),
    *("adam_epsilon", "max_steps", "output_dir", "save_only_model"),
)
# The keys of fsdp_config that axolotl exports for Accelerate.
_FSDP_VARIABLES = {
    "activation_checkpointing": "FSDP_ACTIVATION_CHECKPOINTING",
    "offload_params": "FSDP_OFFLOAD_PARAMS",
    "sync_module_states": "FSDP_SYNC_MODULE_STATES",
    "cpu_ram_efficient_loading": "FSDP_CPU_RAM_EFFICIENT_LOADING",
    "use_orig_params": "FSDP_USE_ORIG_PARAMS",
    "state_dict_type": "FSDP_STATE_DICT_TYPE",
    "auto_wrap_policy": "FSDP_AUTO_WRAP_POLICY",
    "transformer_layer_cls_to_wrap": "FSDP_TRANSFORMER_CLS_TO_WRAP",
    "min_num_params": "FSDP_MIN_NUM_PARAMS",
    "reshard_after_forward": "FSDP_RESHARD_AFTER_FORWARD",
}
_PARALLEL_SIZES = (
    "tensor_parallel_size",
    "context_parallel_size",
    "sequence_parallel_degree",
    "expert_parallel_size",
    "dp_replicate_size",
)
_FUSED_LOSSES = ("liger_fused_linear_cross_entropy", "cut_cross_entropy", "chunked_cross_entropy")


def read_program(launch: Launch, program: Command) -> None:
    """Python Fire reads this command line. It takes any flag, with dashes or underscores."""
    words = program.words[1:]
    names = (word.flag_name for word in words if looks_like_flag(word.text))
    parsed = parse_flags(words, {name: Flag(dest_of(name), "?") for name in names})
    flags = parsed.settings.entries
    path = flags.pop("config", None) or (parsed.rest and parsed.rest[0].setting("The recipe"))
    opener = Arguments(launch, Schema(launch, AXOLOTL_RELEASES, ["train"]), program.origin)
    config = None
    with opener.unless_unknown():
        if not (path and isinstance(path.raw, str)) or re.match("https?://", path.raw):
            raise NotKnown(parsed.settings.gap or Unknown("axolotl is given no local recipe file"))
        config = opener.open(program.files, path)
    if parsed.settings.gap:
        opener.give_up(parsed.settings.gap)
    for key in (*OWN_SWITCHES, *OWN_OPTIONS, "local_rank"):
        flags.pop(key, None)
    _read(launch, opener, config, flags)


def command_for(launch: Launch, path: str, keys: frozenset[str]) -> list[str]:
    return ["axolotl", "train", path]


def read_lone(document: Document, launch: Launch, _: Files, keys: frozenset[str]) -> LoneProgram:
    arguments = Arguments(launch, Schema(launch, AXOLOTL_RELEASES, ["train"]), document.start)
    config = None
    with arguments.unless_unknown():
        config = arguments.load(document)
    _read(launch, arguments, config, {})
    return MODULE, [path_word(document)]


def _read(
    launch: Launch, arguments: Arguments, config: ConfigFile | None, flags: dict[str, Setting[Any]]
) -> None:
    keys = dict(keys_in(config)) if config else {}
    strict = "strict" in keys and keys["strict"].is_known_true()
    for name, flag in flags.items():
        key, nested, inner = name.partition("__")
        value = _flag_value(flag.raw)
        if strict and key not in keys:
            message = f"With strict: true, axolotl ignores {flag.name}, which is not in the file."
            fix = f"Add {key} to the file, or remove strict."
            launch.report(MISPLACED_ARGUMENT, warning(message, fix, flag))
        elif nested:
            block = keys[key].raw if key in keys else None
            keys[key] = flag.holding({**(block if isinstance(block, dict) else {}), inner: value})
        else:
            keys[key] = flag.holding(value)
    if "plugins" in keys:
        arguments.schema = _schema_with_plugins(launch, keys["plugins"])
    # A key with no value is the same as no key.
    written = [(key, setting) for key, setting in keys.items() if setting.raw is not None]
    for setting in arguments.add_keys(written, by_pydantic):
        _reject(arguments, setting)
    settings = launch[AXOLOTL] = arguments.finish("train")
    _flatten_fsdp_config(arguments, config)
    if settings.setting("use_ray").is_known_true():
        leave_ranks_to_ray(launch)
    hand_over(launch, arguments, _trainer(arguments, config), _model_options(launch, settings))


def _flag_value(text: Any) -> Any:
    words = {"true": True, "yes": True, "false": False, "no": False, "none": None, "null": None}
    return words.get(str(text).lower(), text)


def _schema_with_plugins(launch: Launch, plugins: Setting[Any]) -> Schema:
    """Each plugin adds keys. Those of axolotl's own plugins are in the table."""
    entries = AXOLOTL_RELEASES.of(launch).entries
    groups, unseen = [], None
    for name in map(str, plugins.raw if isinstance(plugins.raw, list) else ()):
        own = re.match(r"axolotl\.integrations\.(\w+)", name)
        if own and entries.get(own[1], {}).get("plugin"):
            groups.append(own[1])
        else:
            unseen = Unknown(f"the plugin {name} may add keys")
    return Schema(launch, AXOLOTL_RELEASES, ["train", *groups], unseen=unseen)


def _reject(arguments: Arguments, setting: Setting[Any]) -> None:
    # Dropping a key that is off changes nothing, and these prefixes mark YAML anchors.
    if not setting.raw or setting.name.startswith(("_", "x-", ".")):
        return
    release = arguments.schema.release
    plugins = [group for group, facts in release.entries.items() if facts.get("plugin")]
    owner = next(
        (each for each in plugins if dest_of(setting.name) in keys_of(release, each)), None
    )
    if owner and not arguments.schema.doubt:
        message = (
            f"{setting.name} belongs to axolotl's {owner} plugin, which the recipe does not load, "
            f"so {DROPPED.outcome}."
        )
        fix = f"Add the plugin of axolotl.integrations.{owner} to the list under plugins."
        arguments.launch.report(UNKNOWN_KEY, warning(message, fix, setting))
    else:
        arguments.reject(setting, DROPPED)


def _flatten_fsdp_config(arguments: Arguments, config: ConfigFile | None) -> None:
    """Store each key of the block as fsdp_config.KEY, without the old prefix fsdp_."""
    settings = arguments.settings
    block = settings.setting("fsdp_config")
    for name, value in block.raw.items() if isinstance(block.raw, dict) else ():
        origin = config.origin("fsdp_config", name) if config else block.origin
        key = f"fsdp_config.{str(name).removeprefix('fsdp_')}"
        settings[key] = Setting(f"fsdp_config.{name}", value, origin)


def fsdp_version(launch: Launch, settings: ToolSettings) -> Setting[Any]:
    written = [settings.setting(key) for key in ("fsdp_version", "fsdp_config.version")]
    default = written[0].holding(2 if behaves_since(launch, AXOLOTL_RELEASES, "0.20") else 1)
    return next((each.convert(int) for each in written if each.raw is not None), default)


def _precision(launch: Launch, settings: ToolSettings) -> str | None:
    bf16, fp16 = settings.value("bf16"), settings.value("fp16")
    if bf16 != "auto":
        return "bf16" if _flag_value(bf16) else "fp16" if fp16 else None
    capability = launch.gpu.value.capability if launch.gpu.known else None
    return "fp16" if fp16 or (capability and capability < (8, 0)) else "bf16"


def _trainer(arguments: Arguments, config: ConfigFile | None) -> dict[str, Setting[Any]]:
    launch, settings = arguments.launch, arguments.settings
    option = settings.setting
    trainer = {field: option(key) for field, key in _TRAINER_KEYS.items()}
    trainer |= {key: option(key) for key in _SAME_NAME}
    trainer = {field: setting for field, setting in trainer.items() if setting.raw is not None}

    def accumulation() -> Any:
        steps, total = option("gradient_accumulation_steps"), option("batch_size").value
        if total and not steps.given:
            raise NotKnown(Unknown("axolotl derives the accumulation steps from batch_size"))
        return steps.value

    def optimizer() -> Any:
        name = option("optimizer").value or "adamw_torch_fused"
        if name not in arguments.schema.trainer_release.entries["--optim"].get("choices", ()):
            raise NotKnown(Unknown(f"{option('optimizer')} is not one of the Trainer's optimizers"))
        return name

    warmup = option("warmup_steps")
    trainer |= {
        "gradient_accumulation_steps": implied_by(
            option("gradient_accumulation_steps"), accumulation
        ),
        "optim": implied_by(option("optimizer"), optimizer),
        "bf16": implied_by(option("bf16"), lambda: _precision(launch, settings) == "bf16"),
        "fp16": implied_by(option("fp16"), lambda: _precision(launch, settings) == "fp16"),
        "gradient_checkpointing": option("gradient_checkpointing").convert(bool),
        "warmup_steps": warmup if warmup.given else warmup.holding(Unknown("axolotl computes it")),
        "deepspeed": option("deepspeed").convert(lambda value: value or None),
    }
    deepspeed = option("deepspeed")
    if config and deepspeed.raw and isinstance(config.get("deepspeed"), dict):
        embedded = EmbeddedConfig("the deepspeed block", config, ("deepspeed",))
        trainer["deepspeed"] = (
            deepspeed.holding(embedded) if isinstance(deepspeed.raw, dict) else deepspeed
        )
    if option("activation_offloading").is_known_true():
        # axolotl then checkpoints the layers itself, and not through the Trainer.
        reason = Unknown("axolotl offloads the activations")
        trainer["gradient_checkpointing"] = option("activation_offloading").holding(reason)
    return trainer | _fsdp(arguments)


def _fsdp(arguments: Arguments) -> dict[str, Setting[Any]]:
    settings = arguments.settings
    modes, block = settings.setting("fsdp"), settings.setting("fsdp_config")
    if not (modes.given and modes.raw) and not (block.given and block.raw):
        return {}
    written = {key: settings.entries.get(f"fsdp_config.{key}") for key in _FSDP_VARIABLES}
    chosen = {key: setting for key, setting in written.items() if setting and setting.raw}
    options = {key: setting.raw for key, setting in written.items() if setting}
    version = fsdp_version(arguments.launch, settings)
    words = " ".join(map(str, modes.raw)) if isinstance(modes.raw, list) else None
    if version.raw == 2 or not words:
        words = "full_shard auto_wrap" if "auto_wrap_policy" in options else "full_shard"
    if options.pop("offload_params", None):
        words += " offload"
    # Older releases of the Trainer see most of the block only through Accelerate's variables.
    variables = [(_FSDP_VARIABLES[key], _as_variable(each)) for key, each in chosen.items()]
    if version.raw == 2:
        variables.append(("FSDP_VERSION", version))
    arguments.launch.env = with_variables(arguments.launch.env, variables)
    return {
        "fsdp": (modes if modes.given else block).holding(words),
        "fsdp_config": implied_by(block, lambda: {**options, "fsdp_version": version.value}),
    }


def _as_variable(setting: Setting[Any]) -> Setting[Any]:
    return setting.holding("true") if setting.raw is True else setting


def _model_options(launch: Launch, settings: ToolSettings) -> dict[str, Setting[Any]]:
    option, adapter = settings.setting, settings.setting("adapter")

    def tuning() -> str:
        if any(option(key).value not in (None, 0, 1) for key in _PARALLEL_SIZES):
            raise NotKnown(Unknown("axolotl's parallel layouts are not estimated"))
        if adapter.value in ("lora", "qlora"):
            return "lora"
        partial = adapter.value or option("unfrozen_parameters").value
        return "other" if partial or option("lisa_n_layers").value else "full"

    def attention() -> Any:
        flash = "flash_attention_2" if option("flash_attention").value else None
        return option("attn_implementation").value or flash

    def objective() -> Any:
        reward = option("reward_model").value or option("process_reward_model").value
        return option("rl").value or ("reward" if reward else "sft")

    dtypes = {"bf16": "bfloat16", "fp16": "float16", None: "float32"}
    targets = option("lora_target_modules").convert(module_names)
    if option("lora_target_linear").is_known_true():
        targets = option("lora_target_linear").holding(["all-linear"])
    fused = next(
        (option(key) for key in _FUSED_LOSSES if option(key).raw), option(_FUSED_LOSSES[0])
    )
    return {
        "model": option("base_model"),
        "seq_len": option("sequence_len"),
        "dtype": implied_by(option("bf16"), lambda: dtypes[_precision(launch, settings)]),
        "attn_implementation": implied_by(option("attn_implementation"), attention),
        "tuning": implied_by(adapter, tuning),
        "lora_rank": option("lora_r"),
        "lora_targets": targets,
        "quantization_bits": quantization_bits(settings),
        "fused_loss": fused.convert(bool),
        "objective": implied_by(option("rl"), objective),
    }
