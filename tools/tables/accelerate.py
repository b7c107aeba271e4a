"""The flags of `accelerate launch` and the keys of its config file, read from the source.

Entries are "--flag", "key:NAME" (top level of the file), "nested:NAME" (a key of a block that has
no flag) and "enum:NAME".
"""

import ast
from pathlib import Path
from typing import Any

from tools.tables.syntax import definition, enum_values, fields, keywords, literal

TABLE = Path(__file__).parents[2] / "plugins/accelerate/trainguard_accelerate/data/accelerate.json"


def extract(root: Path, version: str) -> dict[str, Any]:
    def parse(name: str) -> ast.Module:
        return ast.parse((root / "accelerate" / name).read_bytes())

    classes, config = parse("utils/dataclasses.py"), parse("commands/config/config_args.py")
    entries: dict[str, Any] = {
        f"enum:{name}": {"values": enum_values(definition(classes, name))}
        for name in ("ComputeEnvironment", "DistributedType", "DynamoBackend", "PrecisionType")
    }
    entries |= _flags(parse("commands/launch.py"))
    entries["--dynamo_backend"]["choices"] = [
        backend.lower() for backend in _dynamo_backends(parse("commands/config/config_utils.py"))
    ]
    for name in ("BaseConfig", "ClusterConfig"):
        for field in fields(definition(config, name)):
            entries[f"key:{ast.unparse(field.target)}"] = {"default": literal(field.value)}
    for name in _names_read(parse("utils/launch.py")):
        if name.startswith("fsdp_") and f"--{name}" not in entries:
            entries[f"nested:{name}"] = {}
    return entries


def _flags(module: ast.Module) -> dict[str, Any]:
    flags = {}
    for call in ast.walk(definition(module, "launch_command_parser")):
        if not (isinstance(call, ast.Call) and ast.unparse(call.func).endswith(".add_argument")):
            continue
        spellings = sorted(map(ast.literal_eval, call.args), key=len, reverse=True)
        if not spellings[0].startswith("--"):
            continue
        options = keywords(call)
        action = literal(options.get("action"))
        facts = {"default": _default(options.get("default"), action)}
        if (dest := literal(options.get("dest"))) and dest != spellings[0][2:]:
            facts["dest"] = dest
        if action in ("store_true", "store_false", "help"):
            facts["const"] = action != "store_false"
        if "type" in options and ast.unparse(options["type"]) in ("int", "float"):
            facts["type"] = ast.unparse(options["type"])
        if facts.get("type") == "int" and isinstance(facts["default"], float):
            facts["default"] = str(facts["default"])  # it reaches int() as this text
        if choices := literal(options.get("choices")):
            facts["choices"] = choices
        if spellings[1:]:
            facts["aliases"] = spellings[1:]
        flags[spellings[0]] = facts
    return flags


def _default(node: ast.expr | None, action: str | None) -> Any:
    if node is None:
        return False if action in ("store_true", "store_false") else None
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "int":
        return int(literal(node.args[0]))
    return literal(node)


def _dynamo_backends(module: ast.Module) -> list[str]:
    for node in module.body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "DYNAMO_BACKENDS":
            return ["NO", *literal(node.value)]
    raise LookupError("DYNAMO_BACKENDS")


def _names_read(module: ast.Module) -> set[str]:
    """Every `args.NAME`."""
    return {
        node.attr
        for node in ast.walk(module)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "args"
    }
