"""Whether the job fits the memory of its GPUs and of its hosts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainguard.checking.unread import unread_arguments
from trainguard.engine.rule import rule
from trainguard.model.findings import Finding, error, note, warning
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown, Unknown

if TYPE_CHECKING:
    from trainguard.cost.memory.fit import Fit
    from trainguard.cost.workload import Workload


@rule("gpu-memory", "error", evidence="real tensors on CPU, and published runs on GPUs")
def gpu_memory(launch: Launch) -> Iterator[Finding]:
    """The job is expected to run out of GPU memory.

    The rule applies when the GPU and the model are known. The model comes from Megatron's flags,
    or from a `config.json` that is local or already in the Hugging Face cache. If no estimate can
    be made, or the estimate may be wrong, memory is listed as not checked, with the reason.

    It is an error if parameters, gradients and optimizer state alone exceed the GPU, in the
    narrowest types that the launch allows, and the launch proves that every parameter trains.
    Otherwise it is a warning. It is only a note if the program seems to save memory by
    itself, for example by freezing layers, or if a recipe that does not pack its samples would fit
    with sequences of half its limit. `trainguard estimate memory` shows the parts and the
    assumptions.
    """
    if launch.live or not launch.gpu.known:
        return
    try:
        workload, fit = _judged(launch)
    except NotKnown as stop:
        reason, remedy = stop.unknown
        if remedy in ("--model", "--seq-len"):
            remedy = f"run trainguard estimate memory with {remedy}"
        raise NotKnown(Unknown(f"GPU memory was not estimated: {reason}", remedy)) from None
    from trainguard.cost.memory.fit import DOES_NOT_FIT

    if fit.verdict == DOES_NOT_FIT:
        from trainguard.planning.fix import smallest_fix

        finding, found = _finding(launch, workload, fit), smallest_fix(launch, workload)
        yield finding._replace(fix=found[0], edits=found[1]) if found else finding


def _judged(launch: Launch) -> tuple[Workload, Fit]:
    """Return the workload and its fit. Raises NotKnown if there is no verdict."""
    gpu = launch.gpu.value
    if gpu.capacity_bytes is None:
        raise NotKnown(Unknown(f"the capacity of the {gpu} is not known"))
    workload = _workload(launch)
    from trainguard.cost.memory.fit import (
        ASSUMED_SEQ_LEN,
        DOES_NOT_FIT,
        FITS,
        fit_of,
        open_questions,
    )

    fit = fit_of(workload, gpu)
    if fit.verdict == DOES_NOT_FIT:
        return workload, fit
    if "micro_batch" in workload.unread:
        raise NotKnown(Unknown("the micro-batch is not known"))
    if not (workload.seq_len or workload.omissions):
        # An assumed length may show that all is well, but it must not cause an alarm.
        fit = fit_of(workload.with_layout(seq_len=ASSUMED_SEQ_LEN), gpu)
        if fit.verdict != FITS or "seq_len" in workload.unread:
            raise NotKnown(Unknown("the sequence length is not known", "--seq-len"))
    if fit.verdict is None:
        raise NotKnown(Unknown(open_questions(workload)[0]))
    return workload, fit


def _offloads_within_a_limit(launch: Launch) -> bool:
    if launch.live or not launch.placement.memory_per_node:
        return False
    entries = (each for name in launch.frameworks for each in launch.sections[name].entries.items())
    offloads = (setting.raw for key, setting in entries if "offload" in key)
    return any(raw is True or raw in ("cpu", "true") for raw in offloads)


@rule("host-memory", "warning", when=_offloads_within_a_limit)
def host_memory(launch: Launch) -> Iterator[Finding]:
    """The job offloads more than the host memory that it asks the scheduler for.

    Offloaded weights, gradients and optimizer state stay in host memory for the whole job. The
    scheduler kills a job that exceeds its request, often with no message from the program. The
    estimate leaves out the program itself, its data loaders, and the loading of the checkpoint.
    """
    from trainguard.cost.memory.estimate import estimate_memory
    from trainguard.cost.memory.fit import host_bytes_per_node
    from trainguard.cost.units import show_bytes

    try:
        workload = _workload(launch)
    except NotKnown as stop:
        raise NotKnown(Unknown(f"host memory was not estimated: {stop.unknown.reason}")) from None
    memory, requested = estimate_memory(workload), launch.placement.memory_per_node or 0
    needed = host_bytes_per_node(memory, launch.topology)
    if needed > requested:
        yield (note if workload.may_need_less else warning)(
            f"{memory.state.name} keeps at least {show_bytes(needed)} in the host memory of each "
            f"node, but the job asks for {show_bytes(requested)}. The scheduler will kill it.",
            f"Ask for more than {show_bytes(needed)} on a node, use more nodes, or offload less.",
        )


def _workload(launch: Launch) -> Workload:
    """Raises NotKnown if no estimate can be trusted."""
    from trainguard.cost.collect import describe

    if unread_arguments(launch):
        raise NotKnown(Unknown("some of the program's settings were not read"))
    workload = describe(launch)
    if workload.doubtful or workload.doubts:
        from trainguard.cost.memory.fit import open_questions

        raise NotKnown(Unknown(open_questions(workload)[0]))
    return workload


def _finding(launch: Launch, workload: Workload, fit: Fit) -> Finding:
    from trainguard.cost.memory.fit import DOES_NOT_FIT, fit_of
    from trainguard.cost.units import show_bytes

    memory, gpu, capacity = fit.memory, launch.gpu.value, fit.capacity_bytes or 0
    job = f"{memory.model.parameter_count() / 1e9:.1f} billion parameters under {memory.state.name}"
    limit = f"the {gpu} has {show_bytes(capacity)}"
    state = f"{show_bytes(memory.resident_bytes)} for parameters, gradients and optimizer state"
    advice = _general_advice(fit, capacity)
    least = memory.resident_bytes * memory.state.least_share
    is_exact = memory.model.shape_known and not memory.model.other_parameters
    if workload.trains_all and is_exact and least > (gpu.memory_bytes or capacity):
        return error(
            f"{job} need {state} on a GPU, and {limit}. The job runs out of memory.", advice
        )
    batch = f" for {workload.micro_batch or 1} x {workload.seq_len} tokens" * bool(workload.seq_len)
    message = (
        f"{job} need about {show_bytes(fit.total_bytes)} on a GPU{batch}, with {state}, and "
        f"{limit}. The job will run out of memory"
    )
    if workload.may_need_less:
        return note(f"{message}, unless the script saves enough in its own code.", advice)
    if workload.may_be_shorter and workload.seq_len:
        half = workload.with_layout(seq_len=max(1, workload.seq_len // 2))
        if fit_of(half, gpu).verdict != DOES_NOT_FIT:
            return note(f"{message} if the samples of a batch come near that length.", advice)
    condition = "" if workload.trains_all or workload.lora else " if all the parameters train"
    return warning(f"{message}{condition}.", advice)


def _general_advice(fit: Fit, capacity: int) -> str:
    parts, advice = fit.memory.parts, "Shard the state over more GPUs, or offload it."
    if parts["activations"] + parts["logits"] > fit.total_bytes - capacity:
        advice = "Lower the micro-batch or the sequence length, or recompute activations."
    return (
        f"{advice} `trainguard estimate memory` shows the parts, and `trainguard plan` looks for "
        "a layout that fits."
    )
