"""LLaMA-Factory's settings: those of each rank's program, or of a lone recipe."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trainguard.api import (
    Command,
    ConfigFile,
    ConfigSyntaxError,
    Document,
    Files,
    Launch,
    NotKnown,
    Setting,
    Settings,
    Unknown,
    Word,
    error,
    has_hole,
    load_config,
    looks_like_flag,
    warning,
)
from trainguard_recipes.diagnostics import MISPLACED_ARGUMENT
from trainguard_recipes.readers.arguments import (
    REFUSED,
    TOLERATED,
    Arguments,
    Fate,
    LoneProgram,
    keys_in,
    path_word,
)
from trainguard_recipes.readers.file_argument import adds_local_rank, report_file_not_alone
from trainguard_recipes.readers.hand_over import hand_over, implied_by, module_names, trainer_fields
from trainguard_recipes.readers.schema import Schema
from trainguard_recipes.readers.values import Conversion, after_omegaconf, unconverted
from trainguard_recipes.recognition import RECIPE_SUFFIXES
from trainguard_recipes.releases import LLAMAFACTORY_RELEASES, behaves_since
from trainguard_recipes.sections import LLAMAFACTORY

MODULE = "llamafactory.launcher"
# These select another schema, or let Ray place the ranks.
OTHER_MODES = ("USE_V1", "USE_MCA", "USE_RAY", "USE_KT")
_ATTENTION = {"disabled": "eager", "sdpa": "sdpa", "fa2": "flash_attention_2"}
_OTHER_TUNING = ("use_galore", "use_apollo", "use_badam", "use_unsloth", "use_llama_pro")


class _Override(Setting[Any]):
    """A key=value word after the file. A fix must change that word, and not the file."""

    def written_as(self, value: object) -> str:
        return f'"{self.name}={value}"' if "'" in str(value) else f"{self.name}={value}"


def since(launch: Launch, first: str) -> bool:
    return behaves_since(launch, LLAMAFACTORY_RELEASES, first)


def is_enabled(env: Settings, name: str) -> bool:
    return name in env and str(env[name].raw).lower() in ("1", "true", "y")


def read_program(launch: Launch, program: Command, unseen: Unknown | None = None) -> None:
    if mode := next((name for name in OTHER_MODES if is_enabled(launch.env, name)), None):
        launch.unread.append(Unknown(f"LLaMA-Factory's settings are not read under {mode}"))
        return
    schema = Schema(launch, LLAMAFACTORY_RELEASES, ["train"], unseen=unseen)
    arguments, words = Arguments(launch, schema, program.origin), program.words[1:]
    lenient = is_enabled(launch.env, "ALLOW_EXTRA_ARGS") and since(launch, "0.9.2")
    fate = TOLERATED if lenient else REFUSED
    path = _recipe_among(words)
    if path is None:
        arguments.reject_words(arguments.add_flags(words), fate)
    elif path is not words[0] or adds_local_rank(launch):
        report_file_not_alone(arguments, arguments.title, path, words, "first")
    elif len(words) > 1 and not since(launch, "0.9.3"):
        report_file_not_alone(arguments, str(schema.release), path, words)
    else:
        _report_json(arguments, path)
        overrides = _overrides(arguments, words[1:], fate)
        with arguments.unless_unknown():
            omegaconf = since(launch, "0.9.4")
            config = arguments.open(program.files, path.setting("The recipe"), omegaconf=omegaconf)
            _add_file(arguments, config, overrides, fate)
        for setting in arguments.add_keys(overrides.items(), after_omegaconf):
            arguments.reject(setting, fate)
    _finish(launch, arguments)


def command_for(launch: Launch, path: str, keys: frozenset[str]) -> list[str]:
    return ["llamafactory-cli", "train", path]


def read_lone(document: Document, launch: Launch, _: Files, keys: frozenset[str]) -> LoneProgram:
    unseen = None
    if any(key.endswith("_parallel_size") for key in keys):
        unseen = Unknown("the recipe is for LLaMA-Factory's Megatron mode, which is not read")
    schema = Schema(launch, LLAMAFACTORY_RELEASES, ["train"], unseen=unseen)
    arguments = Arguments(launch, schema, document.start)
    _report_json(arguments, path_word(document))
    with arguments.unless_unknown():
        config = arguments.load(document, omegaconf=since(launch, "0.9.4"))
        _add_file(arguments, config, {}, REFUSED)
    if unseen:
        arguments.give_up(unseen)
    _finish(launch, arguments)
    return MODULE, [path_word(document)]


def _report_json(arguments: Arguments, path: Word) -> None:
    if path.text.endswith(".json") and str(arguments.schema.release.version) == "0.9.5":
        message = f"LLaMA-Factory 0.9.5 fails with an AttributeError on JSON such as {path.text}."
        fix = "Rename the file so that it ends in .yaml. JSON is also valid YAML."
        arguments.launch.report(MISPLACED_ARGUMENT, error(message, fix, path.origin))


def _recipe_among(words: Sequence[Word]) -> Word | None:
    """Return the first word that names a recipe file and is not the value of a flag."""
    for before, word in zip((Word(""), *words), words, strict=False):
        is_value = looks_like_flag(before.text) and "=" not in before.text
        if word.text.endswith(RECIPE_SUFFIXES) and "=" not in word.text and not is_value:
            return word
    return None


def _add_file(
    arguments: Arguments, config: ConfigFile, overrides: dict[str, Setting[Any]], fate: Fate
) -> None:
    convert: Conversion = after_omegaconf if since(arguments.launch, "0.9.4") else unconverted
    kept = [(key, setting) for key, setting in keys_in(config) if key not in overrides]
    for setting in arguments.add_keys(kept, convert):
        arguments.reject(setting, fate)


def _overrides(arguments: Arguments, words: Sequence[Word], fate: Fate) -> dict[str, Setting[Any]]:
    """Read the key=value words after the file, as OmegaConf.from_cli does."""
    overrides: dict[str, Setting[Any]] = {}
    after_flag = False
    for word in words:
        key, equals, text = word.text.partition("=")
        if has_hole(key):
            arguments.give_up(Unknown.within(key))
        elif looks_like_flag(key):
            message = (
                f"After a recipe file, LLaMA-Factory accepts only key=value. It takes {key} for "
                f"an unknown key, so {fate.outcome}."
            )
            fix = f"Write {key.lstrip('-').replace('-', '_')}=VALUE."
            finding = (error if fate is REFUSED else warning)(message, fix, word.origin)
            arguments.launch.report(MISPLACED_ARGUMENT, finding)
        elif equals or not after_flag:
            key, dot, _ = key.partition(".")
            value = (
                Unknown(f"{word.flag_name} changes a part of {key}") if dot else _yaml_value(text)
            )
            overrides[key] = _Override(key, value, word.origin, varies=word.varies)
        after_flag = looks_like_flag(key) and not equals
        arguments.launch.mark_read(word)
    return overrides


def _yaml_value(text: str) -> Any:
    try:
        return load_config(Document(f"value: {text}", Word("").origin), "yaml").get("value")
    except (ConfigSyntaxError, NotKnown):
        return text


def _finish(launch: Launch, arguments: Arguments) -> None:
    settings = launch[LLAMAFACTORY] = arguments.finish("train")
    option = settings.setting
    trainer = trainer_fields(arguments)
    # It switches checkpointing on in the model itself, whatever the Trainer is told.
    disabled = option("disable_gradient_checkpointing")
    if not option("gradient_checkpointing").is_known_true():
        trainer["gradient_checkpointing"] = implied_by(disabled, lambda: not disabled.value)
    method, stage = option("finetuning_type"), option("stage")

    def tuning() -> str:
        other = method.value not in ("lora", "full") or any(option(k).value for k in _OTHER_TUNING)
        return "other" if other else str(method.value)

    def dtype() -> str:
        if option("pure_bf16").value:
            return "bfloat16"
        if method.value == "full":
            return "float32"
        return "bfloat16" if option("bf16").value else "float16" if option("fp16").value else "auto"

    model = {
        "model": option("model_name_or_path"),
        "seq_len": option("cutoff_len"),
        "dtype": implied_by(option("pure_bf16"), dtype),
        "attn_implementation": option("flash_attn").convert(lambda name: _ATTENTION.get(str(name))),
        "tuning": implied_by(method, tuning),
        "lora_rank": option("lora_rank"),
        "lora_targets": option("lora_target").convert(module_names),
        "quantization_bits": option("quantization_bit"),
        "fused_loss": option("enable_liger_kernel"),
        "objective": stage.convert(lambda name: "sft" if name == "pt" else name),
    }
    hand_over(launch, arguments, trainer, model)
