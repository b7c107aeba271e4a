"""Asks the plugins what a launch trains, and merges their answers."""

from __future__ import annotations

import dataclasses
import functools
import os

from trainguard.cost.workload import Workload
from trainguard.model.files import Files
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown, Unknown
from trainguard.reading.commands import PLUGINS


def describe(launch: Launch, model: str | None = None, *, download: bool = False) -> Workload:
    """Return a workload that has a state and a model. Raises NotKnown if it cannot have both.

    `model` replaces the model that the launch names. With `download`, a plugin may fetch the
    metadata of a model that is not on this machine.
    """
    # A plugin's reason for giving no answer must not appear in the report of the launch itself.
    launch = dataclasses.replace(launch, unread=[])
    workload = _merged_answers(launch)
    if model is not None:
        workload = workload._replace(trains_all=False, model_name=model)
        workload = _with_model(workload, launch, Files(os.getcwd()), download)
    elif workload.model is None:
        if workload.model_name is None:
            raise NotKnown(Unknown("the launch names no model", "--model"))
        command = launch.program or launch.command
        files = command.files if command else Files(os.getcwd())
        workload = _with_model(workload, launch, files, download)
    workload = workload.with_layout()
    doubts = workload.state.doubts if workload.state else ()
    return workload._replace(doubts=workload.doubts + doubts)


def _merged_answers(launch: Launch) -> Workload:
    plugins = launch.get(PLUGINS)
    answers: list[Workload] = plugins.hook.trainguard_workload(launch=launch) if plugins else []
    if launch.unread:
        raise NotKnown(launch.unread[0])
    if any(each.model and each.micro_batch and not each.fallback for each in answers):
        answers = [each for each in answers if not each.fallback]
    if sum(bool(each.build_state) and not each.fallback for each in answers) > 1:
        reason = "two frameworks hold the model together, and that combination is not modelled"
        raise NotKnown(Unknown(reason))
    answers.sort(key=lambda each: not (each.state or each.build_state))
    workload = functools.reduce(Workload.over, answers, Workload())
    if not (workload.state or workload.build_state):
        raise NotKnown(Unknown("no plugin knows how this launch holds its model"))
    return workload


def _with_model(workload: Workload, launch: Launch, files: Files, download: bool) -> Workload:
    name = workload.model_name
    hook = launch[PLUGINS].hook.trainguard_model
    found: Workload | None = hook(launch=launch, name=name, files=files, download=download)
    if found is None or found.model is None:
        unread = launch.unread or [Unknown(f"no plugin can read the model {name}", "--model")]
        raise NotKnown(unread[0])
    model = found.model._replace(**workload.kernels or {})
    return workload.over(found)._replace(model=model)
