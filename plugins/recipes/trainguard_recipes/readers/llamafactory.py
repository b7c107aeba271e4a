"""LLaMA-Factory: `llamafactory-cli train`, src/train.py, and a lone recipe."""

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
from trainguard.launchers import visible_gpus
from trainguard_recipes.diagnostics import MISPLACED_ARGUMENT, NODES_APART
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
from trainguard_recipes.readers.launcher_line import (
    as_flag,
    imply_absent_variables,
    start,
    text_of,
    variable,
    words_at,
)
from trainguard_recipes.readers.schema import Schema
from trainguard_recipes.readers.values import Conversion, after_omegaconf, unconverted
from trainguard_recipes.recognition import RECIPE_SUFFIXES
from trainguard_recipes.releases import LLAMAFACTORY_RELEASES, behaves_since
from trainguard_recipes.sections import LLAMAFACTORY

_MODULE = "llamafactory.launcher"
# These select another schema, or let Ray place the ranks.
_OTHER_MODES = ("USE_V1", "USE_MCA", "USE_RAY", "USE_KT")
_ATTENTION = {"disabled": "eager", "sdpa": "sdpa", "fa2": "flash_attention_2"}
_OTHER_TUNING = ("use_galore", "use_apollo", "use_badam", "use_unsloth", "use_llama_pro")


def _since(launch: Launch, first: str) -> bool:
    return behaves_since(launch, LLAMAFACTORY_RELEASES, first)


def is_enabled(env: Settings, name: str) -> bool:
    return name in env and str(env[name].raw).lower() in ("1", "true", "y")


def expand(command: Command, _: str, words: Sequence[Word], launch: Launch) -> Command | None:
    env = command.env
    if any(is_enabled(env, name) for name in _OTHER_MODES):
        return None
    forced = variable(command, "FORCE_TORCHRUN")
    nodes = variable(command, "NNODES", "1")
    one_gpu = visible_gpus(command.placement, env).raw in (0, 1)
    if one_gpu and forced.known and not is_enabled(env, "FORCE_TORCHRUN"):
        if _several(nodes):
            message = (
                f"With one GPU, LLaMA-Factory starts no torchrun and ignores {nodes}, so each node "
                "trains alone."
            )
            launch.report(NODES_APART, warning(message, "Set FORCE_TORCHRUN=1.", nodes))
        return start(command, "python", [], _MODULE, words)

    rank = variable(command, "NODE_RANK" if _since(launch, "0.9.1") else "RANK", "0")
    imply_absent_variables(launch, env, node_rank=rank.name)
    address = variable(command, "MASTER_ADDR", "127.0.0.1")
    # The real default is a random port, which is harmless on one node and reported on several.
    port = variable(command, "MASTER_PORT", "29500")
    flags = as_flag("--nproc_per_node", variable(command, "NPROC_PER_NODE", "gpu"))
    elastic = "RDZV_ID" in env and _since(launch, "0.9.3")
    if elastic:
        if "MIN_NNODES" in env and "MAX_NNODES" in env:
            bounds = env["MIN_NNODES"], env["MAX_NNODES"]
            nodes = Setting(
                "MIN_NNODES:MAX_NNODES", ":".join(map(text_of, bounds)), bounds[0].origin
            )
        flags += as_flag("--rdzv_id", env["RDZV_ID"]) + words_at(
            command.origin, "--rdzv_backend=c10d"
        )
        flags += as_flag("--rdzv_endpoint", address, f"{text_of(address)}:{text_of(port)}")
    else:
        flags += as_flag("--node_rank", rank) + as_flag("--master_addr", address)
        flags += as_flag("--master_port", port)
    if _several(nodes):
        _report_nodes_apart(launch, command, nodes, port, None if elastic else rank)
    # It joins its arguments into one line, and splits that at every space.
    split = [word._replace(text=text) for word in words for text in word.text.split()]
    return start(command, "torchrun", as_flag("--nnodes", nodes) + flags, _MODULE, split)


def _several(nodes: Setting[Any]) -> bool:
    most = str(nodes.raw).rpartition(":")[2]
    return most.isdecimal() and most.lstrip("0") not in ("", "1")


def _report_nodes_apart(
    launch: Launch,
    command: Command,
    nodes: Setting[Any],
    port: Setting[Any],
    rank: Setting[Any] | None,
) -> None:
    if port.known and not port.given:
        message = (
            "MASTER_PORT is not set, so LLaMA-Factory picks a random port on each node, and the "
            f"nodes of {nodes} never meet."
        )
        fix = "Export the same MASTER_PORT on every node, such as 29500."
        launch.report(NODES_APART, error(message, fix, nodes))
    # Under srun or mpirun, the rule node-rank-repeated reports this.
    if rank and rank.known and not rank.given and not command.placement.spawner:
        old = command.env.entries.get("RANK")
        if old and rank.name == "NODE_RANK":
            message = (
                f"LLaMA-Factory reads NODE_RANK from 0.9.1 on and ignores {old}, so every node of "
                f"{nodes} is node 0 and the job hangs."
            )
            severity = error if LLAMAFACTORY_RELEASES.of(launch).version else warning
            launch.report(NODES_APART, severity(message, "Set NODE_RANK in place of RANK.", old))


def read_program(launch: Launch, program: Command, unseen: Unknown | None = None) -> None:
    if mode := next((name for name in _OTHER_MODES if is_enabled(launch.env, name)), None):
        launch.unread.append(Unknown(f"LLaMA-Factory's settings are not read under {mode}"))
        return
    schema = Schema(launch, LLAMAFACTORY_RELEASES, ["train"], unseen=unseen)
    arguments, words = Arguments(launch, schema, program.origin), program.words[1:]
    lenient = is_enabled(launch.env, "ALLOW_EXTRA_ARGS") and _since(launch, "0.9.2")
    fate = TOLERATED if lenient else REFUSED
    path = _recipe_among(words)
    if path is None:
        arguments.reject_words(arguments.add_flags(words), fate)
    elif path is not words[0] or adds_local_rank(launch):
        report_file_not_alone(arguments, arguments.title, path, words, "first")
    elif len(words) > 1 and not _since(launch, "0.9.3"):
        report_file_not_alone(arguments, str(schema.release), path, words)
    else:
        _report_json(arguments, path)
        overrides = _overrides(arguments, words[1:], fate)
        with arguments.unless_unknown():
            omegaconf = _since(launch, "0.9.4")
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
        config = arguments.load(document, omegaconf=_since(launch, "0.9.4"))
        _add_file(arguments, config, {}, REFUSED)
    if unseen:
        arguments.give_up(unseen)
    _finish(launch, arguments)
    return _MODULE, [path_word(document)]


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
    convert: Conversion = after_omegaconf if _since(arguments.launch, "0.9.4") else unconverted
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
                f"After a recipe file, LLaMA-Factory takes key=value and no flags. It does not "
                f"know the key {key}, so {fate.outcome}."
            )
            fix = f"Write {key.lstrip('-').replace('-', '_')}=VALUE."
            finding = (error if fate is REFUSED else warning)(message, fix, word.origin)
            arguments.launch.report(MISPLACED_ARGUMENT, finding)
        elif equals or not after_flag:
            key, dot, _ = key.partition(".")
            value = (
                Unknown(f"{word.flag_name} changes a part of {key}") if dot else _yaml_value(text)
            )
            overrides[key] = Setting(key, value, word.origin, varies=word.varies)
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
