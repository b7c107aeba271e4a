"""The configs of published models. A rehearsal needs no weights."""

import json

_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
_LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
_LLAMA |= {"max_position_embeddings": 8192}
CONFIGS = {
    "8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "1b": _LLAMA
    | {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "two-layers": _LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2},
    "30b-moe": {
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "num_hidden_layers": 48,
        "head_dim": 128,
    },
}


def model_folder(name):
    return {"model/config.json": json.dumps(CONFIGS[name])}
