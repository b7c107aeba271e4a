"""The fields of TRL's dataclasses and its Accelerate presets, read from the source."""

import re

import yaml

from tools.tables.recipe_fields import (
    DATA,
    argument_group,
    class_file,
    finder,
    transformers_requirement,
)

TABLE = DATA / "trl.json"

_SHARED = ("ScriptArguments", "ModelConfig", "DatasetMixtureConfig")
_METHODS = ("SFT", "DPO", "GRPO", "KTO", "RLOO", "Reward", "Distillation")


def extract(root, version):
    package, classes = root / "trl", finder(root)
    entries = transformers_requirement(root)
    for name in (*_SHARED, *(f"{method}Config" for method in _METHODS)):
        if place := class_file(package, name):
            entries |= argument_group(classes, name, place)
    for method in _METHODS:
        script = package / "scripts" / f"{method.lower()}.py"
        if script.exists():
            text = script.read_text(encoding="utf-8")
            names = re.search(r"dataclass_types = \((.*?)\)", text, re.DOTALL)[1]
            names = re.findall(r"\w+", names)
            entries[f"script {script.stem}"] = {
                "groups": names,
                "leftovers": _leftovers(text),
                "launcher_flags": _passes_launcher_flags(package, script.stem),
            }
            for name in (each for each in names if each not in entries):
                entries |= argument_group(classes, name, (str(script), name))
    for path in sorted(package.glob("accelerate_configs/*.yaml")):
        entries[f"preset {path.stem}"] = {"config": yaml.safe_load(path.read_bytes())}
    return entries


def _leftovers(script):
    """Return the argument with which the script asks its parser to tolerate unknown keys."""
    found = re.search(r"return_remaining_strings=True|fail_with_unknown_args=False", script)
    return found[0] if found else ""


def _passes_launcher_flags(package, command):
    """Return whether `trl COMMAND` gives the launcher what the script does not know."""
    cli = package / "cli.py"
    return not cli.exists() or f"launch_args + [str({command}_" in cli.read_text(encoding="utf-8")
