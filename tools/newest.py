"""Report what new framework releases change: python -m tools.newest [PACKAGE[==VERSION]...]

Each package's newest release, or the named one, is compared with the newest that its plugin was
checked against. The exit status is 1 if a patch point has moved or a setting has changed.
"""

import argparse
import ast
import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

from tools.releases import unpacked
from tools.tables.extraction import extractor_of, settings_of
from trainguard.engine.registry import load_registry
from trainguard.frameworks.tables import Table
from trainguard.model.versions import installed_version, matches, release


def newest_release(package):
    command = [sys.executable, "-m", "pip", "index", "versions", "--ignore-requires-python"]
    listing = subprocess.run([*command, package], check=True, capture_output=True, text=True)
    return re.search(r"\((.+)\)", listing.stdout)[1]


def parameters(root, target):
    """The names of a function's parameters, from source alone. None if it is not defined there."""
    module, _, qualified = target.partition(":")
    stem = root.joinpath(*module.split("."))
    files = [path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.exists()]
    found = [ast.parse(path.read_bytes()) for path in files]
    for name in qualified.split("."):
        found = [node for each in found for node in each.body if getattr(node, "name", "") == name]
    if not found:
        return None
    return [node.arg for node in ast.walk(found[-1].args) if isinstance(node, ast.arg)]


def moved_patch_points(package, version, old_root, new_root):
    for _, guard in load_registry().guards:
        stands_down = guard.package == package and not matches(release(version), guard.versions)
        # A target that the old release lacks belongs to another package.
        if stands_down or (old := parameters(old_root, guard.target)) is None:
            continue
        if (new := parameters(new_root, guard.target)) is None:
            yield f"{guard.name}: {guard.target} is gone"
        elif set(new) != set(old):
            changes = [f"-{name}" for name in old if name not in new]
            changes += [f"+{name}" for name in new if name not in old]
            yield f"{guard.name}: the parameters of {guard.target} change: {' '.join(changes)}"


def changed_settings(old, new):
    for key in sorted({*old, *new}):
        if key not in new:
            yield f"{key} is removed"
        elif key not in old:
            yield f"{key} is new"
        else:
            for fact in sorted({*old[key], *new[key]}):
                before, after = (json.dumps(each[key].get(fact)) for each in (old, new))
                if old[key].get(fact) != new[key].get(fact):
                    yield f"{key}: {fact} {before} -> {after}"


def changes(package, tested, version):
    old_root = unpacked(package, tested) if package != "torch" else _site_of_torch()
    yield from moved_patch_points(package, version, old_root, unpacked(package, version))
    if extractor := extractor_of(package):
        old = Table(extractor.TABLE).at(release(tested))
        yield from changed_settings(old, settings_of(package, version))


def _site_of_torch():
    return Path(importlib.util.find_spec("torch").origin).parents[1]


def main():
    tested = {each.package: each.newest for each in load_registry().frameworks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", help="default: all but torch, whose wheel is huge")
    wanted = parser.parse_args().packages or list(tested)
    tested["torch"] = str(release(installed_version("torch")))
    status = 0
    for package, _, version in (each.partition("==") for each in wanted):
        if package not in tested:
            parser.error(f"{package} is not one of {', '.join(tested)}")
        version = version or newest_release(package)
        if release(version) == release(tested[package]):
            print(f"{package} {version}: already checked", flush=True)
            continue
        found = list(changes(package, tested[package], version))
        print(f"{package} {tested[package]} -> {version}: {len(found)} changed")
        print("".join(f"  {line}\n" for line in found), end="", flush=True)
        status |= bool(found)
    return status


if __name__ == "__main__":
    sys.exit(main())
