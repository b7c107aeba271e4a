import pytest

from tests.accelerate.launches import (
    RUN,
    TORCHRUN,
    check,
    config,
    section,
)
from tests.support.checking import alarms


@pytest.mark.parametrize(
    ("flags", "source", "is_trainer"),
    [
        ("--deepspeed ds.json", "", True),
        ("--model m --save_strategy no", "", True),
        ("--output_dir o --bf16", "", True),
        ("--model m --seed 1", "HfArgumentParser((Model, TrainingArguments))", True),
        ("--model m --output_dir o --learning_rate 1", "", False),
        ("--deepspeed --output_dir o", "", False),
        ("--deepspeed_config ds.json --output_dir o --bf16", "", False),
        ("--output_dir o --bf16", 'parser.add_argument("--output_dir")', False),
    ],
)
def test_a_trainer_program_is_recognised_conservatively(flags, source, is_trainer):
    (launch,) = check(f"{TORCHRUN} {flags}", files={"train.py": source}).launches
    assert ("trainer" in launch.sections) == is_trainer


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("--gradient_accumulation_step 4", 4),
        ("--gradient_accumulation=4", 4),
        ("--gradient_acc 4", None),
        ("--gradient_penalty 4", 1),
        ("--bf16 $MORE", None),
        ("--bf16=$HALF", 1),
    ],
)
def test_a_flag_may_be_abbreviated_or_hidden(flags, steps):
    (launch,) = check(f"{TORCHRUN} --output_dir o --save_strategy no {flags}").launches
    setting = launch.sections["trainer"]["gradient_accumulation_steps"]
    assert (setting.value if setting.known else None) == steps


@pytest.mark.parametrize(("more", "known"), [("", False), ("--output_dir o", True)])
def test_deepspeed_alone_does_not_prove_the_trainers_defaults(more, known):
    (launch,) = check(f"{TORCHRUN} --deepspeed ds.json {more}").launches
    assert launch.sections["trainer"]["learning_rate"].known == known


def test_trainer_flags_are_typed():
    flags = "--output_dir o --bf16 --fp16 no --max-grad-norm 0.5 --no_remove_unused_columns"
    trainer = section(check(f"{TORCHRUN} {flags}"), "trainer")
    keys = ("bf16", "fp16", "max_grad_norm", "remove_unused_columns", "learning_rate")
    assert [trainer[key] for key in keys] == [True, False, 0.5, False, 5e-5]


@pytest.mark.parametrize("program", ["trl/examples/custom.py", "train.py --config recipe.yaml"])
def test_defaults_are_unknown_where_a_script_has_its_own(program):
    (launch,) = check(f"torchrun --nproc_per_node 8 {program} --save_strategy no").launches
    assert not launch.sections["trainer"]["bf16"].known


def test_the_defaults_of_trl_do_not_hide_how_the_model_is_sharded():
    files = {"train.py": "from trl import SFTTrainer, TrlParser"}
    yaml = config("DEEPSPEED", deepspeed_config={"zero_stage": 5})
    report = check(f"{RUN} --bf16 true", yaml, files=files)
    assert not report.launches[0].sections["trainer"]["learning_rate"].known
    assert alarms(report) == ["error deepspeed-invalid-value"]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--model_name_or_path m --block_size 512", {"model": "m", "seq_len": 512}),
        ("--torch_dtype bf16 --use_liger_kernel", {"dtype": "bfloat16", "fused_loss": True}),
        ("--load_in_4bit --use_peft false", {"quantization_bits": 4}),
        ("--load_in_8bit False --finetuning_type freeze", {"tuning": "other"}),
        ("--lora_r 4", {"lora_rank": 4, "tuning": "lora"}),
        (
            "--use_peft --lora_target q,k all",
            {"tuning": "lora", "lora_targets": ["q", "k", "all-linear"]},
        ),
    ],
)
def test_model_options(flags, options):
    assert section(check(f"{TORCHRUN} --save_strategy no {flags}"), "trainer.model") == options


@pytest.mark.parametrize("length", ["$LENGTH", "0", "many", "1" + "0" * 12])
def test_a_length_that_cannot_be_used_is_unknown(length):
    (launch,) = check(f"{TORCHRUN} --save_strategy no --max_length {length}").launches
    assert not launch.sections["trainer.model"].seq_len.known
