"""The shape of the GPT model that Megatron's flags describe."""

from __future__ import annotations

import re
from typing import Any

from trainguard.api import NotKnown, Setting, Unknown
from trainguard.cost import Experts, Latent, Model
from trainguard_megatron import sizes
from trainguard_megatron.args import Args

_MOST = 10**9
_TOKENIZER_SIZES = {"GPT2BPETokenizer": 50257, "Llama2Tokenizer": 32000}
_ASSUMED_VOCAB = 32000
_NOT_MODELLED = ("experimental_attention_variant", "attention_output_gate", "moe_latent_size")


def positive(setting: Setting[Any], default: int | None = None) -> int:
    value = default if setting.value is None else setting.value
    if value is None:
        raise NotKnown(Unknown(f"{setting.name} is not set"))
    if setting.value is not None and not (type(value) is int and 1 <= value <= _MOST):
        raise NotKnown(Unknown(f"{setting} is not a usable size", "trainguard check"))
    return int(value)


def model_of(args: Args) -> tuple[Model, list[str]]:
    """The model, and what was assumed to get it."""
    if sizes.is_hybrid(args) or any(map(args.value_if_set, _NOT_MODELLED)):
        raise NotKnown(Unknown("the architecture is not modelled: it is not a plain GPT decoder"))
    layers, hidden = positive(args.num_layers), positive(args.hidden_size)
    if layers > sizes.MAX_LAYERS:
        raise NotKnown(Unknown(f"{args.num_layers} is over the limit of {sizes.MAX_LAYERS}"))
    heads, ffn = positive(args.num_attention_heads), positive(sizes.ffn_size(args))
    biases: tuple[str, ...] = ("qkv", "out", "mlp") if args.add_bias_linear.value else ()
    if args.add_qkv_bias.value:
        biases += ("qkv",)
    if args.normalization.value != "RMSNorm":
        biases += ("norm",)
    learned = args.position_embedding_type.value in (None, "learned_absolute")
    learned = learned and not args.value_if_set("use_rotary_position_embeddings")
    learned = learned and args.value_if_set("add_position_embedding") is not False
    vocab, assumptions = _vocabulary(args)
    model = Model(
        "megatron",
        layers,
        hidden,
        heads,
        positive(args.num_query_groups, heads) if args.group_query_attention.value else heads,
        positive(args.kv_channels, hidden // heads),
        ffn,
        vocab,
        tied=not args.untie_embeddings_and_output_weights.value,
        gated=bool(args.swiglu.value or args.value_if_set("quick_geglu")),
        biases=biases,
        learned_positions=positive(args.max_position_embeddings, 0) if learned else 0,
        qk_norm="head" if args.value_if_set("qk_layernorm") else None,
        prediction_layers=min(args.value_if_set("mtp_num_layers") or 0, layers),
        **kernels_of(args),
        experts=_experts(args, layers, ffn) if args.num_experts.value else None,
    )
    if args.value_if_set("multi_latent_attention"):
        rope = positive(args.qk_pos_emb_head_dim)
        latent = Latent(
            args.q_lora_rank.value, positive(args.kv_lora_rank), rope, positive(args.v_head_dim)
        )
        model = model._replace(
            latent=latent, head_dim=positive(args.qk_head_dim) + rope, kv_heads=heads
        )
    return model, assumptions


def kernels_of(args: Args) -> dict[str, Any]:
    """Return the fields of a Model that follow from Megatron's layers, whatever the shape."""
    loss = "in-place"
    if args.value_if_set("cross_entropy_loss_fusion"):
        implementation = args.value_if_set("cross_entropy_fusion_impl")
        loss = "compiled" if implementation in (None, "native") else "no-copy"
    places = ("attention", "hidden")
    return {
        "norm": "fused",
        "merged": True,
        "loss": loss,
        "fp32_softmax": False,
        "dropout": tuple(each for each in places if args.value_if_set(f"{each}_dropout")),
    }


def _vocabulary(args: Args) -> tuple[int, list[str]]:
    """No tokenizer is loaded. A small size is assumed, so that it causes no false alarm."""
    if padded := args.value_if_set("padded_vocab_size"):
        return int(padded), []
    size, assumptions = positive(args.vocab_size, 0), []
    if not size:
        size = _TOKENIZER_SIZES.get(str(args.tokenizer_type.raw), _ASSUMED_VOCAB)
        assumptions.append(f"a vocabulary of {size}, since only the tokenizer knows (--vocab-size)")
    step = positive(args.make_vocab_size_divisible_by, 128)
    step *= positive(args.tensor_model_parallel_size, 1)
    return -(-size // step) * step, assumptions


def _experts(args: Args, layers: int, ffn: int) -> Experts:
    return Experts(
        positive(args.num_experts),
        positive(args.moe_router_topk, 2),
        positive(args.moe_ffn_hidden_size, ffn),
        _sparse_layers(args.moe_layer_freq, layers),
        args.value_if_set("moe_shared_expert_intermediate_size") or 0,
        shared_gate=bool(args.value_if_set("moe_shared_expert_gate")),
    )


def _sparse_layers(frequency: Setting[Any], layers: int) -> frozenset[int]:
    """Return the layers that have experts: every Nth layer, or those that a list selects."""
    text = str(frequency.value or 1).strip()
    if re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
        return frozenset(range(0, layers, int(text)))
    pattern = sizes.layer_pattern(text)
    if pattern is None or len(pattern) != layers:
        raise NotKnown(Unknown(f"{frequency} is not a pattern for {layers} layers"))
    return frozenset(layer for layer, digit in enumerate(pattern) if digit == "1")
