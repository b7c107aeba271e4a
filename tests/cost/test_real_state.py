"""The state that each layout keeps on a GPU, against the tensors of real small runs."""

import json

import pytest

from tests.cost.cases import config, run_json, write_model
from tests.support.processes import environment, free_port, python

pytestmark = pytest.mark.frameworks

MODEL = config("llama", 128, 384, 3, 4, 2, 1024)
WORLD = 4
BUCKET = 70_000
BF16_STATES = {
    "enabled": True,
    "bf16_master_weights_and_grads": True,
    "bf16_optimizer_states": True,
}


def zero(stage, bf16=True, **more):
    settings = {"stage": stage, "reduce_bucket_size": BUCKET, "overlap_comm": False}
    return {
        "train_micro_batch_size_per_gpu": 1,
        # ZeRO-1 drops its whole gradients as a step's last backward pass ends.
        "gradient_accumulation_steps": 2 if stage == 1 else 1,
        "bf16": {"enabled": bf16},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
        "zero_optimization": settings | {"stage3_param_persistence_threshold": 0},
        **more,
    }


LAYOUTS = {
    **{name: name for name in ("DDP", "FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD")},
    **{f"ZeRO-{stage}": zero(stage) for stage in (1, 2, 3)},
    **{f"ZeRO-{stage} fp32": zero(stage, bf16=False) for stage in (0, 1, 2, 3)},
    "ZeRO-0": zero(0),
    **{f"ZeRO-{stage} bf16 states": zero(stage) | {"bf16": BF16_STATES} for stage in (2, 3)},
    "ZeRO-3 fp32 gradients": zero(3, data_types={"grad_accum_dtype": "fp32"}),
}


@pytest.fixture(scope="module")
def held():
    job = {"config": MODEL, "world": WORLD, "layouts": list(LAYOUTS.values())}
    env = environment(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), TRAINGUARD="off")
    done = python("-m", "tests.cost.real_runs", json.dumps(job), env=env, timeout=550)
    assert done.returncode == 0, done.output
    return dict(zip(LAYOUTS, json.loads(done.stdout.splitlines()[-1]), strict=True))


@pytest.mark.parametrize("name", LAYOUTS)
def test_state_of_a_hugging_face_model(name, held, tmp_path):
    layout = settings = LAYOUTS[name]
    if isinstance(layout, str):
        settings = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "MULTI_GPU"}
        settings |= {"mixed_precision": "bf16", "num_processes": WORLD, "num_machines": 2}
        if layout != "DDP":
            settings |= {"distributed_type": "FSDP"}
            settings |= {"fsdp_config": {"fsdp_sharding_strategy": layout}}
    file = tmp_path / "settings.json"
    file.write_text(json.dumps(settings))
    options = "--model", write_model(tmp_path, MODEL), "--nodes", 2, "--gpus-per-node", WORLD // 2
    resident = sum(run_json("estimate", "memory", file, *options)["resident_bytes"].values())
    if name.startswith(("ZeRO-1", "ZeRO-3")):  # the reduce bucket is live at that moment
        resident += BUCKET * (2 if layout["bf16"]["enabled"] else 4)
    assert resident == pytest.approx(held[name], rel=0.02)


SHAPE = (
    "--num-layers 4 --hidden-size 128 --num-attention-heads 8 --seq-length 16 --vocab-size 1024"
    " --max-position-embeddings 16 --micro-batch-size 1 --train-iters 2 --eval-interval 1 --lr 1e-3"
    " --transformer-impl local --no-persist-layer-norm --no-masked-softmax-fusion"
    " --tokenizer-type NullTokenizer"
)
LLAMA = (
    "--swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope"
    " --untie-embeddings-and-output-weights --group-query-attention --num-query-groups 4 --bf16"
)
MOE = f"{LLAMA} --num-experts 8 --moe-ffn-hidden-size 64 --moe-shared-expert-intermediate-size 96"
LATENT = "--multi-latent-attention --rope-type rope --kv-lora-rank 32"
LATENT += " --qk-head-dim 16 --v-head-dim 24"
SHARDED = "--use-distributed-optimizer"
# Each with its world size, and the rank that holds the most.
MEGATRON = {
    "GPT-2 in fp32": (1, 0, ""),
    "Llama": (1, 0, f"{LLAMA} --qk-layernorm --add-qkv-bias --kv-channels 32"),
    "experts": (1, 0, f"{MOE} --moe-layer-freq ([0]*1+[1]*3) --moe-shared-expert-gate"),
    "latent attention": (
        1,
        0,
        f"{LATENT} --q-lora-rank 48 --qk-pos-emb-head-dim 8 --qk-layernorm --disable-bias-linear",
    ),
    "distributed optimizer": (8, 0, f"{LLAMA} {SHARDED}"),
    "bf16 gradients": (8, 0, f"{LLAMA} {SHARDED} --grad-reduce-in-bf16"),
    "TP": (8, 0, f"--bf16 {SHARDED} --tensor-model-parallel-size 4"),
    "PP": (4, 3, f"{LLAMA} --pipeline-model-parallel-size 2 --decoder-first-pipeline-num-layers 1"),
    "CP": (8, 0, f"{LLAMA} {SHARDED} --context-parallel-size 2"),
    "EP": (8, 0, f"{MOE} {SHARDED} --expert-model-parallel-size 4"),
    "TP and EP": (
        8,
        0,
        f"{MOE} {SHARDED} --tensor-model-parallel-size 2 --sequence-parallel"
        " --expert-model-parallel-size 2 --expert-tensor-parallel-size 1",
    ),
}


@pytest.fixture(scope="module")
def built():
    jobs = [(world, rank, f"{SHAPE} {flags}".split()) for world, rank, flags in MEGATRON.values()]
    env = environment("megatron-current", TRAINGUARD="off", TORCHDYNAMO_DISABLE=1)
    done = python("-m", "tests.cost.real_megatron", json.dumps(jobs), env=env, timeout=550)
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[")]
    assert len(lines) == len(jobs), done.stderr
    return dict(zip(MEGATRON, lines, strict=True))


@pytest.mark.parametrize("name", MEGATRON)
def test_state_of_a_megatron_model(name, built):
    world, _, flags = MEGATRON[name]
    command = f"torchrun --nproc-per-node {world} pretrain_gpt.py {SHAPE} {flags}".split()
    record = run_json("estimate", "memory", "--assume", "megatron-core==0.21.0", "--", *command)
    parameters, size = built[name]
    assert sum(record["resident_bytes"].values()) == pytest.approx(size, rel=0.02)
    if world == 1:
        assert record["parameter_count"] == parameters
