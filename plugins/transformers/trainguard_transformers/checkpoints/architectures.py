"""The shape of a language model, from the config.json of a known architecture."""

from __future__ import annotations

import reprlib
from typing import Any

from trainguard.api import InputError
from trainguard.cost import Experts, Latent, Model

_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "num_key_value_heads": 4}
# A config that is nested in another is saved without its defaults.
_GEMMA3 = {**_GEMMA, "num_attention_heads": 8, "vocab_size": 262_208}
_OLMO = {"norm": "rms-fp32", "norms_before": False, "norms_after": True, "qk_norm": "whole"}
_DEEPSEEK = {"q_lora_rank": 1536, "first_k_dense_replace": 3, "n_shared_experts": 1}
_CLASSIC = {"gated": False, "merged": True, "norm": "fused"}
_ALL_BIASES = ("qkv", "out", "mlp", "norm")

# By model_type: how its layers differ from a Llama's, and the defaults of its config class.
_KINDS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "llama": ({}, {}),
    "granite": ({}, {}),
    "mistral": ({}, {"num_key_value_heads": 8}),
    "ministral": ({}, {"num_key_value_heads": 8}),
    "ministral3": ({}, {"num_key_value_heads": 8, "head_dim": 128}),
    "smollm3": ({}, {"num_key_value_heads": 4, "tie_word_embeddings": True}),
    "phi3": ({"merged": True}, {}),
    "olmo2": (_OLMO, {}),
    "olmo3": (_OLMO, {}),
    "qwen2": ({"biases": ("qkv",)}, {"num_key_value_heads": 32}),
    "qwen3": ({"qk_norm": "head"}, {"num_key_value_heads": 32, "head_dim": 128}),
    "gemma": ({"norm": "rms-fp32"}, {**_GEMMA, "num_key_value_heads": 16}),
    "gemma2": (
        {"norm": "rms-fp32", "norms_after": True},
        {**_GEMMA, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    ),
    "gemma3_text": ({"norm": "rms-fp32", "norms_after": True, "qk_norm": "head"}, _GEMMA3),
    "mixtral": ({}, {"num_key_value_heads": 8, "num_experts": 8, "num_experts_per_tok": 2}),
    "olmoe": ({"qk_norm": "whole"}, {"num_experts": 64, "num_experts_per_tok": 8}),
    "qwen2_moe": ({}, {"num_key_value_heads": 16, "qkv_bias": True}),
    "qwen3_moe": ({"qk_norm": "head"}, {"num_key_value_heads": 4}),
    "deepseek_v2": (
        {"qk_norm": "whole"},
        {**_DEEPSEEK, "first_k_dense_replace": 0, "n_shared_experts": 2},
    ),
    "deepseek_v3": ({"qk_norm": "whole"}, _DEEPSEEK),
    "gpt2": ({**_CLASSIC, "biases": _ALL_BIASES}, {"tie_word_embeddings": True}),
    "gpt_neox": ({**_CLASSIC, "biases": ("mlp", "norm")}, {"attention_bias": True}),
}
# The language models inside multimodal ones, by the architecture that has the same layers.
_SAME_LAYERS = {
    **dict.fromkeys(("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), "qwen2"),
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}
_LATENT = ("deepseek_v2", "deepseek_v3")
_SPARSE = ("mixtral", "olmoe", "qwen2_moe", "qwen3_moe", *_LATENT)
# transformers refuses SDPA for these.
EAGER = ("gemma2",)
# Their activations have not been compared with torch's tracker.
UNTRACKED = (*_LATENT, "gpt2", "gpt_neox")
_SYNONYMS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "num_layers": "num_hidden_layers",
    "depth": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "num_heads": "num_attention_heads",
    "ffn_dim": "intermediate_size",
    "ffn_hidden_size": "intermediate_size",
    "d_ff": "intermediate_size",
    "padded_vocab_size": "vocab_size",
    "n_inner": "intermediate_size",
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
}
MOST_LAYERS = 10_000


def is_modelled(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")) in (*_KINDS, *_SAME_LAYERS)


def model_of(config: dict[str, Any]) -> Model:
    """Return the shape of an architecture that `is_modelled`. Raises InputError for a bad size."""
    kind = _SAME_LAYERS.get(config["model_type"], config["model_type"])
    traits, defaults = _KINDS[kind]
    keys = ConfigKeys.of(config, defaults)
    hidden, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    layers = keys.size("num_hidden_layers", most=MOST_LAYERS)
    biases = traits.get("biases", ())
    by_key = {"attention_bias": ("qkv", "out"), "qkv_bias": ("qkv",), "mlp_bias": ("mlp",)}
    biases += tuple(part for key, parts in by_key.items() if keys.get(key) for part in parts)
    model = Model(
        kind,
        layers,
        hidden,
        heads,
        keys.size("num_key_value_heads", heads),
        keys.size("head_dim", hidden // heads),
        keys.size("intermediate_size", 4 * hidden if kind == "gpt2" else None),
        keys.size("vocab_size"),
        tied=bool(keys.get("tie_word_embeddings")),
        learned_positions=keys.size("n_positions", 1024) if kind == "gpt2" else 0,
        capped_scores=bool(keys.get("attn_logit_softcapping")),
        capped_logits=bool(keys.get("final_logit_softcapping")),
        dropout=("attention", "hidden") if kind == "gpt2" else (),
        **{**traits, "biases": biases},
    )
    if kind in _LATENT:
        model = _with_latent_attention(model, keys)
    return model._replace(experts=_experts(model, keys)) if kind in _SPARSE else model


def _brief(value: Any) -> str:
    return reprlib.repr(value) if len(repr(value)) > 60 else repr(value)


class ConfigKeys(dict[str, Any]):
    """A config with the key names of a Llama's."""

    @classmethod
    def of(cls, config: dict[str, Any], defaults: dict[str, Any] | None = None) -> ConfigKeys:
        synonyms = {new: config[old] for old, new in _SYNONYMS.items() if old in config}
        return cls({**(defaults or {}), **synonyms, **config})

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = 10**9) -> int:
        value = default if self.get(key) is None else self[key]
        if value is None:
            raise InputError(f"{key} is missing")
        if type(value) is not int or not least <= value <= most:
            expected = f"a whole number from {least} to {most}"
            raise InputError(f"{key} is {_brief(value)}; expected {expected}")
        return value


def _with_latent_attention(model: Model, keys: ConfigKeys) -> Model:
    rope, query_rank = keys.size("qk_rope_head_dim"), keys.size("q_lora_rank", 0, least=0)
    latent = Latent(query_rank, keys.size("kv_lora_rank"), rope, keys.size("v_head_dim"))
    head_dim = keys.size("qk_nope_head_dim") + rope
    return model._replace(latent=latent, head_dim=head_dim, kv_heads=model.heads)


def _experts(model: Model, keys: ConfigKeys) -> Experts:
    own_width = model.kind not in ("mixtral", "olmoe")
    ffn = keys.size("moe_intermediate_size") if own_width else model.ffn
    step, dense = keys.size("decoder_sparse_step", 1), keys.get("mlp_only_layers") or []
    if not (isinstance(dense, list) and all(type(layer) is int for layer in dense)):
        raise InputError(f"mlp_only_layers is {_brief(dense)}; expected a list of layers")
    layers = range(keys.size("first_k_dense_replace", 0, least=0), model.layers)
    shared = ffn * keys.size("n_shared_experts", 0, least=0)
    if model.kind == "qwen2_moe":
        shared = keys.size("shared_expert_intermediate_size", least=0)
    return Experts(
        count := keys.size("num_experts"),
        keys.size("num_experts_per_tok", most=count),
        ffn,
        frozenset(layer for layer in layers if (layer + 1) % step == 0) - set(dense),
        shared,
        shared_gate=model.kind == "qwen2_moe",
        fp32_weights=model.kind in ("mixtral", *_LATENT),
    )
