"""A user's own script that parses a recipe with TrlParser or with HfArgumentParser."""

from __future__ import annotations

import ast
import os
import re
from typing import Any, NamedTuple

from trainguard.api import Command, Facts, Launch, Setting, Unknown, source_of
from trainguard_recipes.readers import trl
from trainguard_recipes.readers.arguments import REFUSED, TOLERATED, Arguments, keys_in
from trainguard_recipes.readers.file_argument import adds_local_rank, report_file_not_alone
from trainguard_recipes.readers.hand_over import first_of, hand_over, trainer_fields
from trainguard_recipes.readers.schema import Schema
from trainguard_recipes.readers.source_classes import ClassFields, ClassFinder
from trainguard_recipes.readers.values import unconverted
from trainguard_recipes.recognition import RECIPE_SUFFIXES
from trainguard_recipes.releases import TRL_RELEASES
from trainguard_transformers.sections import TRANSFORMERS_RELEASES

_METHOD_CONFIG = r"(SFT|DPO|GRPO|KTO|RLOO|Reward|Distillation)Config$"
_TRAINER_CLASS = r"TrainingArguments$|Config$"
_SEQ2SEQ_FIELDS = (
    "sortish_sampler",
    "predict_with_generate",
    "generation_max_length",
    "generation_num_beams",
    "generation_config",
)
_COMPUTED = Unknown("the script computes this default")


class ParserClasses(NamedTuple):
    """The dataclasses that a script gives to its parser."""

    # Those of TRL that the table describes.
    groups: list[str]
    own: dict[str, Facts]
    has_trainer_fields: bool
    # The names of those whose fields were not found.
    unseen: list[str]


def read_trl_program(launch: Launch, program: Command) -> None:
    source, classes = source_of(launch), _parser_classes(launch, program, "TrlParser")
    calls = source.calls("parse_args_and_config")
    # A script that passes its own list of arguments may have changed them.
    if len(calls) != 1 or calls[0].args or not classes.has_trainer_fields:
        return
    guessed = [found[0] for name in classes.unseen if (found := re.search(_METHOD_CONFIG, name))]
    groups = [*classes.groups, *guessed]
    schema = Schema(
        launch, TRL_RELEASES, groups, own=classes.own, trainer=True, unseen=_unseen(launch, classes)
    )
    methods = [found[1].lower() for name in groups if (found := re.match(_METHOD_CONFIG, name))]
    method = methods[0] if methods else ""
    trl.read_arguments(launch, program, schema, method, ast.unparse(calls[0]), _gap(classes))


def read_unseen_trl_program(launch: Launch, program: Command, keys: frozenset[str]) -> None:
    """The script is not here, but its --config has the keys of a TRL recipe."""
    unseen = Unknown(f"{program.words[0].text} was not read", "check where the script is")
    method = trl.likely_method(launch, keys)
    groups = (trl.script_facts(launch, method) or {})["groups"]
    schema = Schema(launch, TRL_RELEASES, groups, unseen=unseen)
    trl.read_arguments(launch, program, schema, method, "", unseen)


def read_file_argument(launch: Launch, program: Command) -> None:
    """Read `script.py FILE`, where the script calls parse_yaml_file or parse_json_file."""
    source, words = source_of(launch), program.words[1:]
    path = next((word for word in words[:2] if word.text.endswith(RECIPE_SUFFIXES)), None)
    if path is None or (path is not words[0] and not words[0].text.startswith("--local")):
        return
    grammar = "json" if path.text.endswith(".json") else "yaml"
    calls = [call for call in source.calls(f"parse_{grammar}_file") if "argv" in ast.unparse(call)]
    classes = _parser_classes(launch, program, "HfArgumentParser")
    if len(calls) != 1 or not classes.has_trainer_fields:
        return
    unseen = _unseen(launch, classes)
    schema = Schema(launch, TRANSFORMERS_RELEASES, own=classes.own, trainer=True, unseen=unseen)
    arguments = Arguments(launch, schema, program.origin)
    if len(words) > 1 or adds_local_rank(launch):
        if not source.mentions(r"len\(sys\.argv\) == 2") or source.mentions(
            r"argv\[(-1|2)|argv\.[rp]"
        ):
            return
        report_file_not_alone(arguments, program.words[0].text, path, words)
    else:
        fate = TOLERATED if "allow_extra_keys=True" in ast.unparse(calls[0]) else REFUSED
        with arguments.unless_unknown():
            config = arguments.open(program.files, path.setting("The recipe"))
            # The script may convert a value itself.
            converts = [key for key, _ in keys_in(config) if _converts(source.text, key)]
            for setting in arguments.add_keys(
                ((key, _unknown_if(key in converts, each)) for key, each in keys_in(config)),
                unconverted,
            ):
                arguments.reject(setting, fate)
    if gap := _gap(classes):
        arguments.give_up(gap)
    settings = arguments.finish()
    model = {
        "model": settings.setting("model_name_or_path"),
        "seq_len": first_of(settings, "block_size", "max_seq_length", "model_max_length"),
        "dtype": first_of(settings, "dtype", "torch_dtype"),
    }
    hand_over(launch, arguments, trainer_fields(arguments), model)


def _converts(script: str, key: str) -> bool:
    return bool(re.search(rf"\b(float|int)\(\w+\.{re.escape(key)}\)", script))


def _unknown_if(converted: bool, setting: Setting[Any]) -> Setting[Any]:
    reason = Unknown(f"the script converts {setting.name} itself")
    return setting.holding(reason) if converted and isinstance(setting.raw, str) else setting


def _unseen(launch: Launch, classes: ParserClasses) -> Unknown | None:
    if source_of(launch).mentions(r"add_argument\(|aliases|sys\.argv\s*(=|\+=|\.\w+\()"):
        return Unknown("the script adds arguments of its own")
    return _gap(classes)


def _gap(classes: ParserClasses) -> Unknown | None:
    if not classes.unseen:
        return None
    return Unknown(f"the fields of the script's {classes.unseen[0]} were not found")


def _parser_classes(launch: Launch, program: Command, parser: str) -> ParserClasses:
    script = program.files.locate(program.words[0].text)
    folder = os.path.dirname(script)
    above = [os.path.normpath(os.path.join(folder, up)) for up in ("..", "../src", "../..")]
    roots = [folder, *above, program.files.cwd, os.path.join(program.files.cwd, "src")]
    finder = ClassFinder(program.files.text_at_hand, roots, ["trl", "transformers"])
    groups: list[str] = []
    own: dict[str, Facts] = {}
    unseen: list[str] = []
    trainer = False
    table = TRL_RELEASES.of(launch).entries if parser == "TrlParser" else {}
    for name in _class_names(launch, parser):
        found: ClassFields = finder.fields(script, name)
        own |= {key: _facts(field) for key, field in found.fields.items()}
        missing = [] if found.complete else [name]
        for library, _, base in (each.partition(".") for each in found.library_bases):
            if library == "trl" and base in table:
                groups.append(base)
                trainer = trainer or bool(table[base].get("trainer"))
            elif base.endswith("TrainingArguments") and library == "transformers":
                trainer = True
                if base.startswith("Seq2Seq"):
                    own = {key: {"nargs": "?"} for key in _SEQ2SEQ_FIELDS} | own
            else:
                missing.append(base)
        trainer = trainer or any(re.search(_TRAINER_CLASS, each) for each in missing)
        unseen += missing
    return ParserClasses(groups, own, trainer, unseen)


def _class_names(launch: Launch, parser: str) -> list[str]:
    source = source_of(launch)
    calls = source.calls(parser)
    if len(calls) != 1:
        return []
    given = [*calls[0].args, *(k.value for k in calls[0].keywords if k.arg == "dataclass_types")]
    if not given:
        return []
    classes = given[0]
    assigned = [
        node.value
        for node in source.nodes
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == ast.unparse(classes)
    ]
    classes = assigned[0] if len(assigned) == 1 else classes
    return list(map(ast.unparse, getattr(classes, "elts", [classes])))


def _facts(field: ast.AnnAssign) -> Facts:
    """Describe a field of the user's own loosely, so that no value is refused by mistake."""
    kind = re.sub(r"^Optional\[(\w+)\]$|^(\w+) \| None$", r"\1\2", ast.unparse(field.annotation))
    value = field.value
    if isinstance(value, ast.Call):
        value = next((each.value for each in value.keywords if each.arg == "default"), value)
    facts: Facts = {"default": value.value if isinstance(value, ast.Constant) else _COMPUTED}
    if kind in ("int", "float", "bool"):
        facts["type"] = kind
    if kind not in ("int", "float", "str"):
        facts["nargs"] = "?" if kind == "bool" or "list" not in kind.lower() else "*"
    return facts
