"""The model folders, data and checkpoints that the launches read. Each function writes one set."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.checking import write_files

HERE = Path(__file__).parent
# These take seconds to write, and `check` does not open them.
ONLY_FOR_REHEARSALS = ("megatron_checkpoint", "zero_checkpoint")


def _decoder(architecture, hidden, intermediate, layers, heads, **others):
    return {
        "architectures": [f"{architecture}ForCausalLM"],
        "model_type": architecture.lower(),
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "vocab_size": 32000,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
        **others,
    }


MODELS = {
    "llama-2-7b": _decoder("Llama", 4096, 11008, 32, 32),
    "llama-2-13b": _decoder("Llama", 5120, 13824, 40, 40),
    "glm-4-9b": _decoder("Glm", 4096, 13696, 40, 32)
    | {"num_key_value_heads": 2, "vocab_size": 151552, "max_position_embeddings": 131072},
    "gpt-j-6b": {
        "architectures": ["GPTJForCausalLM"],
        "model_type": "gptj",
        "n_embd": 4096,
        "n_layer": 28,
        "n_head": 16,
        "vocab_size": 50400,
    },
}


def models(folder):
    vocabulary = {"<unk>": 0, "</s>": 1, "yes": 2, "no": 3}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    for name, config in MODELS.items():
        files = {"config": config, "tokenizer": tokenizer, "tokenizer_config": settings}
        write_files(folder, {f"models/{name}/{k}.json": json.dumps(v) for k, v in files.items()})


def conversations(folder):
    rows = [
        {"instruction": "yes " * n + "no " * 4200, "input": "", "output": "yes " * 4200}
        for n in range(24)
    ]
    files = {
        "data/dataset_info.json": json.dumps({"conversations": {"file_name": "rows.json"}}),
        "data/rows.json": json.dumps(rows),
        # LLaMA-Factory imports it, but uses it only for audio.
        "torchaudio.py": "",
    }
    write_files(folder, files)


def megatron_tracker(folder):
    write_files(folder, {"megatron-checkpoint/latest_checkpointed_iteration.txt": "1"})


def megatron_checkpoint(folder):
    import torch

    saved = argparse.Namespace(
        num_layers=2,
        hidden_size=256,
        num_attention_heads=8,
        add_position_embedding=False,
        tensor_model_parallel_size=1,
        pipeline_model_parallel_size=1,
    )
    shard = folder / "megatron-checkpoint/iter_0000001/mp_rank_00"
    shard.mkdir(parents=True)
    state = {"args": saved, "checkpoint_version": 3.0, "iteration": 1, "model": {}}
    torch.save(state, shard / "model_optim_rng.pt")
    shutil.copy(
        HERE.parent / "rehearsal/frameworks/programs/pretrain.py", folder / "pretrain_gpt.py"
    )


def zero_checkpoint(folder):
    """Save a checkpoint with the real DeepSpeed, and copy the part that the first node writes."""
    env = {**os.environ, "DS_ACCELERATOR": "cpu"}
    program = HERE / "save_zero_checkpoint.py"
    subprocess.run([sys.executable, program], cwd=folder, env=env, check=True, capture_output=True)
    shutil.copytree(
        folder / "zero-checkpoint",
        folder / "zero-checkpoint-of-node-0",
        ignore=shutil.ignore_patterns("*zero_pp_rank_1_*"),
    )
