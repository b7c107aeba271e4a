"""A Slurm job: what it is allocated, and the variables that its script then sees."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from trainguard.model.command import UNKNOWN_NODE_COUNT, Placement
from trainguard.model.files import Document
from trainguard.model.holes import FIRST_HOST, described, has_hole, shown
from trainguard.model.settings import Setting, Unknown
from trainguard.shell.commands.slurm import faults
from trainguard.shell.commands.slurm.layout import Layout, lay_out, requested_nodes, with_resources
from trainguard.shell.commands.slurm.options import (
    IMAGE_OPTIONS,
    Options,
    directives,
    parse_options,
)
from trainguard.shell.evaluate.branches import Status
from trainguard.shell.limits import MAX_ITEMS
from trainguard.shell.syntax.text import Unsupported, from_document, to_document, unlines

if TYPE_CHECKING:
    from trainguard.shell.evaluate.interpreter import Shell

# The variables that pass an option of the job on to its steps.
OPTION_VARIABLES = {
    "ntasks": "SLURM_NTASKS",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "ntasks-per-gpu": "SLURM_NTASKS_PER_GPU",
    "gpus": "SLURM_GPUS",
    "gpus-per-node": "SLURM_GPUS_PER_NODE",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "cpus-per-task": "SLURM_CPUS_PER_TASK",
    "job-name": "SLURM_JOB_NAME",
    "partition": "SLURM_JOB_PARTITION",
}
# The options that sbatch also takes from the environment. No variable sets nodes or tasks.
_FROM_ENVIRONMENT = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "export", "partition")
_UNKNOWN_IN_EVERY_JOB = (
    "SLURM_JOB_NAME",
    "SLURM_JOB_PARTITION",
    "SLURM_CPUS_ON_NODE",
    "SLURM_JOB_CPUS_PER_NODE",
    "SLURM_TASKS_PER_NODE",
    "SLURM_CLUSTER_NAME",
)
# A job that asks for this many GPUs on each node is taken to have asked for them all.
_FULL_NODE = 8
_NODE_LIST = described("SLURM_JOB_NODELIST")


def is_batch_script(document: Document) -> bool:
    script = document._replace(text=document.text.removeprefix("\ufeff"))
    return "#SBATCH" in script.text and any(directives(script))


def export_count(shell: Shell, value: Setting[int], *names: str) -> None:
    text = str(value.raw) if value.known else described(names[0])
    for name in names:
        shell.state.export(name, text, value.origin, given=False)


def export_gpus(shell: Shell, on_node: Setting[int], visible: Setting[int]) -> None:
    export_count(shell, on_node, "SLURM_GPUS_ON_NODE")
    known = visible.known and visible.value <= MAX_ITEMS
    devices = (
        ",".join(map(str, range(visible.value)))
        if known
        else described("the list of GPUs that Slurm assigns")
    )
    shell.state.export("CUDA_VISIBLE_DEVICES", devices, visible.origin, given=False)


def limit_exports(shell: Shell, setting: Setting[str] | None) -> None:
    """`--export=NONE`, or `--export=[ALL,]NAME[=value],...`."""
    if setting is None:
        return
    state, entries = shell.state, str(setting.raw).split(",")
    if has_hole(entries[0].partition("=")[0]):
        state.gap = state.gap or setting.unknown
    elif "ALL" not in map(str.upper, entries):
        state.variables = {
            name: variable
            for name, variable in state.variables.items()
            if name.startswith("SLURM_") or name in (*entries, "HOME", "USER", "IFS")
        }
        state.gap = Unknown(f"with {setting.name}, the job's environment comes from its nodes")
    for entry in entries:
        name, equals, value = entry.partition("=")
        if equals:
            state.export(name, value, setting.origin)


def start_job(shell: Shell, script: Document | None, given: Options | None = None) -> None:
    """Start a job. Options override SBATCH_* variables, which override `#SBATCH` lines."""
    options = _read_directives(shell, script) if script else {}
    for name in _FROM_ENVIRONMENT:
        variable = "SBATCH_" + name.upper().replace("-", "_")
        if value := shell.state.scalar(variable):
            options[name] = Setting(variable, value)
    options |= given or {}
    said = shell.placement
    if _from_user(said.allocated_nodes):
        nodes = said.allocated_nodes
    else:
        nodes = requested_nodes(options) or UNKNOWN_NODE_COUNT
        faults.check_request(shell.session, options, nodes)
    layout = lay_out(options, nodes)
    if "hetjob" in options:
        unknown = Unknown("trainguard does not read the parts of a heterogeneous job")
        options, layout = {}, lay_out({}, nodes.holding(unknown))
    gpus = said.gpus_per_node
    if layout.gpus_per_node:
        gpus = _granted(layout.gpus_per_node, gpus, "exclusive" in options)
    allocated = nodes if _from_user(nodes) else layout.nodes
    first = Setting("nodes", 1, allocated.origin, given=False)
    placement = Placement(None, True, allocated, first, gpus_per_node=gpus)
    shell.placement = with_resources(placement, options, layout)
    state = shell.state
    state.variables = {k: v for k, v in state.variables.items() if not k.startswith("SLURM_")}
    limit_exports(shell, options.get("export"))
    _export_job(shell, options, layout)
    if layout.gpus_per_node:
        export_gpus(shell, gpus, gpus)
        state.export("SLURM_JOB_GPUS", state.scalar("CUDA_VISIBLE_DEVICES") or "", given=False)
    elif gpus.known or "exclusive" in options:
        export_count(shell, gpus, "SLURM_GPUS_ON_NODE")
    if options.keys() & IMAGE_OPTIONS:
        from trainguard.shell.commands.containers import enter_pyxis

        enter_pyxis(shell, options)
    if "chdir" in options:
        from trainguard.shell.commands.paths import change_directory

        change_directory(shell, str(options["chdir"].raw))


def _granted(asked: Setting[int], present: Setting[int], exclusive: bool) -> Setting[int]:
    """A job gets the GPUs that it asks for, or with --exclusive all that the node has."""
    if _from_user(present):
        fewer = not exclusive and asked.known and asked.value < present.value
        return asked if fewer else present
    if exclusive and not (asked.known and asked.value >= _FULL_NODE):
        reason = "with --exclusive the job gets all of a node's GPUs, however few it asks for"
        return asked.holding(Unknown(reason, "--gpus-per-node"))
    return asked


def _from_user(setting: Setting[int]) -> bool:
    return setting.known and setting.name.startswith("--")


def _read_directives(shell: Shell, script: Document) -> Options:
    options: Options = {}
    late: Options = {}
    for words, origin, live in directives(script):
        shell.session.budget.step()
        found, rest = parse_options(words, "#SBATCH")
        if rest and rest[0].lower() in ("hetjob", "packjob"):
            found["hetjob"] = Setting("hetjob", "", origin)
        elif rest and live:
            faults.check_leftover(shell.session, words, rest[0], origin)
        (options if live else late).update(found)
    faults.check_directives(shell.session, options, late)
    if options:
        faults.check_first_line(shell.session, script)
    return options


def _export_job(shell: Shell, options: Options, layout: Layout) -> None:
    def export(value: str, *names: str) -> None:
        for name in names:
            shell.state.export(name, value, given=False)

    for name in _UNKNOWN_IN_EVERY_JOB:
        export(described(name), name)
    for name, variable in OPTION_VARIABLES.items():
        if name in options:
            shell.state.export(variable, str(options[name].raw), options[name].origin, given=False)
    export_count(shell, shell.placement.allocated_nodes, "SLURM_JOB_NUM_NODES", "SLURM_NNODES")
    if options.keys() & {"ntasks", "ntasks-per-node", "gpus-per-task"}:
        export_count(shell, layout.tasks, "SLURM_NTASKS", "SLURM_NPROCS")
    if "array" in options:
        export(described("SLURM_ARRAY_TASK_ID"), "SLURM_ARRAY_TASK_ID")
    export(described("SLURM_JOB_ID"), "SLURM_JOB_ID", "SLURM_JOBID")
    export(_NODE_LIST, "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    export(shell.state.files.cwd, "SLURM_SUBMIT_DIR")
    export("0", "SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID")
    export(shell.host, "SLURMD_NODENAME")


def assume_job(shell: Shell) -> None:
    """A script that needs Slurm and has no `#SBATCH` line gets its allocation from outside."""
    if shell.placement.allocated_nodes.known:
        export_count(shell, shell.placement.allocated_nodes, "SLURM_JOB_NUM_NODES", "SLURM_NNODES")


def sbatch(shell: Shell, words: list[str]) -> Status:
    from trainguard.shell.commands import scripts
    from trainguard.shell.evaluate import encoding

    options, rest = parse_options(words[1:], "sbatch")
    session, name = shell.session, rest[0] if rest else "sbatch"
    if shell.placement.batch and (name == shell.name or name in session.calls):
        # A job that queues its own successor.
        raise Unsupported
    if "wrap" in options or not rest:
        text = str(options["wrap"].raw) if "wrap" in options else shell.input.rest()
        script: Document | None = to_document(text, session.origin)
    else:
        script = scripts.find_script(shell, name)
    if script is None:
        session.skip(f"the batch script {shown(name)} cannot be read here")
        raise Unsupported
    script = encoding.normalize(session, script, batch=True)
    with shell.calling(name), scripts.process(shell, name, rest[1:]) as job:
        job.output, job.background = None, 0
        start_job(job, script, options)
        scripts.run_text(job, from_document(script))
    shell.print(session.result("the output of sbatch", session.budget.steps), "\n")
    return True


def salloc(shell: Shell, words: list[str]) -> Status:
    from trainguard.shell.evaluate.simple_command import execute

    options, rest = parse_options(words[1:], "salloc")
    with shell.subshell() as job:
        start_job(job, None, options)
        job.status = execute(job, rest)
    return shell.status


def scontrol(shell: Shell, words: list[str]) -> Status:
    """`scontrol show hostnames`: print an unknown name for each node, starting with this one."""
    nodes = shell.placement.allocated_nodes
    asks = re.fullmatch(f"show hostnames?(?: {_NODE_LIST})?", " ".join(words[1:]))
    if not asks or not nodes.known or nodes.value > MAX_ITEMS:
        raise Unsupported
    names = [FIRST_HOST, *(described(f"the name of node {i}") for i in range(1, nodes.value))]
    shell.session.single_words.update(names)
    shell.print(unlines(names))
    return True
