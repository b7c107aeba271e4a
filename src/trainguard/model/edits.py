"""A change to one setting of a launch."""

from __future__ import annotations

import json
from typing import Any, Literal, NamedTuple

from trainguard.model.settings import NOWHERE, Origin


class Edit(NamedTuple):
    """`name` is spelt as the user would write it. None as the value removes the setting.

    kind:
        "program": a flag of the training program or tool, or a `key=value` word among them.
            True gives a bare flag.
        "launcher": a flag of the launcher.
        "variable": an environment variable.
        "key": a key of a YAML or JSON file, by its dotted path. `at` is a place in that file.
    """

    kind: Literal["program", "launcher", "variable", "key"]
    name: str
    value: Any
    at: Origin = NOWHERE

    @property
    def text(self) -> str:
        """The value as one word of a command line, without quotes."""
        return json.dumps(self.value) if isinstance(self.value, dict | list) else str(self.value)

    def __str__(self) -> str:
        """Say what to do, as in "set --micro-batch-size 2"."""
        import shlex  # every `check` imports this module, and few print an edit

        if self.kind == "key":
            place = f" in {self.at.file}" if self.at.file else ""
            if self.value is None:
                return f"remove {self.name}{place}"
            value = self.value if isinstance(self.value, str) else json.dumps(self.value)
            return f"set {self.name}: {value}{place}"
        place = " for the launcher" if self.kind == "launcher" else ""
        if self.value is None:
            return f"remove {self.name}{place}"
        if not self.name.startswith("-"):
            verb = "export" if self.kind == "variable" else "set"
            return f"{verb} {self.name}={shlex.quote(self.text)}"
        if self.value is True:
            return f"add {self.name}{place}"
        return f"set {self.name} {shlex.quote(self.text)}{place}"

    def as_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "name": self.name, "value": self.value, "file": self.at.file}
