"""The tensors on a workload's fullest GPU."""

from __future__ import annotations

from typing import NamedTuple

from trainguard.cost.memory.bucketed_step import BucketedStep
from trainguard.cost.memory.layers import Layers
from trainguard.cost.memory.step import Step
from trainguard.cost.model import Model
from trainguard.cost.workload import State, Workload


class Memory(NamedTuple):
    model: Model
    state: State
    # The peak of live tensors, when in the step it comes, and what it consists of.
    tensor_bytes: int
    moment: str
    parts: dict[str, int]
    # Parameters, gradients and optimizer state: what every optimizer step needs at once.
    resident: dict[str, int]
    # The pipeline stage of that GPU, from 0.
    stage: int
    # What its rank has offloaded to host memory.
    host_bytes: int
    # A copy of the weights that the framework makes while it starts, if there is room.
    setup_copy_bytes: int = 0

    @property
    def resident_bytes(self) -> int:
        return sum(self.resident.values())


def estimate_memory(workload: Workload, stage: int | None = None) -> Memory:
    """Estimate the fullest pipeline stage, or the given one.

    The workload must have a model and a state. With no `seq_len`, activations are left out.
    """
    model, state = workload.model, workload.state
    if model is None or state is None:
        raise ValueError("the workload has no model or no state")
    layers = Layers(model, state, workload)
    last = layers.parallel.pipeline - 1
    kind = Step if state.new_gradients == "kept" else BucketedStep
    steps, seen = {}, set()
    for each in range(last + 1) if stage is None else [stage]:
        runs = layers.runs(each)
        # A stage in the middle holds less than an earlier one with the same layers.
        if each == last or runs not in seen:
            steps[each] = kind(layers, each, runs)
        seen.add(runs)
    peaks = {each: step.peak() for each, step in steps.items()}
    stage = max(peaks, key=lambda each: peaks[each].bytes)
    parts = {part: max(0, round(size)) for part, size in peaks[stage].parts.items()}
    total = steps[stage].total
    resident = {
        "parameters": round(total.weights),
        "gradients": round(total.gradients),
        "optimizer": round(total.optimizer),
    }
    moment = peaks[stage].moment
    return Memory(
        model,
        state,
        sum(parts.values()),
        moment,
        parts,
        resident,
        stage,
        round(total.host),
        round(total.setup),
    )
