"""A fault and a near miss for each rule, and for the shared rules that recipes now reach."""

from tests.recipes.launches import (
    FIXED_BATCH,
    HF_PROGRAM,
    LLAMAFACTORY_PROGRAM,
    SWIFT_FLAGS,
    TRL_PROGRAM,
    axolotl,
    llamafactory,
    swift,
    trl,
)
from tests.support.rule_cases import RuleCase, each_case

LMF = "llamafactory-cli train r.yaml"
TWO_NODES = f"NNODES=2 MASTER_ADDR=head NODE_RANK=1 {LMF}"
EACH_NODE_SETS_RANK = f"""#!/bin/bash
#SBATCH --nodes=2
export NNODES=2 MASTER_ADDR=head MASTER_PORT=29500
srun bash -c 'RANK=$SLURM_NODEID {LMF}'
"""
RENDEZVOUS = "axolotl train r.yaml --launcher torchrun -- --nnodes 2 --rdzv_endpoint head:1"
GRPO = "torchrun --nproc_per_node 8 -m trl.scripts.grpo --config r.yaml"
MEGATRON = f"NPROC_PER_NODE=8 megatron sft {SWIFT_FLAGS} --save_strategy epoch --bf16 true"
FSDP1_OFFLOAD = "optimizer: paged_adamw_8bit\nfsdp_config:\n  fsdp_offload_params: "
LIGER = "plugins: [axolotl.integrations.liger.LigerPlugin]\n"
OLD_LLAMAFACTORY = {"assume": ["llamafactory==0.9.2"]}


def own_trl(change, arguments=""):
    script = f"torchrun --nproc_per_node 8 sft.py --config r.yaml {arguments}"
    return trl(change, script, {"sft.py": TRL_PROGRAM})


def own_hf(text, start="torchrun --nproc_per_node 8", arguments=""):
    files = {"t.py": HF_PROGRAM, "a.yaml": f"output_dir: o\n{text}"}
    return trl("", f"{start} t.py a.yaml {arguments}", files)


def train_py(start):
    return llamafactory("", f"{start} train.py r.yaml", {"train.py": LLAMAFACTORY_PROGRAM})


def error(rule, fault, near_miss, mentions=""):
    return RuleCase(rule, "error", fault, near_miss, mentions)


def warning(rule, fault, near_miss, mentions=""):
    return RuleCase(rule, "warning", fault, near_miss, mentions)


UNKNOWN, VALUE, MISPLACED = (
    "recipe-unknown-key",
    "recipe-invalid-value",
    "recipe-misplaced-argument",
)
SWIFT_GRPO = f"NPROC_PER_NODE=8 swift rlhf {SWIFT_FLAGS} --rlhf_type grpo --num_generations"
NEW_AXOLOTL = {"assume": ["axolotl==0.20.0"]}
FSDP1 = "fsdp_version: 1\nfsdp_config: {offload_params: false}"

CASES = [
    error(
        "trl-settings-conflict",
        trl("load_in_4bit: true\nload_in_8bit: true"),
        trl("load_in_4bit: true\nload_in_8bit: false"),
        "load_in_8bit",
    ),
    error(
        "trl-generations-indivisible",
        trl("num_generations: 1", GRPO),
        trl("num_generations: 2", GRPO),
        "num_generations",
    ),
    error(
        "swift-generations-indivisible",
        swift("", f"{SWIFT_GRPO} 16"),
        swift("", f"{SWIFT_GRPO} 16 --gradient_accumulation_steps 2"),
        "--num_generations",
    ),
    error(
        "axolotl-settings-conflict",
        axolotl("eval_steps: 5\nval_set_size: 0"),
        axolotl("eval_steps: 5"),
        "val_set_size",
    ),
    error("axolotl-fsdp1-removed", axolotl(FSDP1, **NEW_AXOLOTL), axolotl(FSDP1), "fsdp_version"),
    error(
        "axolotl-fsdp1-removed",
        axolotl("fsdp: [full_shard]", **NEW_AXOLOTL),
        axolotl(FSDP1.replace("1", "2"), **NEW_AXOLOTL),
        "fsdp",
    ),
    error(
        "recipe-invalid-value",
        llamafactory("", f"{LMF} save_strategy=no"),
        llamafactory("", f"{LMF} \"save_strategy='no'\""),
        "\"save_strategy='no'\"",
    ),
    error(UNKNOWN, trl("torch_dtype: auto"), trl("dtype: auto"), "torch_dtype 0.27 dtype"),
    error(UNKNOWN, trl("warmup_ratio: 0.1"), trl("num_processes: 4"), "transformers 5.15"),
    error(
        UNKNOWN,
        own_trl("gradient_checkpoint: true"),
        own_trl("gradient_checkpointing: true"),
        "gradient_checkpointing",
    ),
    error(UNKNOWN, own_hf("evaluation_strategy: steps"), own_hf("seed: 1"), "eval_strategy"),
    error(UNKNOWN, swift("sft_type: lora"), swift("lora_r: 8"), "tuner_type"),
    warning(UNKNOWN, trl("max_seq_length: 1", None), trl("my_own_key: 1", None), "max_length"),
    warning(UNKNOWN, axolotl("liger_rope: true"), axolotl(f"{LIGER}liger_rope: true"), "plugins"),
    warning(UNKNOWN, axolotl("my_key: 1"), axolotl("plugins: [mine.Plugin]\nmy_key: 1"), "my_key"),
    warning(
        UNKNOWN,
        llamafactory("lora_rnk: 4", f"ALLOW_EXTRA_ARGS=1 {LMF}"),
        llamafactory("lora_rank: 4", f"ALLOW_EXTRA_ARGS=1 {LMF}"),
        "lora_rank",
    ),
    warning(
        UNKNOWN,
        llamafactory("learning_rat: 1", assume=[]),
        llamafactory("a_key_of_a_newer_release: 1", assume=[]),
        "Unless",
    ),
    error(VALUE, trl("save_strategy: no"), trl("save_strategy: 'no'"), "quotes"),
    error(
        VALUE,
        llamafactory("learning_rate: 1e-4", **OLD_LLAMAFACTORY),
        llamafactory("learning_rate: 1.0e-4", **OLD_LLAMAFACTORY),
        "text 0.0001",
    ),
    error(VALUE, swift("lora_rank:"), swift("lora_rank: 4"), "lora_rank None"),
    warning(VALUE, swift("system:"), swift("system: Be brief."), "system None"),
    error("recipe-duplicate-key", llamafactory("dataset: e"), trl("seed: 1"), "dataset"),
    error(MISPLACED, trl("", "trl sft --config=r.yaml"), trl(), "--config r.yaml"),
    error(
        MISPLACED,
        trl("accelerate_config: zero2", "trl sft --config r.yaml --accelerate_config zero3"),
        trl("accelerate_config: zero2"),
        "zero2",
    ),
    error(
        MISPLACED, llamafactory("", f"{LMF} --seed 1"), llamafactory("", f"{LMF} seed=1"), "seed="
    ),
    error(
        MISPLACED,
        llamafactory("", f"{LMF} seed=1", **OLD_LLAMAFACTORY),
        llamafactory(**OLD_LLAMAFACTORY),
        "only",
    ),
    error(MISPLACED, train_py("deepspeed"), train_py("deepspeed --no_local_rank"), "--local_rank"),
    error(MISPLACED, own_hf("", arguments="--seed 1"), own_hf(""), "a.yaml --seed"),
    error(
        MISPLACED, own_hf("", "deepspeed"), own_hf("", "deepspeed --no_local_rank"), "--local_rank"
    ),
    error(
        MISPLACED, swift("", "swift sft --config r.yaml"), swift("", "swift sft r.yaml"), "first"
    ),
    error(
        MISPLACED,
        axolotl("", "axolotl train r.yaml --num_epochs 2"),
        axolotl("", "axolotl train r.yaml --num-epochs 2 --num_processes 4"),
        "--num-epochs",
    ),
    error("recipe-unknown-preset", swift("deepspeed: default-zero2"), swift("deepspeed: zero2")),
    error(
        "recipe-unknown-preset", trl("accelerate_config: zero4"), trl("accelerate_config: fsdp2")
    ),
    error(
        "recipe-nodes-apart",
        llamafactory("", TWO_NODES),
        llamafactory("", f"MASTER_PORT=1234 {TWO_NODES}"),
        "MASTER_PORT",
    ),
    error(
        "recipe-nodes-apart",
        llamafactory("", f"MASTER_PORT=1234 {TWO_NODES.replace('NODE_RANK', 'RANK')}"),
        llamafactory("", f"MASTER_PORT=1234 RANK=1 {TWO_NODES}"),
        "NODE_RANK",
    ),
    error("recipe-nodes-apart", axolotl("", RENDEZVOUS), axolotl("", f"{RENDEZVOUS} --rdzv_id a")),
    error(
        "trl-generations-indivisible",
        trl("per_device_train_batch_size: 1\nnum_generations: 16", GRPO),
        trl("per_device_train_batch_size: 1\nnum_generations: 8", GRPO),
        "num_generations 8",
    ),
    error(
        "trl-generations-indivisible",
        trl("per_device_train_batch_size: 1", "trl grpo --config r.yaml"),
        trl("per_device_train_batch_size: 1", GRPO),
        "one process",
    ),
    error(
        "llamafactory-needs-torchrun",
        llamafactory("deepspeed: z2.json", gpus_per_node=1),
        llamafactory("deepspeed: z2.json", f"FORCE_TORCHRUN=1 {LMF}", gpus_per_node=1),
        "FORCE_TORCHRUN",
    ),
    error("llamafactory-needs-torchrun", train_py("python"), train_py("torchrun"), "8"),
    error(
        "llamafactory-missing-setting",
        llamafactory("eval_strategy: steps"),
        llamafactory("eval_strategy: steps\nval_size: 0.1"),
        "eval_dataset val_size",
    ),
    error(
        "llamafactory-settings-conflict",
        llamafactory("deepspeed: z3.json\npure_bf16: true", None),
        llamafactory("deepspeed: z2.json\npure_bf16: true", None),
        "pure_bf16 ZeRO-3",
    ),
    error(
        "swift-gpus-per-rank",
        swift("", "NPROC_PER_NODE=3 swift sft r.yaml"),
        swift("", "NPROC_PER_NODE=4 swift sft r.yaml"),
        "NPROC_PER_NODE=3",
    ),
    error(
        "swift-gpus-per-rank",
        swift("fsdp: fsdp2\nENV: {NPROC_PER_NODE: 4}", None),
        swift("fsdp: fsdp2\nENV: {NPROC_PER_NODE: 8}", None),
        "device_map",
    ),
    error("recipe-deepspeed-not-a-file", axolotl("deepspeed: zero2"), swift("deepspeed: zero2")),
    error("swift-missing-setting", swift("", "swift sft --model m"), swift(), "--dataset"),
    error("swift-settings-conflict", swift("packing: true"), swift("packing: false"), "attn_impl"),
    error("axolotl-missing-setting", axolotl("learning_rate:"), axolotl(), "learning_rate"),
    error(
        "axolotl-settings-conflict",
        axolotl("warmup_steps: 1\nwarmup_ratio: 0.1"),
        axolotl("warmup_steps: 1\nwarmup_ratio:"),
    ),
    error("axolotl-quantization", axolotl("load_in_8bit: true"), axolotl("load_in_8bit: false")),
    error(
        "axolotl-fsdp-optimizer", axolotl(f"{FSDP1_OFFLOAD}true"), axolotl(f"{FSDP1_OFFLOAD}false")
    ),
    # The rules of other plugins, which see a recipe as they see flags.
    error(
        "config-not-found",
        trl("", "torchrun sft.py --config no.yaml", {"sft.py": TRL_PROGRAM}),
        own_trl(""),
        "no.yaml",
    ),
    error(
        "node-rank-repeated",
        llamafactory("", EACH_NODE_SETS_RANK),
        llamafactory("", EACH_NODE_SETS_RANK, assume=["llamafactory==0.9.0"]),
        "NODE_RANK",
    ),
    error("config-syntax", own_trl("\tseed: 1"), own_trl("seed: 1"), "r.yaml"),
    error(
        "deepspeed-trainer-mismatch",
        trl("deepspeed: ds.json", files={"ds.json": FIXED_BATCH}),
        trl("deepspeed: ds.json\nper_device_train_batch_size: 4", files={"ds.json": FIXED_BATCH}),
        "per_device_train_batch_size",
    ),
    error(
        "megatron-batch-size",
        swift("", f"{MEGATRON} --micro_batch_size 4"),
        swift("", f"{MEGATRON} --micro_batch_size 4 --tensor_model_parallel_size 2"),
        "--global_batch_size",
    ),
]


@each_case(CASES)
def test_rule(case):
    case.verify()


def test_the_comment_for_the_trainers_rule_also_silences_a_tools_flag():
    assert own_trl("", "--seed many").check().findings
    comment = "# trainguard: ignore[trainer-invalid-flag]"
    assert not own_trl("", f"--seed many  {comment}").check().findings
