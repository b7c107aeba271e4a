"""The toggles and plugins of this process, read once."""

import functools

from trainguard.engine.config import UserConfig
from trainguard.engine.registry import Registry, load_registry


@functools.cache
def toggles() -> UserConfig:
    return UserConfig()


def registry() -> Registry:
    return load_registry(toggles().disabled)
