"""Puts computation and communication together into the time of one optimizer step."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from trainguard.cost.collectives.estimate import collective_time
from trainguard.cost.collectives.network import Network
from trainguard.cost.model import Model
from trainguard.cost.time.compute import (
    Work,
    flops_per_token,
    head_passes,
    layer_passes,
    parameters_of_layers,
)
from trainguard.cost.time.rates import Rates
from trainguard.cost.workload import Parallel, Sharding, Workload

# Measured over estimated time, from the 10th to the 90th percentile of the published runs.
SPREAD = (0.83, 1.36)
# What the collectives of tensor parallelism, and the work around each micro-batch, add to the
# host's time, in layers.
_TENSOR_LAUNCHES, _MICRO_BATCH_LAUNCHES = 0.2, 1
# The share of a collective's time that is lost even if it overlaps, because its kernels take
# multiprocessors and memory bandwidth from the computation.
_CONTENTION = 0.1
# The share of the tensor-parallel collectives that stays exposed when they are pipelined.
_PIPELINED_TENSOR_SHARE = 0.4
# The same for ZeRO-3, which gathers module by module and looks only a little way ahead. No
# published run confirms this figure.
_PIECEMEAL_SHARE = 0.4
# The bytes that clipping, Adam and the copies between types move for each parameter.
_OPTIMIZER_BYTES = 44
# The parameters that all the cores of a node update in a second, and the share of PCIe's rate
# that copies reach while every GPU of the node makes them.
_HOST_UPDATES_PER_SECOND, _PCIE_SHARE = 3e9, 0.5
# The size of LoRA's adapters as a share of the model, for each unit of their rank.
_ADAPTER_SHARE = 3e-4


class Calibration(NamedTuple):
    """The constants that no data sheet gives. benchmarks/step_time.py chooses them."""

    # The time that the host needs to launch the kernels of one layer, forward and backward.
    launch_seconds: float = 2.5e-3
    # In a job, a collective may be slower than in a benchmark, because its ranks arrive one by one.
    collective_slowdown: float = 1
    # Without Transformer Engine or compilation, a layer has copies and gaps that are not counted.
    eager_slowdown: float = 1.1


_CALIBRATION = Calibration()


class StepTime(NamedTuple):
    """The four parts add up to the step, in seconds."""

    compute: float
    # Only the communication that computation does not hide.
    communication: float
    bubble: float
    optimizer: float

    @property
    def seconds(self) -> float:
        return self.compute + self.communication + self.bubble + self.optimizer

    @property
    def likely_range(self) -> tuple[float, float]:
        return self.seconds * SPREAD[0], self.seconds * SPREAD[1]


class Throughput(NamedTuple):
    tokens_per_step: int
    tokens_per_second: float
    # The model's FLOP/s as a share of the GPUs' 16-bit peak.
    mfu: float


def step_time(
    workload: Workload, network: Network, calibration: Calibration = _CALIBRATION
) -> StepTime:
    """Raises NotKnown if the GPU's speed is not known."""
    return _Step(workload, network, calibration).time()


def throughput_of(workload: Workload, network: Network, time: StepTime) -> Throughput:
    assert workload.model is not None and workload.seq_len is not None
    tokens = workload.global_batch * workload.seq_len
    flops = flops_per_token(workload.model, workload.seq_len, frozen=workload.lora is not None)
    peak = _rates_of(network.gpu).peak * (workload.parallel or Parallel()).world_size
    return Throughput(tokens, tokens / time.seconds, tokens * flops / time.seconds / peak)


_rates_of = functools.cache(Rates.of)


@functools.lru_cache(maxsize=16384)
def _collective_seconds(network: Network, kind: str, size: float, ranks: int, stride: int) -> float:
    """Return the time of a collective among `ranks` GPUs that lie `stride` apart."""
    per_node = network.gpus_per_node
    local = max(1, min(ranks, per_node // stride))
    group = network._replace(
        nodes=math.ceil(ranks / local),
        gpus_per_node=local,
        # The other GPUs of a node use their share of its NICs at the same time.
        nic_gbps=network.nic_gbps * network.nics_per_node / per_node,
        nics_per_node=local,
        nodes_per_domain=max(1, network.nodes_per_domain * per_node // max(stride, per_node)),
    )
    return collective_time(kind, size, group).seconds


@functools.lru_cache(maxsize=64)
def _layer_kinds(model: Model) -> tuple[tuple[bool, float], ...]:
    """Return whether each kind of layer has experts, with its share of the layers."""
    sparse = sum(map(model.is_sparse, range(model.layers))) / model.layers
    return tuple((kind, share) for kind, share in ((False, 1 - sparse), (True, sparse)) if share)


def _usual_shape(parameters: int) -> Model:
    """Return a dense decoder of this size whose width is about 128 times its depth."""
    layers = max(1, round((parameters / 12 / 128**2) ** (1 / 3)))
    hidden = max(128, round(math.sqrt(parameters / 12 / layers)))
    heads = hidden // 128
    return Model("unknown", layers, hidden, heads, heads, 128, hidden * 8 // 3, vocab=128)


def _slower_of(first: float, second: float) -> float:
    """Two activities that run side by side also delay each other when they take about as long."""
    return float((first**4 + second**4) ** 0.25)


def _exposed(communication: float, computation: float) -> float:
    """Return the time that overlapped communication adds to the computation."""
    if not communication:
        return 0
    waiting = _slower_of(communication, computation) - computation
    return max(waiting, _CONTENTION * communication)


class _Step:
    def __init__(self, workload: Workload, network: Network, calibration: Calibration) -> None:
        self.calibration = calibration
        model, state = workload.model, workload.state
        assert model is not None and state is not None and workload.seq_len is not None
        if not model.shape_known:
            model = _usual_shape(model.parameter_count())
        self.workload, self.network, self.model, self.state = workload, network, model, state
        self.parallel = parallel = workload.parallel or Parallel()
        self.sharding = workload.sharding or Sharding()
        self.overlaps = workload.overlaps or frozenset()
        self.micro_batches = workload.accumulation or 1
        self.replicas = parallel.data * parallel.context
        self.work = Work(
            model,
            _rates_of(network.gpu),
            workload.seq_len,
            workload.seq_len * (workload.micro_batch or 1) / parallel.context,
            parallel.tensor,
            parallel.sequence,
            parallel.expert,
            parallel.expert_tensor,
            state.compute_bytes,
            bool(workload.fp8),
            bool(workload.eager_attention),
            workload.lora,
            bool(workload.compiled),
        )
        self.stream_bytes = self.work.tokens * model.hidden * state.compute_bytes
        self.trained_share = _ADAPTER_SHARE * workload.lora.rank if workload.lora else 1
        self.layers = max(parallel.stage_layers or [math.ceil(model.layers / parallel.pipeline)])
        self.recomputed: float = 1 if workload.recompute is True else 0
        if not isinstance(workload.recompute, bool) and workload.recompute:
            self.recomputed = min(1, workload.recompute * parallel.chunks / self.layers)
        self.kinds = _layer_kinds(model)
        self.dense_parameters, self.expert_parameters = self._stage_parameters()

    def time(self) -> StepTime:
        layer, layer_exposed = self._layer()
        head = head_passes(self.work)
        last_layers = self.parallel.stage_layers[-1] if self.parallel.stage_layers else self.layers
        # The slowest stage sets the pace. Usually that is the last, which also computes the loss.
        compute = max(self.layers * layer, last_layers * layer + head.forward + head.backward)
        compute += self._weight_traffic() + _MICRO_BATCH_LAUNCHES * self.calibration.launch_seconds
        exposed = self.layers * layer_exposed + self._between_stages()
        exposed += self._gathering(compute + exposed)
        stage = self.model.layers / self.parallel.pipeline * (layer + layer_exposed)
        idle_stages = (self.parallel.pipeline - 1) / self.parallel.chunks
        return StepTime(
            self.micro_batches * compute,
            self.micro_batches * exposed + self._synchronization(compute + exposed),
            idle_stages * (stage + self._between_stages()),
            self._optimizer(),
        )

    def _collective(self, kind: str, size: float, ranks: int, stride: int = 1) -> float:
        if ranks <= 1 or size <= 0:
            return 0
        seconds = _collective_seconds(self.network, kind, size, ranks, stride)
        return seconds * self.calibration.collective_slowdown

    def _stage_parameters(self) -> tuple[float, float]:
        """Return the parameters of one GPU before any sharding: the dense ones, and the experts."""
        model, parallel = self.model, self.parallel
        tables = 1 if model.tied or parallel.pipeline > 1 else 2
        dense, experts = (each * self.layers / model.layers for each in parameters_of_layers(model))
        dense += tables * model.vocab * model.hidden
        return dense / parallel.tensor, experts / parallel.expert / parallel.expert_tensor

    def _layer(self) -> tuple[float, float]:
        """Return the computation and the exposed communication of an average layer."""
        compute = exposed = 0.0
        for sparse, share in self.kinds:
            passes = layer_passes(self.work, sparse)
            busy = passes.forward * (1 + self.recomputed) + passes.backward
            if self.workload.recompute_attention:
                busy += passes.attention * (1 - self.recomputed)
            if self._recomputes_mlp(sparse):
                busy += passes.mlp * (1 - self.recomputed)
            waiting = self._within_layer(sparse) + self._context_exchange(passes.attention)
            if not (self.work.uses_transformer_engine or self.work.compiled):
                busy *= self.calibration.eager_slowdown
            launches = 1 + (_TENSOR_LAUNCHES if self.parallel.tensor > 1 else 0)
            launching = self.calibration.launch_seconds * launches * (1 + self.recomputed / 3)
            compute += share * (_slower_of(busy + waiting, launching) - waiting)
            exposed += share * waiting
        return compute, exposed

    def _recomputes_mlp(self, sparse: bool) -> bool:
        return ("experts" if sparse else "mlp") in (self.workload.recomputed_parts or ())

    def _within_layer(self, sparse: bool) -> float:
        """Attention and the MLP each reduce their output, and then the gradient of their input."""
        parallel, experts = self.parallel, self.model.experts
        if parallel.sequence:
            reduction = 2 * self._collective("all_gather", self.stream_bytes, parallel.tensor)
        else:
            reduction = self._collective("all_reduce", self.stream_bytes, parallel.tensor)
        if "tensor" in self.overlaps:
            reduction *= _PIPELINED_TENSOR_SHARE
        mlp = reduction
        if sparse and experts:
            routed = self.stream_bytes * experts.top_k / parallel.tensor
            split = parallel.expert_tensor
            mlp = 2 * self._collective("alltoall", routed, parallel.expert, split)
            mlp += 2 * self._collective("all_gather", routed * split, split)
        again = 1 if self._recomputes_mlp(sparse) else self.recomputed
        return (2 + self.recomputed) * reduction + (2 + again) * mlp

    def _context_exchange(self, attention: float) -> float:
        """Keys and values go round a ring. In the backward pass their gradients go with them."""
        model, parallel = self.model, self.parallel
        if parallel.context == 1:
            return 0
        width = max(1, model.kv_heads / parallel.tensor) * (model.head_dim + model.value_dim)
        size = self.work.tokens * parallel.context * width * self.state.compute_bytes
        ring = self._collective("all_gather", size, parallel.context, parallel.tensor)
        # The partial results of each step of the ring are merged into the output.
        merging = (
            4 * parallel.context * self.stream_bytes / parallel.tensor / self.work.rates.memory
        )
        return (3 + self.recomputed) * (_exposed(ring, attention) + merging)

    def _between_stages(self) -> float:
        """Each chunk sends its output on, and the gradient of its input back."""
        parallel = self.parallel
        if parallel.pipeline == 1:
            return 0
        size = self.stream_bytes / (parallel.tensor if parallel.sequence else 1)
        hop = self._collective("all_gather", 2 * size, 2, parallel.world_size // parallel.pipeline)
        # The interleaved schedule sends while it computes.
        return 2 * hop * (1 if parallel.chunks == 1 else parallel.chunks * 3 * _CONTENTION)

    def _weight_traffic(self) -> float:
        """Return what each micro-batch spends on casts and on adding up the gradients."""
        state = self.state
        # Transformer Engine adds to the gradients inside its matrix products.
        size = (
            0
            if self.work.uses_transformer_engine
            else 3 * state.gradients.bytes * self.trained_share
        )
        if state.autocast or self.workload.quantization_bits:
            size += (2 + self.recomputed) * (state.frozen.bytes + state.compute_bytes)
        return (self.dense_parameters + self.expert_parameters) * size / self.work.rates.memory

    def _over_replicas(self, kind: str, element_bytes: float, pieces: int = 1) -> float:
        """Return the time of a collective over all parameters, in each one's shard group."""
        parallel, ranks = (
            self.parallel,
            self.sharding.ranks if self.sharding.stage else self.replicas,
        )
        size = self.dense_parameters * element_bytes / pieces
        seconds = self._collective(kind, size, ranks, parallel.tensor)
        if self.expert_parameters:
            stride = parallel.expert * parallel.expert_tensor
            size = self.expert_parameters * element_bytes / pieces
            seconds += self._collective(kind, size, ranks * parallel.tensor // stride, stride)
        return pieces * seconds

    def _reduction(self) -> float:
        """Return the time to reduce all gradients once."""
        state, sharding = self.state, self.sharding
        size = (state.compute_bytes if state.gathering else state.gradients.bytes) or 2
        size *= self.trained_share
        if not sharding.stage:
            return self._over_replicas("all_reduce", size)
        pieces = self.layers if state.gathering else 1
        shard = (self.dense_parameters + self.expert_parameters) * size / sharding.ranks / pieces
        groups, stride = self.replicas // sharding.ranks, self.parallel.tensor * sharding.ranks
        across_groups = pieces * self._collective("all_reduce", shard, groups, stride)
        return self._over_replicas("reduce_scatter", size, pieces) + across_groups

    def _reduces_each_micro_batch(self) -> bool:
        gathering = self.state.gathering
        return self.sharding.stage >= 2 and not (gathering and gathering.defers_reduction)

    def _gathering(self, computation: float) -> float:
        """Return what sharded weights and gradients add to every micro-batch."""
        state, reduction = self.state, 0.0
        if self._reduces_each_micro_batch():
            reduction = self._reduction()
        if state.gathering is None:
            return self._beside("gradients", reduction, computation * 2 / 3)
        size = (self.workload.quantization_bits or 8 * state.compute_bytes) / 8
        gather = self._over_replicas("all_gather", size, self.layers)
        if self.sharding.offload_weights:
            gather += self._host_copy(size)
        again = gather if state.gathering.reshard_after_forward else 0
        forward = computation / (3 + self.recomputed)
        exposed = _exposed(gather, forward) + _exposed(again + reduction, computation - forward)
        if state.gathering.by_rows or state.gathering.flat or self.work.uses_transformer_engine:
            return exposed
        return max(exposed, _PIECEMEAL_SHARE * (gather + again + reduction))

    def _beside(self, overlap: str, communication: float, computation: float) -> float:
        return _exposed(communication, computation) if overlap in self.overlaps else communication

    def _synchronization(self, micro_batch: float) -> float:
        """Return the exposed communication that happens once in a step."""
        seconds, gathers = 0.0, self.state.gathering is not None
        if not self._reduces_each_micro_batch():
            reduction, backward = self._reduction(), micro_batch * 2 / 3
            seconds += self._beside("gradients", reduction, backward)
        if self.sharding.stage and not gathers:
            size = self.state.compute_bytes * self.trained_share
            gather = self._over_replicas("all_gather", size)
            seconds += self._beside("parameters", gather, micro_batch / 3)
        return seconds

    def _own_parameters(self) -> float:
        """Return the parameters of this GPU's shard."""
        ranks = self.sharding.ranks if self.sharding.stage else 1
        expert_split = self.parallel.expert * self.parallel.expert_tensor / self.parallel.tensor
        return self.dense_parameters / ranks + self.expert_parameters / max(1, ranks / expert_split)

    def _host_copy(self, element_bytes: float) -> float:
        return self._own_parameters() * element_bytes / (self.network.pcie_rate * _PCIE_SHARE)

    def _optimizer(self) -> float:
        parameters = self._own_parameters() * self.trained_share
        if not self.sharding.offload_optimizer:
            return parameters * _OPTIMIZER_BYTES / self.work.rates.memory
        # Gradients go to the host whenever they are reduced, and the new weights come back once.
        copies = 1 + (self.micro_batches if self._reduces_each_micro_batch() else 1)
        update = parameters * self.network.gpus_per_node / _HOST_UPDATES_PER_SECOND
        return update + copies * self._host_copy(self.state.compute_bytes) * self.trained_share
