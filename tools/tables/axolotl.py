"""The keys of axolotl's pydantic schema and of its own plugins, read from the source."""

import re

from packaging.version import Version

from tools.releases import source, unpacked
from tools.tables.recipe_fields import (
    DATA,
    finder,
    literal_choices,
    options,
    transformers_requirement,
)
from tools.tables.syntax import literal
from tools.tables.transformers import union_members

TABLE = DATA / "axolotl.json"


def unpack(package, version):
    """Releases before 0.17 have no wheel."""
    return (unpacked if Version(version) >= Version("0.17") else source)(package, version)


def extract(root, version):
    entries = transformers_requirement(root)
    root = root / "src" if (root / "src").exists() else root
    package, classes = root / "axolotl", finder(root)
    schemas = package / "utils/schemas"
    entries |= _group(classes, "train", schemas / "config.py", "AxolotlInputConfig")
    for path in sorted(package.glob("integrations/*/*.py")):
        text = path.read_text(encoding="utf-8")
        if found := re.search(r'def get_input_args.*?return "([\w.]+)\.(\w+)"', text, re.DOTALL):
            stem = root.joinpath(*found[1].split("."))
            file = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
            if path.parent.name in stem.parts:
                entries |= _group(classes, path.parent.name, file, found[2], plugin=True)
    # Validators translate some old keys that are not fields.
    for path in sorted(schemas.glob("*.py")):
        for key in re.findall(r'data\.(?:get|pop)\(\s*"(\w+)"', path.read_text(encoding="utf-8")):
            if not any(entry.endswith(f" --{key}") for entry in entries):
                entries[f"train --{key}"] = {}
    return entries


def _group(classes, group, path, name, **about):
    found = classes.fields(str(path), name)
    assert found.complete, f"a base of {name} in {path} was not found"
    entries = {group: about}
    for key, field in found.fields.items():
        for spelling in filter(None, (key, literal(options(field).get("alias")))):
            entries[f"{group} --{spelling}"] = _facts(field)
    return entries


def _facts(field):
    members = [each for each in union_members(field.annotation) if each != "None"]
    facts = {
        "default": literal(options(field).get("default", field.value)),
        "type": members[0] if members in (["bool"], ["int"], ["float"]) else None,
        "choices": literal_choices(field),
    }
    return {name: value for name, value in facts.items() if value is not None}
