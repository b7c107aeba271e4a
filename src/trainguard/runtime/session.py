"""Everything that trainguard remembers inside one running process."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from trainguard.engine.config import UserConfig
from trainguard.engine.registry import Registry, load_registry
from trainguard.util import internal_errors

if TYPE_CHECKING:
    from trainguard.hookspecs import Guard
    from trainguard.model.findings import Finding
    from trainguard.runtime.patching import Patch
    from trainguard.runtime.ranks.exchange import Exchange

Action = Literal["reported", "repaired", "stopped"]
Sink = Callable[["Finding", Action], object]
T = TypeVar("T")

# This variable lists what has been printed, so that workers do not repeat their launcher.
PRINTED_VARIABLE = "TRAINGUARD_SAID"


class Session:
    """The state of trainguard in this process. `deactivate` replaces it with a new one."""

    def __init__(self) -> None:
        self.started = False
        # The guards whose module has not been imported yet, by the name of that module.
        self.waiting: dict[str, list[Guard]] = {}
        self.patches: dict[Guard, Patch] = {}
        self.exchange: Exchange | None = None
        self.sink: Sink | None = None
        self.sent_to_sink: set[str] = set()
        self.plugin_states: dict[Callable[[], Any], Any] = {}
        self.environment_at_start = dict(os.environ)

    @functools.cached_property
    def config(self) -> UserConfig:
        return UserConfig()

    @functools.cached_property
    def registry(self) -> Registry:
        internal_errors.print_with(_print_once)
        return load_registry(self.config.disabled)


@functools.cache
def current() -> Session:
    """Return the session of this process."""
    return Session()


def reset() -> None:
    """Forget the session, including what it has printed."""
    os.environ.pop(PRINTED_VARIABLE, None)
    if inherited := current().environment_at_start.get(PRINTED_VARIABLE):
        os.environ[PRINTED_VARIABLE] = inherited
    current.cache_clear()


def plugin_state(factory: Callable[[], T]) -> T:
    """Return the object that `factory` made for this process, and make it on the first call.

    Guards use this in place of a module global, because `trainguard.deactivate` resets it.
    `factory` is usually a dataclass whose fields all have defaults.
    """
    states = current().plugin_states
    if factory not in states:
        states[factory] = factory()
    state: T = states[factory]
    return state


def send_findings_to(sink: Sink | None) -> None:
    """Call `sink(finding, action)` for each finding of this process, instead of printing it.

    The action is "reported", "repaired" or "stopped". The sink receives each finding once, with
    secrets masked, even if another rank finds it too. `None` restores standard error.
    """
    current().sink = sink


def _print_once(line: str) -> None:
    from trainguard.runtime.reporter import print_once

    print_once(line)
