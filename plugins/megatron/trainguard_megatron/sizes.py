"""The sizes that Megatron derives from its settings."""

from __future__ import annotations

import contextlib
import math
import re
from typing import Any

from trainguard.api import NotKnown, Setting, Unknown, nearest_divisors
from trainguard.topology import Layout
from trainguard_megatron.args import Args
from trainguard_megatron.sections import (
    MEGATRON,
)

MAX_LAYERS, MAX_LAYOUT_LENGTH = 10_000, 100_000
_WEIGHT_SHARDS = (
    "tensor_parallel_num_weight_shards",
    "tensor_parallel_num_sequence_shards",
)


def world_size(args: Args) -> int:
    if args.script.own_world:
        raise NotKnown(args.script.own_world)
    if any(
        args.value_if_set(key) not in (None, args.tensor_model_parallel_size.value)
        for key in _WEIGHT_SHARDS
    ):
        raise NotKnown(Unknown("the ranks that extra weight shards take are not modelled"))
    return args.launch.topology.world_size.value


def dense_layout(args: Args) -> Layout | None:
    """Return the grid of ranks, or None if the parallel sizes do not divide the world."""
    return Layout.fit(
        world_size(args),
        tp=args.tensor_model_parallel_size.value,
        cp=args.context_parallel_size.value,
        dp=None,
        pp=args.pipeline_model_parallel_size.value,
    )


def nearest_valid_degrees(args: Args, degree: Setting[Any], total: int) -> list[int]:
    """Return the sizes next to `degree` that divide `total` and still fit the world."""
    dense = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    room = degree.value
    if any(degree is each for each in dense):
        with contextlib.suppress(NotKnown):
            others = math.prod(each.value for each in (*dense, args.context_parallel_size))
            room, uneven = divmod(world_size(args), others // degree.value)
            room = degree.value if uneven else room
    return nearest_divisors(degree.value, math.gcd(total, room))


def data_parallel_size(args: Args) -> int | None:
    layout = dense_layout(args)
    return layout.size("dp") if layout else None


def expert_tensor_parallel(args: Args) -> Setting[Any]:
    own = args.expert_tensor_parallel_size
    return own if own.value else own.holding(args.tensor_model_parallel_size.value)


def dispatch_group_size(args: Args) -> int:
    """The ranks that exchange tokens. They are consecutive in both of Megatron's rank orders."""
    return int(expert_tensor_parallel(args).value * args.expert_model_parallel_size.value)


def sequence_parallel(args: Args) -> bool:
    return bool(args.tensor_model_parallel_size.value > 1 and args.sequence_parallel.value)


def ffn_size(args: Args) -> Setting[Any]:
    if args.ffn_hidden_size.value:
        return args.ffn_hidden_size
    size = 4 * args.hidden_size.value if args.hidden_size.value else None
    if size and args.script.from_flags and args.swiglu.value:
        size = int(size * 2 / 3 / 64) * 64
    return args.ffn_hidden_size.holding(size)


def counted_layers(args: Args) -> list[Setting[Any]]:
    """Return the flags that each add one layer when the layers are divided among the stages."""
    both = args.account_for_embedding_in_pipeline_split, args.account_for_loss_in_pipeline_split
    return [each for each in both if each.value]


def layout_stages(text: str) -> list[str]:
    """Expand a pipeline layout such as "Et*3|(tt|)*2,L" into one string for each stage."""
    text = text.replace(",", "")
    for pattern in (r"\(([^)]+)\)\*(\d+)", r"(.)\*(\d+)"):
        growth = sum(len(part) * int(times[:9]) for part, times in re.findall(pattern, text))
        if growth > MAX_LAYOUT_LENGTH:
            raise NotKnown(Unknown(f"the pipeline layout has over {MAX_LAYOUT_LENGTH} entries"))
        text = re.sub(pattern, lambda found: found[1] * int(found[2]), text)
    return text.split("|")


def layer_pattern(frequency: Any) -> str | None:
    """Return the items of a list such as ([0]*3+[1]*58) without running it, or else None."""
    text, before = re.sub(r"[\s,]", "", str(frequency)), None
    while text != before and len(text) <= MAX_LAYERS + 2:
        before = text
        text = re.sub(
            r"\[([01]*)\]\*([0-9]{1,4})\b", lambda m: f"[{m[1] * int(m[2])}]", text, count=1
        )
        if text == before:
            text = re.sub(r"\((\[[01]*\])\)", r"\1", re.sub(r"\]\+\[(?![01]*\]\*)", "", text))
    return text[1:-1] if re.fullmatch(r"\[[01]*\]", text) else None


def virtual_stages(args: Args) -> tuple[int, Setting[Any]] | None:
    """If each rank has several model chunks, return their number and its setting."""
    stages = args.pipeline_model_parallel_size.value
    chunks, remainder = 0, 0
    if (source := args.num_virtual_stages_per_pipeline_rank).value:
        chunks = source.value
    elif isinstance((source := args.pipeline_model_parallel_layout).value, str):
        chunks, remainder = divmod(len(layout_stages(source.value)), stages)
    elif args.script.from_flags and (source := args.num_layers_per_virtual_pipeline_stage).value:
        layers = (args.num_layers.value or 0) + len(counted_layers(args))
        chunks, remainder = divmod(layers, stages * source.value)
    return (chunks, source) if chunks > 1 and not remainder else None


def is_hybrid(args: Args) -> bool:
    """Return whether the model is built from a pattern of Mamba, attention and MLP layers."""
    keys = "hybrid_layer_pattern", "hybrid_override_pattern", "is_hybrid_model"
    return any(args.value_if_set(key) for key in keys)


def asks_for_flex(args: Args) -> bool:
    """No release uses the flex dispatcher by default, so the answer is the same for all of them."""
    dispatcher = args.moe_token_dispatcher_type
    is_default = not dispatcher.given and not args.launch[MEGATRON].gap
    return not is_default and dispatcher.value == "flex"


def flex_backend(args: Args) -> str | None:
    """The library that exchanges tokens, if the flex dispatcher runs."""
    if not args.num_experts.value or not asks_for_flex(args):
        return None
    if args.value_if_set("moe_megakernel_backend"):
        return None
    key = "moe_flex_dispatcher_backend"  # a config of 0.15 has no such field
    return str(
        (getattr(args, key).value if args.script.from_flags else args.value_if_set(key)) or "deepep"
    )
