"""Rules that compare the parallel sizes with the ranks, the sequence and the environment."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from trainguard.api import (
    Finding,
    Launch,
    NotKnown,
    Setting,
    Unknown,
    either,
    error,
    nearest_divisors,
    nearest_multiples,
    rule,
)
from trainguard_megatron import sizes
from trainguard_megatron.args import Args, first_explicit, has_upstream_flags, is_upstream
from trainguard_megatron.rules.constraints import STOPS
from trainguard_megatron.sections import (
    MEGATRON,
)

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


def _product(degrees: list[Setting[Any]]) -> int:
    return int(math.prod(each.value for each in degrees))


def _uneven(args: Args, degrees: list[Setting[Any]], grid: str, hint: str = "") -> Finding:
    world, product = sizes.world_size(args), _product(degrees)
    per_node = args.launch.topology.ranks_per_node
    # A job that needs more than one node gets whole nodes.
    whole_nodes = per_node.known and max(world, product) > per_node.value
    step = math.lcm(product, per_node.value) if whole_nodes else product
    counts = nearest_multiples(world, step)
    if per_node.known and not whole_nodes:
        counts = [count for count in counts if count <= world]
    fixes = [f"Run {either(counts)} ranks"]
    for each in degrees:
        others = product // each.value
        if each.value > 1 and world % others == 0:
            fixes.append(
                f"set {each.name} to {either(nearest_divisors(each.value, world // others))}"
            )
    return error(
        f"The world size {world} is not a multiple of {' x '.join(map(str, degrees))} = "
        f"{product}, so Megatron cannot form its {grid} groups and stops.{hint}",
        ", or ".join(fixes) + ".",
        first_explicit(*sorted(degrees, key=lambda each: -each.value)),
    )


def _dense_degrees(args: Args) -> list[Setting[Any]]:
    return [
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.context_parallel_size,
    ]


@rule("megatron-world-size", "error", needs=MEGATRON)
def world_size(launch: Launch) -> Iterator[Finding]:
    """The ranks are not a multiple of tensor x pipeline x context parallelism.

    The world size divided by those three is the data-parallel size, which must be a whole number.
    Expert parallelism is not in this product: it reuses the same ranks.
    """
    args = Args(launch)
    degrees = _dense_degrees(args)
    if _product(degrees) == 1 or sizes.dense_layout(args):
        return
    if args.script.kind == "fork" and sizes.world_size(args) < _product(degrees):
        raise NotKnown(Unknown("old forks reduce the parallel sizes to fit a small world"))
    yield _uneven(args, degrees, "parallel")


@rule("megatron-expert-grid", "error", needs=MEGATRON, when=is_upstream)
def expert_grid(launch: Launch) -> Iterator[Finding]:
    """The ranks are not a multiple of expert tensor x expert x pipeline parallelism.

    Experts have a grid of their own over the same ranks, so expert parallelism may exceed the
    data-parallel size. The expert tensor-parallel size defaults to the tensor-parallel size.
    """
    args = Args(launch)
    tensor, pipeline = sizes.expert_tensor_parallel(args), args.pipeline_model_parallel_size
    degrees = [tensor, args.expert_model_parallel_size, pipeline]
    dense, product = _product(_dense_degrees(args)), _product(degrees)
    if dense % product and sizes.world_size(args) % product:
        inherited = tensor.value > 1 and not args.expert_tensor_parallel_size.value
        hint = f" {tensor.name} defaults to {args.tensor_model_parallel_size}."
        yield _uneven(args, degrees, "expert", hint if inherited else "")
    elif args.value_if_set("use_tp_pp_dp_mapping") and pipeline.value > 1 and dense != product:
        yield error(
            f"{args.use_tp_pp_dp_mapping} with {pipeline} needs experts and attention to have one "
            f"data-parallel size, but {tensor} x {args.expert_model_parallel_size} differs from "
            f"{args.tensor_model_parallel_size} x {args.context_parallel_size}. {STOPS}",
            f"Remove {args.use_tp_pp_dp_mapping}.",
            args.use_tp_pp_dp_mapping,
        )


@rule("megatron-sequence-split", "error", needs=MEGATRON, when=is_upstream)
def sequence_split(launch: Launch) -> Iterator[Finding]:
    """The sequence does not divide among the context- or sequence-parallel ranks.

    Context parallelism gives each rank two chunks, so the length must be a multiple of twice its
    size. Sequence parallelism then splits each rank's share by the tensor-parallel size, which
    nothing checks before the first forward pass.
    """
    args = Args(launch)
    length, context = args.seq_length, args.context_parallel_size
    tensor = args.tensor_model_parallel_size
    padded = (
        args.value_if_set("sft")
        or args.value_if_set("decoder_seq_length")
        or args.value_if_set("variable_seq_lengths")
    )
    scattered = sizes.sequence_parallel(args) and args.script.from_flags and not padded
    if not (context.value > 1 or scattered) or not length.value:
        return
    if args.value_if_set("max_seq_length_per_sample"):
        return
    chunks = 2 * context.value if context.value > 1 else 1
    step = math.lcm(chunks, context.value * tensor.value if scattered else 1)
    fix = f"Set {length.name} to {either(nearest_multiples(length.value, step))}."
    if length.value % chunks:
        yield error(f"{length} is not a multiple of 2 x {context}. {STOPS}", fix, length)
    elif length.value % step and args.trains:
        yield error(
            f"{args.sequence_parallel} splits {length} over {context} x {tensor}, which does not "
            "divide it, so the first forward pass fails.",
            fix,
            length,
        )


def fsdp_switch(args: Args) -> Setting[Any] | None:
    return next(
        (each for each in (args.use_torch_fsdp2, args.use_megatron_fsdp) if each.value), None
    )


@rule("megatron-max-connections", "error", needs=MEGATRON, when=has_upstream_flags)
def max_connections(launch: Launch) -> Iterator[Finding]:
    """CUDA_DEVICE_MAX_CONNECTIONS is not what the parallelism needs.

    Before Blackwell, tensor and context parallelism need it to be exactly `1`. Both kinds of FSDP
    need any other value. Export it in the launch script. If Python sets it after CUDA has started,
    Megatron's assertion passes, but the variable has no effect.
    """
    args = Args(launch)
    variable = args.launch.env.setting(CONNECTIONS)
    if fsdp := fsdp_switch(args):
        if variable.value == "1":
            message = f"{fsdp} refuses to start with {variable}."
            yield error(
                message, f"Unset {CONNECTIONS}, or export it as 8.", first_explicit(variable, fsdp)
            )
        return
    split = [
        e for e in (args.tensor_model_parallel_size, args.context_parallel_size) if e.value > 1
    ]
    if not split or variable.value == "1" or args.value_if_set("overlap_moe_expert_parallel_comm"):
        return
    gpu = args.launch.gpu.value
    if gpu.capability is None:
        raise NotKnown(Unknown(f"the {gpu} has no CUDA compute capability"))
    if gpu.capability < (10, 0):
        state = "it is not exported" if variable.value is None else f"it is {variable.value!r}"
        yield error(
            f"{' with '.join(map(str, split))} on the {gpu} needs {CONNECTIONS}=1, but {state}. "
            f"{STOPS}",
            f"Add `export {CONNECTIONS}=1` before the launch.",
            first_explicit(variable, *split),
        )


@rule("megatron-tp-overlap", "error", needs=MEGATRON, when=has_upstream_flags)
def tp_overlap(launch: Launch) -> Iterator[Finding]:
    """`--tp-comm-overlap` is on without sequence parallelism.

    Megatron switches sequence parallelism off at a tensor-parallel size of 1, so there the overlap
    fails even if both flags are given.
    """
    args = Args(launch)
    overlap, tensor = args.tp_comm_overlap, args.tensor_model_parallel_size
    if not overlap.value or sizes.sequence_parallel(args):
        return
    needed = args.sequence_parallel.holding(True)
    if tensor.value == 1:
        message = f"{overlap} needs {needed}, which Megatron switches off at {tensor}. {STOPS}"
        yield error(message, f"Remove {overlap}.", overlap)
    else:
        yield error(f"{overlap} with {tensor} needs {needed}. {STOPS}", f"Add {needed}.", overlap)
