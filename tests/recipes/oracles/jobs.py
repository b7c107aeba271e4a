"""Makes launches of each tool at random: a working recipe, with up to three changes.

About half of the changes are faults. Nothing here says which: the real tool decides.
"""

import json
import random

import yaml

_ZERO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
}
_QWEN = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "torch_dtype": "bfloat16",
    "max_position_embeddings": 32768,
}
# Every job can see these. They are not stored with each recorded job.
COMMON_FILES = {
    "z2.json": json.dumps({**_ZERO, "zero_optimization": {"stage": 2}}),
    "z3.json": json.dumps(
        {
            **_ZERO,
            "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
        }
    ),
    "Qwen2.5-0.5B-Instruct/config.json": json.dumps(_QWEN),
}

# A change is YAML: "key: value" sets a key, and "key: DELETE" removes it.
_TRAINER_CHANGES = """
per_device_train_batch_size: 4 | per_device_train_batch_size: 3 | gradient_accumulation_steps: 8
gradient_accumulation_steps: DELETE | per_device_train_batch_size: DELETE | learning_rate: 2e-5
gradient_checkpointing: false | gradient_checkpointing: true | fp16: true; bf16: true | bf16: false
save_strategy: no | save_strategy: 'no' | save_strategy: epoch | save_strategy: epochs
warmup_ratio: 0.1 | warmup_steps: 10 | evaluation_strategy: steps | overwrite_output_dir: true
gradient_checkpoint: true | learning_rat: 0.001 | logging_steps: 5 | lr_scheduler_type: cosine
lr_scheduler_type: cosin | optim: adamw_torch | weight_decay: 0.01 | seed: 1 | max_steps: 100
deepspeed: z2.json | deepspeed: z3.json | deepspeed: z4/z3.json | num_train_epochs: 2
"""
_TOOLS = {
    "trl": (
        "model_name_or_path: org/model; dataset_name: org/data; output_dir: out; report_to: none; "
        "per_device_train_batch_size: 2; gradient_accumulation_steps: 4",
        _TRAINER_CHANGES
        + """
max_length: 4096 | max_seq_length: 4096 | torch_dtype: bfloat16 | dtype: bfloat16 | use_peft: true
use_peft: true; lora_r: 8; load_in_4bit: true | packing: true | num_generations: 4 | beta: 0.1
num_generations: 16 | num_generations: 6 | generation_batch_size: 32 | steps_per_generation: 2
accelerate_config: zero2 | accelerate_config: zero3; num_processes: 2 | accelerate_config: zero4
accelerate_config: multi_gpu | nproc_per_node: 2 | num_processes: 2 | eval_strategy: steps
max_length: 1k | activation_checkpointing: false | env: {WANDB_MODE: disabled}
""",
    ),
    "llamafactory": (
        "model_name_or_path: org/model; stage: sft; do_train: true; dataset: data; template: qwen; "
        "output_dir: out; report_to: none; per_device_train_batch_size: 2; bf16: true",
        _TRAINER_CHANGES
        + """
finetuning_type: full | finetuning_type: freeze | finetuning_type: qlora | quantization_bit: 4
finetuning_type: full; quantization_bit: 4 | cutoff_len: 4096 | max_seq_length: 4096 | lora_rank: 16
lora_r: 16 | eval_strategy: steps | eval_strategy: steps; val_size: 0.1 | do_eval: true
eval_dataset: held; val_size: 0.1 | eval_dataset: held; predict_with_generate: true
pure_bf16: true | pure_bf16: true; deepspeed: z3.json | use_unsloth: true; deepspeed: z3.json
disable_gradient_checkpointing: true | dataset: DELETE | stage: dpo | flash_attn: fa2
packing: true | streaming: true | use_galore: true | plot_loss: true | visual_inputs: true
""",
    ),
    "ms-swift": (
        "model: Qwen2.5-0.5B-Instruct; dataset: data.jsonl; output_dir: out; report_to: none; "
        "torch_dtype: bfloat16; max_length: 2048; tuner_type: lora",
        _TRAINER_CHANGES
        + """
tuner_type: full | tuner_type: DELETE | train_type: full | sft_type: lora | deepspeed: zero2
deepspeed: zero3_offload | deepspeed: default-zero2 | fsdp: fsdp2 | fsdp: fsdp2; deepspeed: zero2
packing: true | packing: true; attn_impl: flash_attn | padding_free: true | attn_impl: sdpa
torch_dtype: float16 | torch_dtype: bf16 | lora_rank: 16 | lora_r: 16 | lora_rank: null
target_modules: [q_proj, v_proj] | ignore_args_error: true | split_dataset_ratio: 0.01
use_liger_kernel: false | dataset: DELETE | fsdp: full_shard | eval_steps: 50; save_steps: 50
""",
    ),
    "axolotl": (
        "base_model: org/model; datasets: [{path: data.jsonl, type: alpaca}]; output_dir: out; "
        "learning_rate: 0.0002; micro_batch_size: 2; gradient_accumulation_steps: 4",
        """
sequence_len: 2048 | sequence_len: 2k | learning_rate: 2e-5 | learning_rate: DELETE | bf16: true
datasets: DELETE | micro_batch_size: 1 | batch_size: 16 | gradient_checkpointing: true | fp16: true
adapter: lora; lora_r: 8; lora_alpha: 16 | adapter: qlora; lora_r: 8; lora_alpha: 16 | adapter: null
adapter: qlora; load_in_4bit: true; lora_r: 8; lora_alpha: 16 | load_in_8bit: true | strict: true
warmup_steps: 10 | warmup_ratio: 0.1 | warmup_steps: 10; warmup_ratio: 0.1 | warmup_steps: 0.1
saves_per_epoch: 1 | save_steps: 100 | save_steps: 100; saves_per_epoch: 2 | save_strategy: no
save_strategy: epoch | sample_packing: true | rl: dpo | rl: dpo; sample_packing: true
deepspeed: z2.json | deepspeed: configs/z3.json | deepspeed: z3.json; fsdp: [full_shard]
fsdp_version: 2; fsdp_config: {auto_wrap_policy: TRANSFORMER_BASED_WRAP} | num_epochs: 3
fsdp_config: {fsdp_offload_params: true}; optimizer: paged_adamw_8bit | optimizer: adamw_bnb_8bit
optimizer: adamw_torch | num_train_epochs: 3 | liger_rope: true | flash_attention: true
val_set_size: 0.1; evals_per_epoch: 2 | eval_steps: 10; evals_per_epoch: 2 | wandb_project: null
""",
    ),
}
TOOLS = tuple(_TOOLS)


def _keys(change):
    return dict(part.strip().split(": ", 1) for part in change.split(";"))


def _flag_values(text):
    value = yaml.safe_load(text)
    return list(map(str, value)) if isinstance(value, list) else [text.strip("'")]


def generate(tool, seed):
    """Return {"words", "env", "files", "gpus"}."""
    rng = random.Random(f"{tool} {seed}")
    base, changes = _TOOLS[tool]
    changes = [each for line in changes.strip().splitlines() for each in line.split("|") if each]
    recipe, flags = _keys(base), {}
    for change in map(_keys, rng.sample(changes, rng.randint(1, 3))):
        plain = not any(text[0] == "{" or text == "DELETE" for text in change.values())
        (flags if plain and rng.random() < 0.3 else recipe).update(change)
    recipe = {key: text for key, text in recipe.items() if text != "DELETE"}
    gpus = rng.choice([1, 2, 8, 8])
    words, env = _COMMANDS[tool](rng, recipe, flags, gpus)
    lines = [f"{key}: {text}\n" for key, text in recipe.items()]
    if rng.random() < 0.04:
        lines.append(rng.choice(lines))
    return {"words": words, "env": env, "files": {"r.yaml": "".join(lines)}, "gpus": gpus}


def _as_flags(keys):
    return [word for key, text in keys.items() for word in (f"--{key}", *_flag_values(text))]


def _trl(rng, recipe, flags, gpus):
    method = rng.choice(["sft", "sft", "sft", "dpo", "grpo", "grpo"])
    start = ["trl", method]
    if rng.random() < 0.35:
        start = ["torchrun", "--nproc_per_node", str(gpus), "-m", f"trl.scripts.{method}"]
    config = ["--config=r.yaml"] if rng.random() < 0.03 else ["--config", "r.yaml"]
    return [*start, *config, *_as_flags(flags)], {}


def _llamafactory(rng, recipe, flags, gpus):
    env = {"FORCE_TORCHRUN": "1"} if rng.random() < 0.3 else {}
    if rng.random() < 0.08:
        env["ALLOW_EXTRA_ARGS"] = "1"
    form = rng.random()
    if form < 0.2:
        arguments = _as_flags(recipe | flags)
    elif form < 0.3:
        arguments = ["r.yaml", *_as_flags(flags)]
    else:
        arguments = ["r.yaml", *(f"{key}={text}" for key, text in flags.items())]
    return ["llamafactory-cli", "train", *arguments], env


def _swift(rng, recipe, flags, gpus):
    ranks = rng.choice([gpus, gpus, gpus, gpus, None, max(gpus // 2, 1), min(gpus, 3)])
    env = {"NPROC_PER_NODE": str(ranks)} if ranks else {}
    command = rng.choice([["sft"], ["sft"], ["pt"], ["rlhf"]])
    if rng.random() < 0.6:
        return ["swift", *command, *_as_flags(recipe | flags)], env
    if rng.random() < 0.3:
        recipe["ENV"], env = json.dumps(env), {}
    return ["swift", *command, "r.yaml", *_as_flags(flags)], env


def _axolotl(rng, recipe, flags, gpus):
    if rng.random() < 0.3:
        start = ["torchrun", "--nproc_per_node", str(gpus), "-m", "axolotl.cli.train", "r.yaml"]
        return [*start, *(f"--{key}={text}" for key, text in flags.items())], {}
    options = []
    for key, text in flags.items():
        name = key if rng.random() < 0.1 else key.replace("_", "-")
        is_switch = text == "true" and key not in ("bf16", "gradient_checkpointing")
        options += [f"--{name}"] if is_switch and rng.random() < 0.9 else [f"--{name}", text]
    launcher = rng.choice([[], [], ["--launcher", "torchrun", "--", "--nproc_per_node", str(gpus)]])
    return ["axolotl", "train", "r.yaml", *options, *launcher], {}


_COMMANDS = {"trl": _trl, "llamafactory": _llamafactory, "ms-swift": _swift, "axolotl": _axolotl}
