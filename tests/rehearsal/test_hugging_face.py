"""Programs that use the Trainer, Accelerate, PEFT and TRL, at the sizes that people train."""

# ruff: noqa: E501

import json

import pytest

from tests.rehearsal.models import model_folder
from tests.rehearsal.support import (
    H100,
    describe,
    marked_line,
    rehearse,
    require_fault,
    require_pass,
)
from tests.support.stacks import python_path

pytestmark = pytest.mark.frameworks

TRAINER = """
    import sys
    import torch
    from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

    (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16, use_cache=False)

    class Tokens(torch.utils.data.Dataset):
        def __len__(self):
            return 100_000
        def __getitem__(self, index):
            ids = (torch.arange(4096) + index) % 30_000
            return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}

    trainer = Trainer(model, args, train_dataset=Tokens(), eval_dataset=Tokens())
    trainer.train()
    trainer.save_model()  # here
"""
ARGUMENTS = (
    *("--output_dir", "out", "--bf16", "--eval_strategy", "steps", "--report_to", "none"),
    *("--per_device_train_batch_size", "1", "--per_device_eval_batch_size", "1"),
)
ALL_PHASES = ("loading", "setup", "training", "evaluation", "save")
RECOMPUTE = ("--gradient_checkpointing",)


def fsdp(version):
    config = {"version": version, "activation_checkpointing": True}
    return ("--fsdp", "full_shard auto_wrap", "--fsdp_config", json.dumps(config))


def on_64_gpus(text, model, /, *arguments, files=None, **fields):
    fields = {"nodes": 8, "ranks_per_node": 8, "gpu": H100, "arguments": arguments} | fields
    return rehearse(text, model_folder(model) | (files or {}), imports=None, **fields)


def test_trainer_takes_the_steps_asked_for_then_evaluates_and_saves():
    result = on_64_gpus(TRAINER, "two-layers", *ARGUMENTS, *fsdp(2), steps=2)
    require_pass(result)
    assert (result.steps, result.phases, result.live_ranks) == (2, ALL_PHASES, (0, 63))
    # The unsharded weights, another 5.5 GiB, must not outlive the sharding.
    assert result.tensor_bytes < 9 << 30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        pytest.param("1b", RECOMPUTE, id="ddp"),
        pytest.param("1b", (*RECOMPUTE, "--torch_compile"), id="compiled"),
        pytest.param("8b", fsdp(1), id="fsdp1"),
        pytest.param("8b", fsdp(2), id="fsdp2"),
        pytest.param("30b-moe", fsdp(2), id="moe"),
    ],
)
def test_trainer_passes_at_full_size(model, arguments):
    result = on_64_gpus(TRAINER, model, *ARGUMENTS, *arguments)
    require_pass(result)
    assert result.phases == ALL_PHASES


@pytest.mark.slow
def test_trainer_that_saves_on_rank_zero_only_hangs():
    program = TRAINER.replace("trainer.save_model()", "args.process_index or trainer.save_model()")
    result = on_64_gpus(program, "two-layers", *ARGUMENTS, *fsdp(2))
    require_fault(result, "hang", marked_line(program))


@pytest.mark.slow
def test_8b_model_without_sharding_does_not_fit():
    result = on_64_gpus(TRAINER, "8b", *ARGUMENTS)
    require_fault(result, "gpu-memory", marked_line(TRAINER) - 1)
    assert result.tensor_bytes > 80 << 30, describe(result)


TRL = """
    import sys
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(n): n for n in range(500)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="1", eos_token="2")
    texts = [" ".join(str(3 + (n + i) % 400) for i in range(50 + n % 200)) + " " for n in range(3000)]
    method, attention = sys.argv[1:]
    columns, options = {
        "SFT": ({"text": texts}, {}),
        "DPO": ({"prompt": texts, "chosen": texts[::-1], "rejected": texts}, {}),
        "GRPO": ({"prompt": texts}, {"reward_funcs": lambda completions, **_: [float(len(c)) for c in completions]}),
    }[method]
    loading = {"dtype": torch.bfloat16, "attn_implementation": attention}
    args = getattr(trl, method + "Config")(
        "out", per_device_train_batch_size=2, bf16=True, report_to="none", model_init_kwargs=loading
    )
    trainer = getattr(trl, method + "Trainer")(
        "model", args=args, train_dataset=Dataset.from_dict(columns), processing_class=tokenizer,
        peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"), **options,
    )
    trainer.train()
    trainer.save_model()
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
def test_trl_with_lora_passes_at_full_size(method):
    environment = {"PYTHONPATH": python_path("trl", "six==1.17.0")}
    require_pass(on_64_gpus(TRL, "8b", method, "sdpa", environment=environment))


@pytest.mark.slow
def test_flash_attention_passes_without_its_compiled_half(monkeypatch):
    for name in ("FLASH_ATTENTION_SKIP_CUDA_BUILD", "FLASH_ATTENTION_FORCE_BUILD"):
        monkeypatch.setenv(name, "TRUE")
    path = python_path("trl", "six==1.17.0", "flash-attn==2.8.3.post2", "triton==3.9.0")
    require_pass(
        on_64_gpus(TRL, "8b", "SFT", "flash_attention_2", environment={"PYTHONPATH": path})
    )


LLAMA_FACTORY = """llamafactory==0.9.5 transformers==4.57.6 huggingface_hub==0.36.0 tokenizers==0.22.1
    accelerate==1.11.0 peft==0.18.1 trl==0.24.0 datasets==4.0.0 dill==0.3.8 multiprocess==0.70.16
    fsspec==2025.3.0 kernels==0.12.3 pandas==3.1.2 pyarrow==27.0.0 python-dateutil==4.0.0 six==1.17.0
    xxhash==4.1.0 fire==0.7.1 termcolor==3.4.0 omegaconf==2.4.0 pillow==13.0.0"""
RECIPE = """
    model_name_or_path: model
    stage: sft
    do_train: true
    finetuning_type: lora
    dataset: numbers
    template: default
    output_dir: out
    bf16: true
    report_to: none
    per_device_train_batch_size: 1
    val_size: 0.1
    eval_strategy: steps
"""


@pytest.mark.slow
def test_llama_factory_passes_at_full_size():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(n): n for n in range(500)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "2", "pad_token": "1"}
    rows = [
        {"instruction": f"{n % 500} 7", "input": "", "output": f"{n // 9} " * 99}
        for n in range(4000)
    ]
    files = {
        "model/tokenizer.json": words.to_str(),
        "model/tokenizer_config.json": json.dumps(tokenizer),
        "data/dataset_info.json": json.dumps({"numbers": {"file_name": "numbers.json"}}),
        "data/numbers.json": json.dumps(rows),
        "recipe.yaml": RECIPE,
        # Only models that hear need it, and its wheels are tied to one build of torch.
        "torchaudio.py": "",
    }
    environment = {"PYTHONPATH": python_path(*LLAMA_FACTORY.split()), "HF_HOME": "cache"}
    fields = {"program": "llamafactory.launcher", "is_module": True, "environment": environment}
    result = on_64_gpus("", "8b", "recipe.yaml", files=files, **fields)
    require_pass(result)
    assert result.phases == ALL_PHASES
