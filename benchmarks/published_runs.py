"""Published training runs on real GPUs, and the launch that describes each of them.

data/run_sources.csv gives the credit, licence and address of each source in data/runs.csv.
Only for Megatron-LM and the Trainer is the launch the one that ran. A run of another framework is
written as the same model and layout in one of those two.
"""

import csv
import json
from pathlib import Path

RUNS = Path(__file__).parent / "data" / "runs.csv"
NATIVE_FRAMEWORKS = ("megatron", "trainer-fsdp1")
# The published recipes of these frameworks overlap all of their communication.
_OVERLAPPING_FRAMEWORKS = ("nemo", "megatron-bridge")


class Inexpressible(Exception):
    """No launch that trainguard reads describes this run."""


def rows(path=RUNS):
    """Return each run as a dict. Numbers are converted, and an empty cell is None."""
    with open(path, encoding="utf-8") as file:
        return [
            {key: _cell(key, text) for key, text in row.items()} for row in csv.DictReader(file)
        ]


def _cell(column, text):
    if text and column in ("step_seconds", "implied_mfu"):
        return float(text)
    return int(text) if text.isdigit() else text or None


def cluster_of(row):
    """Return the options of `read_launches` and `check` for the run's machines."""
    return {"nodes": row["nodes"], "gpus_per_node": row["gpus_per_node"], "gpu": row["gpu"]}


def launch_of(row, folder):
    """Write the launch script and its configs into `folder`, and return the script's path."""
    folder.mkdir(parents=True, exist_ok=True)
    command = (
        _trainer_command(row, folder) if "fsdp" in row["framework"] else _megatron_command(row)
    )
    script = folder / "launch.sh"
    script.write_text(f"#!/bin/bash\ncd {folder.resolve()}\n{command}\n")
    return script


def _command(start, flags):
    """True gives a bare flag. None and False leave the flag out."""
    words = [
        f"--{name}" if value is True else f"--{name} {value}"
        for name, value in flags.items()
        if value is not None and value is not False
    ]
    return " \\\n    ".join([start, *words])


def _megatron_command(row):
    start = (
        f"torchrun --nnodes {row['nodes']} --nproc_per_node {row['gpus_per_node']} "
        "--rdzv_backend c10d --rdzv_endpoint node-0:29500 pretrain_gpt.py"
    )
    if row["flags"]:
        return f"{start} {row['flags']}"
    if row["zero_stage"] == 1 and row["shard_size"] != row["dp"] * row["cp"]:
        raise Inexpressible("the optimizer is sharded over a part of the replicas")
    flags = _megatron_model(row) | _megatron_layout(row)
    return _command(start, flags | {"mock-data": True, "train-iters": 10})


def _megatron_model(row):
    flags = {
        "num-layers": row["layers"],
        "hidden-size": row["hidden"],
        "ffn-hidden-size": row["ffn"],
        "num-attention-heads": row["heads"],
        "kv-channels": row["head_dim"],
        "group-query-attention": True,
        "num-query-groups": row["kv_heads"],
        "tokenizer-type": "NullTokenizer",
        "vocab-size": row["vocab"],
        "untie-embeddings-and-output-weights": not row["tied"],
        "seq-length": row["seq"],
        "max-position-embeddings": row["seq"],
        "fp16" if row["precision"] == "fp16" else "bf16": True,
        "fp8-format": "hybrid" if "fp8" in row["precision"] else None,
        "attention-backend": "flash" if "flash" in row["attention"] else "unfused",
        "num-experts": row["experts"],
        "moe-router-topk": row["topk"],
        "moe-grouped-gemm": bool(row["experts"]),
    }
    if row["gated"]:  # every gated model among the runs is built like Llama
        flags |= {"swiglu": True, "disable-bias-linear": True, "normalization": "RMSNorm"}
        flags |= {"position-embedding-type": "rope", "attention-dropout": 0, "hidden-dropout": 0}
    return flags


def _megatron_layout(row):
    sequence_parallel = row["tp"] > 1 and row["sequence_parallel"] != 0
    flags = {
        "micro-batch-size": row["micro_batch"],
        "global-batch-size": row["global_batch"],
        "tensor-model-parallel-size": row["tp"],
        "pipeline-model-parallel-size": row["pp"],
        "num-virtual-stages-per-pipeline-rank": row["vpp"] if row["vpp"] > 1 else None,
        "context-parallel-size": row["cp"],
        "sequence-parallel": sequence_parallel,
        "use-distributed-optimizer": row["zero_stage"] in (1, 3),
    }
    if row["zero_stage"] == 3:
        flags |= {"use-megatron-fsdp": True}
        flags |= {"data-parallel-sharding-strategy": "optim_grads_params"}
    if row["experts"]:
        flags |= {"expert-model-parallel-size": row["ep"], "expert-tensor-parallel-size": 1}
    if row["recompute"] in ("full", "selective"):
        flags |= {"recompute-granularity": row["recompute"]}
    if row["recompute"] == "full":
        flags |= {"recompute-method": "uniform", "recompute-num-layers": 1}
    if row["framework"] in _OVERLAPPING_FRAMEWORKS:
        flags |= {"overlap-grad-reduce": True, "overlap-param-gather": True}
        flags |= {"tp-comm-overlap": sequence_parallel}
    return flags


def _trainer_command(row, folder):
    if row["pp"] * row["tp"] > 1 or row["recompute"] not in ("none", "full"):
        raise Inexpressible(
            "the Trainer has no pipeline, sequence parallelism or partial recompute"
        )
    pure_bf16 = row["precision"] == "bf16-pure"
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model" / "config.json").write_text(json.dumps(_model_config(row), indent=1))
    (folder / "accelerate.yaml").write_text(json.dumps(_accelerate_config(row), indent=1))
    # Accelerate keeps whole gradients while it accumulates. Other trainers reduce them after each
    # micro-batch, so one micro-batch stands for their step.
    accumulation = row["global_batch"] // row["dp"] // row["micro_batch"]
    flags = {
        "model_name_or_path": "model",
        "max_seq_length": row["seq"],
        "per_device_train_batch_size": row["micro_batch"],
        "gradient_accumulation_steps": accumulation if row["framework"] in NATIVE_FRAMEWORKS else 1,
        "attn_implementation": "flash_attention_2",
        "torch_dtype": "bfloat16" if pure_bf16 else None,
        "bf16": not pure_bf16,
        "gradient_checkpointing": str(row["recompute"] == "full"),
        "torch_compile": row["kernels"] == "compiled",
    }
    if row["lora_rank"]:
        flags |= {"use_peft": True, "lora_r": row["lora_rank"]}
        flags |= {"lora_target_modules": "q_proj k_proj v_proj o_proj"}
    return _command("accelerate launch --config_file accelerate.yaml train.py", flags)


def _accelerate_config(row):
    ranks = row["nodes"] * row["gpus_per_node"]
    precisions = {"bf16-pure": "no", "fp8": "fp8"}
    config = {
        "num_machines": row["nodes"],
        "num_processes": ranks,
        "distributed_type": "FSDP" if ranks > 1 else "NO",
        "mixed_precision": precisions.get(row["precision"], "bf16"),
    }
    if ranks > 1:
        config["fsdp_config"] = {"fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP", **_fsdp(row)}
    if row["cp"] > 1:
        config["parallelism_config"] = {
            "parallelism_config_dp_shard_size": row["dp"],
            "parallelism_config_cp_size": row["cp"],
        }
    return config


def _fsdp(row):
    if row["framework"].endswith("2"):
        return {"fsdp_version": 2, "fsdp_reshard_after_forward": row["zero_stage"] == 3}
    strategy = "FULL_SHARD" if row["shard_size"] == row["dp"] else "HYBRID_SHARD"
    if row["zero_stage"] == 2:
        strategy = "SHARD_GRAD_OP"
    return {"fsdp_version": 1, "fsdp_sharding_strategy": strategy}


def _model_config(row):
    if not row["gated"]:
        return {
            "model_type": "gpt2",
            "vocab_size": row["vocab"],
            "n_layer": row["layers"],
            "n_embd": row["hidden"],
            "n_head": row["heads"],
            "n_positions": row["seq"],
        }
    config = {
        "model_type": "mixtral" if row["experts"] else "llama",
        "num_hidden_layers": row["layers"],
        "hidden_size": row["hidden"],
        "intermediate_size": row["ffn"],
        "num_attention_heads": row["heads"],
        "num_key_value_heads": row["kv_heads"],
        "head_dim": row["head_dim"],
        "vocab_size": row["vocab"],
        "tie_word_embeddings": bool(row["tied"]),
    }
    if row["experts"]:
        config |= {"num_local_experts": row["experts"], "num_experts_per_tok": row["topk"]}
    return config
