"""The layouts that Megatron can run, and the flags that select them, for `trainguard plan`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from trainguard.api import Edit, Launch
from trainguard.cost import Model, Parallel, Sharding, Workload
from trainguard.planning import Choice, SearchSpace
from trainguard_megatron import sizes
from trainguard_megatron.args import Args

_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_MOST_CHUNKS = 10
# Context parallelism leaves at least this many tokens of a sequence to each rank.
_FEWEST_TOKENS = 2048
# With these, the user has placed the layers on the stages, so the pipeline stays as it is.
_PLACED_LAYERS = (
    "pipeline_model_parallel_layout",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
)
# With these, a token's result depends on which other tokens are in its micro-batch.
_BATCH_DEPENDENT = ("moe_expert_capacity_factor", "rampup_batch_size")


def search_space(launch: Launch, workload: Workload) -> SearchSpace | None:
    if workload.model is None or workload.parallel is None or not workload.seq_len:
        return None
    layouts = _Layouts(Args(launch), workload, workload.model, workload.parallel)
    return SearchSpace(
        layouts.splits(offload=False),
        layouts.splits(offload=True),
        layouts.recomputation,
        layouts.batch_edits,
        any(layouts.args.value_if_set(key) for key in _BATCH_DEPENDENT),
        remarks=layouts.remarks,
    )


def _divisors(number: int, most: int) -> list[int]:
    return [each for each in range(1, min(number, most) + 1) if number % each == 0]


class _Layouts:
    def __init__(self, args: Args, present: Workload, model: Model, parallel: Parallel) -> None:
        self.args = args
        self._present, self._model, self._parallel = present, model, parallel
        self._sharding = present.sharding or Sharding()
        self._counted_layers = model.layers + len(sizes.counted_layers(args))
        self._edits: dict[tuple[str, Any], list[Edit]] = {}

    def _set(self, key: str, value: Any) -> list[Edit]:
        """Return the edit that gives a flag this value, or none if it has it. None removes it."""
        if (key, value) not in self._edits:
            setting = getattr(self.args, key)
            is_set = setting.given and setting.raw is not False
            unchanged = setting.raw == value if is_set else value is None
            name = setting.name if setting.name.startswith("-") else f"--{key}"
            # A tool's switches take a value, unlike those of Megatron-LM.
            written = "true" if value is True and not self.args.script.from_flags else value
            self._edits[key, value] = [] if unchanged else [Edit("program", name, written)]
        return self._edits[key, value]

    def splits(self, *, offload: bool) -> Iterator[Choice]:
        if offload and (self._sharding.offload_optimizer or self._sharding.stage > 1):
            return
        for parallel in self._grids():
            edits = self._grid_edits(parallel)
            multiple = parallel.pipeline if parallel.chunks > 1 else 1
            for sharding, more in self._shardings(parallel, offload):
                if edits or more:
                    yield Choice(
                        edits + more, {"parallel": parallel, "sharding": sharding}, multiple
                    )

    def _grids(self) -> Iterator[Parallel]:
        world, present = self._parallel.world_size, self._parallel
        degrees = itertools.product(self._tensor_sizes(), self._pipelines(), self._context_sizes())
        for tensor, (pipeline, chunks, stage_layers), context in degrees:
            data, uneven = divmod(world, tensor * pipeline * context)
            if uneven or not data:
                continue
            sequence = present.sequence if tensor == present.tensor else tensor > 1
            if sequence and (self._present.seq_len or 0) % (tensor * context):
                continue
            for expert, expert_tensor in self._expert_sizes(tensor, world // pipeline):
                degree = tensor, pipeline, context, expert, expert_tensor
                yield Parallel(*degree, sequence, chunks, stage_layers, data)
                if tensor > 1 and not sequence:
                    yield Parallel(*degree, True, chunks, stage_layers, data)

    def _tensor_sizes(self) -> list[int]:
        """A tensor-parallel group stays within a node."""
        model = self._model
        per_node = self.args.launch.topology.ranks_per_node.value
        widths = (model.heads, model.kv_heads, model.ffn, model.hidden, per_node)
        return _divisors(math.gcd(*widths), per_node)

    def _pipelines(self) -> list[tuple[int, int, tuple[int, ...]]]:
        """Return the stages, the chunks of each stage, and the layers of each where they differ."""
        present = self._parallel
        if self._sharding.stage > 1 or any(map(self.args.value_if_set, _PLACED_LAYERS)):
            return [(present.pipeline, present.chunks, present.stage_layers)]
        found: list[tuple[int, int, tuple[int, ...]]] = [(1, 1, ())]
        for stages in _divisors(self._counted_layers, present.world_size)[1:]:
            each = self._counted_layers // stages
            uneven: tuple[int, ...] = ()
            if self._counted_layers > self._model.layers:
                first = each - bool(self.args.account_for_embedding_in_pipeline_split.value)
                last = each - bool(self.args.account_for_loss_in_pipeline_split.value)
                uneven = (first, *[each] * (stages - 2), last)
            most = max(_MOST_CHUNKS, present.chunks)
            found += [(stages, chunks, uneven) for chunks in _divisors(each, most)]
        return found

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
        for split in sorted({1, own or tensor}):
            if stage_ranks % split == 0 and experts.ffn % split == 0:
                for size in _divisors(math.gcd(experts.number, stage_ranks // split), stage_ranks):
                    # Splitting an expert pays only after the experts have been spread out.
                    if split == 1 or size >= min(experts.number, self._parallel.expert):
                        yield size, split

    def _grid_edits(self, wanted: Parallel) -> list[Edit]:
        present, edits = self._parallel, []
        degrees = {
            "tensor_model_parallel_size": (present.tensor, wanted.tensor),
            "pipeline_model_parallel_size": (present.pipeline, wanted.pipeline),
            "context_parallel_size": (present.context, wanted.context),
            "expert_model_parallel_size": (present.expert, wanted.expert),
        }
        for key, (old, new) in degrees.items():
            edits += self._set(key, new) if new != old else []
        if wanted.expert_tensor != (self.args.expert_tensor_parallel_size.value or wanted.tensor):
            edits += self._set("expert_tensor_parallel_size", wanted.expert_tensor)
        if wanted.sequence != present.sequence:
            edits += self._set("sequence_parallel", wanted.sequence or None)
            edits += [] if wanted.sequence else self._set("tp_comm_overlap", None)
        if (wanted.pipeline, wanted.chunks) != (present.pipeline, present.chunks):
            edits += self._pipeline_edits(wanted)
        if wanted.tensor * wanted.context > 1 and present.tensor * present.context == 1:
            edits += self._connection_edits()
        return edits

    def _pipeline_edits(self, wanted: Parallel) -> list[Edit]:
        by_layers, by_chunks = (
            "num_layers_per_virtual_pipeline_stage",
            "num_virtual_stages_per_pipeline_rank",
        )
        if not self.args.script.from_flags:
            by_chunks = "virtual_pipeline_model_parallel_size"
        if wanted.chunks == 1:
            keys = [by_layers, by_chunks, "microbatch_group_size_per_vp_stage"]
            keys.append("overlap_param_gather_with_optimizer_step")
            if wanted.pipeline == 1:
                keys += [f"account_for_{end}_in_pipeline_split" for end in ("embedding", "loss")]
            return [edit for key in keys for edit in self._set(key, None)]
        if getattr(self.args, by_chunks).given or not self.args.script.from_flags:
            return self._set(by_chunks, wanted.chunks)
        return self._set(by_layers, self._counted_layers // wanted.pipeline // wanted.chunks)

    def _connection_edits(self) -> list[Edit]:
        """Before Blackwell, Megatron demands this for tensor and context parallelism."""
        launch = self.args.launch
        capability = launch.gpu.value.capability
        if self._sharding.stage > 1 or (capability and capability >= (10, 0)):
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
        if present.recompute:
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
