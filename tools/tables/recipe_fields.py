"""What the extractors of the training tools share.

A tool has several parsers, so an entry's key is "GROUP --flag", where the group is a dataclass or
a command. The entry "GROUP" says what else the group takes: "trainer" for the fields of
TrainingArguments, and "extends" for those of another group. "preset NAME" is a packaged config.
"""

import ast
import re
from pathlib import Path

from packaging.requirements import Requirement

from tools.tables.syntax import keywords, literal
from tools.tables.transformers import field_facts, union_members
from trainguard_recipes.readers.source_classes import ClassFinder

DATA = Path(__file__).parents[2] / "plugins/recipes/trainguard_recipes/data"

# What transformers' Seq2SeqTrainingArguments adds. These are the same in every release.
_SEQ2SEQ = {
    "sortish_sampler": {"default": False, "nargs": "?", "type": "bool"},
    "predict_with_generate": {"default": False, "nargs": "?", "type": "bool"},
    "generation_max_length": {"type": "int"},
    "generation_num_beams": {"type": "int"},
    "generation_config": {},
}


def finder(root):
    def read(path):
        return Path(path).read_text(encoding="utf-8") if Path(path).is_file() else None

    return ClassFinder(read, [str(root)], ["transformers"])


def class_file(package, *names):
    """Return the file that defines one of these classes, and that name, or None."""
    pattern = re.compile(rf"(?m)^class ({'|'.join(names)})\b")
    for path in sorted(
        package.rglob("*.py"), key=lambda each: ("experimental" in each.parts, each)
    ):
        if re.search("arg|config|utils", path.name) and (
            found := pattern.search(path.read_text(encoding="utf-8"))
        ):
            return str(path), found[1]
    return None


def argument_group(classes, group, *places, extends=None, known=None):
    """Return the entries of a parser that is made of the dataclasses at (file, name) `places`."""
    fields, bases = {}, []
    for path, name in places:
        found = classes.fields(path, name)
        assert found.complete, f"a base of {name} in {path} was not found"
        bases += found.library_bases
        if "transformers.Seq2SeqTrainingArguments" in found.library_bases:
            fields |= _SEQ2SEQ
        for key, node in found.fields.items():
            if not key.startswith("_") and literal(options(node).get("init")) is not False:
                fields[key] = flag_facts(node)
    assert all(base.endswith("TrainingArguments") for base in bases), bases
    about = {"extends": extends} if extends else {"trainer": True} if bases else {}
    return {group: about} | {
        f"{group} --{key}": facts
        for key, facts in fields.items()
        if not extends or known.get(f"{extends} --{key}") != facts
    }


def options(field):
    return keywords(field.value) if isinstance(field.value, ast.Call) else {}


def flag_facts(field):
    facts = field_facts(field, {})
    if isinstance(factory := options(field).get("default_factory"), ast.Lambda):
        facts["default"] = literal(factory.body)
    if choices := literal_choices(field):
        facts["choices"] = choices
    if isinstance(metadata := options(field).get("metadata"), ast.Dict):
        for key, value in zip(metadata.keys, metadata.values, strict=True):
            if literal(key) == "aliases":
                aliases = literal(value)
                facts["aliases"] = [aliases] if isinstance(aliases, str) else aliases
    return {name: value for name, value in facts.items() if value is not None}


def literal_choices(field):
    """Return the values of a field whose type is one Literal, or None."""
    members = [each for each in union_members(field.annotation) if each != "None"]
    if len(members) == 1 and members[0].startswith("Literal["):
        return literal(ast.parse(members[0].removeprefix("Literal"), mode="eval").body)
    return None


def transformers_requirement(root):
    """Return the entry that says which releases of transformers the tool can be installed with."""
    path = next(root.glob("*.dist-info/METADATA"), root / "requirements.txt")
    line = re.search(
        r"(?m)^(?:Requires-Dist: )?(transformers\b(?![-_]).*)", path.read_text("utf-8")
    )
    return {"requires transformers": {"specifier": str(Requirement(line[1]).specifier)}}
