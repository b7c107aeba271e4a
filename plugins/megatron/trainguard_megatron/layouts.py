"""The layouts that Megatron can run, and the flags that select them, for `trainguard plan`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from trainguard.api import Edit, Launch
from trainguard.cost import Model, Parallel, Sharding, Workload
from trainguard.planning import Choice, SearchSpace
from trainguard_megatron.args import Args
from trainguard_megatron.sections import SCRIPT

_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_STAGES = "pipeline_model_parallel_size"
_CHUNKS = "num_virtual_stages_per_pipeline_rank"
_LAYERS_PER_CHUNK = "num_layers_per_virtual_pipeline_stage"
_NEED_CHUNKS = (
    _CHUNKS,
    _LAYERS_PER_CHUNK,
    "microbatch_group_size_per_vp_stage",
    "overlap_param_gather_with_optimizer_step",
)
_MOST_CHUNKS = 10
_FEW_EDITS = 3
# An expert that is narrower than this is not split by tensor parallelism.
_WIDE_EXPERT = 4096
# Context parallelism leaves at least this many tokens of a sequence to each rank.
_FEWEST_TOKENS = 2048
# With these, the user has placed the layers on the stages, so the pipeline stays as it is.
_PLACED_LAYERS = (
    "pipeline_model_parallel_layout",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
)
# Dropped tokens depend on the rest of their micro-batch, and a ramp counts in micro-batches.
_BATCH_DEPENDENT = ("moe_expert_capacity_factor", "rampup_batch_size")


class _Pipeline(NamedTuple):
    stages: int
    chunks: int
    # The layers of each stage, where they differ.
    stage_layers: tuple[int, ...]
    edits: list[Edit]


def search_space(launch: Launch, workload: Workload) -> SearchSpace | None:
    if workload.model is None or workload.parallel is None or not workload.seq_len:
        return None
    if not launch[SCRIPT].from_flags:
        return None
    layouts = _Layouts(Args(launch), workload, workload.model, workload.parallel)
    batch = layouts.args.global_batch_size.raw
    return SearchSpace(
        layouts.splits(offload=False),
        layouts.splits(offload=True),
        layouts.recomputation,
        layouts.batch_edits,
        any(layouts.args.value_if_set(key) for key in _BATCH_DEPENDENT),
        remarks=layouts.remarks,
        global_batch=batch if type(batch) is int else None,
    )


def _divisors(number: int, most: int) -> list[int]:
    return [each for each in range(1, min(number, most) + 1) if number % each == 0]


class _Layouts:
    def __init__(self, args: Args, present: Workload, model: Model, parallel: Parallel) -> None:
        self.args = args
        self._present, self._model, self._parallel = present, model, parallel
        self._sharding = present.sharding or Sharding()
        self._edits: dict[tuple[str, Any], list[Edit]] = {}

    def _set(self, key: str, value: Any) -> list[Edit]:
        """Return the edit that gives a flag this value, or none if it has it. None removes it."""
        if (key, value) not in self._edits:
            setting = getattr(self.args, key)
            is_set = setting.given and setting.raw is not False
            unchanged = setting.raw == value if is_set else value is None
            self._edits[key, value] = [] if unchanged else [Edit("program", setting.name, value)]
        return self._edits[key, value]

    def _resize(self, key: str, size: int) -> list[Edit]:
        return self._set(key, size) if size > 1 or getattr(self.args, key).given else []

    def splits(self, *, offload: bool) -> Iterator[Choice]:
        if offload and (self._sharding.offload_optimizer or self._sharding.stage > 1):
            return
        for parallel, pipeline_edits in self._grids():
            edits = self._grid_edits(parallel) + pipeline_edits
            multiple = parallel.pipeline if parallel.chunks > 1 else 1
            for sharding, more in self._shardings(parallel, offload):
                # A distributed optimizer is never worse, unless the aim is the smallest edit.
                is_dominated = not sharding.stage and parallel.data > 1 and len(edits) > _FEW_EDITS
                if (edits or more) and not is_dominated:
                    yield Choice(
                        edits + more, {"parallel": parallel, "sharding": sharding}, multiple
                    )

    def _grids(self) -> Iterator[tuple[Parallel, list[Edit]]]:
        """Yield each grid of ranks, with the edits for its pipeline."""
        world, present = self._parallel.world_size, self._parallel
        degrees = itertools.product(self._tensor_sizes(), self._pipelines(), self._context_sizes())
        for tensor, (pipeline, chunks, stage_layers, edits), context in degrees:
            data, uneven = divmod(world, tensor * pipeline * context)
            if uneven or not data:
                continue
            sequence = tensor > 1 and (present.sequence or tensor != present.tensor)
            if sequence and (self._present.seq_len or 0) % (tensor * context):
                continue
            for expert, expert_tensor in self._expert_sizes(tensor, world // pipeline):
                degree = tensor, pipeline, context, expert, expert_tensor
                yield Parallel(*degree, sequence, chunks, stage_layers, data), edits
                if tensor > 1 and not sequence:
                    yield Parallel(*degree, True, chunks, stage_layers, data), edits

    def _tensor_sizes(self) -> list[int]:
        """A tensor-parallel group stays within a node."""
        model = self._model
        per_node = self.args.launch.topology.ranks_per_node.value
        widths = (model.heads, model.kv_heads, model.ffn, model.hidden, per_node)
        return _divisors(math.gcd(*widths), per_node)

    def _pipelines(self) -> list[_Pipeline]:
        present = self._parallel
        edits = self._resize(_STAGES, present.pipeline)
        unchanged = _Pipeline(present.pipeline, present.chunks, present.stage_layers, edits)
        if self._sharding.stage > 1 or any(map(self.args.value_if_set, _PLACED_LAYERS)):
            return [unchanged]
        depths = _divisors(present.world_size, self._model.layers)
        others = (each for stages in depths for each in self._pipelines_of(stages))
        return [unchanged, *(each for each in others if each != unchanged)]

    def _pipelines_of(self, stages: int) -> Iterator[_Pipeline]:
        """If the layers do not divide evenly, the stages with the embedding or loss get fewer."""
        layers, most = self._model.layers, max(_MOST_CHUNKS, self._parallel.chunks)
        edits = self._resize(_STAGES, stages)
        counts_ends = layers % stages != 0 and (layers + 2) % stages == 0
        for end in ("embedding", "loss"):
            edits = edits + self._set(f"account_for_{end}_in_pipeline_split", counts_ends or None)
        each = math.ceil(layers / stages)
        if layers % stages == 0:
            for chunks in _divisors(each, most if stages > 1 else 1):
                yield _Pipeline(stages, chunks, (), edits + self._chunk_edits(each, chunks))
        elif counts_ends:
            placed = (each - 1, *[each] * (stages - 2), each - 1)
            for chunks in _divisors(each, min(most, each // 2)):
                yield _Pipeline(stages, chunks, placed, edits + self._chunk_edits(each, chunks))
        elif (last := layers - each * (stages - 1)) > 0:
            edits = edits + self._set("decoder_last_pipeline_num_layers", last)
            placed = (*[each] * (stages - 1), last)
            yield _Pipeline(stages, 1, placed, edits + self._chunk_edits(each, 1))

    def _chunk_edits(self, stage_layers: int, chunks: int) -> list[Edit]:
        if chunks == 1:
            return [edit for key in _NEED_CHUNKS for edit in self._set(key, None)]
        if getattr(self.args, _CHUNKS).given:
            return self._set(_CHUNKS, chunks)
        return self._set(_LAYERS_PER_CHUNK, stage_layers // chunks)

    def _context_sizes(self) -> list[int]:
        """Only the fused attention kernels of Transformer Engine can split a sequence."""
        seq_len, present = self._present.seq_len or 0, self._parallel.context
        if self._present.eager_attention or not self.args.script.is_upstream:
            return [present]
        if self.args.value_if_set("hierarchical_context_parallel_sizes"):
            return [present]
        larger = (2**power for power in range(1, 8) if seq_len % 2 ** (power + 1) == 0)
        return sorted({1, present, *(size for size in larger if seq_len >= size * _FEWEST_TOKENS)})

    def _expert_sizes(self, tensor: int, stage_ranks: int) -> Iterator[tuple[int, int]]:
        """Yield the expert-parallel size, and the tensor-parallel size within an expert."""
        experts, own = self._model.experts, self.args.expert_tensor_parallel_size.value
        if experts is None:
            yield 1, own or tensor
            return
        is_unchanged = (own or tensor) == self._parallel.expert_tensor
        splits = {1, own or tensor} if is_unchanged or experts.ffn >= _WIDE_EXPERT else {1}
        for split in sorted(splits):
            if stage_ranks % split == 0 and experts.ffn % split == 0:
                for size in _divisors(math.gcd(experts.number, stage_ranks // split), stage_ranks):
                    # Splitting an expert pays only after the experts have been spread out.
                    if split == 1 or size >= min(experts.number, self._parallel.expert):
                        yield size, split

    def _grid_edits(self, wanted: Parallel) -> list[Edit]:
        edits = [
            *self._resize("tensor_model_parallel_size", wanted.tensor),
            *self._resize("context_parallel_size", wanted.context),
            *self._resize("expert_model_parallel_size", wanted.expert),
        ]
        if wanted.expert_tensor != (self.args.expert_tensor_parallel_size.value or wanted.tensor):
            edits += self._set("expert_tensor_parallel_size", wanted.expert_tensor)
        if wanted.sequence != self._parallel.sequence:
            edits += self._set("sequence_parallel", wanted.sequence or None)
            edits += [] if wanted.sequence else self._set("tp_comm_overlap", None)
        if wanted.tensor * wanted.context > 1:
            edits += self._connection_edits()
        return edits

    def _connection_edits(self) -> list[Edit]:
        """Before Blackwell, Megatron demands this for tensor and context parallelism."""
        launch = self.args.launch
        capability = launch.gpu.value.capability
        if self._sharding.stage > 1 or (capability and capability >= (10, 0)):
            return []
        if self.args.value_if_set("overlap_moe_expert_parallel_comm"):  # it needs more connections
            return []
        is_set = launch.env.setting(_CONNECTIONS).raw == "1"
        return [] if is_set else [Edit("variable", _CONNECTIONS, 1)]

    def _shardings(self, parallel: Parallel, offload: bool) -> list[tuple[Sharding, list[Edit]]]:
        present, replicas = self._sharding, parallel.data * parallel.context
        groups = self.args.value_if_set("num_distributed_optimizer_instances") or 1
        if replicas % groups:
            return []
        sharded = present._replace(stage=present.stage or 1, ranks=replicas // groups)
        edits = [] if present.stage else self._set("use_distributed_optimizer", True)
        if offload:
            edits = edits + self._set("optimizer_cpu_offload", True)
            edits += self._set("use_precision_aware_optimizer", True)
            return [(sharded._replace(offload_optimizer=True), edits)]
        if present.stage:
            return [(sharded, [])]
        return [(present, []), (sharded, edits)] if replicas > 1 else [(present, [])]

    def recomputation(self, workload: Workload) -> Iterator[Choice]:
        present, parallel = self._present, workload.parallel or Parallel()
        if present.recompute or present.recompute_attention or present.recomputed_parts:
            yield self._recompute(False, None, None, None)
        if workload.eager_attention and not present.recompute_attention:
            yield self._recompute(False, "selective", None, None)
        layers = self._model.layers // parallel.pipeline
        # With virtual stages the count would apply to each chunk.
        counts = {layers * quarters // 4 for quarters in (1, 2, 3)} if parallel.chunks == 1 else ()
        for count in sorted(counts):
            if count and (present.recompute is True or count != present.recompute):
                yield self._recompute(count, "full", "block", count)
        if present.recompute is not True:
            yield self._recompute(True, "full", "uniform", 1)

    def _recompute(
        self, layers: int | bool, granularity: str | None, method: str | None, count: int | None
    ) -> Choice:
        edits = self._set("recompute_granularity", granularity) + self._set(
            "recompute_method", method
        )
        edits += self._set("recompute_num_layers", count)
        for key in ("recompute_activations", "recompute_modules", "moe_layer_recompute"):
            edits += self._set(key, None)
        if granularity != "full":
            edits += self._set("distribute_saved_activations", None)
        fields = {"recompute_attention": granularity == "selective", "recompute": layers}
        return Choice(edits, {**fields, "recomputed_parts": frozenset()})

    def batch_edits(self, workload: Workload) -> list[Edit]:
        """Without --global-batch-size, a step is one micro-batch on each replica."""
        edits = []
        if workload.micro_batch != self._present.micro_batch:
            edits += self._set("micro_batch_size", workload.micro_batch)
        if not self.args.global_batch_size.given and workload.accumulation != 1:
            edits += self._set("global_batch_size", workload.global_batch)
        return edits

    def remarks(self, workload: Workload) -> Iterator[str]:
        loads = self.args.load.given or self.args.pretrained_checkpoint.given
        changes = (workload.parallel, workload.sharding) != (self._parallel, self._sharding)
        if loads and changes:
            yield (
                "The job may load a checkpoint. One that was saved with another layout loads only "
                "from the torch_dist format, and its optimizer state may need --no-load-optim."
            )
        if self._model.experts and workload.micro_batch != self._present.micro_batch:
            yield (
                "An auxiliary load-balancing loss is computed for each micro-batch, so it differs "
                "a little with another micro-batch size."
            )
