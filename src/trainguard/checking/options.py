"""Validates what the user says about the job, in options or in the config file."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping

from packaging.version import InvalidVersion

from trainguard.checking.installations import installation_of
from trainguard.checking.time_limit import TimeLimit
from trainguard.engine.config import UserConfig
from trainguard.engine.registry import Registry, load_registry
from trainguard.model.command import Command
from trainguard.model.files import InputError
from trainguard.model.gpu import Gpu
from trainguard.model.launch import UNKNOWN_GPU
from trainguard.model.settings import Setting
from trainguard.model.versions import OWN_INSTALLATION, Installation, Versions, release
from trainguard.reading.pipeline import Reader
from trainguard.util import package_metadata
from trainguard.util.suggest import nearest_name

Assumed = Mapping[str, str] | Iterable[str]

_MOST_NODES = 10**5
_MOST_GPUS = 1024


def reader_for(
    config: UserConfig,
    limit: TimeLimit,
    nodes: int | None,
    gpus_per_node: int | None,
    gpu: str | None,
    assume: Assumed | None,
    env: Mapping[str, str] | None,
) -> Reader:
    """An option wins over the config file. Raises InputError if a value in either is not valid."""
    _require_count("--nodes", nodes, _MOST_NODES)
    _require_count("--gpus-per-node", gpus_per_node, _MOST_GPUS)
    if gpus_per_node is None and config.gpus_per_node is not None:
        gpus_per_node = config.gpus_per_node
        _require_count(config.source_of["gpus_per_node"], gpus_per_node, _MOST_GPUS)
    registry = load_registry(config.disabled)
    stated = _pins(assume or (), "--assume", registry)
    key = config.source_of.get("assume", "")
    defaults = _pins(config.assume, key, registry)

    @functools.cache
    def versions_in(installation: Installation) -> Versions:
        if installation.folders:
            package_metadata.forget(installation.folders)
        versions = Versions(registry.frameworks, stated, installation)
        for package, version in defaults.items():
            # The config describes the usual job. A script that names its environment knows better.
            if package not in stated and not (installation.folders and versions.text(package)):
                versions = versions.assuming(package, version, f"given in {key.rpartition(':')[0]}")
        return versions

    def versions_for(command: Command) -> Versions:
        limit.enforce()
        return versions_in(installation_of(command, own.packages))

    env = dict(os.environ if env is None else env)
    own = versions_in(OWN_INSTALLATION)
    return Reader(registry, own, env, nodes, gpus_per_node, _gpu(gpu, config), versions_for)


def _require_count(name: str, count: int | None, most: int) -> None:
    if count is not None and not 1 <= count <= most:
        raise InputError(f"{name} {count}: expected a number from 1 to {most}")


def _gpu(option: str | None, config: UserConfig) -> Setting[Gpu]:
    if option is None and config.gpu is None:
        return UNKNOWN_GPU
    from trainguard.hardware import find_gpu

    if option is not None:
        return Setting("--gpu", find_gpu(option))
    try:
        # It is only a default, so a GPU that the job itself asks for replaces it.
        return Setting("--gpu", find_gpu(str(config.gpu)), given=False)
    except InputError as error:
        raise InputError(f"{config.source_of['gpu']}: {error}") from None


def _pins(assume: Assumed, source: str, registry: Registry) -> dict[str, str]:
    if isinstance(assume, Mapping):
        assume = [f"{package}=={version}" for package, version in assume.items()]
    known = {"torch", *(framework.package for framework in registry.frameworks)}
    pins = {}
    for pin in [assume] if isinstance(assume, str) else assume:
        name, _, version = (part.strip() for part in pin.partition("=="))
        package = package_metadata.canonical(name)
        try:
            release(version)
        except InvalidVersion:
            example = "as in deepspeed==0.19.3"
            raise InputError(f"{source} {pin}: expected PACKAGE==VERSION, {example}") from None
        # Rules may ask about other packages too, so only a near miss is a mistake.
        if package not in known and (meant := nearest_name(package, known, cutoff=0.75)):
            raise InputError(f"{source} {pin}: no such framework; did you mean {meant!r}?")
        pins[package] = version
    return pins
