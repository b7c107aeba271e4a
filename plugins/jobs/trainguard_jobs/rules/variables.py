"""Rules about the variables that a job's command uses."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trainguard.api import HOLE, Finding, Launch, Origin, error, rule, warning
from trainguard_jobs.sections import JOB

_ADDRESS = r"(?i)addr|_ip$|-ip$|endpoint"
_PLACING = rf"{_ADDRESS}|port$|nodes$|rank$|nproc|machines$|processes$|gpus$|world_size"
_READ_FROM_ENV = r"(PET_)?(NNODES|NODE_RANK|NPROC_PER_NODE|MASTER_ADDR|MASTER_PORT)"


class _Argument(NamedTuple):
    # The flag or variable, or "an argument".
    name: str
    value: str
    origin: Origin
    # Whether it configures the launcher, rather than the training program.
    for_launcher: bool
    following: str = ""


def _arguments(launch: Launch) -> Iterator[_Argument]:
    """Yield the values on the command line, and the variables that take the place of flags."""
    if launch.command is None:
        return
    words = launch.command.words
    program = {(word.text, word.origin) for word in launch.program.words} if launch.program else ()
    texts = [*(word.text for word in words), ""]
    for index, word in enumerate(words[1:], 1):
        name, value = texts[index - 1], word.text
        if value.startswith("-"):
            name, _, value = value.partition("=")
        elif not re.fullmatch(r"-[\w-]+", name):
            name = "an argument"
        for_launcher = (word.text, word.origin) not in program
        yield _Argument(name, value, word.origin, for_launcher, texts[index + 1])
    is_bare = launch.launcher == launch.placement.spawner
    for name, setting in launch.command.env.entries.items():
        if re.fullmatch(
            "RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT" if is_bare else _READ_FROM_ENV, name
        ):
            is_read = is_bare or launch.tool or name.startswith("PET_")
            if is_read and isinstance(setting.raw, str):
                yield _Argument(name, setting.raw, setting.origin, True)


def _right_value(launch: Launch, argument: _Argument) -> str | None:
    """Return the advice for an argument whose value this kind of job supplies in another way."""
    scheduler, nodes = launch.placement.scheduler, launch.placement.allocated_nodes
    if re.search(_ADDRESS, argument.name):
        return f"Use {scheduler.first_node} as the host."
    if re.search("(?i)(nodes|machines)$", argument.name) and nodes.known:
        return f"Set {argument.name} to {nodes.value}."
    if not argument.name.lower().endswith("rank"):
        return None
    if scheduler.starts_all_nodes:
        return f"Set {argument.name} to {scheduler.node_rank}."
    start = scheduler.on_each_node.format("bash -c '...'")
    return f"Use {scheduler.node_rank} inside `{start}`, so that each node expands it."


@rule(
    "job-variable-not-expanded",
    "error",
    needs=JOB,
    evidence="the kubelet's expansion of command, args and env",
)
def job_variable_not_expanded(launch: Launch) -> Iterable[Finding]:
    """A container's command refers to a variable that nothing expands.

    Kubernetes runs `command` and `args` without a shell. It expands only `$(NAME)`, and only if the
    container has that variable. In `env`, a value sees only the entries above it, and an operator
    adds its own variables last. Anything else stays as text, which the launcher refuses. In an
    argument of the training program this is a warning, unless the variable holds a number.
    """
    unexpanded = launch[JOB].unexpanded
    for argument in _arguments(launch) if unexpanded else ():
        for found in HOLE.finditer(argument.value):
            if (reference := unexpanded.get(found[0])) is None:
                continue
            places_ranks = argument.for_launcher and re.search(_PLACING, argument.name)
            fails = places_ranks or (reference.is_number and found[0] == argument.value)
            outcome = "The job fails." if fails else "The job does not get the intended value."
            message = f"{reference.written} in {argument.name} is not expanded: {reference.cause}."
            fix = reference.fix
            if places_ranks and "no variable" in reference.cause:
                fix = _right_value(launch, argument) or fix
            yield (error if fails else warning)(f"{message} {outcome}", fix, argument.origin)
            break


@rule(
    "job-variable-not-set",
    "error",
    needs=JOB,
    evidence="the variables that each operator's or scheduler's source sets",
)
def job_variable_not_set(launch: Launch) -> Iterable[Finding]:
    """The launcher is configured with a variable that this kind of job does not get.

    Each scheduler has its own variables. A TrainJob has `PET_NODE_RANK` but no `RANK`, SkyPilot has
    no `MASTER_ADDR`, and OpenPBS has no `PBS_NUM_NODES`. In a command that was copied from another
    kind of job, the shell expands such a variable to nothing, and the launcher fails or hangs.
    """
    facts, unset = launch[JOB], launch.command.unset_variables if launch.command else frozenset()
    for argument in _arguments(launch) if unset else ():
        found = HOLE.match(argument.value)
        if not (found and found[0] in unset and re.fullmatch(facts.foreign_variables, found[1])):
            continue
        if not argument.for_launcher or not re.search(_PLACING, argument.name):
            continue
        # One node needs no address, and arithmetic treats a missing variable as 0.
        may_be_unused = re.search(_ADDRESS, argument.name) or argument.value != found[0]
        if may_be_unused and launch.placement.allocated_nodes.raw == 1:
            continue
        yield error(
            f"{argument.name} uses ${found[1]}, but {facts.title} does not get that variable. The "
            "value is empty, so the launch fails or hangs.",
            _right_value(launch, argument) or f"Set {found[1]} before the launch.",
            argument.origin,
        )


@rule(
    "job-address-lists-all-nodes",
    "error",
    needs=JOB,
    evidence="SkyPilot's and PBS's source, which list one node on each line",
)
def job_address_lists_all_nodes(launch: Launch) -> Iterable[Finding]:
    """The address of the first node is set to the list of all nodes.

    `SKYPILOT_NODE_IPS` holds one address on each line. Without quotes, `echo $SKYPILOT_NODE_IPS`
    joins them into one line, so `head -n 1` keeps them all. The launcher then gets a wrong address,
    or treats the second address as the training script. Put the variable in double quotes.
    """
    hosts = launch[JOB].hosts
    for argument in _arguments(launch) if len(hosts) > 1 else ():
        is_address = argument.for_launcher and re.search(_ADDRESS, argument.name)
        is_list = hosts[1] in argument.value or argument.following.startswith(hosts[1])
        if is_address and hosts[0] in argument.value and is_list:
            yield error(
                f"{argument.name} gets the addresses of all {len(hosts)} nodes instead of the "
                "first one, so the launch fails.",
                f"Use only the first line: {launch.placement.scheduler.first_node}.",
                argument.origin,
            )
