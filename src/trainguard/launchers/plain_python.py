"""A training program with no launcher of its own: alone, or as the tasks of a scheduler."""

from __future__ import annotations

import re

from trainguard.launchers.devices import build_topology
from trainguard.launchers.python_command import invocation
from trainguard.model.command import Command
from trainguard.model.holes import HOLE
from trainguard.model.launch import Launch
from trainguard.model.settings import Setting, Unknown

_TRAINING_NAME = (
    r"train|tun(e|ing)|(?<![a-z])(sft|dpo|ppo|grpo|kto|orpo|rlhf|lora|clm|mlm)(?![a-z])"
)
_TRAINING_FLAG = r"--?(lr|learning.rate|[\w-]*epochs?|max.steps|[\w-]*batch.size)(=|$)"
_TOOLS = ("pip", "venv", "ensurepip", "pytest", "build", "setup.py", "tensorboard", "trainguard")


def read_bare(command: Command, launch: Launch) -> bool | None:
    """Read any Python program. `is_launch` later decides whether it is a training job."""
    found = invocation(command.words)
    if found is None or found.name.partition(".main")[0] in _TOOLS:
        return None
    if not (found.under_python or found.name.endswith(".py")):
        return _read_behind_unknown_launcher(command, launch)
    placement = command.placement
    if placement.scheduler.starts_all_nodes and "WORLD_SIZE" not in command.env:
        placement = placement._replace(spawner=None)  # nothing tells the copies of each other
    launch.launcher = placement.spawner or "python"
    launch.env = command.env
    launch.program = command._replace(words=(found.target, *found.arguments))

    nodes, ranks = placement.nodes, placement.tasks_per_node
    if not placement.spawner:
        nodes = ranks = Setting("python", 1, command.origin, given=False)
        if not looks_like_training(launch.program):
            nodes = ranks = ranks.holding(Unknown(f"{found.name} may start processes of its own"))
    topology = build_topology(placement, command.env, nodes, ranks)
    if placement.spawner and not topology.world_size.known:
        # `-np 6` gives the ranks, however they are spread.
        total = command.env.setting(placement.scheduler.task_count_variable).convert(int)
        if total.known:
            world = Setting("world size", total.value, total.origin, given=False)
            topology = topology._replace(world_size=world)
    if "WORLD_SIZE" in command.env:
        declared = command.env["WORLD_SIZE"].convert(int)
        if declared.raw != topology.world_size.raw:
            # The variable may count the ranks that each task starts, or those started by hand.
            unclear: Setting[int] = declared.holding(
                declared.unknown or Unknown(f"{declared} is not the number of tasks")
            )
            topology = build_topology(placement, command.env, unclear, unclear)
            if "RANK" in command.env:
                topology = topology._replace(world_size=declared)
    launch.topology = topology
    return True


def _read_behind_unknown_launcher(command: Command, launch: Launch) -> bool | None:
    """Read `$LAUNCHER train.py ...`. The launcher is unknown, but its program can be checked."""
    first = command.words[0].text
    script = next((i for i, word in enumerate(command.words) if word.text.endswith(".py")), None)
    if script is None or not HOLE.fullmatch(first):
        return None
    launch.launcher = first
    launch.program = command.skip(script)
    launch.unread.append(Unknown.within(first))
    return True


def looks_like_training(program: Command) -> bool:
    name = program.words[0].text.rpartition("/")[2].lower()
    return bool(re.search(_TRAINING_NAME, name)) or any(
        re.match(_TRAINING_FLAG, word.text) for word in program.words[1:]
    )


def is_launch(launch: Launch) -> bool:
    """Return whether more than its name shows that a command is a training job."""
    recognized = launch.frameworks or launch.reader_findings or launch.tool
    if recognized or launch.launcher not in ("python", launch.placement.spawner):
        return True
    placement = launch.placement
    if placement.scheduler.starts_all_nodes:
        # Every command of the job runs on all nodes, even one that only downloads data.
        return False
    return bool(placement.spawner) and (placement.nodes.raw, placement.tasks_per_node.raw) != (1, 1)
