"""The user's switches: the environment, over the nearest config file."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from trainguard.util.suggest import did_you_mean, nearest_name

MODES = ("repair", "report", "strict", "off")
_VARIABLES = {
    "TRAINGUARD": "mode",
    "TRAINGUARD_DISABLE": "disable",
    "TRAINGUARD_LOG": "log",
    "TRAINGUARD_FANOUT": "fanout",
}
_OTHER_VARIABLES = ("TRAINGUARD_CONFIG", "TRAINGUARD_DEBUG", "TRAINGUARD_SAID")


class UserConfig:
    """A mistake never raises: it is listed in `problems`, and the toggle is left out."""

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        env = os.environ if env is None else env
        self.mode = "repair"
        self.mode_source = "the default"
        self.disabled: frozenset[str] = frozenset()
        self.rule_modes: dict[str, str] = {}
        self.log: str | None = None
        self.fanout = 8
        self.problems: list[str] = []
        self._name_sources: dict[str, str] = {}
        self.file, table = self._read_file(env.get("TRAINGUARD_CONFIG"))
        for key, value in table.items():
            self._set(key, value, f"{self.file}: {key}")
        for name, value in env.items():
            if name in _VARIABLES and value.strip():
                self._set(_VARIABLES[name], value, name)
            elif name.startswith("TRAINGUARD_") and name not in (*_VARIABLES, *_OTHER_VARIABLES):
                self._check_variable(name)

    def mode_of(self, rule_id: str) -> str:
        return "off" if rule_id in self.disabled else self.rule_modes.get(rule_id, self.mode)

    def misspelt_names(self) -> Iterator[str]:
        """Kept apart from `problems`, since finding them loads every rule."""
        if not self._name_sources:
            return
        from trainguard.engine.registry import installed_plugins, load_registry

        plugins = installed_plugins()
        if all(name in plugins for name in self._name_sources):
            return
        valid = [*load_registry().rules, *plugins]
        for name, source in self._name_sources.items():
            if name not in valid:
                yield f"{source}: no rule or plugin is named {name!r}{did_you_mean(name, valid)}"

    def _read_file(self, named: str | None) -> tuple[str | None, dict[str, Any]]:
        for path in [os.path.expanduser(named)] if named else _nearby_files():
            shared = os.path.basename(path) == "pyproject.toml"
            try:
                with open(path, encoding="utf-8-sig") as file:
                    text = file.read()
                if shared and "trainguard" not in text:
                    continue
                data = _parse_toml(text)
            except (OSError, ValueError, RecursionError) as error:
                if named or not shared:
                    self._unclear(f"{path}: {getattr(error, 'strerror', error)}")
                    break
                continue
            tool = data.get("tool")
            if isinstance(tool, dict) and isinstance(tool.get("trainguard"), dict):
                return path, tool["trainguard"]
            if not shared:
                return path, data
        return None, {}

    def _unclear(self, problem: str) -> None:
        """What the user wanted is not known, so change nothing in their job."""
        self.mode, self.mode_source = "report", "a toggle that could not be read"
        self.problems.append(f"{problem} (reporting only, unless TRAINGUARD names a mode)")

    def _set(self, key: str, value: Any, source: str) -> None:
        if key == "mode":
            mode = str(value).strip().lower()
            if mode in MODES:
                self.mode, self.mode_source = mode, source
            else:
                self._unclear(_not_a_mode(value, source))
        elif key == "disable" and isinstance(value, str | list):
            listed = value.split(",") if isinstance(value, str) else map(str, value)
            names = {name.strip().lower() for name in listed} - {""}
            self.disabled |= names
            self._name_sources.update(dict.fromkeys(sorted(names), source))
        elif key == "rules" and isinstance(value, dict):
            for rule_id, given in value.items():
                mode = str(given).strip().lower()
                if mode not in MODES:
                    self.problems.append(_not_a_mode(given, f"{source}.{rule_id}"))
                self.rule_modes[rule_id] = mode if mode in MODES else "report"
                self._name_sources[rule_id] = source
        elif key == "log" and isinstance(value, str):
            self.log = os.path.abspath(os.path.expanduser(value))
        elif key == "fanout" and str(value).strip().isdecimal() and int(value) != 1:
            self.fanout = int(value)
        elif key in _EXPECTED:
            self.problems.append(f"{source}: expected {_EXPECTED[key]}, not {value!r}")
        else:
            self.problems.append(f"{source}: no such key{did_you_mean(key, ['mode', *_EXPECTED])}")

    def _check_variable(self, name: str) -> None:
        # Site plugins may have variables of their own, so only a near miss is a mistake.
        suffixes = {
            each.removeprefix("TRAINGUARD_"): each for each in (*_VARIABLES, *_OTHER_VARIABLES)
        }
        suffixes["MODE"] = "TRAINGUARD"
        if meant := nearest_name(name.removeprefix("TRAINGUARD_"), suffixes, cutoff=0.75):
            self.problems.append(f"{name}: no such variable; did you mean {suffixes[meant]!r}?")


_EXPECTED = {
    "disable": "a list of rule ids and plugin names",
    "rules": "a table of rule ids and modes",
    "log": "a file name",
    "fanout": "0, or a whole number from 2",
}


def _not_a_mode(value: object, source: str) -> str:
    text = str(value).strip().lower()
    synonyms = {
        "0": "off",
        "false": "off",
        "no": "off",
        "1": "repair",
        "true": "repair",
        "on": "repair",
    }
    hint = did_you_mean(synonyms.get(text, text), MODES)
    return f"{source}: {value!r} is not one of {', '.join(MODES)}{hint}"


def _nearby_files() -> Iterator[str]:
    # Not with pathlib, whose import would add 3% to `check`.
    try:
        folder, below = os.getcwd(), ""
    except OSError:  # the directory was deleted
        return
    while folder != below:
        for name in ("trainguard.toml", "pyproject.toml"):
            if os.path.isfile(path := os.path.join(folder, name)) and not _planted(path):
                yield path
        folder, below = os.path.dirname(folder), folder


def _planted(path: str) -> bool:
    """Whether a stranger left it where anybody may write, as in /tmp. It could name our `log`."""
    open_to_all = os.stat(os.path.dirname(path)).st_mode & stat.S_IWOTH
    return bool(open_to_all) and os.lstat(path).st_uid not in (0, os.getuid())


def _parse_toml(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(text)
