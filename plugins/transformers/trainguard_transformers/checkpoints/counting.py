"""The number of parameters of a model whose layers are not modelled."""

from __future__ import annotations

import glob
import json
import math
import os
from typing import Any

from trainguard.api import InputError
from trainguard_transformers.checkpoints.architectures import MOST_LAYERS, ConfigKeys

_LARGEST_JSON_BYTES = 32 * 2**20
_MOST_PARAMETERS = 10**15
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")


def count_in_weight_files(folder: str, stored_bytes: int | None) -> int | None:
    """Read the index of the weight files, or else their headers.

    Return None if they are absent or cannot be read, as when they are only Git LFS pointers.
    """
    indexes = [path for name in _INDEXES if os.path.isfile(path := os.path.join(folder, name))]
    files = glob.glob(os.path.join(glob.escape(folder), "model*.safetensors"))
    try:
        count = _count_in_index(indexes[0], stored_bytes) if indexes else None
        count = count or sum(map(_count_in_header, filter(os.path.isfile, files)))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return count if type(count) is int and 0 < count < _MOST_PARAMETERS else None


def _count_in_index(path: str, stored_bytes: int | None) -> Any:
    with open(path, "rb") as file:
        metadata = json.loads(file.read(_LARGEST_JSON_BYTES))["metadata"]
    if "total_parameters" in metadata:
        return metadata["total_parameters"]
    return stored_bytes and metadata["total_size"] // stored_bytes


def _count_in_header(path: str) -> int:
    """A safetensors file starts with the length of a JSON object that describes its tensors."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, _LARGEST_JSON_BYTES)))
    header.pop("__metadata__", None)
    return sum(math.prod(map(int, tensor["shape"])) for tensor in header.values())


def count_in_config(config: dict[str, Any]) -> int:
    """Approximate a stack of transformer layers. Raises InputError if the config describes none."""
    keys = ConfigKeys.of(config)
    hidden, layers = keys.size("hidden_size"), keys.size("num_hidden_layers", most=MOST_LAYERS)
    if "embed_dim" in keys and "depth" in keys:  # hidden_size is then the width of the output
        hidden = keys.size("embed_dim")
    heads = keys.size("num_attention_heads")
    head_dim = keys.size("head_dim", max(1, hidden // heads))
    shares_keys = keys.get("multi_query") or keys.get("multi_query_attention")
    kv_heads = keys.size("num_key_value_heads", 1 if shares_keys else heads)
    attention = 2 * hidden * head_dim * (heads + kv_heads)
    ffn = keys.size("intermediate_size", 4 * hidden)
    # A plain MLP is four times as wide as the model. Other language models have a gated one.
    gated = keys.get("hidden_act") in ("silu", "swish", "swiglu", "geglu")
    gated |= "hidden_activation" in keys or ("vocab_size" in keys and ffn != 4 * hidden)
    experts = keys.size("num_experts", 0, least=0)
    dense = min(layers, keys.size("first_k_dense_replace", 0, least=0)) if experts else layers
    sparse = (layers - dense) // keys.size("interleave_moe_layer_step", 1)
    routed = experts and experts * keys.size("moe_intermediate_size", ffn)
    mlps = (3 if gated else 2) * hidden * ((layers - sparse) * ffn + sparse * routed)
    ends = 1 if keys.get("tie_word_embeddings", True) else 2
    return layers * attention + mlps + ends * hidden * keys.size("vocab_size", 0, least=0)


def count_in_encoders(config: dict[str, Any]) -> int:
    """Approximate the vision and audio encoders of a multimodal config."""
    count = 0
    for key in ("vision_config", "audio_config"):
        try:
            count += count_in_config(config[key]) if isinstance(config.get(key), dict) else 0
        except InputError:  # it leaves its sizes to the defaults of its class
            continue
    return count
