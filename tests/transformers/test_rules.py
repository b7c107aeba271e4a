"""Each fault draws one finding that names its settings, and each near miss draws none."""

import json

from tests.accelerate.launches import (
    TRAINER,
    config,
    fsdp,
    job,
    trainer_fsdp,
    with_config,
    with_flags,
)
from tests.support.checking import check_script
from tests.support.rule_cases import RuleCase, each_case

OLD = {"transformers": "4.57.6"}
SAVING = "--output_dir out --save_only_model"
BEST = "--load_best_model_at_end --eval_strategy steps"
PLATEAU = "--lr_scheduler_type reduce_lr_on_plateau"


def in_file(transformers="5.27.1", **keys):
    script = f"{TRAINER} --fsdp 'full_shard auto_wrap' --fsdp_config f.json"
    return job(script, files={"f.json": json.dumps(keys)}, transformers=transformers)


CASES = [
    RuleCase(
        "fsdp-strategy-ignored",
        "warning",
        job(trainer_fsdp("shard_grad_op auto_wrap", version=1), transformers="5.4.0"),
        job(trainer_fsdp("shard_grad_op auto_wrap", version=1), transformers="5.3.0"),
        "--fsdp FULL_SHARD",
    ),
    RuleCase(
        "fsdp-wrap-classes",
        "error",
        job(trainer_fsdp("full_shard", transformer_layer_cls_to_wrap="A, B")),
        job(trainer_fsdp("full_shard", transformer_layer_cls_to_wrap=["A", "B"])),
        "transformer_layer_cls_to_wrap",
    ),
    RuleCase(
        "fsdp-no-wrap-policy",
        "warning",
        job(f"{TRAINER} --fsdp full_shard", **OLD),
        job(f"{TRAINER} --fsdp full_shard --use_lora", **OLD),
        "auto_wrap",
    ),
    RuleCase(
        "trainer-invalid-flag",
        "error",
        job(f"{TRAINER} --evaluation_strategy no", transformers="4.51.0"),
        job(f"{TRAINER} --evaluation_strategy no", transformers="4.50.3"),
        "--evaluation_strategy --eval_strategy",
    ),
    RuleCase(
        "trainer-invalid-flag",
        "warning",
        job(f"{TRAINER} --save_strategy no --warmup_ratio 0.1 --data x"),
        job(f"{TRAINER} --save_strategy no --data x"),
        "--warmup_ratio",
    ),
    RuleCase(
        "trainer-invalid-flag",
        "error",
        job(f"{TRAINER} --tf32"),
        job(f"{TRAINER} --bf16"),
        "--tf32",
    ),
    RuleCase(
        "trainer-invalid-flag",
        "error",
        job(f"{TRAINER} --report_to wandb tensorboard"),
        job(f"{TRAINER} --label_names a b --seed 1 run.yaml"),
        "--report_to tensorboard",
    ),
    RuleCase(
        "trainer-invalid-flag",
        "warning",
        job(f"{TRAINER} --bf16 --model_name_or_path my model"),
        job(f"{TRAINER} --bf16 --model_name_or_path m --targets q k"),
        "--model_name_or_path 'model'",
    ),
    RuleCase(
        "trainer-invalid-flag",
        "error",
        job(f"{TRAINER} --bf16 --warmup_ratio 0.1 --overwrite_output_dir"),
        job(f"{TRAINER} --warmup_ratio 0.1 --overwrite_output_dir", **OLD),
        "--overwrite_output_dir --warmup_ratio transformers<5.0.0",
    ),
    RuleCase(
        "trainer-invalid-flag",
        "error",
        job(f"{TRAINER} --bf16 --use_cache", **OLD),
        job(f"{TRAINER} --bf16 --use_cache"),
        "--use_cache transformers>=5.0.0",
    ),
    RuleCase(
        "trainer-fsdp-option",
        "error",
        job(f"{TRAINER} --fsdp 'hybrid_shard auto_wrap'", transformers="5.10.1"),
        job(f"{TRAINER} --fsdp 'hybrid_shard auto_wrap'", **OLD),
        "--fsdp hybrid_shard",
    ),
    RuleCase(
        "trainer-fsdp-option",
        "error",
        job(f"{TRAINER} --fsdp full_shard auto_wrap"),
        job(f"{TRAINER} --fsdp 'full_shard auto_wrap'"),
        "--fsdp auto_wrap quotes",
    ),
    RuleCase(
        "trainer-fsdp-option",
        "error",
        job(f"{TRAINER} --fsdp offload --save_strategy no", **OLD),
        job(f"{TRAINER} --fsdp 'full_shard offload auto_wrap'", **OLD),
        "offload",
    ),
    RuleCase(
        "trainer-fsdp-option",
        "error",
        job(f"{TRAINER} --fsdp true --fsdp_config $FILE"),
        job(f"{TRAINER} --fsdp --fsdp_config $FILE"),
        "'true' Write --fsdp full_shard.",
    ),
    RuleCase(
        "trainer-conflict",
        "error",
        job(f"{TRAINER} --fp16 --bf16"),
        job(f"{TRAINER} --fp16 False --bf16"),
        "--fp16 --bf16",
    ),
    RuleCase(
        "trainer-conflict",
        "error",
        job(f"{TRAINER} --dataloader_prefetch_factor 2"),
        job(f"{TRAINER} --dataloader_prefetch_factor 2 --save_strategy no --own_flag 1"),
        "--dataloader_prefetch_factor --dataloader_num_workers",
    ),
    RuleCase(
        "trainer-conflict",
        "error",
        job(f"{TRAINER} {PLATEAU}"),
        job(f"{TRAINER} {PLATEAU} --evaluation_strategy epoch", transformers="4.50.0"),
        "reduce_lr_on_plateau --eval_strategy",
    ),
    RuleCase(
        "trainer-intervals",
        "error",
        job(f"{TRAINER} {BEST} --eval_steps 300"),
        job(f"{TRAINER} {BEST} --eval_steps 250"),
        "--save_steps --eval_steps",
    ),
    RuleCase(
        "trainer-intervals",
        "error",
        job(f"{TRAINER} {BEST} --logging_steps 30"),
        job(f"{TRAINER} {BEST} --logging_steps 30 --eval_steps 50"),
        "--logging_steps --eval_steps 510",
    ),
    RuleCase(
        "trainer-intervals",
        "error",
        job(f"{TRAINER} {BEST} --eval_steps 0.3"),
        job(f"{TRAINER} {BEST} --eval_steps 0.1 --save_steps 0.3"),
        "--save_steps --eval_steps",
    ),
    RuleCase(
        "trainer-intervals",
        "error",
        job(f"{TRAINER} {BEST} --save_strategy epoch"),
        job(f"{TRAINER} {BEST} --save_strategy best"),
        "--eval_strategy --save_strategy",
    ),
    RuleCase(
        "trainer-intervals",
        "error",
        job(f"{TRAINER} --logging_steps 0"),
        job(f"{TRAINER} --logging_steps 0 --logging_strategy no"),
        "--logging_steps",
    ),
    RuleCase(
        "trainer-intervals",
        "error",
        job(f"{TRAINER} --save_steps 2.5"),
        job(f"{TRAINER} --save_steps 0.5"),
        "--save_steps",
    ),
    RuleCase(
        "trainer-sharding-conflict",
        "error",
        job(f"{TRAINER} --fsdp full_shard --deepspeed $CONFIG"),
        job(f"{TRAINER} --fsdp '' --deepspeed $CONFIG"),
        "--fsdp --deepspeed",
    ),
    RuleCase(
        "trainer-sharding-conflict",
        "error",
        job("python train.py --fsdp full_shard"),
        job("python train.py --fsdp 'full_shard offload'", files={"train.py": "mp.spawn(main)"}),
        "--fsdp distributed",
    ),
    RuleCase(
        "trainer-sharding-conflict",
        "error",
        with_flags("--num_processes 1", "--fsdp full_shard"),
        with_flags("", "--fsdp full_shard"),
        "--fsdp distributed",
    ),
    RuleCase(
        "trainer-sharding-conflict",
        "error",
        with_config(fsdp(activation_checkpointing="true"), after="--gradient_checkpointing True"),
        with_config(fsdp(activation_checkpointing="true"), after="--gradient_checkpointing False"),
        "--gradient_checkpointing",
    ),
    RuleCase(
        "trainer-sharding-conflict",
        "error",
        with_config(
            fsdp(activation_checkpointing="true"), after="--output_dir out --gradient_checkpointing"
        ),
        with_config(fsdp(), after="--output_dir out --gradient_checkpointing"),
        "--gradient_checkpointing fsdp_activation_checkpointing",
    ),
    RuleCase(
        "trainer-sharding-conflict",
        "error",
        with_config(fsdp(version=2), after=SAVING),
        with_config(fsdp(), after=SAVING),
        "--save_only_model state_dict_type",
    ),
    RuleCase(
        "trainer-sharding-conflict",
        "error",
        with_config(fsdp(), after=f"{SAVING} {BEST}"),
        with_config(config(), after=f"{SAVING} {BEST}"),
        "--save_only_model --load_best_model_at_end",
    ),
    RuleCase(
        "trainer-fsdp-config",
        "warning",
        in_file(activation_checkpointing="False", **OLD),
        in_file(activation_checkpointing="False"),
        "activation_checkpointing 'False'",
    ),
    RuleCase(
        "trainer-fsdp-config",
        "warning",
        in_file(cpu_offload="false"),
        in_file(cpu_offload=False),
        "cpu_offload 'false'",
    ),
    RuleCase(
        "trainer-fsdp-config",
        "error",
        in_file(min_num_params="10", **OLD),
        in_file(min_num_params=10, **OLD),
        "min_num_params",
    ),
    RuleCase(
        "trainer-fsdp-config",
        "warning",
        in_file(fsdp_offload_params=True),
        in_file(fsdp_offload_params=False),
        "fsdp_offload_params",
    ),
    RuleCase(
        "trainer-fsdp-config",
        "warning",
        in_file(state_dict_type="SHARDED_STATE_DICT", **OLD),
        in_file(state_dict_type="SHARDED_STATE_DICT"),
        "state_dict_type",
    ),
    RuleCase(
        "trainer-fsdp-config",
        "warning",
        in_file(backward_prefetch_policy="BACKWARD_PRE", **OLD),
        in_file(backward_prefetch_policy="BACKWARD_PRE"),
        "backward_prefetch_policy",
    ),
    RuleCase(
        "trainer-fsdp-config",
        "error",
        job(
            trainer_fsdp(
                "full_shard auto_wrap", min_num_params=9, transformer_layer_cls_to_wrap="A"
            ),
            **OLD,
        ),
        job(trainer_fsdp("full_shard auto_wrap", min_num_params=9), **OLD),
        "min_num_params transformer_layer_cls_to_wrap",
    ),
    RuleCase(
        "trainer-fsdp-config",
        "warning",
        job(trainer_fsdp("full_shard auto_wrap", version=2), **OLD),
        job(trainer_fsdp("full_shard auto_wrap", version=2), transformers="5.4.0"),
        "version",
    ),
    RuleCase(
        "fsdp-invalid-value", "error", in_file(version="two"), in_file(version=2.0), "version=two"
    ),
    RuleCase(
        "trainer-fsdp-ignored",
        "warning",
        with_config(fsdp(), after="--deepspeed $CONFIG"),
        with_config(config(), after="--deepspeed $CONFIG"),
        "--deepspeed",
    ),
    RuleCase(
        "trainer-fsdp-ignored",
        "warning",
        job(f"{TRAINER} --fsdp_config f.json"),
        job(f"{TRAINER} --fsdp --fsdp_config f.json", files={"f.json": "{}"}),
        "--fsdp_config",
    ),
    RuleCase(
        "trainer-overrides-launcher",
        "warning",
        with_config(fsdp(state_dict_type="SHARDED_STATE_DICT"), after="--fsdp full_shard"),
        with_config(fsdp(), after="--fsdp full_shard"),
        "--fsdp fsdp_state_dict_type",
    ),
    RuleCase(
        "trainer-overrides-launcher",
        "warning",
        with_config(config(mixed_precision="bf16"), after="--output_dir out --fp16"),
        with_config(config(), after="--output_dir out --fp16"),
        "--fp16 mixed_precision",
    ),
    RuleCase(
        "trainer-tf32-unsupported",
        "error",
        job(f"{TRAINER} --tf32 True", gpu="V100"),
        job(f"{TRAINER} --tf32 False", gpu="V100"),
        "--tf32 V100",
    ),
    RuleCase(
        "accelerate-precision-unsupported",
        "warning",
        job(f"{TRAINER} --bf16", gpu="V100"),
        job(f"{TRAINER} --fp16", gpu="V100"),
        "--bf16 V100",
    ),
]


@each_case(CASES)
def test_rule(case):
    case.verify()


def test_the_fix_for_the_best_model_changes_the_strategy_that_was_left_at_its_default():
    flags = "--output_dir out --eval_strategy epoch --load_best_model_at_end"
    [finding] = check_script(f"torchrun train.py {flags}").findings
    assert finding.fix == "Write --save_strategy epoch."
