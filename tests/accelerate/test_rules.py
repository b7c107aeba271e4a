"""Each fault draws one finding that names its settings, and each near miss draws none."""
# ruff: noqa: E501

import json
from typing import NamedTuple

import pytest

from tests.accelerate.launches import (
    LAUNCH,
    RUN,
    TORCHRUN,
    TRAINER,
    alarms,
    config,
    fsdp,
    nodes,
    trainer_fsdp,
)


class Job(NamedTuple):
    script: str
    yaml: str | None
    options: dict


def job(script=RUN, yaml=None, **options):
    return Job(script, yaml, options)


def of(yaml, flags="", after="", **options):
    return job(f"{LAUNCH} {flags} train.py {after}", yaml, **options)


def bare(flags, after="", **options):
    return job(f"accelerate launch {flags} train.py {after}", **options)


OLD = {"transformers": "4.57.6"}
MESH = {"dp_replicate": 2, "dp_shard": 4}
FLAGS_FSDP2 = "--use_fsdp --fsdp_version 2 --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP"
TWO_NODES = "--num_machines 2 --num_processes 16 --main_process_ip head"
SIZE = "SIZE_BASED_WRAP"
ON = "export ACCELERATE_USE_FSDP=true FSDP_AUTO_WRAP_POLICY=TRANSFORMER_BASED_WRAP"
SAVING = "--output_dir out --save_only_model"
BEST = "--load_best_model_at_end --eval_strategy steps"
SP_EXPORTED = f"ACCELERATE_USE_PARALLELISM_CONFIG=true PARALLELISM_CONFIG_SP_SIZE=2 {TORCHRUN}"
PLATEAU = "--lr_scheduler_type reduce_lr_on_plateau"
SRUN = "#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=1\nsrun"
C10D = f"{LAUNCH} --rdzv_backend c10d --main_process_ip"
SRUN_TWICE = f"#SBATCH --nodes=1\n#SBATCH --ntasks-per-node=2\nsrun {RUN}"


def in_file(transformers="5.27.1", **keys):
    script = f"{TRAINER} --fsdp 'full_shard auto_wrap' --fsdp_config f.json"
    return job(script, files={"f.json": json.dumps(keys)}, transformers=transformers)


def deepspeed(top=None, **keys):
    block = {"zero_stage": 2, "gradient_accumulation_steps": 1, **keys}
    return config("DEEPSPEED", deepspeed_config=block, **(top or {}))


# rule, severity, what the finding names, the fault, its near miss
# fmt: off
FAULTS = [
    ("accelerate-invalid-flag", "error", "--nproc_per_node --num_processes", bare("--nproc_per_node 8"), bare("--num-processes=8")),
    ("accelerate-invalid-flag", "error", "--ipex 1.10.0", bare("--ipex"), bare("--ipex", accelerate="1.9.0")),
    ("accelerate-invalid-flag", "error", "--mixed_precision fp32", bare("--mixed_precision fp32"), bare("--mixed_precision no")),
    ("accelerate-invalid-flag", "error", "--same_network false", bare("--same_network false --num_processes 8"), bare("--same_network")),
    ("accelerate-invalid-flag", "error", "--multi_gpu no value", bare("--multi_gpu=true"), bare("--multi_gpu")),
    ("accelerate-invalid-flag", "error", "'python3'", bare("python3"), bare("--no_python python3")),
    ("accelerate-invalid-value", "error", "--main_process_port 65536", bare("--main_process_port 99999"), bare("--main_process_port 65535")),
    ("accelerate-ignored-key", "warning", "fsdp_config=f.json", of(config("FSDP", fsdp_config="f.json"), f"--fsdp_auto_wrap_policy {SIZE}"), of(config("FSDP", fsdp_config="null"), f"--fsdp_auto_wrap_policy {SIZE}")),
    ("accelerate-ignored-key", "warning", "mixed_precision Move", of(fsdp() + "  mixed_precision: bf16\n"), of(fsdp() + "mixed_precision: bf16\n")),
    ("accelerate-flag-conflict", "error", "--multi_gpu --use_fsdp", of(fsdp(), "--multi_gpu --use_fsdp"), of(fsdp(), "--use_fsdp")),
    ("accelerate-flag-conflict", "error", "--multi_gpu --num_processes", bare("--multi_gpu --num_processes 1"), bare("--num_processes 1")),
    ("accelerate-flag-conflict", "error", "--use_parallelism_config --use_fsdp", of(fsdp(version=2, sizes=MESH), "--use_parallelism_config"), of(fsdp(version=2, sizes=MESH), "--use_fsdp --use_parallelism_config")),
    ("accelerate-flag-conflict", "error", "gpu_ids", of(config(gpu_ids="'0'", num_processes=1)), of(config("'NO'", gpu_ids="'0'", num_processes=1))),
    ("accelerate-flag-after-script", "warning", "--num_processes", bare("", "--num_processes 2"), bare("", "--mixed_precision bf16")),
    ("accelerate-flag-after-script", "warning", "--config_file", bare("", "--config_file a.yaml", yaml=config()), bare("", "--config_file a.yaml", yaml="lr: 1\n")),
    ("accelerate-flag-after-script", "warning", "--machine_rank", bare("", "--machine_rank 0"), bare("", "--machine_rank 0", files={"train.py": 'p.add_argument("--machine-rank")'})),
    ("accelerate-flag-overridden", "warning", "--fsdp_sharding_strategy", of(fsdp(sharding_strategy=1), "--fsdp_sharding_strategy 2", accelerate="1.4.0"), of(fsdp(sharding_strategy=1), "--fsdp_sharding_strategy 2", accelerate="1.5.0")),
    ("accelerate-unknown-key", "error", "ipex_config 1.13.0", of(config(ipex_config="{}")), of(config(ipex_config="{}"), accelerate="1.12.0")),
    ("accelerate-unknown-key", "error", "tp_config 1.7.0", of(config(tp_config="{}"), accelerate="1.7.0"), of(config(tp_config="{}"), accelerate="1.6.0")),
    ("accelerate-unknown-key", "error", "fsdp_version fsdp_config", of(config(fsdp_version=2)), of(config(fp16="true"))),
    ("accelerate-invalid-value", "error", "mixed_precision 'no'", of(config(mixed_precision="no")), of(config(mixed_precision="no"), "--mixed_precision bf16")),
    ("accelerate-invalid-value", "error", "mixed_precision=fp32", of(config(mixed_precision="fp32")), of(config(mixed_precision="BF16"))),
    ("accelerate-invalid-value", "error", "gpu_ids", of(config(gpu_ids="0")), of(config(gpu_ids="0,1", num_processes=2))),
    ("accelerate-invalid-value", "error", "distributed_type MULTI_GPU", of(config("multi_gpu")), of(config("NO", num_processes=1))),
    ("accelerate-invalid-value", "error", "distributed_type", of("num_processes: 1\n"), of("distributed_type: 'NO'\n")),
    ("accelerate-invalid-value", "error", "num_processes", of(config(num_processes=None)), of(config(num_processes=None), "--num_processes 8")),
    ("accelerate-ignored-key", "warning", "fsdp_backward_prefetch_policy", of(fsdp(backward_prefetch_policy="BACKWARD_PRE")), of(fsdp(backward_prefetch_policy="NO_PREFETCH"))),
    ("accelerate-ignored-key", "warning", "fsdp_cpu_offload fsdp_offload_params", of(fsdp(cpu_offload="true")), of(fsdp(version=2, backward_prefetch_policy="BACKWARD_PRE"))),
    ("accelerate-ignored-key", "warning", "fsdp_reshard_after_forward 1.6.0", of(fsdp(reshard_after_forward="NO_SHARD"), accelerate="1.5.2"), of(fsdp(reshard_after_forward="FULL_SHARD"), accelerate="1.5.2")),
    ("accelerate-ignored-key", "warning", "fsdp_version 1.6.0", of(fsdp(version=2), accelerate="1.5.2"), of(fsdp(version=1), accelerate="1.5.2")),
    ("accelerate-ignored-key", "warning", "parallelism_config_tp_size", of(fsdp(version=2, top={"parallelism_config": {"tp_size": 2}})), of(fsdp(version=2, top={"parallelism_config": {"tp_size": 1}}))),
    ("accelerate-ignored-key", "warning", "offload_optimiser_device offload_optimizer_device", of(deepspeed(offload_optimiser_device="cpu")), of(deepspeed(offload_optimizer_device="cpu"))),
    ("accelerate-flag-only-key", "warning", "--rdzv_backend", of(config(rdzv_backend="c10d", **nodes()), "--machine_rank 1"), of(config(rdzv_backend="c10d"))),
    ("accelerate-flag-only-key", "warning", "--enable_cpu_affinity", of(config(enable_cpu_affinity="true")), of(config(enable_cpu_affinity="true"), "--enable_cpu_affinity")),
    ("accelerate-process-count", "warning", "num_processes num_machines 16", of(config(**nodes(2, 8))), of(config(**nodes(2, 8), gpu_ids="0,1,2,3"))),
    ("accelerate-process-count", "warning", "num_processes=16 15", of(config(**nodes(3, 16))), of(config(**nodes(3, 24)))),
    ("accelerate-process-count", "error", "num_processes num_machines", of(config(**nodes(4, 2))), of(config(**nodes(4, 4)))),
    ("accelerate-single-process", "warning", "distributed_type num_processes", of(config("'NO'")), of(config("'NO'"), "--multi_gpu")),
    ("accelerate-machines-incomplete", "warning", "--machine_rank", bare(f"{TWO_NODES} --rdzv_backend c10d"), of(config(), f"{TWO_NODES} --rdzv_backend c10d")),
    ("accelerate-machines-incomplete", "error", "--same_network c10d", of(config(**nodes()), "--rdzv_backend c10d --same_network"), of(config(**nodes(), same_network="true"), "--rdzv_backend c10d")),
    ("accelerate-machines-incomplete", "error", "--machine_rank", job(f"{SRUN} accelerate launch {TWO_NODES} train.py"), job(f"{SRUN} bash -c 'accelerate launch {TWO_NODES} --machine_rank $SLURM_NODEID train.py'")),
    ("accelerate-machines-incomplete", "error", "main_process_ip=$HEAD", of(config(**nodes() | {"main_process_ip": "$HEAD"})), of(config(**nodes() | {"main_process_ip": "$HEAD"}), "--main_process_ip $HEAD")),
    ("accelerate-deepspeed-hostfile", "warning", "deepspeed_multinode_launcher deepspeed_hostfile", of(deepspeed(nodes())), of(deepspeed(nodes(), deepspeed_multinode_launcher="standard"))),
    ("accelerate-deepspeed-hostfile", "warning", "deepspeed_hostfile=hostfile", of(deepspeed(nodes(), deepspeed_hostfile="hostfile"), files={"train.py": ""}), of(deepspeed(nodes(), deepspeed_hostfile="hostfile"), files={"hostfile": "a slots=8\nb slots=8\n"})),
    ("accelerate-mode-ignored", "warning", "--multi_gpu distributed_type fsdp_config", of(fsdp(), "--multi_gpu"), of(config(fsdp_config="{}"), "--multi_gpu")),
    ("accelerate-mode-ignored", "warning", "distributed_type=MULTI_GPU fsdp_config", of(fsdp("MULTI_GPU")), of(fsdp("MULTI_GPU"), "--use_fsdp")),
    ("accelerate-mode-ignored", "warning", "--multi_gpu deepspeed_config", of(deepspeed(), "--multi_gpu"), of(deepspeed(), "--use_deepspeed")),
    ("accelerate-mode-ignored", "warning", "--gradient_clipping", bare("--gradient_clipping 1"), bare("--gradient_clipping 1", "--gradient_clipping 1")),
    ("accelerate-variable-overwritten", "warning", "FSDP_SHARDING_STRATEGY", job(f"FSDP_SHARDING_STRATEGY=2 {RUN}", fsdp()), job(f"FSDP_SHARDING_STRATEGY=1 {RUN}", fsdp())),
    ("accelerate-variable-overwritten", "warning", "ACCELERATE_MIXED_PRECISION", job(f"ACCELERATE_MIXED_PRECISION=bf16 {RUN}", config()), job(f"FSDP_STATE_DICT_TYPE=SHARDED_STATE_DICT {RUN}", fsdp())),
    ("accelerate-variable-overwritten", "warning", "CUDA_VISIBLE_DEVICES gpu_ids", job(f"CUDA_VISIBLE_DEVICES=4,5 {RUN}", config(gpu_ids="0,1", num_processes=2)), job(f"CUDA_VISIBLE_DEVICES=4,5 {RUN}", config(gpu_ids="all", num_processes=2))),
    ("accelerate-variable-too-new", "warning", "FSDP_VERSION 1.6.0", job(f"{ON} FSDP_VERSION=2\n{TORCHRUN}", accelerate="1.5.2"), job(f"{ON} FSDP_VERSION=2\n{TORCHRUN}", accelerate="1.6.0")),
    ("accelerate-parallelism-not-enabled", "warning", "PARALLELISM_CONFIG_TP_SIZE", job(f"PARALLELISM_CONFIG_TP_SIZE=2 {RUN}", fsdp(version=2)), job(f"PARALLELISM_CONFIG_DP_SHARD_SIZE=8 {RUN}", fsdp(version=2))),
    ("accelerate-parallelism-not-enabled", "warning", "ACCELERATE_USE_PARALLELISM_CONFIG", job(f"PARALLELISM_CONFIG_TP_SIZE=2 {TORCHRUN}"), job(f"PARALLELISM_CONFIG_TP_SIZE=2 {TORCHRUN}", files={"train.py": "ParallelismConfig()"})),
    ("fsdp-not-enabled", "warning", "ACCELERATE_USE_FSDP FSDP_VERSION", job(f"FSDP_VERSION=2 {TORCHRUN}"), job(f"{ON} FSDP_VERSION=2\n{TORCHRUN}")),
    ("fsdp-not-enabled", "warning", "ACCELERATE_USE_FSDP=1", job(f"ACCELERATE_USE_FSDP=1 {TORCHRUN}"), job(f"ACCELERATE_USE_FSDP=1 {TORCHRUN} --config run.yaml")),
    ("fsdp-invalid-value", "error", "fsdp_reshard_after_forward", of(fsdp(version=2, reshard_after_forward=4)), of(fsdp(version=2, reshard_after_forward="false"))),
    ("fsdp-invalid-value", "error", "fsdp_min_num_params", of(fsdp(auto_wrap_policy=SIZE, min_num_params="1e8")), of(fsdp(min_num_params="1e8"))),
    ("fsdp-invalid-value", "error", "fsdp_min_num_params default", of(fsdp(auto_wrap_policy=SIZE), accelerate="1.12.0"), of(fsdp(auto_wrap_policy=SIZE), accelerate="1.13.0")),
    ("fsdp-invalid-value", "error", "fsdp_sharding_strategy SHARD_GRAD_OP", of(fsdp(sharding_strategy="SHARD_GRAD")), of(fsdp(sharding_strategy="_hybrid_shard_zero2"))),
    ("fsdp-conflict", "error", "fsdp_state_dict_type fsdp_version", of(fsdp(version=2, state_dict_type="LOCAL_STATE_DICT")), of(fsdp(state_dict_type="LOCAL_STATE_DICT"))),
    ("fsdp-conflict", "error", "FULL_STATE_DICT", of(fsdp(version=2, state_dict_type="FULL_STATE_DICT"), accelerate="1.6.0"), of(fsdp(version=2, state_dict_type="FULL_STATE_DICT"), accelerate="1.7.0")),
    ("fsdp-loading-without-sync", "error", "fsdp_sync_module_states fsdp_cpu_ram_efficient_loading", of(fsdp(version=2, sync_module_states="false")), of(fsdp(sync_module_states="false", cpu_ram_efficient_loading="false"))),
    ("fsdp-strategy-ignored", "warning", "fsdp_reshard_after_forward fsdp_sharding_strategy", of(fsdp(reshard_after_forward="HYBRID_SHARD")), of(fsdp(reshard_after_forward="FULL_SHARD"))),
    ("fsdp-strategy-ignored", "warning", "fsdp_sharding_strategy fsdp_reshard_after_forward", of(fsdp(version=2, sharding_strategy="SHARD_GRAD_OP")), of(fsdp(version=2, sharding_strategy="FULL_SHARD"))),
    ("fsdp-strategy-ignored", "warning", "fsdp_sharding_strategy", of(fsdp(version=2, sharding_strategy="HYBRID_SHARD")), of(fsdp(version=2, sharding_strategy="HYBRID_SHARD", sizes=MESH))),
    ("fsdp-strategy-ignored", "warning", "--fsdp FULL_SHARD", job(trainer_fsdp("shard_grad_op auto_wrap", version=1), transformers="5.4.0"), job(trainer_fsdp("shard_grad_op auto_wrap", version=1), transformers="5.3.0")),
    ("fsdp-single-process", "warning", "num_processes", of(fsdp(top={"num_processes": 1})), of(fsdp(top={"num_processes": 1}, offload_params="true"))),
    ("fsdp-wrap-classes", "error", "fsdp_transformer_layer_cls_to_wrap A,B", of(fsdp(transformer_layer_cls_to_wrap="[A, B]")), of(fsdp(transformer_layer_cls_to_wrap="A,B"))),
    ("fsdp-wrap-classes", "error", "transformer_layer_cls_to_wrap", job(trainer_fsdp("full_shard", transformer_layer_cls_to_wrap="A, B")), job(trainer_fsdp("full_shard", transformer_layer_cls_to_wrap=["A", "B"]))),
    ("fsdp-no-wrap-policy", "warning", "fsdp_auto_wrap_policy fsdp_transformer_layer_cls_to_wrap", of(fsdp(auto_wrap_policy=None, transformer_layer_cls_to_wrap="A")), of(fsdp(auto_wrap_policy="NO_WRAP"))),
    ("fsdp-no-wrap-policy", "warning", "auto_wrap", job(f"{TRAINER} --fsdp full_shard", **OLD), job(f"{TRAINER} --fsdp full_shard --use_lora", **OLD)),
    ("fsdp-no-wrap-policy", "error", "fsdp_sharding_strategy fsdp_min_num_params", of(fsdp(sharding_strategy=4, auto_wrap_policy=SIZE, min_num_params=0)), of(fsdp(sharding_strategy=4, auto_wrap_policy=SIZE, min_num_params=1))),
    ("fsdp-no-wrap-policy", "error", "fsdp_activation_checkpointing fsdp_auto_wrap_policy", of(fsdp(version=2, auto_wrap_policy="NO_WRAP", activation_checkpointing="true")), of(fsdp(auto_wrap_policy="NO_WRAP", activation_checkpointing="true"))),
    ("accelerate-parallelism-value", "error", "parallelism_config_dp_shard_size", of(fsdp(version=2, sizes={"dp_shard": -1})), of(fsdp(version=2, sizes={"dp_shard": 8}))),
    ("accelerate-parallelism-conflict", "error", "cp_size dp_replicate_size dp_shard_size", of(fsdp(version=2, sizes={"dp_replicate": 4, "cp": 2})), of(fsdp(version=2, sizes={"dp_shard": 4, "cp": 2}))),
    ("accelerate-parallelism-conflict", "error", "tp_size", of(config(parallelism_config={"parallelism_config_dp_replicate_size": 4, "parallelism_config_tp_size": 2}), accelerate="1.15.0"), of(config(parallelism_config={"parallelism_config_dp_replicate_size": 4, "parallelism_config_tp_size": 2}))),
    ("accelerate-parallelism-world", "error", "dp_shard_size tp_size num_processes", of(fsdp(version=2, sizes={"dp_shard": 8, "tp": 2})), of(fsdp(version=2, sizes={"dp_shard": 1}))),
    ("accelerate-parallelism-world", "error", "PARALLELISM_CONFIG_SP_SIZE", job(SP_EXPORTED, accelerate="1.12.0"), job(SP_EXPORTED, accelerate="1.11.0")),
    ("accelerate-parallelism-mode", "error", "parallelism_config fsdp_version", of(fsdp(sizes=MESH)), of(fsdp(version=2, sizes=MESH))),
    ("accelerate-parallelism-mode", "error", "dp_replicate_size dp_shard_size", of(fsdp(version=2, sizes={"dp_replicate": 8})), of(fsdp(version=2, sizes={"cp": 8}))),
    ("accelerate-parallelism-loading", "error", "fsdp_cpu_ram_efficient_loading", of(fsdp(version=2, sizes=MESH), accelerate="1.10.1"), of(fsdp(version=2, sizes=MESH), accelerate="1.11.0")),
    ("accelerate-parallelism-dropped", "warning", "--use_fsdp --use_parallelism_config", of(fsdp(version=2, sizes=MESH), "--use_fsdp"), of(fsdp(version=2, sizes={"dp_shard": 8}), "--use_fsdp")),
    ("accelerate-parallelism-dropped", "warning", "--parallelism_config_cp_size --use_parallelism_config", bare(f"{FLAGS_FSDP2} --parallelism_config_cp_size 8"), bare(f"{FLAGS_FSDP2} --use_parallelism_config --parallelism_config_cp_size 8")),
    ("trainer-invalid-flag", "error", "--evaluation_strategy --eval_strategy", job(f"{TRAINER} --evaluation_strategy no", transformers="4.51.0"), job(f"{TRAINER} --evaluation_strategy no", transformers="4.50.3")),
    ("trainer-invalid-flag", "warning", "--warmup_ratio", job(f"{TRAINER} --save_strategy no --warmup_ratio 0.1 --data x"), job(f"{TRAINER} --save_strategy no --data x")),
    ("trainer-invalid-flag", "error", "--tf32", job(f"{TRAINER} --tf32"), job(f"{TRAINER} --bf16")),
    ("trainer-fsdp-option", "error", "--fsdp hybrid_shard", job(f"{TRAINER} --fsdp 'hybrid_shard auto_wrap'", transformers="5.10.1"), job(f"{TRAINER} --fsdp 'hybrid_shard auto_wrap'", **OLD)),
    ("trainer-fsdp-option", "error", "--fsdp auto_wrap quotes", job(f"{TRAINER} --fsdp full_shard auto_wrap"), job(f"{TRAINER} --fsdp 'full_shard auto_wrap'")),
    ("trainer-fsdp-option", "error", "offload", job(f"{TRAINER} --fsdp offload --save_strategy no", **OLD), job(f"{TRAINER} --fsdp 'full_shard offload auto_wrap'", **OLD)),
    ("trainer-fsdp-option", "error", "'true'", job(f"{TRAINER} --fsdp true --fsdp_config $FILE"), job(f"{TRAINER} --fsdp --fsdp_config $FILE")),
    ("trainer-conflict", "error", "--fp16 --bf16", job(f"{TRAINER} --fp16 --bf16"), job(f"{TRAINER} --fp16 False --bf16")),
    ("trainer-intervals", "error", "--save_steps --eval_steps", job(f"{TRAINER} {BEST} --eval_steps 300"), job(f"{TRAINER} {BEST} --eval_steps 250")),
    ("trainer-conflict", "error", "--dataloader_prefetch_factor --dataloader_num_workers", job(f"{TRAINER} --dataloader_prefetch_factor 2"), job(f"{TRAINER} --dataloader_prefetch_factor 2 --save_strategy no --own_flag 1")),
    ("trainer-conflict", "error", "reduce_lr_on_plateau --eval_strategy", job(f"{TRAINER} {PLATEAU}"), job(f"{TRAINER} {PLATEAU} --evaluation_strategy epoch", transformers="4.50.0")),
    ("trainer-intervals", "error", "--logging_steps --eval_steps 510", job(f"{TRAINER} {BEST} --logging_steps 30"), job(f"{TRAINER} {BEST} --logging_steps 30 --eval_steps 50")),
    ("trainer-intervals", "error", "--save_steps --eval_steps", job(f"{TRAINER} {BEST} --eval_steps 0.3"), job(f"{TRAINER} {BEST} --eval_steps 0.1 --save_steps 0.3")),
    ("trainer-intervals", "error", "--eval_strategy --save_strategy", job(f"{TRAINER} {BEST} --save_strategy epoch"), job(f"{TRAINER} {BEST} --save_strategy best")),
    ("trainer-intervals", "error", "--logging_steps", job(f"{TRAINER} --logging_steps 0"), job(f"{TRAINER} --logging_steps 0 --logging_strategy no")),
    ("trainer-intervals", "error", "--save_steps", job(f"{TRAINER} --save_steps 2.5"), job(f"{TRAINER} --save_steps 0.5")),
    ("trainer-invalid-flag", "error", "--report_to tensorboard", job(f"{TRAINER} --report_to wandb tensorboard"), job(f"{TRAINER} --label_names a b --seed 1 run.yaml")),
    ("trainer-invalid-flag", "warning", "--model_name_or_path 'model'", job(f"{TRAINER} --bf16 --model_name_or_path my model"), job(f"{TRAINER} --bf16 --model_name_or_path m --targets q k")),
    ("trainer-invalid-flag", "error", "--overwrite_output_dir --warmup_ratio transformers<5.0.0", job(f"{TRAINER} --bf16 --warmup_ratio 0.1 --overwrite_output_dir"), job(f"{TRAINER} --warmup_ratio 0.1 --overwrite_output_dir", **OLD)),
    ("trainer-invalid-flag", "error", "--use_cache transformers>=5.0.0", job(f"{TRAINER} --bf16 --use_cache", **OLD), job(f"{TRAINER} --bf16 --use_cache")),
    ("trainer-sharding-conflict", "error", "--fsdp --deepspeed", job(f"{TRAINER} --fsdp full_shard --deepspeed $CONFIG"), job(f"{TRAINER} --fsdp '' --deepspeed $CONFIG")),
    ("trainer-sharding-conflict", "error", "--fsdp distributed", job("python train.py --fsdp full_shard"), job("python train.py --fsdp 'full_shard offload'", files={"train.py": "mp.spawn(main)"})),
    ("trainer-sharding-conflict", "error", "--fsdp distributed", bare("--num_processes 1", "--fsdp full_shard"), bare("", "--fsdp full_shard")),
    ("trainer-sharding-conflict", "error", "--gradient_checkpointing", of(fsdp(activation_checkpointing="true"), after="--gradient_checkpointing True"), of(fsdp(activation_checkpointing="true"), after="--gradient_checkpointing False")),
    ("trainer-fsdp-config", "warning", "activation_checkpointing 'False'", in_file(activation_checkpointing="False", **OLD), in_file(activation_checkpointing="False")),
    ("trainer-fsdp-config", "warning", "cpu_offload 'false'", in_file(cpu_offload="false"), in_file(cpu_offload=False)),
    ("trainer-fsdp-config", "error", "min_num_params", in_file(min_num_params="10", **OLD), in_file(min_num_params=10, **OLD)),
    ("fsdp-invalid-value", "error", "version=two", in_file(version="two"), in_file(version=2.0)),
    ("trainer-fsdp-config", "warning", "fsdp_offload_params", in_file(fsdp_offload_params=True), in_file(fsdp_offload_params=False)),
    ("trainer-fsdp-config", "warning", "state_dict_type", in_file(state_dict_type="SHARDED_STATE_DICT", **OLD), in_file(state_dict_type="SHARDED_STATE_DICT")),
    ("trainer-fsdp-config", "warning", "backward_prefetch_policy", in_file(backward_prefetch_policy="BACKWARD_PRE", **OLD), in_file(backward_prefetch_policy="BACKWARD_PRE")),
    ("trainer-fsdp-ignored", "warning", "--deepspeed", of(fsdp(), after="--deepspeed $CONFIG"), of(config(), after="--deepspeed $CONFIG")),
    ("trainer-sharding-conflict", "error", "--gradient_checkpointing fsdp_activation_checkpointing", of(fsdp(activation_checkpointing="true"), after="--output_dir out --gradient_checkpointing"), of(fsdp(), after="--output_dir out --gradient_checkpointing")),
    ("trainer-sharding-conflict", "error", "--save_only_model state_dict_type", of(fsdp(version=2), after=SAVING), of(fsdp(), after=SAVING)),
    ("trainer-sharding-conflict", "error", "--save_only_model --load_best_model_at_end", of(fsdp(), after=f"{SAVING} {BEST}"), of(config(), after=f"{SAVING} {BEST}")),
    ("trainer-fsdp-config", "error", "min_num_params transformer_layer_cls_to_wrap", job(trainer_fsdp("full_shard auto_wrap", min_num_params=9, transformer_layer_cls_to_wrap="A"), **OLD), job(trainer_fsdp("full_shard auto_wrap", min_num_params=9), **OLD)),
    ("trainer-fsdp-config", "warning", "version", job(trainer_fsdp("full_shard auto_wrap", version=2), **OLD), job(trainer_fsdp("full_shard auto_wrap", version=2), transformers="5.4.0")),
    ("trainer-fsdp-ignored", "warning", "--fsdp_config", job(f"{TRAINER} --fsdp_config f.json"), job(f"{TRAINER} --fsdp --fsdp_config f.json", files={"f.json": "{}"})),
    ("trainer-overrides-launcher", "warning", "--fsdp fsdp_state_dict_type", of(fsdp(state_dict_type="SHARDED_STATE_DICT"), after="--fsdp full_shard"), of(fsdp(), after="--fsdp full_shard")),
    ("trainer-overrides-launcher", "warning", "--fp16 mixed_precision", of(config(mixed_precision="bf16"), after="--output_dir out --fp16"), of(config(), after="--output_dir out --fp16")),
    ("trainer-tf32-unsupported", "error", "--tf32 V100", job(f"{TRAINER} --tf32 True", gpu="V100"), job(f"{TRAINER} --tf32 False", gpu="V100")),
    ("accelerate-precision-unsupported", "warning", "mixed_precision fp16", of(config(mixed_precision="fp8"), gpu="A100"), of(config(mixed_precision="fp8"), gpu="L40S")),
    ("accelerate-precision-unsupported", "warning", "--bf16 V100", job(f"{TRAINER} --bf16", gpu="V100"), job(f"{TRAINER} --fp16", gpu="V100")),
    # Rules of the core, fed by this plugin's topology.
    ("ranks-exceed-gpus", "error", "num_processes gpu_ids", of(config(gpu_ids="0,1")), of(config(gpu_ids="all"))),
    ("nodes-never-meet", "error", "main_process_ip", of(config(num_machines=2, num_processes=16)), of(config(**nodes()))),
    ("nodes-never-meet", "error", "main_process_ip", of(config(**nodes() | {"main_process_ip": "''"})), of(config(main_process_ip="''"))),
    ("nodes-never-meet", "error", "--main_process_ip", job(f"{SRUN} bash -c '{C10D} $(hostname) train.py'", config(**nodes())), job(f"{SRUN} {C10D} $(hostname) train.py", config(**nodes()))),
    ("node-rank-repeated", "error", "machine_rank", job(f"{SRUN} {RUN}", config(**nodes())), job(f"{SRUN} {C10D} head train.py", config(**nodes()))),
    ("nodes-never-start", "error", "num_machines", job(f"#SBATCH --nodes=2\n{RUN}", config(**nodes())), job(f"#SBATCH --nodes=1\n{RUN}", config())),
    ("nodes-never-meet", "error", "main_process_port", of(config(**nodes(), main_process_port=0)), of(config(main_process_port=0))),
    ("launcher-repeated-on-node", "error", "ntasks-per-node", job(SRUN_TWICE, config(), accelerate="1.7.0"), job(SRUN_TWICE.replace("node=2", "node=1"), config())),
    ("launcher-repeated-on-node", "warning", "ntasks-per-node", job(SRUN_TWICE, config(), accelerate="1.8.0"), job(RUN, config())),
]
# fmt: on


@pytest.mark.parametrize(
    ("rule", "severity", "names", "fault"), [row[:4] for row in FAULTS], ids=[r[0] for r in FAULTS]
)
def test_the_fault_is_found(check, rule, severity, names, fault):
    report = check(fault.script, fault.yaml, **fault.options)
    assert alarms(report) == [(rule, severity)]
    (said,) = (f"{each.message} {each.fix}" for each in report.findings if each.rule == rule)
    assert [name for name in names.split() if name not in said] == []


@pytest.mark.parametrize("miss", [row[4] for row in FAULTS], ids=[row[0] for row in FAULTS])
def test_the_near_miss_is_silent(check, miss):
    assert alarms(check(miss.script, miss.yaml, **miss.options)) == []


def test_one_rank_on_a_machine_of_several_gpus_is_only_a_note(check):
    (finding,) = check(RUN, config(num_processes=1)).findings
    assert (finding.rule, finding.severity) == ("accelerate-process-count", "note")
    assert check(RUN, config(num_processes=1), gpus=1).findings == []
