"""The flags that HfArgumentParser makes of TrainingArguments, read from the source."""

import ast
from pathlib import Path
from typing import Any

from tools.tables.syntax import definition, enum_values, fields, keywords, literal

TABLE = Path(__file__).parents[2] / "plugins/transformers/trainguard_transformers/data/trainer.json"


def extract(root: Path, version: str) -> dict[str, Any]:
    arguments, utilities = (
        ast.parse((root / "transformers" / name).read_bytes())
        for name in ("training_args.py", "trainer_utils.py")
    )
    enums = {
        node.name: enum_values(node)
        for node in (*utilities.body, *arguments.body)
        if isinstance(node, ast.ClassDef) and "ExplicitEnum" in map(ast.unparse, node.bases)
    }
    flags = {}
    for field in fields(definition(arguments, "TrainingArguments")):
        if not (name := ast.unparse(field.target)).startswith("_"):
            flags[f"--{name}"] = field_facts(field, enums)
            if flags[f"--{name}"]["default"] is True:
                flags[f"--no_{name}"] = {"dest": name, "const": False}
    return flags


def field_facts(field: ast.AnnAssign, enums: dict[str, list[str]]) -> dict[str, Any]:
    options = keywords(field.value) if isinstance(field.value, ast.Call) else {}
    default = literal(options.get("default") if options else field.value)
    members = union_members(field.annotation)
    kind = _parsed_as(members)
    facts: dict[str, Any] = {"default": default}
    if kind in enums:
        facts["choices"] = enums[kind]
    elif kind in ("bool", "int", "float"):
        facts["type"] = kind
    if kind == "bool" and ("None" not in members or default is not None):
        facts["nargs"] = "?"
    elif kind.lower().startswith("list["):
        facts["nargs"] = "+"
    if isinstance(metadata := options.get("metadata"), ast.Dict):
        for key, value in zip(metadata.keys, metadata.values, strict=True):
            if literal(key) in ("nargs", "choices") and literal(value):
                facts[literal(key)] = literal(value)
    return facts


def union_members(node: ast.expr) -> list[str]:
    if isinstance(node, ast.BinOp):
        return union_members(node.left) + union_members(node.right)
    if isinstance(node, ast.Subscript) and ast.unparse(node.value) == "Optional":
        return [*union_members(node.slice), "None"]
    if isinstance(node, ast.Subscript) and ast.unparse(node.value) == "Union":
        return union_members(node.slice)
    if isinstance(node, ast.Tuple):
        return [member for item in node.elts for member in union_members(item)]
    return [ast.unparse(node)]


def _parsed_as(members: list[str]) -> str:
    """The one member of a union that HfArgumentParser keeps."""
    if len(members) == 1:
        return members[0]
    if "None" not in members:
        return members[0] if members[1] == "str" else members[1]
    if "bool" in members:
        return "bool" if len(members) == 2 else "str"
    return members[0] if members[1] == "None" else members[1]
