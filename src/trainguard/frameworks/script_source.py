"""What the text of the training script shows. The script is searched and parsed, never run."""

from __future__ import annotations

import functools
import re
import warnings
from typing import TYPE_CHECKING

from trainguard.model.launch import Launch
from trainguard.model.sections import Section

if TYPE_CHECKING:
    import ast

_SOURCE: Section[ScriptSource] = Section("core.source")
_PARSER_METHODS = ("add_argument", "parse_args", "set_defaults")
# Ways for a script to accept flags that its own add_argument calls do not show.
_HIDDEN_FLAGS = r"parse_known_args|sys\.argv|REMAINDER|parents\s*=|prefix_chars"


def source_of(launch: Launch) -> ScriptSource:
    """Return the launch's training script. Its text is empty if the file cannot be read."""
    program = launch.program
    if program is None or not program.words:
        return _source("")
    if _SOURCE not in launch:
        launch[_SOURCE] = _source(program.files.text_at_hand(program.words[0].text) or "")
    return launch[_SOURCE]


class ScriptSource:
    """Every answer is remembered, because many launches may run one large script."""

    def __init__(self, text: str) -> None:
        self.text = text.removeprefix("\ufeff")  # Python skips a byte-order mark
        self._matches: dict[str, bool] = {}

    def __bool__(self) -> bool:
        return bool(self.text)

    def mentions(self, pattern: str) -> bool:
        """Return whether a regular expression matches anywhere in the text."""
        if pattern not in self._matches:
            self._matches[pattern] = re.search(pattern, self.text) is not None
        return self._matches[pattern]

    @functools.cached_property
    def imports(self) -> frozenset[str]:
        """The top-level packages that it imports. A relative import is the empty name."""
        found = re.findall(r"(?m)^[ \t]*(?:from (\w*)[\w.]* import|import (\w[\w., ]*))", self.text)
        names = (name for groups in found for name in "".join(groups).split(","))
        return frozenset(re.split(r"[. ]", name.strip())[0] for name in names)

    def may_define_flag(self, dest: str) -> bool:
        """Return whether it seems to define this flag, with argparse or as a dataclass field."""
        return dest in self._flag_names

    @functools.cached_property
    def _flag_names(self) -> frozenset[str]:
        found = re.findall(r"""--([\w-]+)["']|[ \t](\w+):[ \w]""", self.text)
        return frozenset("".join(each).replace("-", "_") for each in found)

    @functools.cached_property
    def assigned_keys(self) -> frozenset[str]:
        """The dictionary keys that it changes, as in `config["train_batch_size"] = ...`."""
        pattern = r"""\[["'](\w+)["']\]\s*[*/+-]{0,2}=(?!=)|(?:pop|setdefault)\(["'](\w+)["']"""
        return frozenset(map("".join, re.findall(pattern, self.text)))

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        """Every node of the syntax tree, or none if the text is not valid Python."""
        import ast

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about the script's own escape sequences
                return list(ast.walk(ast.parse(self.text)))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return []

    def calls(self, name: str) -> list[ast.Call]:
        """Return the calls of a function or method of this name."""
        return self._calls.get(name, [])

    @functools.cached_property
    def _calls(self) -> dict[str, list[ast.Call]]:
        import ast

        calls: dict[str, list[ast.Call]] = {}
        for node in self.nodes:
            if isinstance(node, ast.Call):
                name = getattr(node.func, "attr", getattr(node.func, "id", ""))
                calls.setdefault(name, []).append(node)
        return calls

    @functools.cached_property
    def argparse_flags(self) -> frozenset[str] | None:
        """Every flag that it defines, if it has one argparse parser and all of that is visible."""
        import ast

        made = re.findall(r"\b(\w+)\s*=\s*argparse\.ArgumentParser\(", self.text)
        if len(made) != 1 or self.mentions(_HIDDEN_FLAGS):
            return None
        parser = made[0]
        own = {
            method: [c for c in self.calls(method) if ast.unparse(c.func) == f"{parser}.{method}"]
            for method in _PARSER_METHODS
        }
        names = [getattr(each, "value", None) for call in own["add_argument"] for each in call.args]
        uses = sum(
            isinstance(node, ast.Name) and node.id == parser and isinstance(node.ctx, ast.Load)
            for node in self.nodes
        )
        # Any other use may hand the parser to code that adds flags. This one adds only its own.
        explained = sum(map(len, own.values())) + len(self.calls("add_config_arguments"))
        parses_argv = any(not (call.args or call.keywords) for call in own["parse_args"])
        if uses == explained and parses_argv and all(isinstance(name, str) for name in names):
            return frozenset(map(str, names))
        return None


_source = functools.lru_cache(maxsize=16)(ScriptSource)
