"""Whether the model fits the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainguard.checking.unread import unread_arguments
from trainguard.engine.rule import rule
from trainguard.model.files import InputError
from trainguard.model.findings import Finding, error, note
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown, Unknown

if TYPE_CHECKING:
    from trainguard.cost.memory.estimate import Memory
    from trainguard.cost.workload import Workload

# Where no run backs the peak, a small excess may be the estimate's own error.
_UNBACKED_MARGIN = 1.2


@rule("gpu-memory", "error", evidence="the state's size in real CPU runs, against the GPU's report")
def gpu_memory(launch: Launch) -> Iterator[Finding]:
    """The job does not fit in the GPU's memory, or probably does not.

    It applies when `--gpu` is given and the model is known: from Megatron's flags, or from a
    `config.json` that is local or already in the Hugging Face cache. Otherwise memory is listed
    as not checked. So is that of a launch that does not seem to train, a script that shards by
    itself, a quantized or multimodal model, and a program with settings that were not read.

    It is an error only if parameters, gradients and optimizer state alone exceed the GPU, in the
    narrowest types that the launch allows, and the launch proves that every parameter trains. A
    script may freeze layers or add LoRA in code, so in every other case it is a note.
    `trainguard estimate memory` shows the parts and the assumptions.
    """
    if launch.live or launch.program is None or not launch.gpu.known:
        return
    gpu = launch.gpu.value
    try:
        if gpu.capacity_bytes is None:
            raise NotKnown(Unknown(f"the capacity of the {gpu} is not known"))
        workload = _workload(launch)
    except NotKnown as stop:
        if launch.gpu.name != "--gpu":  # the job spec names the GPU, and nobody asked about memory
            return
        reason, remedy = stop.unknown
        if remedy == "--model":
            remedy = "run trainguard estimate memory with --model"
        raise NotKnown(Unknown(f"GPU memory was not estimated: {reason}", remedy)) from None
    from trainguard.cost.memory.estimate import estimate_memory
    from trainguard.cost.units import show_bytes

    memory = estimate_memory(workload)
    margin = 1 if workload.peak_backed else _UNBACKED_MARGIN
    if max(memory.resident_bytes, memory.tensor_bytes / margin) <= gpu.capacity_bytes:
        return
    job = f"{memory.model.parameter_count() / 1e9:.1f} billion parameters under {memory.state.name}"
    limit = f"the {gpu} has {show_bytes(gpu.capacity_bytes)}"
    state = f"{show_bytes(memory.resident_bytes)} for parameters, gradients and optimizer state"
    fix = f"{_remedy(memory, gpu.capacity_bytes)} `trainguard estimate memory` shows the parts."
    least = memory.resident_bytes * memory.state.least_share
    if workload.trains_all and least > (gpu.memory_bytes or gpu.capacity_bytes):
        yield error(f"{job} need {state} on a GPU, and {limit}: the job runs out of memory.", fix)
    else:
        condition = "" if workload.trains_all or workload.lora else ", if all of them train"
        if workload.seq_len:
            condition = f" for {workload.micro_batch or 1} x {workload.seq_len} tokens{condition}"
        yield note(
            f"{job} need about {show_bytes(memory.tensor_bytes)} on a GPU{condition}, with "
            f"{state}, and {limit}.",
            fix,
        )


def _workload(launch: Launch) -> Workload:
    """Raises NotKnown if no estimate can be trusted."""
    from trainguard.cost.collect import describe

    if unread_arguments(launch):
        raise NotKnown(Unknown("some of the program's settings were not read"))
    try:
        workload = describe(launch)
    except InputError as refusal:
        raise NotKnown(Unknown(str(refusal).partition("; pass --model")[0], "--model")) from None
    if workload.doubtful:
        raise NotKnown(Unknown("the estimate does not cover this kind of model or program"))
    return workload


def _remedy(memory: Memory, capacity: int) -> str:
    if memory.resident_bytes > capacity:
        factor = memory.resident_bytes / capacity
        return f"Shard the state at least {factor:.1f} times as widely, or offload it."
    if memory.parts["activations"] + memory.parts["logits"] > memory.tensor_bytes - capacity:
        return "Lower the micro-batch or the sequence length, or recompute activations."
    return "Shard the state more widely, or offload it."
