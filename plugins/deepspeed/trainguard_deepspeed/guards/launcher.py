"""Checks the whole launch in the `deepspeed` launcher's process, before it starts any rank."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from trainguard.api import Command, Placement, Setting, source_of
from trainguard.live import Call, enforce, launch_of_command, own_command, plugin_state
from trainguard_deepspeed.readers.script_overrides import passes_config_to_other_file
from trainguard_deepspeed.sections import DEEPSPEED


@dataclass
class _Pending:
    """The launcher's command, from the start of `main` until it is checked."""

    command: Command | None = None


def before_main(call: Call) -> None:
    """`main` deletes CUDA_VISIBLE_DEVICES, so the environment is copied now."""
    arguments = sys.argv[1:] if call.get("args") is None else call.get("args")
    plugin_state(_Pending).command = own_command(["deepspeed", *arguments])


def before_selection(call: Call) -> None:
    """By now the launcher has counted the local GPUs, if it needs that number."""
    pending, pool = plugin_state(_Pending), call.get("resource_pool")
    # A hostfile's pool is an OrderedDict. torch may have cached a count of the visible GPUs only.
    counted = type(pool) is dict and list(pool) == ["localhost"]
    on_gpus = sys.modules["deepspeed.accelerator"].get_accelerator().device_name() == "cuda"
    if (
        pending.command
        and counted
        and on_gpus
        and "CUDA_VISIBLE_DEVICES" not in pending.command.env
    ):
        gpus = Setting("GPUs on this node", pool["localhost"], given=False)
        pending.command = pending.command._replace(placement=Placement(gpus_per_node=gpus))
    check_pending(call)


def check_pending(call: Call) -> None:
    pending = plugin_state(_Pending)
    command, pending.command = pending.command, None
    if command and (launch := launch_of_command(command)):
        if passes_config_to_other_file(source_of(launch)):
            launch.sections.pop(DEEPSPEED.name, None)  # the workers check the real config
        enforce(launch)
