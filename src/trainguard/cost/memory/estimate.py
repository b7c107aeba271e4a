"""The memory of a workload's fullest GPU."""

from __future__ import annotations

from typing import NamedTuple

from trainguard.cost.memory.step import Step
from trainguard.cost.model import Model
from trainguard.cost.workload import Parallel, State, Workload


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

    @property
    def resident_bytes(self) -> int:
        return sum(self.resident.values())


def estimate_memory(workload: Workload) -> Memory:
    """The workload must have a model and a state. With no `seq_len`, activations are left out."""
    model, state = workload.model, workload.state
    if model is None or state is None:
        raise ValueError("the workload has no model or no state")
    stages = range((workload.parallel or Parallel()).pipeline)
    steps = [Step(model, state, workload, stage) for stage in stages]
    peaks = [step.peak() for step in steps]
    stage = max(stages, key=lambda each: peaks[each].bytes)
    parts = {part: max(0, round(size)) for part, size in peaks[stage].parts.items()}
    total = steps[stage].total
    resident = {
        "parameters": round(total.weights),
        "gradients": round(total.gradients),
        "optimizer": round(total.optimizer),
    }
    return Memory(model, state, sum(parts.values()), peaks[stage].moment, parts, resident, stage)
