"""Megatron's GPT model, and how it is held, for estimates of memory."""

from __future__ import annotations

import os
import re

from trainguard.api import Launch, NotKnown, Unknown, derive
from trainguard.cost import Gathering, Parallel, Share, State, Workload
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_megatron import sizes
from trainguard_megatron.args import Args
from trainguard_megatron.sections import (
    MEGATRON,
)
from trainguard_megatron.shape import model_of, positive

_TYPE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1}
# Flags that shrink the model or its state in ways that are not followed here.
_LEANER = r"--.*(lora|peft|freez|frozen|offload|fp8-param|fp4-param|fsdp|yaml-cfg|spec$|heterogen)"


def describe(launch: Launch) -> Workload | None:
    if DEEPSPEED in launch:
        return None
    args = Args(launch)
    parallel = _parallel(args)
    replicas = sizes.data_parallel_size(args)
    if replicas is None:
        raise NotKnown(Unknown("the parallel sizes do not divide the ranks", "trainguard check"))
    micro, batch = positive(args.micro_batch_size, 1), args.global_batch_size
    accumulation = max(1, positive(batch, 1) // micro // replicas) if batch.known else None
    words = [word.text for word in launch.program.words] if launch.program else [""]
    leaner = [word.partition("=")[0] for word in words if re.match(_LEANER, word)]
    # Where no release is known, a flag of the script's own already makes it a fork.
    kinds = ("stock",) if launch.versions.text("megatron-core") else ("stock", "extended")
    stock = args.script.kind in kinds and os.path.basename(words[0]) == "pretrain_gpt.py"
    adam = args.optimizer.value in (None, "adam")
    trains = derive("trains", lambda: args.trains).raw
    model, assumptions = model_of(args)
    assumptions.append("Transformer Engine's fused kernels and flash attention")
    assumptions.append("fused Adam" if adam else f"Adam's state in place of {args.optimizer}")
    assumptions += ["balanced routing"] * bool(model.experts)
    return Workload(
        _state(args, parallel, replicas * parallel.context),
        model,
        parallel=parallel,
        seq_len=positive(args.seq_length, 0) or None,
        micro_batch=micro,
        accumulation=accumulation,
        recompute=_recomputed(args),
        trains_all=stock and adam and not leaner and trains is True and not launch[MEGATRON].gap,
        doubtful=not trains,
        state_backed=adam and not leaner and not args.value_if_set("use_precision_aware_optimizer"),
        peak_backed=False,
        assumptions=tuple(assumptions),
    )


def _parallel(args: Args) -> Parallel:
    stages, layers = positive(args.pipeline_model_parallel_size, 1), positive(args.num_layers)
    if stages > layers + 2:
        raise NotKnown(Unknown(f"{args.pipeline_model_parallel_size} exceeds the layers"))
    virtual = sizes.virtual_stages(args)
    return Parallel(
        positive(args.tensor_model_parallel_size, 1),
        stages,
        positive(args.context_parallel_size, 1),
        positive(args.expert_model_parallel_size, 1),
        positive(sizes.expert_tensor_parallel(args), 1),
        sizes.sequence_parallel(args),
        virtual[0] if virtual else 1,
        _stage_layers(args, stages, layers),
    )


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


def _recomputed(args: Args) -> int | bool:
    """Selective recomputation saves nothing more once attention is fused."""
    if args.recompute_granularity.value != "full":
        return False
    return (
        positive(args.recompute_num_layers, 1) if args.recompute_method.value == "block" else True
    )


def _state(args: Args, parallel: Parallel, replicas: int) -> State:
    def type_bytes(key: str) -> int:
        return _TYPE_BYTES.get(str(args.value_if_set(key)).rpartition(".")[2], 4)

    half = args.bf16.value or args.fp16.value
    element = 2 if half else 4
    wide = args.value_if_set("accumulate_allreduce_grads_in_fp32") or (
        args.bf16.value
        and not args.value_if_set("grad_reduce_in_bf16")
        and type_bytes("main_grads_dtype") == 4
    )
    gradient = 4 if wide else element
    master, moments = 4.0 * bool(half), 8.0
    # The optimizer makes fp32 copies of narrower gradients, unless it is precision-aware.
    scratch = 4 if gradient < 4 else 0
    if args.value_if_set("use_precision_aware_optimizer"):
        master, scratch = type_bytes("main_params_dtype") * bool(half), 0
        if master == 4 and args.bf16.value:
            master = 2  # only the half that the bf16 weights lack
        moments = type_bytes("exp_avg_dtype") + type_bytes("exp_avg_sq_dtype")
    on_gpu = 1.0
    if args.value_if_set("optimizer_cpu_offload"):
        fraction = args.value_if_set("optimizer_offload_fraction")
        on_gpu = 0 if fraction is None else min(1, max(0, 1 - fraction))
    stage = _zero_stage(args)
    shards = [replicas if stage >= level else 1 for level in (1, 2, 3)]
    degrees = zip(("TP", "PP", "CP", "EP"), parallel[:4], strict=True)
    name = " x ".join(
        [*(f"{n} {d}" for n, d in degrees if d > 1), f"DP {replicas // parallel.context}"]
    )
    return State(
        f"Megatron {name}"
        + ("", " with a distributed optimizer", " with FSDP", " with FSDP")[stage],
        Share(element, shards[2]),
        Share(gradient, shards[1]),
        Share((master + moments) * on_gpu, shards[0]),
        frozen=Share(element, shards[2]),
        compute_bytes=element,
        gradients_stay=True,
        scratch=Share(scratch * on_gpu, shards[0]),
        gathering=Gathering(replicas) if stage == 3 else None,
    )


def _zero_stage(args: Args) -> int:
    if args.value_if_set("use_torch_fsdp2"):
        return 3
    if args.value_if_set("use_megatron_fsdp") or args.value_if_set("use_custom_fsdp"):
        stages = {"optim": 1, "optim_grads": 2, "optim_grads_params": 3}
        return stages.get(args.value_if_set("data_parallel_sharding_strategy"), 0)
    return int(bool(args.use_distributed_optimizer.value))
