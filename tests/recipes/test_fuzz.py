"""Any value under any key, in a file or as a flag, gives a report and never an internal error."""

import os
import shlex

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.recipes.launches import HF_PROGRAM, TRL_PROGRAM, axolotl, llamafactory, swift, trl

# The keys that the readers and the rules look at.
KEYS = """
deepspeed fsdp fsdp_config fsdp_version bf16 fp16 env ENV plugins strict adapter optimizer rl stage
per_device_train_batch_size gradient_accumulation_steps gradient_checkpointing num_generations
generation_batch_size steps_per_generation eval_strategy save_strategy learning_rate
micro_batch_size
accelerate_config num_processes nproc_per_node finetuning_type quantization_bit lora_target lora_r
lora_rank lora_target_modules target_modules flash_attn attn_impl packing torch_dtype dtype val_size
max_length cutoff_len sequence_len tuner_type sequence_parallel_size tensor_model_parallel_size
global_batch_size use_ray use_peft load_in_4bit model model_name_or_path base_model batch_size
config
""".split()  # noqa: SIM905
TEXTS = ["", "no", "None", "zero3", "fsdp2", "z2.json", "{", '{"a": 1}', "1e-4", "$X", "-x", "a b"]
SCALARS = st.sampled_from([None, True, False, -1, 0, 2, 0.5, float("inf"), 10**30, *TEXTS])
INNER_KEYS = st.sampled_from(["NPROC_PER_NODE", "NNODES", "offload_params", "version", 1, None])
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(INNER_KEYS, SCALARS, max_size=2)
LAUNCHES = [
    (trl, "trl grpo --config r.yaml"),
    (trl, "torchrun trl_program.py --config r.yaml"),
    (trl, "torchrun hf_program.py r.yaml"),
    (llamafactory, "NNODES=2 llamafactory-cli train r.yaml"),
    (swift, "swift rlhf r.yaml"),
    (swift, "NPROC_PER_NODE=4 megatron sft r.yaml"),
    (axolotl, "axolotl train r.yaml"),
    (axolotl, "torchrun -m axolotl.cli.train r.yaml"),
    *((tool, None) for tool in (trl, llamafactory, swift, axolotl)),
]
FORMS = ["--{key} {value}", "--{key}={value}", "{key}={value}", "--{key}", "{value}", "$UNSET"]
ARGUMENTS = st.builds(
    lambda form, key, value: form.format(key=key, value=shlex.quote(str(value))),
    *(st.sampled_from(FORMS), st.sampled_from(KEYS), SCALARS),
)


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)))
@given(
    launch=st.sampled_from(LAUNCHES),
    changes=st.dictionaries(st.sampled_from(KEYS), VALUES, min_size=1, max_size=5),
    arguments=st.lists(ARGUMENTS, max_size=2),
    release_is_known=st.booleans(),
)
def test_odd_values_cause_no_internal_error(launch, changes, arguments, release_is_known):
    tool, script = launch
    files = {"trl_program.py": TRL_PROGRAM, "hf_program.py": HF_PROGRAM}
    options = {"gpu": "H100"} if release_is_known else {"assume": []}
    script = script and " ".join([script, *arguments])
    report = tool(yaml.safe_dump(changes, sort_keys=False), script, files, **options).check()
    assert report.launches or report.not_checked
    assert not [each for each in report.not_checked if "failed" in each.reason]
