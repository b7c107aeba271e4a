"""Megatron's GPT model, and how it is held, for estimates."""

from __future__ import annotations

import math
import os
import re

from trainguard.api import Launch, NotKnown, Unknown, derive
from trainguard.cost import Gathering, Model, Parallel, Sharding, Share, State, Workload
from trainguard_megatron import sizes
from trainguard_megatron.args import Args
from trainguard_megatron.sections import MEGATRON, TOOL_SETTINGS
from trainguard_megatron.shape import kernels_of, model_of, positive

_TYPE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1}
# Flags that shrink the model or its state in ways that are not followed exactly.
_LEANER = r"--.*(lora|peft|freez|frozen|offload|fp8-param|fp4-param|fsdp|yaml-cfg|spec$|heterogen)"
# Flags that save much memory in ways that are not followed at all.
_NOT_MODELLED = (
    r"--(?!no-|(q|kv)-lora-rank)(.*(lora|peft|freez|frozen|yaml-cfg|heterogen)"
    r"|cpu-offloading-num-layers|fine-grained-activation-offloading)"
)
_OVERLAPS = {
    "overlap_grad_reduce": "gradients",
    "overlap_param_gather": "parameters",
    "tp_comm_overlap": "tensor",
}
# What each of --recompute-modules leaves out of the saved activations.
_PARTS = {"layernorm": "norm", "mla_up_proj": "latent projection", "mlp": "mlp"}
_PARTS |= {"moe": "experts", "moe_act": "expert activation"}
# cuBLAS has a workspace for the forward and the backward thread, and Transformer Engine has one.
_WORKSPACE_BYTES = 3 * 32 * 2**20


def describe(launch: Launch) -> Workload:
    args = Args(launch)
    if TOOL_SETTINGS in launch:
        tool = launch.tool or "the tool"
        raise NotKnown(Unknown(f"{tool} builds the Megatron model itself, which is not modelled"))
    parallel = _parallel(args)
    micro, batch = positive(args.micro_batch_size, 1), args.global_batch_size
    accumulation = max(1, positive(batch, 1) // micro // parallel.data) if batch.known else None
    words = [word.text for word in launch.program.words] if launch.program else [""]
    flags = [word.partition("=")[0] for word in words]
    leaner = [flag for flag in flags if re.match(_LEANER, flag)]
    # Where no release is known, a flag of the script's own already makes it a fork.
    kinds = ("stock",) if launch.versions.text("megatron-core") else ("stock", "extended")
    stock = args.script.kind in kinds and os.path.basename(words[0]) == "pretrain_gpt.py"
    adam = args.optimizer.value in (None, "adam")
    trains = derive("trains", lambda: args.trains).raw
    model, assumptions = model_of(args)
    unfused = _attention_is_unfused(args)
    assumptions.append("fused kernels, with " + ("unfused" if unfused else "flash") + " attention")
    assumptions.append("fused Adam" if adam else f"Adam's state in place of {args.optimizer}")
    if model.experts:
        assumptions.append("balanced routing")
    doubts = [f"{flag} is not modelled" for flag in flags if re.match(_NOT_MODELLED, flag)]
    if not trains:
        doubts.append("the job does not train")
    if misfit := _grid_fault(args, model, parallel, micro):
        doubts.append(f"Megatron refuses this layout, because {misfit}")
    recomputed = _recomputed_modules(args)
    return Workload(
        model=model,
        build_state=_Precision(args).build_state,
        kernels=kernels_of(args),
        parallel=parallel,
        sharding=_sharding(args, parallel),
        seq_len=positive(args.seq_length, 0) or None,
        micro_batch=micro,
        accumulation=accumulation,
        steps=_steps(args),
        recompute=_recomputed_layers(args),
        recompute_attention="core_attn" in recomputed,
        recomputed_parts=frozenset(_PARTS[name] for name in recomputed if name in _PARTS),
        eager_attention=unfused,
        fp8=bool(args.value_if_set("fp8") or args.value_if_set("fp4")),
        overlaps=frozenset(name for key, name in _OVERLAPS.items() if args.value_if_set(key)),
        trains_all=stock and adam and not leaner and trains is True and not launch[MEGATRON].gap,
        state_backed=adam and not leaner and not args.value_if_set("use_precision_aware_optimizer"),
        assumptions=tuple(assumptions),
        doubts=tuple(doubts),
    )


def _parallel(args: Args) -> Parallel:
    """A size that the ranks or the layers do not allow is lowered until they do."""
    ranks, layers = sizes.world_size(args), positive(args.num_layers)
    tensor = math.gcd(positive(args.tensor_model_parallel_size, 1), ranks)
    asked = positive(args.pipeline_model_parallel_size, 1)
    depths = range(1, min(asked, layers + 2) + 1)
    stages = max(each for each in depths if ranks // tensor % each == 0)
    context = math.gcd(positive(args.context_parallel_size, 1), ranks // tensor // stages)
    virtual = sizes.virtual_stages(args) if stages == asked else None
    return Parallel(
        tensor,
        stages,
        context,
        positive(args.expert_model_parallel_size, 1),
        positive(args.expert_tensor_parallel_size, tensor),
        sizes.sequence_parallel(args),
        virtual[0] if virtual else 1,
        _stage_layers(args, stages, layers) if stages == asked else (),
        ranks // tensor // stages // context,
    )


def _grid_fault(args: Args, model: Model, parallel: Parallel, micro: int) -> str | None:
    """Return what does not divide evenly, if anything."""
    is_lowered = parallel.pipeline != positive(args.pipeline_model_parallel_size, 1)
    if is_lowered or sizes.data_parallel_size(args) is None:
        return "its sizes do not suit the ranks or the layers (smaller ones are estimated)"
    tensor, chunks = parallel.tensor, parallel.pipeline * parallel.chunks
    per_chunk = args.value_if_set("num_layers_per_virtual_pipeline_stage") or 1
    batch = args.global_batch_size.raw
    remainders = {
        "the attention heads": model.heads % tensor,
        "the query groups": model.kv_heads % tensor and tensor % model.kv_heads,
        "the layers": not parallel.stage_layers
        and (model.layers % chunks or model.layers // parallel.pipeline % per_chunk),
        "the samples of a batch": type(batch) is int and batch % (micro * parallel.data),
    }
    if model.experts:
        ranks = parallel.expert * parallel.expert_tensor * parallel.pipeline
        remainders["the experts"] = model.experts.number % parallel.expert or (
            parallel.world_size % ranks
        )
    uneven = next((what for what, remainder in remainders.items() if remainder), None)
    return uneven and f"{uneven} cannot be divided evenly among the ranks"


def _steps(args: Args) -> int | None:
    steps, samples = args.train_iters.raw, args.train_samples.raw
    batch = args.global_batch_size.raw
    if not steps and type(samples) is int and type(batch) is int and batch > 0:
        steps = samples // batch
    return steps if type(steps) is int and steps > 0 else None


def _attention_is_unfused(args: Args) -> bool:
    """Transformer Engine has no fused attention in fp32."""
    backend = str(args.value_if_set("attention_backend")).rpartition(".")[2]
    local = args.value_if_set("transformer_impl") == "local"
    local = local and not args.value_if_set("use_flash_attn")
    keys = "NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN"
    disabled = all(args.launch.env.setting(key).raw == "0" for key in keys)
    half = args.bf16.value or args.fp16.value
    return backend in ("unfused", "local") or local or disabled or not half


def _stage_layers(args: Args, stages: int, layers: int) -> tuple[int, ...]:
    """Empty if every stage has as many."""
    if isinstance(layout := args.value_if_set("pipeline_model_parallel_layout"), str):
        chunks = [chunk.count("t") for chunk in sizes.layout_stages(layout)]
        return tuple(sum(chunks[stage::stages]) for stage in range(stages))
    if stages == 1:
        return ()
    ends = {0: "first", stages - 1: "last"}
    fixed = {
        s: n
        for s, end in ends.items()
        if (n := args.value_if_set(f"decoder_{end}_pipeline_num_layers"))
    }
    for stage, part in ((0, "embedding"), (stages - 1, "loss")):
        if args.value_if_set(f"account_for_{part}_in_pipeline_split"):
            fixed[stage] = (layers + len(sizes.counted_layers(args))) // stages - 1
    middle = (layers - sum(fixed.values())) // max(1, stages - len(fixed))
    return tuple(max(0, fixed.get(stage, middle)) for stage in range(stages)) if fixed else ()


def _recomputed_layers(args: Args) -> int | bool:
    if args.recompute_granularity.value != "full" or args.value_if_set("recompute_activations"):
        return False
    return (
        positive(args.recompute_num_layers, 1) if args.recompute_method.value == "block" else True
    )


def _recomputed_modules(args: Args) -> list[str]:
    modules = ["moe"] if args.value_if_set("moe_layer_recompute") else []
    selective = args.recompute_granularity.value == "selective"
    if selective or args.value_if_set("recompute_activations"):
        modules += args.value_if_set("recompute_modules") or ["core_attn"]
    return modules


def _sharding(args: Args, parallel: Parallel) -> Sharding:
    stage = int(bool(args.use_distributed_optimizer.value))
    if args.value_if_set("use_torch_fsdp2"):
        stage = 3
    elif args.value_if_set("use_megatron_fsdp") or args.value_if_set("use_custom_fsdp"):
        stages = {"optim": 1, "optim_grads": 2, "optim_grads_params": 3}
        stage = stages.get(args.value_if_set("data_parallel_sharding_strategy"), 0)
    groups = max(1, args.value_if_set("num_distributed_optimizer_instances") or 1)
    ranks = max(1, parallel.data * parallel.context // groups) if stage else 1
    return Sharding(stage, ranks, bool(args.value_if_set("optimizer_cpu_offload")))


class _Precision:
    """The bytes of each part of the state. They are read once, and hold for any layout."""

    def __init__(self, args: Args) -> None:
        def type_bytes(key: str) -> int:
            return _TYPE_BYTES.get(str(args.value_if_set(key)).rpartition(".")[2], 4)

        half = args.bf16.value or args.fp16.value
        self._element = 2 if half else 4
        wide = args.value_if_set("accumulate_allreduce_grads_in_fp32") or (
            args.bf16.value
            and not args.value_if_set("grad_reduce_in_bf16")
            and type_bytes("main_grads_dtype") == 4
        )
        self._gradient = 4 if wide else self._element
        master, moments = 4.0 * bool(half), 8.0
        # The optimizer makes fp32 copies of narrower gradients, unless it is precision-aware.
        self._scratch = 4 if self._gradient < 4 else 0
        if args.value_if_set("use_precision_aware_optimizer"):
            master, self._scratch = type_bytes("main_params_dtype") * bool(half), 0
            if master == 4 and args.bf16.value:
                master = 2  # only the half that the bf16 weights lack
            moments = type_bytes("exp_avg_dtype") + type_bytes("exp_avg_sq_dtype")
        self._optimizer = master + moments
        self._is_adam = args.optimizer.value in (None, "adam")
        fraction = args.value_if_set("optimizer_offload_fraction")
        self._offloaded_share = 1 if fraction is None else min(1, max(0, fraction))
        self._stores_fp8 = bool(args.value_if_set("fp8_param_gather"))
        self._fuses_gradients = bool(args.value_if_set("gradient_accumulation_fusion"))
        self._builds_mask = bool(args.value_if_set("create_attention_mask_in_dataloader"))

    def build_state(self, workload: Workload) -> State:
        parallel, sharding = workload.parallel or Parallel(), workload.sharding or Sharding()
        stage, element = sharding.stage, self._element
        shards = [sharding.ranks if stage >= level else 1 for level in (1, 2, 3)]
        offloaded = self._offloaded_share if sharding.offload_optimizer else 0
        degrees = zip(("TP", "PP", "CP", "EP"), parallel[:4], strict=True)
        name = " x ".join([*(f"{n} {d}" for n, d in degrees if d > 1), f"DP {parallel.data}"])
        name += ("", " with a distributed optimizer", " with FSDP", " with FSDP")[stage]
        # The data loader builds a mask of booleans, even if attention does not use it.
        mask = (workload.micro_batch or 1) * (workload.seq_len or 0) ** 2 * self._builds_mask
        return State(
            f"Megatron {name}",
            Share(element, shards[2]),
            Share(self._gradient, shards[1]),
            Share(self._optimizer * (1 - offloaded), shards[0]),
            frozen=Share(element, shards[2]),
            compute_bytes=element,
            gradients_stay=True,
            new_gradients="kept" if stage == 3 else "fused" if self._fuses_gradients else "moved",
            scratch=Share(self._scratch * (1 - offloaded), shards[0]),
            bucket_bytes=_WORKSPACE_BYTES + mask // parallel.context,
            gathering=Gathering(sharding.ranks) if stage == 3 else None,
            # Each weight is cached in FP8, and so is its transpose. If the weights are stored in
            # FP8, the two take the place of the 16-bit weight.
            weight_copies=Share(2 if workload.fp8 and not self._stores_fp8 else 0, shards[2]),
            host=Share((self._optimizer + 4) * offloaded, shards[0]),
            optimizer_may_shrink=not self._is_adam,
            validated="rehearsal" if stage < 2 else "state",
        )
