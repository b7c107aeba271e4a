"""What the Trainer passes to Accelerate for its settings `fsdp` and `fsdp_config`.

Before 5.0 it sets FSDP_* variables, and since then it passes arguments to the plugin. Both replace
the launcher's values. Since 5.4 it no longer passes the strategy. Since 5.10 it uses FSDP2 by
default and sets nearly every field itself.
"""

from __future__ import annotations

from typing import Any

from trainguard.api import (
    Document,
    Launch,
    NotKnown,
    Origin,
    Section,
    Setting,
    Settings,
    Unknown,
    ValueType,
    error,
    find_config,
    invalid,
    nearest_name,
    one_of,
    read_config,
)
from trainguard_accelerate.sections import FSDP_INVALID_VALUE, fsdp_values
from trainguard_transformers.diagnostics import FSDP_OPTION
from trainguard_transformers.readers.trainer import TRAINER_INPUT
from trainguard_transformers.sections import RECIPE, TrainerArguments

# The keys of the Trainer's `fsdp_config`, and the fields that it then sets on the plugin.
FSDP_CONFIG = Section[Settings]("trainer.fsdp_config")
PLUGIN_ARGUMENTS = Section[Settings]("trainer.fsdp")

_STRATEGIES = tuple(strategy.lower() for strategy in fsdp_values.STRATEGIES)
OPTIONS = (*_STRATEGIES, "offload", "auto_wrap")
_FSDP1_DEFAULTS = {
    "backward_prefetch": "NO_PREFETCH",
    "forward_prefetch": False,
    "use_orig_params": True,
    "sync_module_states": True,
}


def plugin_arguments(launch: Launch, trainer: TrainerArguments) -> Settings | None:
    """Return the plugin's fields that the Trainer sets, or None if it does not turn FSDP on."""
    flag, on = trainer.fsdp, trainer.asks_for("fsdp")
    _report_unquoted_options(launch, flag)
    try:
        rewritten = launch.versions.match("transformers", ">=5.10")
        if rewritten and not on:
            return None
        options = _read_options(launch, flag, rewritten) if on else []
        config = launch[FSDP_CONFIG] = _read_config(launch, trainer.fsdp_config)
        if not on or config.value("xla"):
            return None
        read = _arguments_since_5_10 if rewritten else _arguments_before_5_10
        launch[PLUGIN_ARGUMENTS] = read(launch, trainer, options, config)
    except NotKnown as stop:
        return Settings(gap=stop.unknown) if on and flag.known else None
    return launch[PLUGIN_ARGUMENTS]


def late_changes(launch: Launch) -> dict[str, Setting[Any]]:
    """Return what the Trainer sets on the finished plugin before 5.10, even without `fsdp`."""
    config, key = launch.get(FSDP_CONFIG), "activation_checkpointing"
    if config and key in config and launch.versions.match("transformers", "<5.10"):
        return {key: config[key].convert(bool)}
    return {}


def _read_config(launch: Launch, setting: Setting[Any]) -> Settings:
    """Return the keys of `fsdp_config`, without their optional prefix."""
    raw = setting.raw
    if raw is None or not (setting.given or setting.known):
        return Settings(origin=setting.origin, gap=setting.unknown)
    keys: list[tuple[str, Any, Origin]]
    if isinstance(raw, dict):
        written = launch[RECIPE].trainer if RECIPE in launch else Settings()
        keys = [
            (str(key), value, written.entries.get(f"fsdp_config.{key}", setting).origin)
            for key, value in raw.items()
        ]
    elif isinstance(raw, str) and raw.startswith("{"):
        document = Document(raw, setting.origin._replace(file=None))
        inline = read_config(launch, document, "json", "The Trainer")
        keys = [(key, _from_text(value), setting.origin) for key, value in inline.data.items()]
    elif launch.program is not None and isinstance(raw, str):
        document = find_config(launch, launch.program.files, setting)
        file = read_config(launch, document, "json", "The Trainer")
        keys = [(key, value, file.origin(key)) for key, value in file.data.items()]
    else:
        return Settings(gap=setting.unknown or Unknown(f"{setting} was not read"))
    config = Settings(origin=setting.origin)
    for key, value, origin in sorted(keys, key=lambda each: each[0].startswith("fsdp_")):
        config[key.removeprefix("fsdp_")] = Setting(f"fsdp_config.{key}", value, origin)
    return config


def _from_text(value: Any) -> Any:
    """In JSON on the command line, the Trainer converts booleans and integers in quotes."""
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _refuse(launch: Launch, flag: Setting[Any], cause: str, fix: str) -> NotKnown:
    launch.report(FSDP_OPTION, error(f"The Trainer refuses {flag}, because {cause}.", fix, flag))
    return NotKnown(Unknown(f"the Trainer refuses {flag}"))


def _report_unquoted_options(launch: Launch, flag: Setting[Any]) -> None:
    words = launch[TRAINER_INPUT].positional if TRAINER_INPUT in launch else ()
    extra = [word.text for word in words if word.text in OPTIONS]
    if extra and flag.given and flag.known:
        message = f"{flag.name} takes one word, so {extra[0]} is left over and the parser fails."
        fix = f'Write {flag.name} "{" ".join([str(flag.value), *extra])}", with the quotes.'
        launch.report(FSDP_OPTION, error(message, fix, flag))


def _converted(launch: Launch, setting: Setting[Any], expected: ValueType) -> Setting[Any]:
    typed = expected.convert(setting)
    if typed is None:
        message, fix = expected.refusal(setting)
        launch.report(FSDP_INVALID_VALUE, error(f"{message} Every worker fails.", fix, setting))
    return typed or invalid(setting)


def _read_options(launch: Launch, flag: Setting[Any], rewritten: bool) -> list[str]:
    if flag.value is True:
        return []
    options: list[str] = flag.value.split()
    for option in options:
        if option not in OPTIONS and not (rewritten and option.upper() in fsdp_values.STRATEGIES):
            meant = nearest_name(option, OPTIONS) or flag.written_as("full_shard")
            fix = f"Write {meant}."
            raise _refuse(launch, flag, f"{option!r} is not one of {', '.join(OPTIONS)}", fix)
    if not rewritten and options == ["offload"]:
        fix = "Write {}.".format(flag.written_as('"full_shard offload"'))
        raise _refuse(launch, flag, "offload must be combined with a strategy", fix)
    if not rewritten and {"full_shard", "shard_grad_op"} <= set(options):
        raise _refuse(launch, flag, "it names two strategies", "Keep only one of them.")
    return options


def _implied(flag: Setting[Any], value: Any) -> Setting[Any]:
    return Setting(f"the setting that {flag} implies", value, flag.origin)


def _entry(config: Settings, key: str, default: Any) -> Setting[Any]:
    return config.setting(key, default, f"fsdp_config.{key}")


def _take(arguments: Settings, config: Settings, **defaults: Any) -> None:
    for key, default in defaults.items():
        arguments[key] = _entry(config, key, default)


def _take_version(launch: Launch, arguments: Settings, config: Settings, default: int) -> object:
    version = _entry(config, "version", default)
    arguments["version"] = _converted(launch, version, ValueType(int, "1 or 2"))
    return arguments["version"].value


def _arguments_before_5_10(
    launch: Launch, trainer: Settings, options: list[str], config: Settings
) -> Settings:
    flag = trainer["fsdp"]
    arguments = Settings(origin=flag.origin)
    strategies = [option for option in options if option in _STRATEGIES] or (
        [] if options else ["full_shard"]
    )
    strategy = flag.holding(strategies[-1]) if strategies else None
    if "offload" in options:
        arguments["cpu_offload"] = _implied(flag, True)
    for key in ("min_num_params", "transformer_layer_cls_to_wrap"):
        if (old := trainer.entries.get(f"fsdp_{key}")) and old.given and old.raw:
            config[key] = old
    if "auto_wrap" in options:
        by_size = _is_positive(config.value("min_num_params"))
        arguments["auto_wrap_policy"] = _implied(flag, fsdp_values.POLICIES[by_size])
        _take_wrapping(arguments, config)
    _take(arguments, config, cpu_ram_efficient_loading=False, sync_module_states=True)
    if strategy:
        arguments["sharding_strategy"] = strategy
    if launch.versions.match("transformers", "<5"):
        _take(arguments, config, **_FSDP1_DEFAULTS)
        return arguments
    is_fsdp2 = _take_version(launch, arguments, config, 1) == 2
    if not is_fsdp2:
        _take(arguments, config, **_FSDP1_DEFAULTS)
    if launch.versions.match("transformers", "<5.4"):
        _take(arguments, config, reshard_after_forward=False if is_fsdp2 else "FULL_SHARD")
    else:
        _take_reshard(arguments, config, strategy, is_fsdp2)
        if not is_fsdp2:
            arguments.entries.pop("sharding_strategy", None)
    return arguments


def _arguments_since_5_10(
    launch: Launch, trainer: Settings, options: list[str], config: Settings
) -> Settings:
    flag = trainer["fsdp"]
    arguments = Settings(origin=flag.origin)
    _take(arguments, config, cpu_ram_efficient_loading=False, state_dict_type="FULL_STATE_DICT")
    is_fsdp2 = _take_version(launch, arguments, config, 2) == 2
    strategies = [option for option in options if option.upper() in fsdp_values.STRATEGIES]
    for option in strategies if is_fsdp2 else ():
        if option not in _STRATEGIES[:2]:
            cause = f"{option} works only with FSDP1 and {_version_of(arguments)}"
            raise _refuse(launch, flag, cause, _fsdp2_fix(flag, option))
    _take_reshard(arguments, config, flag.holding(strategies[0]) if strategies else None, is_fsdp2)
    if not is_fsdp2:
        _take(arguments, config, **_FSDP1_DEFAULTS)
    if config.value("cpu_offload", "offload" in options):
        arguments["cpu_offload"] = _implied(config.get("cpu_offload") or flag, True)
    if "activation_checkpointing" in config:
        _take(arguments, config, activation_checkpointing=False)
    policy = _entry(config, "auto_wrap_policy", fsdp_values.POLICIES[0])
    arguments["auto_wrap_policy"] = _converted(launch, policy, one_of(fsdp_values.POLICIES))
    _take_wrapping(arguments, config)
    return arguments


def _version_of(arguments: Settings) -> str:
    version = arguments["version"]
    return f"{version} selects FSDP2" if version.given else "this release uses FSDP2 by default"


def _fsdp2_fix(flag: Setting[Any], option: str) -> str:
    full_shard = flag.written_as("full_shard")
    if option.startswith("hybrid"):
        return (
            f"Write {full_shard}. For hybrid sharding, also set"
            " parallelism_config_dp_replicate_size and parallelism_config_dp_shard_size in an"
            " Accelerate config."
        )
    return f"Write {full_shard}, or remove {flag.name} to train with DDP."


def _take_reshard(
    arguments: Settings, config: Settings, strategy: Setting[str] | None, is_fsdp2: bool
) -> None:
    _take(arguments, config, reshard_after_forward=True if is_fsdp2 else "FULL_SHARD")
    if strategy and config.get("reshard_after_forward") is None:
        shards = strategy.value != "shard_grad_op"
        arguments["reshard_after_forward"] = _implied(strategy, shards) if is_fsdp2 else strategy


def _take_wrapping(arguments: Settings, config: Settings) -> None:
    if _is_positive(config.value("min_num_params")):
        arguments["min_num_params"] = config["min_num_params"]
    classes = config.get("transformer_layer_cls_to_wrap")
    if classes and classes.raw is not None:
        joined = classes.convert(lambda names: names if isinstance(names, str) else ",".join(names))
        arguments["transformer_cls_names_to_wrap"] = joined


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value > 0
