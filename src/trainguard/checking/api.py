"""Judges launch scripts, configs and command lines before anything runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from trainguard.checking.collector import FindingCollector
from trainguard.checking.inputs import Input, inputs_named
from trainguard.checking.masking import secrets_of
from trainguard.checking.options import Assumed, reader_for
from trainguard.checking.report import Report
from trainguard.checking.suppressions import Sources
from trainguard.checking.time_limit import TimeLimit
from trainguard.checking.unread import unread_arguments
from trainguard.engine.config import UserConfig
from trainguard.model.files import InputError
from trainguard.model.launch import Launch
from trainguard.model.workdir import forget_disk
from trainguard.reading.pipeline import Reader, Reading
from trainguard.util.internal_errors import describe, raise_if_debugging

Path = str | os.PathLike[str]


def check(
    *files: Path,
    args: Sequence[str] = (),
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    gpu: str | None = None,
    assume: Assumed | None = None,
    env: Mapping[str, str] | None = None,
    skip_unrelated: bool = False,
    on_launch: Callable[[Launch], None] | None = None,
) -> Report:
    """Judge each file or, if there is none, the launch command in `args`. Nothing is run.

    files: scripts, configs or directories. "-" stands for standard input.
    args: the scripts' arguments, or the words of a launch command.
    gpus_per_node: what a node has, before CUDA_VISIBLE_DEVICES.
    assume: versions, as {"deepspeed": "0.19.3"} or ["deepspeed==0.19.3"]. By default they are read
        from the Python environment that each launch uses.
    env: what the scripts and the toggles see. By default it is this process's environment.
    skip_unrelated: leave out the files that cannot be read or hold no launch.
    on_launch: called with each launch after it has been read, and before the rules are applied.

    Raises InputError for a bad option, or if no file can be read. If only some files cannot be
    read, they are listed in the report's `unusable`.
    """
    config, limit, sources = UserConfig(env), TimeLimit(), Sources()
    reader = reader_for(config, limit, nodes, gpus_per_node, gpu, assume, env)
    # Whoever runs the launches learns whether a program trains, so its name need not show that.
    reader = reader._replace(any_program=on_launch is not None)
    collector = FindingCollector(reader.registry, config, sources, limit)
    for source, reading in _readings(reader, limit, sources, files, args):
        if isinstance(reading, InputError):
            if source.found and source.is_script and not skip_unrelated:
                collector.add_not_checked(str(reading), source.path)
            elif not (source.found or skip_unrelated):
                collector.unusable.append(str(reading))
        elif reading.launches or not (source.found or skip_unrelated):
            if on_launch:
                for launch, _ in reading.launches:
                    on_launch(launch)
                limit.restart(limit.name)
            collector.add(reading)
    if not (collector.readings or collector.unusable or skip_unrelated):
        for directory in files:
            collector.add_not_checked("no launch found in this directory", os.fspath(directory))
    report = collector.report(reader.env, args)
    if report.unusable and not collector.readings:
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
    """Return the launches that `check` would judge. Raises InputError if a file cannot be read.

    Their settings may hold secrets. `masking.secrets_of(launches).hide` removes them from a text.
    """
    limit, sources = TimeLimit(), Sources()
    reader = reader_for(UserConfig(env), limit, nodes, gpus_per_node, gpu, assume, env)
    launches: list[Launch] = []
    unusable: list[str] = []
    for source, reading in _readings(reader, limit, sources, files, args):
        if isinstance(reading, Reading):
            launches += (launch for launch, _ in reading.launches)
        elif not source.found:
            unusable.append(str(reading))
    if unusable:
        secrets = secrets_of(launches, texts=[*sources.texts(), " ".join(args)], env=reader.env)
        raise InputError(secrets.hide("; ".join(unusable)))
    return launches


def _readings(
    reader: Reader, limit: TimeLimit, sources: Sources, files: Sequence[Path], args: Sequence[str]
) -> Iterator[tuple[Input, Reading | InputError]]:
    forget_disk()
    if not (files or args):
        raise InputError("nothing to check: name a file, or give a launch command after --")
    opened: set[str] = set()
    named = inputs_named(os.fspath(each) for each in files)
    for source in named if files else [Input("the command")]:
        if source.found and not source.is_script and os.path.abspath(source.path) in opened:
            continue  # it has been judged with its launch
        limit.restart(source.path)
        try:
            if files:
                document = source.load()
                sources.remember(document)
                reading = reader.read_document(document, list(args))
            else:
                reading = reader.read_command(list(args))
            for launch, _ in reading.launches:
                launch.unread += unread_arguments(launch)
                if launch.command:
                    opened.update(launch.command.files.opened or ())
        except InputError as error:
            yield source, error
        except Exception as failure:
            raise_if_debugging(failure)
            cause = f"trainguard failed on it with {describe(failure)}"
            yield source, InputError(f"{source.path}: {cause}")
        else:
            yield source, reading
