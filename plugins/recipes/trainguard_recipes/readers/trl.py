"""Reads TRL's arguments: those of its own scripts, of a program with TrlParser, or a lone file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from trainguard.api import (
    Command,
    ConfigFile,
    Document,
    Files,
    Launch,
    Setting,
    Unknown,
    Word,
    error,
    source_of,
    warning,
)
from trainguard_recipes.diagnostics import MISPLACED_ARGUMENT
from trainguard_recipes.readers.arguments import (
    DROPPED,
    REFUSED,
    TOLERATED,
    Arguments,
    Fate,
    LoneProgram,
    keys_in,
    path_word,
)
from trainguard_recipes.readers.hand_over import (
    first_of,
    hand_over,
    implied_by,
    module_names,
    quantization_bits,
    trainer_fields,
)
from trainguard_recipes.readers.launcher_line import (
    accelerate_knows,
    torchrun_knows,
    with_variables,
)
from trainguard_recipes.readers.schema import Schema, keys_of
from trainguard_recipes.readers.values import as_argparse_default
from trainguard_recipes.releases import TRL_RELEASES, behaves_since
from trainguard_recipes.sections import TRL

_METHODS = ("sft", "dpo", "grpo", "kto", "rloo", "reward", "distillation")
_REFUSED_OR_DROPPED = Fate(warning, "the script refuses it or ignores it")


class Leftovers(NamedTuple):
    """What TrlParser does not use itself."""

    keys: list[Setting[Any]]
    words: list[Word]
    variables: list[tuple[str, Setting[Any]]]


def script_facts(launch: Launch, method: str) -> dict[str, Any] | None:
    """Return what the table says about trl/scripts/METHOD.py, if the release has it."""
    return TRL_RELEASES.of(launch).entries.get(f"script {method}")


def parse(arguments: Arguments, command: Command, words: Sequence[Word]) -> Leftovers:
    """Do what TrlParser.parse_args_and_config does."""
    words, leftovers = list(words), Leftovers([], [], [])
    index = next((i for i, word in enumerate(words) if word.flag_name == "--config"), None)
    if index is not None:
        flag = words.pop(index)
        if flag.text == "--config" and index < len(words):
            with arguments.unless_unknown():
                path = words.pop(index).setting("--config")
                leftovers = _add_file(arguments, arguments.open(command.files, path))
        else:
            message = (
                f"TRL reads a recipe only from the two words --config FILE, so with {flag.text} "
                "the file is not read and the job fails."
            )
            fix = f"Write --config {flag.text.partition('=')[2] or 'FILE'}."
            if not arguments.schema.unseen:
                arguments.launch.report(MISPLACED_ARGUMENT, error(message, fix, flag.origin))
            arguments.give_up(Unknown(f"{flag.text} is not read"))
    return leftovers._replace(words=arguments.add_flags(words))


def _add_file(arguments: Arguments, config: ConfigFile) -> Leftovers:
    keys = [(key, setting) for key, setting in keys_in(config) if key != "env"]
    return Leftovers(arguments.add_keys(keys, as_argparse_default), [], keys_in(config, "env"))


def read_own_script(launch: Launch, program: Command, method: str) -> None:
    """Read the arguments of trl/scripts/METHOD.py."""
    if facts := script_facts(launch, method):
        schema = Schema(launch, TRL_RELEASES, facts["groups"])
        read_arguments(launch, program, schema, method, facts["leftovers"])


def read_arguments(
    launch: Launch,
    program: Command,
    schema: Schema,
    method: str,
    tolerance: str,
    gap: Unknown | None = None,
) -> None:
    """`tolerance` is the text of the arguments that the script gives to parse_args_and_config."""
    arguments = Arguments(launch, schema, program.origin)
    leftovers = parse(arguments, program, program.words[1:])
    launch.env = with_variables(launch.env, leftovers.variables)
    drops_all = "return_remaining_strings=True" in tolerance
    drops_keys = drops_all or "fail_with_unknown_args=False" in tolerance
    drops_keys = drops_keys or not behaves_since(launch, TRL_RELEASES, "0.19")
    source = source_of(launch)
    # A user's script that asks for the remaining strings may use them.
    dropped = TOLERATED if drops_all and source else DROPPED
    for setting in leftovers.keys:
        # The same file may also serve `trl`, which gives such keys to the launcher.
        if drops_keys and _is_for_launcher(launch, setting.name):
            continue
        if not (schema.unseen and setting.name in source.text):
            arguments.reject(setting, dropped if drops_keys else REFUSED)
    arguments.reject_words(leftovers.words, dropped if drops_all else REFUSED)
    if gap:
        arguments.give_up(gap)
    finish(launch, arguments, method)


def likely_method(launch: Launch, keys: frozenset[str]) -> str:
    """Return the method whose script knows the most of these keys."""
    release = TRL_RELEASES.of(launch)
    scripts = {method: facts for method in _METHODS if (facts := script_facts(launch, method))}

    def known_keys(method: str) -> int:
        groups = scripts[method]["groups"]
        return sum(any(key in keys_of(release, group) for group in groups) for key in keys)

    return max(scripts, key=known_keys)


def command_for(launch: Launch, path: str, keys: frozenset[str]) -> list[str]:
    return ["trl", likely_method(launch, keys), "--config", path]


def read_lone(document: Document, launch: Launch, _: Files, keys: frozenset[str]) -> LoneProgram:
    """The file may be for `trl` or for any script, so its keys decide which method it trains."""
    method = likely_method(launch, keys)
    unseen = Unknown("a script may define keys of its own", "check the command that uses the file")
    schema = Schema(
        launch, TRL_RELEASES, (script_facts(launch, method) or {})["groups"], unseen=unseen
    )
    arguments = Arguments(launch, schema, document.start)
    with arguments.unless_unknown():
        for setting in _add_file(arguments, arguments.load(document)).keys:
            if not _is_for_launcher(launch, setting.name):
                arguments.reject(setting, _REFUSED_OR_DROPPED)
    finish(launch, arguments, method)
    return f"trl.scripts.{method}", [Word("--config", document.start), path_word(document)]


def _is_for_launcher(launch: Launch, key: str) -> bool:
    flag = Word(f"--{key}")
    return key == "accelerate_config" or torchrun_knows(flag) or accelerate_knows(launch, flag)


def finish(launch: Launch, arguments: Arguments, method: str) -> None:
    settings = launch[TRL] = arguments.finish(method)
    option = settings.setting
    trainer = trainer_fields(arguments)
    if method and option("bf16").raw is None:
        trainer["bf16"] = implied_by(option("bf16"), lambda: not option("fp16").value)
    checkpointing = option("gradient_checkpointing")
    if method and checkpointing.raw is None and behaves_since(launch, TRL_RELEASES, "1.20"):
        renamed = option("activation_checkpointing")
        trainer["gradient_checkpointing"] = checkpointing.holding(True)
        if renamed.raw is None:
            trainer.pop("activation_checkpointing", None)
    peft, liger = option("use_peft"), option("use_liger_kernel")
    chunked = option("loss_type").raw == "chunked_nll"
    model = {
        "model": option("model_name_or_path"),
        "seq_len": first_of(settings, "max_length", "max_seq_length"),
        "dtype": first_of(settings, "dtype", "torch_dtype"),
        "attn_implementation": option("attn_implementation"),
        "tuning": implied_by(peft, lambda: {True: "lora", False: "full"}.get(bool(peft.value))),
        "lora_rank": option("lora_r"),
        "lora_targets": option("lora_target_modules").convert(module_names),
        "quantization_bits": quantization_bits(settings),
        "fused_loss": implied_by(liger, lambda: chunked or bool(liger.value)),
        "objective": Setting("method", method or None, settings.origin, given=False),
    }
    if peft.raw is None:  # the script does not use TRL's ModelConfig
        del model["tuning"]
    hand_over(launch, arguments, trainer, model)
