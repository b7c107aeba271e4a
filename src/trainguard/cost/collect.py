"""Asks the plugins what a launch trains."""

from __future__ import annotations

import dataclasses
import functools
import os

from trainguard.cost.workload import Workload
from trainguard.model.files import Files, InputError
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown, Unknown
from trainguard.reading.commands import PLUGINS

_CACHE_VARIABLES = ("HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")


def describe(launch: Launch, model: str | None = None) -> Workload:
    """A workload with its state and its model. `model` replaces the one that the launch names.

    Raises NotKnown if either cannot be known, and InputError if the model cannot be used.
    """
    # What a plugin cannot tell here is no gap in the launch's own report.
    asked = dataclasses.replace(launch, unread=[])
    plugins = launch.get(PLUGINS)
    answers = plugins.hook.trainguard_workload(launch=asked) if plugins else ()
    parts = sorted(answers, key=lambda part: part.state is None)
    if asked.unread:
        raise NotKnown(asked.unread[0])
    workload: Workload = functools.reduce(Workload.over, parts, Workload())
    if workload.state is None:
        raise NotKnown(Unknown("no plugin knows how this launch holds its model"))
    if model is not None:
        return _with_model(workload._replace(trains_all=False), model, Files(os.getcwd()), launch)
    if workload.model is not None:
        return workload
    if workload.model_name is None or launch.program is None:
        raise NotKnown(Unknown("the launch names no model", "--model"))
    return _with_model(workload, workload.model_name, launch.program.files, launch)


def _with_model(workload: Workload, name: str, files: Files, launch: Launch) -> Workload:
    from trainguard.cost.architectures import EAGER, UNTRACKED, find_config, read_checkpoint

    exported = {key: launch.env.setting(key) for key in _CACHE_VARIABLES}
    env = {key: os.environ[key] for key in _CACHE_VARIABLES if key in os.environ}
    env |= {
        key: setting.value for key, setting in exported.items() if setting.known and setting.raw
    }
    document = find_config(name, files, env)
    if document is None:
        raise InputError(
            f"{name}: no config.json there or in the Hugging Face cache, and nothing is "
            "downloaded; pass --model a folder that has one"
        )
    model, caveats = read_checkpoint(document)
    if own := workload.model:  # the framework builds the shape with its own layers
        model = model._replace(kind=own.kind, norm=own.norm, merged=own.merged)
        return workload._replace(model=model, model_name=name).over(Workload(assumptions=caveats))
    eager = model.kind in EAGER if workload.eager_attention is None else workload.eager_attention
    attention = "eager attention" if eager else "SDPA with no mask"
    # PEFT has targets of its own for merged projections and for experts.
    backed = not (caveats or (workload.lora and (model.merged or model.experts)))
    return workload._replace(
        model=model,
        model_name=name,
        eager_attention=eager,
        doubtful=workload.doubtful or bool(caveats),
        state_backed=workload.state_backed and backed,
        peak_backed=workload.peak_backed and model.kind not in UNTRACKED,
        assumptions=(*workload.assumptions, attention, *caveats),
    )
