"""Each fault beside the nearest launch that does not have it."""
# ruff: noqa: E501

from tests.deepspeed.launches import (
    ABSENT,
    ACCELERATE,
    NATIVE,
    TRAINER,
    accelerate_yaml,
    config_text,
    launch,
)
from tests.support.rule_cases import RuleCase, each_case

BATCH, MICRO, STEPS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)
GATHER = "zero.stage3_gather_16bit_weights_on_model_save"
DEVICE = "zero.offload_optimizer.device"
WARMUP = "scheduler.params.warmup_num_steps"
STAGE_3 = {"zero.stage": 3, GATHER: True}
WARMUP_LR = {"scheduler.type": "WarmupLR", WARMUP: 10}
ELASTIC = {
    MICRO: ABSENT,
    "elasticity.enabled": True,
    "elasticity.max_train_batch_size": 1024,
    "elasticity.micro_batch_sizes": [2, 4, 8],
}
OLD = {"version": "0.19.3"}
_CORE_RULES = ("config-not", "config-syntax", "ranks-", "launcher-repeated", "rendezvous-")
CASES = []


def fault(verdict, mentions, wrong, right, known_miss="", **shared):
    """`wrong` and `right` are each a launch line, changes to the config, or options of `check`."""

    def options(change):
        if isinstance(change, str):
            return {**shared, "script": change}
        if set(change) & {"version", "files", "gpu", "config", "assume"}:
            return {**shared, **change}
        return {**shared, "config": {**shared.get("config", {}), **change}}

    severity, rule = verdict.split()
    rule = rule if rule.startswith(_CORE_RULES) else f"deepspeed-{rule}"
    jobs = launch(**options(wrong)), launch(**options(right))
    CASES.append(RuleCase(rule, severity, *jobs, mentions, known_miss))


def launcher(flags, before=""):
    return f"{before} deepspeed {flags} train.py --deepspeed_config ds_config.json"


def files(**texts):
    return {"files": {name.replace("_dot_", "."): text for name, text in texts.items()}}


def yaml(*parts):
    return files(accelerate_dot_yaml=accelerate_yaml(*parts))


# fmt: off
# The batch sizes
fault("error batch-mismatch", f"{BATCH} {MICRO} {STEPS} 64", {BATCH: 48}, {BATCH: 64}, config={STEPS: 4})
fault("error batch-mismatch", f"{STEPS} 32", {BATCH: 24}, {BATCH: 32})
fault("error batch-mismatch", MICRO, {BATCH: 4}, {BATCH: 8}, config={MICRO: ABSENT})
fault("error batch-mismatch", BATCH, {BATCH: 7}, {BATCH: 6}, script=None)
fault("error batch-mismatch", BATCH, {"version": "0.16.9"}, {"version": "0.17.0"},
      config={BATCH: 8, STEPS: 1, "sequence_parallel_size": 2})
fault("error batch-mismatch", "--tensor-model-parallel-size", {BATCH: 16}, {BATCH: 8}, config={STEPS: 1},
      script=f"{NATIVE} --num-layers 2 --micro-batch-size 2 --tensor-model-parallel-size 2")
fault("error batch-mismatch", BATCH, {BATCH: 6}, {BATCH: 4}, config={STEPS: 1}, script=f"{NATIVE} --pp 2")
fault("error batch-mismatch", f"{BATCH} {STEPS}", {STEPS: ABSENT}, {},
      script=f"{TRAINER} --gradient_accumulation_steps 4")
fault("warning batch-mismatch", BATCH, {BATCH: 24}, {BATCH: 32}, script=f"{NATIVE} --batch_size 4")
fault("error batch-invalid", MICRO, {MICRO: "2"}, {MICRO: 2.0})
fault("error batch-invalid", f"{BATCH} {MICRO}", {MICRO: ABSENT}, {MICRO: ABSENT, BATCH: 8})

# Keys and values
fault("error removed-key", "elasticity 0.19.8", {"version": "0.19.8"}, {"version": "0.19.7"},
      config={"elasticity.enabled": False})
fault("error removed-key", "mics_shard_size", {"version": "0.19.7"}, {"version": "0.19.6"},
      config={"zero.mics_shard_size": -1})
fault("error unknown-key", "overlap_com overlap_comm", {"zero.overlap_com": True}, {"zero.overlap_comm": True})
fault("error unknown-key", "zenflow 0.17.5", {"version": "0.17.4"}, {"version": "0.17.5"}, config={"zero.zenflow": {}, DEVICE: "cpu"})
fault("error unknown-key", "bf16.loss_scale", {"version": "0.17.1"}, {"version": "0.17.0"}, config={"bf16.loss_scale": 0})
fault("error unknown-key", "max_live_parameters", {"zero.stage3_max_live_parameters": 1}, {},
      config={"zero.max_live_parameters": 1})
fault("warning ignored-key", "gradient_cliping gradient_clipping", {"gradient_cliping": 1}, {"my_option": 1},
      config={"gradient_clipping": ABSENT})
fault("warning ignored-key", "zero_optimization.offload_optimizer", {"offload_optimizer.device": "cpu"}, {DEVICE: "cpu"})
fault("warning ignored-key", "seq_parallel_communication_data_type", {"version": "0.16.5"}, {"version": "0.16.4"},
      config={"seq_parallel_comm_data_type": "bf16"})
fault("warning ignored-key", "optimizer.params.lr", {"optimizer.lr": 1e-4}, {"optimizer.params.lr": 1e-4})
fault("warning ignored-key", "bf16.enabled nested", {"config": config_text({}).replace("{", '{"bf16.enabled": true,', 1)}, {})
fault("warning ignored-key", "zero_optimization.offload_optimizer", {"offload_optimiser.device": "cpu"}, {"offload": 1})
fault("error deprecated-key", "cpu_offload offload_optimizer", {DEVICE: "cpu"}, {}, config={"zero.cpu_offload": True})
fault("error invalid-value", "stage3_prefetch_bucket_size 15099494", {"zero.stage3_prefetch_bucket_size": 15099494.4},
      {"zero.stage3_prefetch_bucket_size": 5e8})
fault("error invalid-value", "reduce_bucket_size", {"zero.reduce_bucket_size": "5e8"}, {"zero.reduce_bucket_size": "500"})
fault("error invalid-value", "reduce_bucket_size", {"version": "0.19.6"}, {"version": "0.19.5"},
      config={"zero.reduce_bucket_size": 0})
fault("error invalid-value", "communication_data_type", {"communication_data_type": "float32"},
      {"communication_data_type": "FP32"})
fault("error invalid-value", "activation_checkpointing", {"activation_checkpointing": True}, {"activation_checkpointing": {}})
fault("error loss-scale", "loss_scale", {"version": "0.18.8"}, {"version": "0.18.7"}, config={"fp16.loss_scale": -1})
fault("error loss-scale", "loss_scale overflow", {"fp16.loss_scale": "inf"}, {"fp16.loss_scale": 128}, version="0.18.6", config={"fp16.enabled": True})
fault("warning invalid-value", "log_level critical", {"log_level": "loud"}, {"log_level": "Error"}, script=None)
fault("error invalid-value", "update_interval", {"zero.zenflow.update_interval": 0}, {"zero.zenflow.update_interval": 1}, config={DEVICE: "cpu"})
fault("error invalid-value", "min_loss_scale 1.", {"fp16.min_loss_scale": 0.5}, {"fp16.min_loss_scale": 1}, config={"fp16.enabled": True})
fault("error loss-scale", "min_loss_scale", OLD, {"version": "0.19.2"}, config={"fp16.enabled": True, "fp16.min_loss_scale": 0})
fault("error unusable-number", "steps_per_print", {"steps_per_print": 0}, {"steps_per_print": 1})
fault("error unusable-number", "gradient_clipping", {"gradient_clipping": "1.0"}, {"gradient_clipping": 0})
fault("warning string-is-true", "dump_state", {"dump_state": "False"}, {"zero.overlap_comm": "False"})
fault("error auto-unfilled", MICRO, NATIVE, f"{NATIVE} --per_device_train_batch_size 2", config={MICRO: "auto"})
fault("warning auto-unfilled", "stage=0", NATIVE, TRAINER, config={"zero.stage": "auto"})
fault("error auto-unfilled", "stage3_max_live_parameters", {"zero.stage3_max_live_parameters": "auto"},
      {"zero.reduce_bucket_size": "auto"}, script=TRAINER)
fault("error auto-unfilled", "betas", ACCELERATE, TRAINER, config={"optimizer.type": "Adam", "optimizer.params.betas": "auto"})

# Loading
TWICE = config_text({}).replace("{", '{"gradient_clipping": 1.0,', 1)
fault("error duplicate-key", "gradient_clipping", {"config": TWICE}, {})
fault("warning duplicate-key", "gradient_clipping", {"config": TWICE}, {}, script=None)
fault("error config-syntax", "JSON", {"config": "// mine\n" + config_text({}, auto=True)}, {}, script=TRAINER)
fault("error config-syntax", "byte-order", TRAINER, NATIVE, config="\ufeff" + config_text({}))
fault("error config-not-found", "ds-config.json ds_config.json", NATIVE.replace("ds_c", "ds-c"), NATIVE)
fault("note hjson-only", "Trainer", {"config": "// mine\n" + config_text({})}, {}, script=None)

# Precision and ZeRO
fault("error fp16-and-bf16", "fp16 bf16", {"bf16.enabled": True}, {"bf16.enabled": "false"}, config={"fp16.enabled": True})
fault("error fp16-and-bf16", "--mixed_precision bf16.enabled", ACCELERATE.replace("train", "--mixed_precision fp16 train"),
      ACCELERATE, config={"bf16.enabled": True, "fp16.enabled": False})
fault("error precision-unsupported", "fp16 P100", {"gpu": "p100"}, {"gpu": "v100"}, config={"fp16.enabled": True})
fault("warning precision-unsupported", "bf16 V100", {"gpu": "v100"}, {"gpu": "a100"}, config={"bf16.enabled": True})
fault("error master-weights", "bf16_master_weights_and_grads", {}, {"bf16.bf16_master_weights_and_grads": True},
      config={"bf16.bf16_optimizer_states": True})
fault("error master-weights", "offload_optimizer", {}, {DEVICE: "cpu"}, config={"fp16.enabled": True, "fp16.fp16_master_weights_and_grads": True})
fault("error stage-conflict", "zenflow offload_optimizer", {}, {DEVICE: "cpu"}, config={"zero.zenflow": {}})
fault("error accumulation-dtype", "grad_accum_dtype", {"zero.stage": 0}, {"zero.stage": 1},
      config={"bf16.enabled": True, "data_types.grad_accum_dtype": "fp32"})
fault("error accumulation-dtype", "grad_accum_dtype", {"version": "0.18.5"}, {"version": "0.18.4"},
      config={"zero.stage": 0, "bf16.enabled": True, "data_types.grad_accum_dtype": "fp32"})
BF16_SUMS = {"zero.stage": 0, "bf16.enabled": True, "data_types.grad_accum_dtype": "bf16"}
INITIALIZE = "deepspeed.initialize(args, model)"
fault("error accumulation-dtype", "grad_accum_dtype", {"version": "0.17.5"}, {"version": "0.17.6"}, config=BF16_SUMS, **files(train_dot_py=INITIALIZE))
fault("error accumulation-dtype", "grad_accum_dtype", files(train_dot_py=INITIALIZE), files(train_dot_py=f"model = PipelineModule(layers)\n{INITIALIZE}"),
      config=BF16_SUMS, version="0.16.9")
fault("warning offload-ignored", "offload_param stage", {}, STAGE_3, config={"zero.offload_param.device": "cpu"})
fault("warning offload-ignored", "nvme", {DEVICE: "nvme"}, {DEVICE: "cpu"})
fault("warning offload-ignored", "offload_param_device zero_stage", yaml("zero_stage: 2, offload_param_device: cpu"),
      yaml("zero_stage: 3, offload_param_device: cpu"), script=ACCELERATE)
fault("error nvme-path", "nvme_path", {}, {"zero.offload_optimizer.nvme_path": "/n"}, config={**STAGE_3, DEVICE: "nvme"})
fault("error nvme-path", "nvme_path", {DEVICE: "nvme"}, {DEVICE: "cpu"}, config={**STAGE_3, "optimizer.type": ABSENT})
fault("warning nvme-path", "offload_param_nvme_path", yaml("zero_stage: 3, offload_param_device: nvme"),
      yaml("zero_stage: 3, offload_param_device: nvme, offload_param_nvme_path: /n"), script=ACCELERATE)
fault("error stage-conflict", "ratio stage", {}, STAGE_3, config={DEVICE: "cpu", "zero.offload_optimizer.ratio": 0.5})
fault("error stage-conflict", "prescale_gradients", {}, {"zero.stage": 1}, config={"prescale_gradients": True})
fault("error stage-conflict", "gradient_predivide_factor", {}, {"zero.reduce_scatter": False},
      config={"gradient_predivide_factor": 2})
fault("error stage-conflict", "autotp_size", OLD, {"version": "0.19.4"}, config={**STAGE_3, "tensor_parallel.autotp_size": 2})
fault("error odd-bucket", "allgather_bucket_size 1002", {}, STAGE_3, config={"zero.allgather_bucket_size": 1001})
fault("error group-size", "zero_hpz_partition_size", {"zero.zero_hpz_partition_size": 3},
      {"zero.zero_hpz_partition_size": 9}, config=STAGE_3)
fault("warning weights-not-saved", GATHER[5:], {"zero.stage": 3}, STAGE_3, script=TRAINER)
fault("warning weights-not-saved", GATHER[5:], files(train_dot_py="engine.save_16bit_model(out)"),
      files(train_dot_py="engine.save_checkpoint(out)"), config={"zero.stage": 3})
fault("note clipping-default", "gradient_clipping", OLD, {"version": "0.19.2"}, config={"gradient_clipping": ABSENT})

# Optimizers and schedulers
fault("error optimizer-type", "adamw_torch AdamW", {"optimizer.type": "adamw_torch"}, {"optimizer.type": "adamw"})
fault("error optimizer-type", "OneBitAdam 0.19.7", {"version": "0.19.7"}, {"version": "0.19.6"},
      config={"optimizer.type": "OneBitAdam", "zero.stage": 0})
fault("error optimizer-type", "SGD zero_allow_untested_optimizer", {}, {"zero_allow_untested_optimizer": True},
      config={"optimizer.type": "SGD"})
fault("error optimizer-type", "sgd", {}, files(train_dot_py="deepspeed.initialize(model=m, optimizer=mine)"),
      config={"optimizer.type": "sgd"})
fault("error optimizer-type", "Muon", {"version": "0.17.5"}, {"version": "0.17.6"}, config={"optimizer.type": "Muon"})
fault("error optimizer-params", "max_grad_norm gradient_clipping", {"optimizer.params.max_grad_norm": 1}, {})
fault("error optimizer-params", "wieght_decay weight_decay", {"optimizer.params.wieght_decay": 0},
      {"optimizer.params.bias_correction": True})
fault("error scheduler", "cosine WarmupCosineLR", {"scheduler.type": "cosine"}, {}, config=WARMUP_LR)
fault("error scheduler", "scheduler.params", {WARMUP: ABSENT}, {}, config=WARMUP_LR)
fault("error scheduler", "total_num_steps", {"scheduler.type": "WarmupDecayLR"}, {}, config=WARMUP_LR)
fault("error scheduler", "total_num_steps WarmupLR", {"scheduler.params.total_num_steps": 9}, {}, config=WARMUP_LR)
fault("error scheduler", "warmup_num_steps", OLD, {"version": "0.19.2"}, config={**WARMUP_LR, WARMUP: 0})
fault("error scheduler", "warmup_num_steps", {"assume": {"transformers": "4.57.6"}}, {}, script=TRAINER,
      config={**WARMUP_LR, WARMUP: "auto"})

fault("warning scheduler", "warmup_type", {"scheduler.params.warmup_type": "cosine"}, {"scheduler.params.warmup_type": "linear"}, config=WARMUP_LR)
fault("error optimizer-params", "betas", {"optimizer.params.betas": "0.9,0.95"}, {"optimizer.params.betas": [0.9, 0.95]})
fault("error optimizer-type", "Lamb loss_scale", {"fp16.loss_scale": 128}, {"fp16.loss_scale": 0},
      config={"optimizer.type": "Lamb", "zero.stage": 0, "fp16.enabled": True})
fault("warning type-missing", "scheduler.type", {WARMUP: 10}, WARMUP_LR)
fault("error type-missing", "optimizer.type", {}, {"optimizer.type": "AdamW"}, script=TRAINER, config={"optimizer.params.lr": "auto"})

# The Trainer and Accelerate
TOTAL = "scheduler.params.total_num_steps"
DECAY = {"scheduler.type": "WarmupDecayLR", WARMUP: "auto"}
fault("error trainer-mismatch", TOTAL, {TOTAL: 0}, {TOTAL: 260}, script=TRAINER, config=DECAY)
fault("error trainer-mismatch", "bf16.enabled", TRAINER, "deepspeed chatbot.py --deepspeed ds_config.json", config={"bf16.enabled": True})
fault("warning trainer-flag-ignored", "--learning_rate optimizer.params.lr", {}, {"optimizer.params.lr": "auto"},
      script=f"{TRAINER} --learning_rate 1e-5", config={"optimizer.type": "AdamW"})
fault("warning trainer-flag-ignored", "--weight_decay", f"{TRAINER} --weight_decay 0.1", f"{TRAINER} --weight_decay 0",
      config={"optimizer.type": "AdamW"})
fault("warning trainer-flag-ignored", f"--{STEPS}", {"assume": {"accelerate": "1.6.0"}}, {},
      script=f"{TRAINER} --{STEPS} 4", config={STEPS: ABSENT, BATCH: ABSENT})
fault("error offload-optimizer", "cpu_offload", {"zero.cpu_offload": True}, {DEVICE: "cpu"}, script=TRAINER)
fault("error offload-optimizer", "offload_optimizer", {"zero.offload_optimizer": None}, {"zero.offload_optimizer": {}}, script=TRAINER)
fault("error trainer-mismatch", f"{MICRO} --per_device_train_batch_size", {MICRO: 2}, {MICRO: 8}, script=TRAINER)
fault("error trainer-mismatch", "optimizer.params.lr --learning_rate", {},
      files(train_dot_py="class Mine(TrainingArguments):\n    learning_rate: float = 2e-5\n"), script=TRAINER,
      config={"optimizer.type": "AdamW", "optimizer.params.lr": 2e-5})
fault("error trainer-mismatch", "bf16.enabled --bf16", TRAINER, f"{TRAINER} --bf16", config={"bf16.enabled": True})
fault("error trainer-mismatch", "fp16.enabled --fp16 --bf16", f"{TRAINER} --bf16", f"{TRAINER} --fp16", config={"fp16.enabled": True})
fault("error trainer-mismatch", "warmup_num_steps --warmup_steps", f"{TRAINER} --warmup_steps 5",
      f"{TRAINER} --warmup_steps 10", config=WARMUP_LR)
fault("error trainer-mismatch", "optimizer.params.lr learning_rate", {"optimizer.params.lr": 5e-5}, {"optimizer.params.lr": 2e-5},
      script="trl sft --model_name_or_path m --dataset_name d --deepspeed ds_config.json --output_dir out",
      config={"optimizer.type": "AdamW"}, assume={"trl": "1.21.0"})
fault("warning clipping-ignored", "--max_grad_norm gradient_clipping", {"version": "0.19.2"}, OLD,
      script=f"{TRAINER} --max_grad_norm 1", config={"gradient_clipping": ABSENT})
fault("warning trainer-flag-ignored", "--lr_scheduler_type scheduler", f"{TRAINER} --lr_scheduler_type cosine",
      f"{TRAINER} --lr_scheduler_type constant_with_warmup", config={**WARMUP_LR, WARMUP: "auto"})
fault("error zero-block-missing", "zero_optimization", {"zero.stage": ABSENT}, {"zero.stage": 0}, script=TRAINER)
fault("error yaml-beside-file", "zero_stage deepspeed_config_file",
      yaml("deepspeed_config_file: ds_config.json, zero_stage: 2"), yaml("zero_stage: 2"), script=ACCELERATE)
fault("error yaml-beside-file", "mixed_precision", ACCELERATE, ACCELERATE.replace("train", "--mixed_precision no train"),
      **yaml("deepspeed_config_file: ds_config.json", "mixed_precision: 'no'"))
fault("warning accelerate-flag-ignored", "--zero_stage", {}, {"zero.stage": "auto"},
      script=ACCELERATE.replace("train", "--zero_stage 1 train"))
fault("warning accelerate-flag-ignored", "--mixed_precision bf16.enabled", {"bf16.enabled": False}, {},
      script=ACCELERATE.replace("train", "--mixed_precision bf16 train"))
fault("warning yaml-batch-ignored", MICRO, yaml(f"zero_stage: 2, {MICRO}: 4"), yaml("zero_stage: 2"), script=ACCELERATE)

# Elasticity
fault("error elastic-block", MICRO, {MICRO: 2}, {MICRO: 2, "elasticity.ignore_non_elastic_batch_info": True},
      config=ELASTIC, **OLD)
fault("error elastic-block", "max_gpus", {"elasticity.max_gpus": None}, {}, config=ELASTIC, **OLD)
fault("error elastic-block", "stage", OLD, {"version": "0.19.7"}, config={**ELASTIC, **STAGE_3})
fault("error elastic-size", "elasticity 7", launcher("--num_gpus 7"), NATIVE, config={**ELASTIC, "elasticity.version": 0.1}, **OLD)
fault("error elastic-size", "min_gpus", {"elasticity.min_gpus": 600}, {}, config={**ELASTIC, "elasticity.prefer_larger_batch": False}, **OLD)
fault("warning elastic-size", "max_gpus", {"elasticity.max_gpus": 6}, {}, config=ELASTIC, **OLD)
fault("error elastic-size", "max_train_batch_size", {"elasticity.max_train_batch_size": 8}, {}, config=ELASTIC, **OLD)
fault("warning elastic-size", "max_train_batch_size 504", {"version": "0.19.5"}, {"version": "0.19.6"},
      script=launcher("--num_gpus 4"),
      config={**ELASTIC, "elasticity.max_train_batch_size": 100, "elasticity.micro_batch_sizes": [7, 8, 9]})

# The launcher
MANY = launcher("--hostfile hostfile")
fault("error launcher-flag", "--num-gpus --num_gpus", launcher("--num-gpus 8"), launcher("--num_gpu 8"))
fault("error launcher-flag", "--elastic_training", {"version": "0.19.8"}, OLD, script=launcher("--elastic_training"))
fault("warning hostfile-missing", "hostfiles", launcher("--hostfile hostfiles"), launcher("--hostfile None"))
fault("error hostfile-missing", "--num_nodes hostfile", launcher("--num_nodes 2"), launcher("--num_nodes 1"))
fault("warning hostfile-missing", "hostfile", launcher("", "#SBATCH -N 2\n"), launcher("", "#SBATCH -N 1\n"))
fault("error hostfile-invalid", "hostfile slots", files(hostfile="a\n"), files(hostfile="a\tslots=8 # x\r\n\r\n"), script=MANY)
fault("error hostfile-invalid", "hostfile twice", files(hostfile="a slots=8\na slots=8"), {}, script=MANY)
fault("error hostfile-invalid", "hostfile empty", files(hostfile="# none\n"), {}, script=MANY)
fault("error resource-conflict", "--exclude --num_nodes", launcher("--exclude localhost:0 --num_nodes 1"),
      launcher("--exclude localhost:0"))
fault("error resource-conflict", "CUDA_VISIBLE_DEVICES --num_nodes", launcher("--num_nodes 1", "CUDA_VISIBLE_DEVICES=0"),
      launcher("", "CUDA_VISIBLE_DEVICES=0"))
fault("error resource-filter", "--include", launcher("--include localhost:8"), launcher("--include localhost:7"))
fault("error resource-filter", "--include", launcher("--include localhost:0-3"), launcher("--include localhost:0,3"))
fault("error resource-filter", "CUDA_VISIBLE_DEVICES", launcher("", "CUDA_VISIBLE_DEVICES=7,8"),
      launcher("", "CUDA_VISIBLE_DEVICES=4,5"))
fault("error missing-gpu", "--include", launcher("--include localhost:8"), launcher("--include localhost:7"), **OLD)
fault("error ranks-exceed-gpus", "--num_gpus", launcher("--num_gpus 9"), launcher("--num_gpus 0"))
fault("error ranks-exceed-gpus", "hostfile slots", files(hostfile="a slots=16"), {}, script=MANY)
fault("error include-bare-host", "--include", {"version": "0.19.6"}, {"version": "0.19.7"},
      script=launcher("--hostfile hostfile --include a@b"))
fault("warning include-bare-host", "--include", OLD, {}, script=launcher("--hostfile hostfile --include a@b:0,2"))
fault("warning too-few-hosts", "--num_nodes hostfile", launcher("-H hostfile --num_nodes 3"), launcher("-H hostfile --num_nodes 2"))
fault("warning visible-devices-ignored", "CUDA_VISIBLE_DEVICES --num_gpus", launcher("--num_gpus 2", "CUDA_VISIBLE_DEVICES=6,7"),
      launcher("--num_gpus 2", "CUDA_VISIBLE_DEVICES=0,1"))
fault("warning visible-devices-ignored", "CUDA_VISIBLE_DEVICES --hostfile", "CUDA_VISIBLE_DEVICES=0 " + MANY, MANY)
fault("error launcher-backend", "--launcher --num_gpus", launcher("-H hostfile --launcher openmpi --num_gpus 2"),
      launcher("-H hostfile --launcher OpenMPI"))
fault("error launcher-backend", "--node_rank", launcher("-H hostfile --no_ssh"), launcher("-H hostfile --no_ssh --node_rank 1"))
fault("warning flag-after-script", "--num_gpus", launcher("") + " --num_gpus 2", launcher("--num_gpus 2") + " --num_gpus 2")
fault("error env-file", ".deepspeed_env", files(_dot_deepspeed_env="A=1\n\n"), files(_dot_deepspeed_env="A=1\n"), script=MANY)
fault("warning env-not-forwarded", "HF_HOME .deepspeed_env", files(_dot_deepspeed_env="A=1\n"),
      files(_dot_deepspeed_env="HF_HOME=/x\n"), script=f"export HF_HOME=/x NCCL_DEBUG=WARN MODEL=m\n{MANY}")
fault("error env-file", ".deepspeed_env pdsh", MANY, launcher("-H hostfile --launcher openmpi"), **files(_dot_deepspeed_env="#A=1\n"))
fault("warning env-file", "byte-order", files(_dot_deepspeed_env="\ufeffA=1\n"), files(_dot_deepspeed_env="A=1\r\nB=\x0c\r\n"), script=MANY)
fault("error env-file", "UTF-8", files(_dot_deepspeed_env="A=\udce9\n"), files(_dot_deepspeed_env="A=\xe9\n"), script=MANY)
fault("error hostfile-invalid", "UTF-8", files(hostfile="a slots=8 # \udce9"), files(hostfile="a slots=8 # \xe9"), script=MANY)
fault("error hostfile-invalid", "byte-order", MANY, launcher("-H hostfile --no_ssh --node_rank 0"), **files(hostfile="\ufeffa slots=8"))
fault("error hosts-never-meet", "--master_addr localhost", launcher("-H hostfile --master_addr localhost"),
      launcher("-H hostfile --master_addr localhost --num_nodes 1"))
fault("error hosts-never-meet", "--master_addr first", launcher("-H hostfile --master_addr b"), launcher("-H hostfile --master_addr a"))
fault("error hosts-never-meet", "srun --no_ssh", f"#SBATCH -N 2\nsrun {MANY}",
      f"#SBATCH -N 2\nsrun bash -c 'if [ $SLURM_NODEID = 0 ]; then {MANY}; fi'")
fault("error launcher-repeated-on-node", "--ntasks-per-node", f"#SBATCH -N 1 --ntasks-per-node 8\nsrun {NATIVE}",
      f"#SBATCH -N 1 --ntasks-per-node 1\nsrun {NATIVE}")
fault("error rendezvous-port-shared", "--master_port", f"{launcher('-i localhost:0')} &\n{launcher('-i localhost:1')}",
      f"{launcher('-i localhost:0')} &\n{launcher('-i localhost:1 --master_port 29501')}")
fault("error not-a-program", "python", launcher("python"), launcher("--no_python python"))
fault("error not-a-program", "--hostfile", launcher("./hostfile"), "deepspeed hostfile_test.py")
fault("error not-a-program", "--no_python", "deepspeed run.sh", "deepspeed tools/run conf.py")
fault("error not-a-program", "space", launcher("--include localhost:0 1"), launcher("--include localhost:0,1"))
fault("error not-a-program", "--module", launcher("--module"), "deepspeed --module tools.train")
fault("error not-a-program", "--module --no_python", "deepspeed --module --no_python run", "deepspeed --no_python run")
fault("error not-a-program", "program", "deepspeed --num_gpus 8", 'deepspeed --num_gpus 8 $(cat /nowhere/args)')
fault("warning hosts-never-meet", "--node_rank --no_ssh", launcher("--node_rank 1"), launcher("--node_rank 0"))
fault("warning too-few-hosts", "hostfile idle", f"#SBATCH -N 3\n{MANY}", f"#SBATCH -N 2\n{MANY}")
LISTING = "#SBATCH -N 2\nscontrol show hostnames $SLURM_JOB_NODELIST {} > made\n" + launcher("-H made")
fault("error hostfile-invalid", "slots", LISTING.format(""), LISTING.format("| sed 's/$/ slots=8/'"))
fault("error batch-mismatch", "16 data-parallel", {BATCH: 16}, {BATCH: 32}, script=LISTING.format("| sed 's/$/ slots=8/'"))

# The launcher, as Accelerate calls it
def fanned_out(block):
    top = f"distributed_type: DEEPSPEED\nnum_machines: 2\nnum_processes: 16\ndeepspeed_config: {{deepspeed_hostfile: hostfile, {block}}}\n"
    return {"accelerate.yaml": top}

fault("error hostfile-invalid", "deepspeed_hostfile slots", {"files": {**fanned_out(""), "hostfile": "a\nb\n"}}, {"files": fanned_out("")}, script=ACCELERATE)
fault("error launcher-backend", "openmpi --num_gpus", {"files": fanned_out("deepspeed_multinode_launcher: openmpi")},
      {"files": fanned_out("deepspeed_multinode_launcher: pdsh")}, script=ACCELERATE)
fault("error resource-filter", "deepspeed_exclusion_filter", {"files": fanned_out("deepspeed_exclusion_filter: c")},
      {"files": fanned_out("deepspeed_exclusion_filter: b")}, script=ACCELERATE)

# The program
PARSER = "parser = argparse.ArgumentParser()\nparser.add_argument('--lr')\nargs = parser.parse_args()\n"
fault("error local-rank-refused", "--local_rank --no_local_rank", "deepspeed train.py", "deepspeed --no_local_rank train.py", **files(train_dot_py=PARSER))
BOTH = "args = parse_args()\ndeepspeed.initialize(args=args, model=model, config=settings)\n"
fault("error config-twice", "--deepspeed_config", files(train_dot_py=BOTH), files(train_dot_py=BOTH.replace("args=args, ", "")))
fault("error config-twice", "--deepspeed_config", files(train_dot_py=BOTH.replace("settings", "args.deepspeed_config")),
      files(train_dot_py="args.deepspeed_config = None\n" + BOTH))
OWN = "accelerator = Accelerator()\nadam = torch.optim.AdamW(weights)\naccelerator.prepare(model, adam)\n"
fault("error optimizer-twice", "optimizer DummyOptim", files(train_dot_py=OWN), files(train_dot_py=OWN + "adam = DummyOptim(weights)"),
      script=ACCELERATE, config={"optimizer.type": "AdamW"})
fault("error inference-stage", "--do_predict stage", {}, STAGE_3, script=f"{TRAINER} --do_predict",
      **files(train_dot_py="Trainer(TrainingArguments)\nif args.do_train:\n    train()\nif args.do_predict:\n    predict()"))
fault("note inference-stage", "--do_eval", f"{TRAINER} --do_eval", f"{TRAINER} --do_eval --do_train")
fault("error batch-mismatch", BATCH, {BATCH: 24}, {BATCH: 16}, script=ACCELERATE, config={STEPS: 1},
      **files(train_dot_py="Accelerator().prepare(model, DataLoader(rows, batch_size=2))"),
      known_miss="the micro batch comes from the data loader, which is not read")
# fmt: on


@each_case(CASES)
def test_a_fault_gives_one_finding_and_its_near_miss_none(case):
    case.verify()
