"""The toggles and plugins of this process, read once."""

import functools

from trainguard.engine.config import UserConfig
from trainguard.engine.registry import Registry, load_registry
from trainguard.util import internal_errors


@functools.cache
def toggles() -> UserConfig:
    return UserConfig()


def registry() -> Registry:
    internal_errors.print_with(_say_once)
    return load_registry(toggles().disabled)


def _say_once(line: str) -> None:
    from trainguard.runtime.reporter import say_once

    say_once(line)
