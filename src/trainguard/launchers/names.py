"""The launchers that the plugins declare, so that the shell reader can recognise a launch."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainguard.engine.registry import Registry
    from trainguard.hookspecs import Launcher


class LauncherNames:
    def __init__(self, launchers: Iterable[Launcher]) -> None:
        declared = list(launchers)
        self.commands = [name for each in declared for name in each.commands]
        self.config_flags = {flag for each in declared for flag in each.config_flags}
        self._modules = tuple(name for each in declared for name in each.modules)
        self._starts = tuple(f"{name} " for name in self.commands)

    def is_launcher(self, words: Sequence[str]) -> bool:
        """Return whether a command starts with a launcher, by any path or by `python -m`."""
        line = " ".join([words[0].rpartition("/")[2], *words[1:6], ""])
        module = re.match(r"python[0-9.]* (?:-\w )*-m (\S+)", line)
        return module[1].startswith(self._modules) if module else line.startswith(self._starts)


@functools.cache
def launcher_names(registry: Registry) -> LauncherNames:
    return LauncherNames(each for answer in registry.hook.trainguard_launchers() for each in answer)
