"""The layers of a pipeline stage, with their sizes in bytes."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from trainguard.cost.memory.activations import Blocks
from trainguard.cost.memory.parameter_bytes import Holding, ParameterBytes
from trainguard.cost.model import Model
from trainguard.cost.workload import Parallel, State, Workload

# Memory changes by the same amount from one layer to the next of its kind, so the peak is near an
# end of the run. This many layers at each end are followed in detail.
_AT_EACH_END = 2


class LayerSizes(NamedTuple):
    holding: Holding
    # What the forward pass saves, if the layer is not recomputed.
    saved: float
    # For each block in the order of the backward pass: the activations of the layer while the
    # block runs, the gradients made before it, and its own gradients.
    backward: list[tuple[float, float, float]]
    # The bytes of its largest parameter in the type of the forward pass.
    largest: float


class Run(NamedTuple):
    """Consecutive layers of one kind."""

    sparse: bool
    recomputed: bool
    layers: int


def stage_layers(model: Model, parallel: Parallel, stage: int) -> list[int]:
    """An interleaved schedule gives chunks of layers to the stages in turn."""
    if parallel.stage_layers:
        first = sum(parallel.stage_layers[:stage])
        return list(range(first, first + parallel.stage_layers[stage]))
    chunks = parallel.pipeline * parallel.chunks

    def start(chunk: int) -> int:
        return -(-chunk * model.layers // chunks)

    own = range(stage, chunks, parallel.pipeline)
    return [layer for chunk in own for layer in range(start(chunk), start(chunk + 1))]


class Layers:
    """The sizes that all the stages of a workload have in common."""

    def __init__(self, model: Model, state: State, workload: Workload) -> None:
        self.model, self.state, self.workload = model, state, workload
        self.parallel = workload.parallel or Parallel()
        self.blocks = Blocks(model, state, workload)
        self.parameters = ParameterBytes(state, workload)
        self.tokens = (workload.seq_len or 0) * (workload.micro_batch or 1) / self.parallel.context
        self._sizes: dict[bool, LayerSizes] = {}

    def sizes(self, sparse: bool) -> LayerSizes:
        if sparse not in self._sizes:
            blocks = self.blocks.layer(sparse)
            saved = left = sum(block.saved for block in blocks) * self.tokens
            made, backward = 0.0, []
            for block in reversed(blocks):
                left -= block.saved * self.tokens
                own = self.parameters.whole_gradients(block.tensors) if block.tensors else 0
                backward.append((left + block.peak * self.tokens, made, own))
                made += own
            tensors = self.model.layer(sparse)
            holding, largest = self.parameters.hold(tensors), self.parameters.largest(tensors)
            self._sizes[sparse] = LayerSizes(holding, saved, backward, largest)
        return self._sizes[sparse]

    def runs(self, stage: int) -> tuple[Run, ...]:
        """Return the stage's layers singly, except for the middle of a long run."""
        layers = stage_layers(self.model, self.parallel, stage)
        experts = self.model.experts.layers if self.model.experts else ()
        recompute = self.workload.recompute or 0
        recomputed = len(layers) if recompute is True else recompute
        kinds = [(layer in experts, place < recomputed) for place, layer in enumerate(layers)]
        runs = []
        for kind, group in itertools.groupby(kinds):
            count, single = len(list(group)), Run(*kind, 1)
            if count <= 2 * _AT_EACH_END:
                runs += [single] * count
            else:
                ends = [single] * _AT_EACH_END
                runs += [*ends, Run(*kind, count - 2 * _AT_EACH_END), *ends]
        return tuple(runs)
