"""The user's configuration. Environment variables win over the config file."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from trainguard.util.suggest import did_you_mean, nearest_name

MODES = ("repair", "report", "strict", "off")
_KEY_OF_VARIABLE = {
    "TRAINGUARD": "mode",
    "TRAINGUARD_DISABLE": "disable",
    "TRAINGUARD_LOG": "log",
    "TRAINGUARD_FANOUT": "fanout",
}
_VARIABLES = (*_KEY_OF_VARIABLE, "TRAINGUARD_CONFIG", "TRAINGUARD_DEBUG", "TRAINGUARD_SAID")
# People guess these words, as in TRAINGUARD_OFF or NO_TRAINGUARD, when they want to set the mode.
_WORDS_FOR_MODE = (*MODES, "mode", "active", "no", "skip", "use", "no_repair", "report_only")
_EXPECTED = {
    "mode": f"one of {', '.join(MODES)}",
    "disable": "a list of rule ids and plugin names",
    "rules": "a table of rule ids and modes",
    "log": "a file name",
    "fanout": "0, or a whole number from 2",
    "gpu": 'the name of a GPU model, such as "H100"',
    "gpus_per_node": "a whole number from 1",
    "assume": 'a table of versions in quotes, such as {deepspeed = "0.19.3"}',
}
# For these keys, a project's file adds to the file that TRAINGUARD_CONFIG names.
_PROJECT_KEYS = ("gpu", "gpus_per_node", "assume")
# A mistake in any other key may be a failed attempt to switch something off.
_HARMLESS_KEYS = ("log", "fanout", *_PROJECT_KEYS)
_SWITCHING_KEYS = frozenset(_EXPECTED).difference(_HARMLESS_KEYS)
_OUR_NAME = re.compile(r"tr[ain]{1,3}[_-]?g[ua]{1,2}(?:rd?|d)s?", re.IGNORECASE)
_MAX_FILE_BYTES = 2**20


class UserConfig:
    """The settings that the user chose. A mistake never raises, and is listed in `problems`.

    If a mistake may hide the wish to switch something off, nothing is left in the mode `repair`.
    """

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        env = os.environ if env is None else env
        self.mode = "repair"
        self.mode_source = "the default"
        self.disabled: frozenset[str] = frozenset()
        self.rule_modes: dict[str, str] = {}
        self.log: str | None = None
        self.fanout = 8
        self.gpu: str | None = None
        self.gpus_per_node: int | None = None
        self.assume: dict[str, str] = {}
        # Where each key was last set, as "file: key" or as the name of a variable.
        self.source_of: dict[str, str] = {}
        self.problems: list[str] = []
        self._source_of_name: dict[str, str] = {}
        self._wish_is_unclear = False

        named = env.get("TRAINGUARD_CONFIG")
        self.file, table = self._read_file(os.path.expanduser(named)) if named else self._nearest()
        for key, value in table.items():
            self._set(key, value, f"{self.file}: {key}")
        project_file, table = self._nearest() if named else (None, {})
        for key in _PROJECT_KEYS if project_file != self.file else ():
            if key in table:
                self._set(key, table[key], f"{project_file}: {key}")
        for name, value in env.items():
            if name in _KEY_OF_VARIABLE and value.strip():
                self._set(_KEY_OF_VARIABLE[name], value, name)
            elif name not in _VARIABLES and _OUR_NAME.search(name):
                self._check_variable(name, value)
        if self._wish_is_unclear:
            self._forbid_repairs()

    def mode_of(self, rule_id: str) -> str:
        """Return the mode that applies to one rule."""
        return "off" if rule_id in self.disabled else self.rule_modes.get(rule_id, self.mode)

    def misspelt_names(self) -> list[str]:
        """Describe each name that is neither a rule nor a plugin, and forbid repairs if one is.

        This is separate from `problems`, because it may have to import every rule.
        """
        if not self._source_of_name:
            return []
        from trainguard.engine.registry import installed_plugins, load_registry

        plugins = installed_plugins()
        if all(name in plugins for name in self._source_of_name):
            return []
        valid = [*load_registry().rules, *plugins]
        problems = [
            _with_consequence(
                f"{source}: no rule or plugin is named {name!r}{did_you_mean(name, valid)}"
            )
            for name, source in self._source_of_name.items()
            if name not in valid
        ]
        if problems:
            self._forbid_repairs()
        return problems

    def _forbid_repairs(self) -> None:
        if self.mode == "repair":
            self.mode, self.mode_source = "report", "a mistake in the configuration"
        for rule_id, mode in self.rule_modes.items():
            self.rule_modes[rule_id] = "report" if mode == "repair" else mode

    def _add_problem(self, problem: str, *, harmless: bool = False) -> None:
        self.problems.append(problem if harmless else _with_consequence(problem))
        self._wish_is_unclear |= not harmless

    def _nearest(self) -> tuple[str | None, dict[str, Any]]:
        for path in _nearby_files():
            file, table = self._read_file(path, optional=path.endswith("pyproject.toml"))
            if file:
                return file, table
        return None, {}

    def _read_file(self, path: str, *, optional: bool = False) -> tuple[str | None, dict[str, Any]]:
        """Return the path and its settings. The path is None if the file is not about us."""
        content = b""
        try:
            with open(path, "rb") as file:
                content = file.read(_MAX_FILE_BYTES + 1)
            if optional and not _mentions_trainguard(content):
                return None, {}
            if len(content) > _MAX_FILE_BYTES:
                raise ValueError("the file is larger than 1 MiB")
            data = _parse_toml(content.decode("utf-8-sig"))
        except (OSError, ValueError, RecursionError) as error:
            if optional and not content:
                return None, {}
            self._add_problem(f"{path}: {getattr(error, 'strerror', error)}")
            return path, {}
        tools = data["tool"] if isinstance(data.get("tool"), dict) else {}
        own = tools.pop("trainguard") if isinstance(tools.get("trainguard"), dict) else None
        if own is None and os.path.basename(path) != "pyproject.toml":
            return path, data
        if _has_misplaced_settings(data) or (own is not None and _SWITCHING_KEYS & data.keys()):
            self._add_problem(f"{path}: the settings must be in a table named [tool.trainguard]")
        elif own is None:
            return None, {}
        return path, own or {}

    def _set(self, key: str, value: Any, source: str) -> None:
        if key == "mode":
            self.mode, self.mode_source = self._parse_mode(value, source), source
        elif key == "disable" and isinstance(value, str | list):
            listed = value.split(",") if isinstance(value, str) else map(str, value)
            names = {name.strip().lower() for name in listed} - {""}
            self.disabled |= names
            self._source_of_name.update(dict.fromkeys(sorted(names), source))
        elif key == "rules" and isinstance(value, dict):
            for rule_id, mode in value.items():
                self.rule_modes[rule_id] = self._parse_mode(mode, f"{source}.{rule_id}")
                self._source_of_name[rule_id] = source
        elif key == "log" and isinstance(value, str):
            with contextlib.suppress(OSError):  # The working directory may have been deleted.
                self.log = os.path.abspath(os.path.expanduser(value))
        elif key == "fanout" and re.fullmatch(r"\s*\d{1,9}\s*", str(value)) and int(value) != 1:
            self.fanout = int(value)
        elif key == "gpu" and isinstance(value, str):
            self.gpu = value
        elif key == "gpus_per_node" and type(value) is int and value > 0:
            self.gpus_per_node = value
        elif key == "assume" and isinstance(value, dict) and _SWITCHING_KEYS & value.keys():
            name = min(_SWITCHING_KEYS & value.keys())
            self._add_problem(f"{source}: the key {name} must come before the header [assume]")
            return
        elif key == "assume" and (versions := _assumed_versions(value)) is not None:
            self.assume |= versions
        else:
            self._reject(key, value, source)
            return
        self.source_of[key] = source

    def _reject(self, key: str, value: object, source: str) -> None:
        if key in _EXPECTED:
            problem = f"{source}: expected {_EXPECTED[key]}, not {value!r}"
            self._add_problem(problem, harmless=key in _HARMLESS_KEYS)
        elif _OUR_NAME.fullmatch(key):
            self._add_problem(f"{source}: the settings must not be under a table header")
        else:
            meant = nearest_name(key, _EXPECTED)
            hint = f"did you mean {meant!r}?" if meant else f"the keys are {', '.join(_EXPECTED)}"
            harmless = nearest_name(key, _EXPECTED, cutoff=0.8) in _HARMLESS_KEYS
            self._add_problem(f"{source}: there is no such key; {hint}", harmless=harmless)

    def _parse_mode(self, value: object, source: str) -> str:
        text = str(value).strip().lower()
        if text in MODES:
            return text
        if text in ("0", "false", "no", "none", "disable", "disabled"):
            text = "off"
        elif text in ("1", "true", "yes", "on"):
            text = "repair"
        hint = did_you_mean(text, MODES)
        self._add_problem(f"{source}: {value!r} is not {_EXPECTED['mode']}{hint}")
        return "report"

    def _check_variable(self, name: str, value: str) -> None:
        # Site plugins may have variables of their own, so only a near miss is a mistake.
        by_suffix = {each.removeprefix("TRAINGUARD").strip("_"): each for each in _VARIABLES}
        by_suffix["ENABLED"] = "TRAINGUARD"
        if value.strip().lower() in MODES:  # Otherwise TRAINGUARD_MODEL would be a near miss.
            by_suffix["MODE"] = "TRAINGUARD"
        rest = _OUR_NAME.sub("", name).strip("_").lower()
        suffix = "" if rest in _WORDS_FOR_MODE else nearest_name(rest, by_suffix, cutoff=0.75)
        if suffix is not None:
            problem = f"{name}: there is no such variable; did you mean {by_suffix[suffix]!r}?"
            self._add_problem(problem, harmless=suffix in ("LOG", "FANOUT", "DEBUG", "SAID"))


def _with_consequence(problem: str) -> str:
    return f"{problem}{'' if problem.endswith('?') else '.'} No job is repaired until you fix this."


def _assumed_versions(value: object) -> dict[str, str] | None:
    """Accept a table of versions, or a list in the form of `--assume`, such as ["torch==2.8"]."""
    if isinstance(value, list):
        value = {name.strip(): v.strip() for name, _, v in (str(x).partition("==") for x in value)}
    valid = isinstance(value, dict) and all(isinstance(v, str) and v for v in value.values())
    return value if isinstance(value, dict) and valid else None


def _has_misplaced_settings(data: dict[str, Any]) -> bool:
    """Return whether a pyproject.toml has a table such as [trainguard] or [Tool.trainguard]."""
    tables = {"": data} | {name: each for name, each in data.items() if isinstance(each, dict)}
    for parent, table in tables.items():
        for key, value in table.items():
            if parent in ("", "tool", "tools") and _OUR_NAME.fullmatch(key):
                return True
            # Elsewhere the name may be that of a dependency, or of a site plugin.
            is_ours = _OUR_NAME.fullmatch(key) and isinstance(value, dict)
            if is_ours and _SWITCHING_KEYS & value.keys():
                return True
    return False


def _mentions_trainguard(content: bytes) -> bool:
    # Without its zero bytes, a file that was saved as UTF-16 can be searched too.
    return bool(_OUR_NAME.search(content.replace(b"\0", b"").decode("latin-1")))


def _nearby_files() -> Iterator[str]:
    # This avoids pathlib, whose import would add 3% to the time of `check`.
    try:
        folder, below = os.getcwd(), ""
    except OSError:  # The directory was deleted.
        return
    while folder != below:
        for name in ("trainguard.toml", "pyproject.toml"):
            path = os.path.join(folder, name)
            # A link whose target is not mounted in a container is a file that cannot be read.
            is_broken_link = os.path.islink(path) and not os.path.exists(path)
            if (is_broken_link or os.path.isfile(path)) and not _is_untrusted(path):
                yield path
        folder, below = os.path.dirname(folder), folder


def _is_untrusted(path: str) -> bool:
    """Another user's file in a folder such as /tmp could make us write a log anywhere."""
    open_to_all = os.stat(os.path.dirname(path)).st_mode & stat.S_IWOTH
    return bool(open_to_all) and os.lstat(path).st_uid not in (0, os.getuid())


def _parse_toml(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(text)
