"""Judges launch scripts, configs and command lines before anything runs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from packaging.version import InvalidVersion

from trainguard.checking.collector import FindingCollector
from trainguard.checking.report import Report
from trainguard.engine.config import UserConfig
from trainguard.engine.registry import Registry, load_registry
from trainguard.model.files import InputError
from trainguard.model.launch import UNKNOWN_GPU, Launch
from trainguard.model.settings import Setting
from trainguard.model.versions import Versions, release
from trainguard.model.workdir import forget_disk
from trainguard.reading.pipeline import Reader, Reading
from trainguard.util.internal_errors import describe, raise_if_debugging
from trainguard.util.package_metadata import canonical
from trainguard.util.suggest import nearest_name

Path = str | os.PathLike[str]
Assumed = Mapping[str, str] | Iterable[str]


def check(
    *files: Path,
    args: Sequence[str] = (),
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    gpu: str | None = None,
    assume: Assumed | None = None,
    env: Mapping[str, str] | None = None,
    skip_unrelated: bool = False,
) -> Report:
    """Judge each file, or with no file the launch command in `args`. Nothing is run or written.

    args: the scripts' arguments, or the words of a launch command.
    gpus_per_node: what a node has, before CUDA_VISIBLE_DEVICES.
    assume: versions, as {"deepspeed": "0.19.3"} or ["deepspeed==0.19.3"]; else those installed.
    env: what the scripts and the toggles see; by default this process's environment.
    skip_unrelated: leave out the files that cannot be read or hold no launch.

    Raises InputError for a bad option, or if no file can be read. If only some cannot, they are
    listed in the report's `unusable`.
    """
    toggles = UserConfig(env)
    reader = _reader(toggles, nodes, gpus_per_node, gpu, assume, env)
    judge = FindingCollector(reader.registry, toggles)
    unusable: list[str] = []
    for reading in _readings(reader, files, args, unusable):
        if reading.launches or not skip_unrelated:
            judge.add(reading)
    if skip_unrelated:
        unusable.clear()
    report = judge.report(unusable, reader.env, args)
    if unusable and len(unusable) == len(set(files)):
        raise InputError("; ".join(report.unusable))
    return report


def read_launches(
    *files: Path,
    args: Sequence[str] = (),
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    gpu: str | None = None,
    assume: Assumed | None = None,
    env: Mapping[str, str] | None = None,
) -> list[Launch]:
    """The launches that `check` would judge. Raises InputError if any file cannot be read."""
    reader = _reader(UserConfig(env), nodes, gpus_per_node, gpu, assume, env)
    unusable: list[str] = []
    readings = list(_readings(reader, files, args, unusable))
    if unusable:
        raise InputError("; ".join(unusable))
    return [launch for reading in readings for launch, _ in reading.launches]


def _reader(
    toggles: UserConfig,
    nodes: int | None,
    gpus_per_node: int | None,
    gpu: str | None,
    assume: Assumed | None,
    env: Mapping[str, str] | None,
) -> Reader:
    for option, count, most in (
        ("--nodes", nodes, 10**5),
        ("--gpus-per-node", gpus_per_node, 1024),
    ):
        if count is not None and not 1 <= count <= most:
            raise InputError(f"{option} {count}: expected a number from 1 to {most}")
    model = UNKNOWN_GPU
    if gpu is not None:
        from trainguard.hardware import find_gpu

        model = Setting("--gpu", find_gpu(gpu))
    registry = load_registry(toggles.disabled)
    versions = Versions(registry.frameworks, _pins(assume or (), registry))
    env = dict(os.environ if env is None else env)
    return Reader(registry, versions, env, nodes, gpus_per_node, model)


def _pins(assume: Assumed, registry: Registry) -> dict[str, str]:
    if isinstance(assume, Mapping):
        assume = [f"{package}=={version}" for package, version in assume.items()]
    known = {"torch", *(framework.package for framework in registry.frameworks)}
    pins = {}
    for pin in [assume] if isinstance(assume, str) else assume:
        name, _, version = (part.strip() for part in pin.partition("=="))
        package = canonical(name)
        try:
            release(version)
        except InvalidVersion:
            example = "as in deepspeed==0.19.3"
            raise InputError(f"--assume {pin}: expected PACKAGE==VERSION, {example}") from None
        # Rules may ask about other packages too, so only a near miss is a mistake.
        if package not in known and (meant := nearest_name(package, known, cutoff=0.75)):
            raise InputError(f"--assume {pin}: no such framework; did you mean {meant!r}?")
        pins[package] = version
    return pins


def _readings(
    reader: Reader, files: Sequence[Path], args: Sequence[str], unusable: list[str]
) -> Iterator[Reading]:
    forget_disk()
    if not files:
        if not args:
            raise InputError("nothing to check: name a file, or give a launch command after --")
        yield reader.read_command(list(args))
    for file in dict.fromkeys(files):
        try:
            yield reader.read_file(os.fspath(file), list(args))
        except InputError as error:
            unusable.append(str(error))
        except Exception as failure:
            raise_if_debugging(failure)
            unusable.append(f"{file}: trainguard failed on it with {describe(failure)}")
