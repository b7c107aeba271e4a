"""Launches that are valid or a slip or two away from it."""

import json
import random

STRATEGIES = ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2"]
TRUTHS = (["true", "false", "True"], ["maybe", "2"])

# Values that work somewhere, and values that are slips.
FSDP = {
    "sharding_strategy": ([*STRATEGIES, "2", "full_shard", "_HYBRID_SHARD_ZERO2"], ["ZERO3", "0"]),
    "reshard_after_forward": (["true", "false"], ["FULL_SHARD", "SHARD_GRAD_OP", "8"]),
    "transformer_layer_cls_to_wrap": (["Block", "Block,Linear"], ["Block, Linear", "[Block]"]),
    "min_num_params": (["10", "100000000", "0"], ["1e8", "1.0e+8"]),
    "state_dict_type": (["FULL_STATE_DICT", "sharded_state_dict", "LOCAL_STATE_DICT"], ["FULL"]),
    "backward_prefetch": (["BACKWARD_PRE", "backward_post", "NO_PREFETCH"], ["PRE"]),
    "backward_prefetch_policy": (["BACKWARD_PRE"], []),
    "offload_params": (["false"], ["cpu"]),
    "sync_module_states": TRUTHS,
    "cpu_ram_efficient_loading": TRUTHS,
    "use_orig_params": TRUTHS,
    "forward_prefetch": TRUTHS,
    "activation_checkpointing": TRUTHS,
    "activation_checkpointing_offload": (["false", "false", "true"], []),
}
POLICIES = (["TRANSFORMER_BASED_WRAP"] * 4 + ["size_based_wrap", "NO_WRAP"], ["TRANSFORMER"])
TOP_LEVEL = {
    "compute_environment": (["LOCAL_MACHINE"], ["local_machine"]),
    "mixed_precision": (["bf16", "'no'", "fp16", "BF16", "null"], ["no", "fp32", "true"]),
    "rdzv_backend": (["static", "c10d"], []),
    "same_network": (["true"], []),
    "dynamo_backend": (["'NO'"], ["NO", "fast"]),
    "downcast_bf16": (["'no'"], []),
}
STRAY_KEYS = ["ipex_config: {}", "tp_config: {}", "num_gpus: 2", "fsdp_version: 2", "\tdebug: true"]
STRAY_FLAGS = [
    "--multi_gpu", "--use_fsdp", "--use_fsdp --use_parallelism_config", "--use_parallelism_config",
    "--same_network false", "--same_network", "--nproc_per_node 2", "--ipex", "--quiet", "--tee 3",
    "--mixed_precision fp32", "--mixed-precision=bf16", "--max_restarts none", "--multi_gpu=true",
    "--num_cpu-threads_per_process 1", "--dynamo_backend no", "--dynamo_backend NO",
    "python",
]  # fmt: skip
TRAINER_FLAGS = [
    "--bf16", "--bf16 True", "--fp16", "--fp16 false", "--bf16 on", "--gradient_checkpointing",
    "--activation_checkpointing", "--save_only_model", "--load_best_model_at_end", "--tf32",
    "--eval_strategy steps --eval_steps 100", "--eval_strategy steps --eval_steps 300",
    "--load_best_model_at_end --eval_strategy epoch --save_strategy epoch", "--tf32 False",
    "--evaluation_strategy no", "--warmup_ratio 0.1", "--warmup_steps 0.1", "--warmup-steps 10",
    "--overwrite_output_dir", "--max_steps 1e3", "--learning_rate 2e-5", "--save_strategy never",
    "--lr_scheduler_type cosine", "--lr_scheduler_type Cosine", "--no_remove_unused_columns",
    "--fsdp_transformer_layer_cls_to_wrap Block", "--per_device_train_batch_size 2",
    "--logging_steps 0", "--logging_steps 30", "--save_steps 2.5", "--save_steps 0.3",
    "--load_best_model_at_end --eval_strategy steps", "--eval_steps 0.1", "--label_names a b",
    "--load_best_model_at_end --eval_strategy steps --eval_steps 0.2 --save_steps 0.6",
    "--dataloader_prefetch_factor 2", "--dataloader_num_workers 2 --dataloader_prefetch_factor 2",
    "--lr_scheduler_type reduce_lr_on_plateau", "--logging_strategy no --logging_steps 0",
    "--seed 1 2",
]  # fmt: skip
TRAINER_FSDP = (
    ["full_shard", "full_shard auto_wrap", "shard_grad_op auto_wrap", "hybrid_shard auto_wrap",
     "hybrid_shard", "no_shard", "auto_wrap"],
    ["full_shard shard_grad_op", "FULL_SHARD", "full_shard,auto_wrap", "true"],
)  # fmt: skip
TRAINER_CONFIG = {
    "version": ([1, 1, 2, "2", 2.0], [3, "two"]),
    "fsdp_version": ([1, 2], []),
    "reshard_after_forward": ([True, False, "full_shard", "shard_grad_op"], []),
    "transformer_layer_cls_to_wrap": (["Block", ["Block", "Linear"]], ["Block, Linear"]),
    "min_num_params": ([0, 10], [1e8, "10"]),
    "auto_wrap_policy": (["TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"], ["no_wrap"]),
    "state_dict_type": (["FULL_STATE_DICT", "SHARDED_STATE_DICT"], ["LOCAL_STATE_DICT"]),
    "backward_prefetch": (["backward_pre"], ["pre"]),
    "activation_checkpointing": ([True, False, "false"], []),
    "sync_module_states": ([True, False], []),
    "cpu_ram_efficient_loading": ([True, False], ["maybe"]),
}
_VARIABLES = {"transformer_layer_cls_to_wrap": "transformer_cls_to_wrap"}


class _Draft:
    def __init__(self, seed, trainer):
        self.random = random.Random(seed)
        self.gpus = self.random.choice([2, 4, 8])
        self.machines = self.random.choice([1, 1, 2, 4])
        self.per_node = self.random.choice([self.gpus] * 4 + [2, 1])
        self.files, self.env = {}, {}
        route = self.random.choice([self.with_file] * 5 + [self.with_flags, self.with_torchrun] * 2)
        self.argv = [*route(), "train.py"]
        if trainer and self.chance(0.35):
            if self.chance(0.05):
                self.argv, self.files, self.env = ["python", "train.py"], {}, {}
            self.argv += self.trainer_flags()

    def chance(self, share):
        return self.random.random() < share

    def pick(self, choices):
        good, slips = choices
        return self.random.choice(slips if slips and self.chance(0.05) else good)

    def some(self, table, share):
        return {key: self.pick(choices) for key, choices in table.items() if self.chance(share)}

    def fsdp(self):
        settings = self.some(FSDP, 0.16)
        if self.chance(0.8):
            settings["auto_wrap_policy"] = self.pick(POLICIES)
        if self.chance(0.65):
            settings["version"] = self.pick((["1", "2", "2"], ["3"]))
        return settings

    def sizes(self):
        names = ["dp_shard"] * 3 + ["dp_replicate", "dp_replicate", "tp", "cp"]
        sizes = {}
        for _ in range((self.machines * self.per_node).bit_length() - 1):
            name = self.random.choice(names)
            sizes[name] = sizes.get(name, 1) * 2
        if self.chance(0.25):
            sizes[self.random.choice([*names, "sp"])] = self.random.choice([1, 2, 3, -1])
        return {f"parallelism_config_{name}_size": size for name, size in sizes.items()}

    def counts(self):
        total = self.machines * self.per_node
        counts = {"num_processes": self.pick(([total], [total - 1, self.per_node]))}
        if self.machines > 1:
            counts |= {"num_machines": self.machines, "main_process_ip": "node-0"}
            counts |= {"machine_rank": 0} if self.chance(0.9) else {}
        return counts

    def strays(self):
        return self.random.choice(STRAY_FLAGS).split() if self.chance(0.15) else []

    def with_file(self):
        kinds = ["FSDP"] * 8 + ["MULTI_GPU"] * 2 + ["'NO'"], ["fsdp", "NO", "DDP"]
        top = self.some(TOP_LEVEL, 0.3) | {"distributed_type": self.pick(kinds)} | self.counts()
        if self.per_node == 2 and self.chance(0.5):
            top["gpu_ids"] = self.pick((["0,1", "'0,1'", "all"], ["[0, 1]", "0"]))
        if self.chance(0.05):
            del top[self.random.choice(["distributed_type", "num_processes"])]
        lines = [f"{key}: {value}" for key, value in top.items()]
        if self.chance(0.06):
            lines.append(self.random.choice(STRAY_KEYS))
        prefix = self.random.choice(["fsdp_"] * 4 + [""])
        fsdp = self.fsdp()
        lines += ["fsdp_config:", *(f"  {prefix}{k}: {v}" for k, v in fsdp.items())]
        if self.chance(0.45 if str(fsdp.get("version")) == "2" else 0.08):
            lines += ["parallelism_config:", *(f"  {k}: {v}" for k, v in self.sizes().items())]
        start, end = self.pick(([("", "\n")], [("\ufeff", "\n"), ("", "\r\n")]))
        self.files["config.yaml"] = start + end.join(lines) + end
        flags = _flags(self.some(FSDP, 0.02), "fsdp_")
        return ["accelerate", "launch", "--config_file", "config.yaml", *flags, *self.strays()]

    def with_flags(self):
        words = ["--use_fsdp", *_flags(self.fsdp(), "fsdp_")] if self.chance(0.8) else []
        if self.chance(0.15):
            words += ["--use_parallelism_config", *_flags(self.sizes())]
        return ["accelerate", "launch", *words, *_flags(self.counts()), *self.strays()]

    def with_torchrun(self):
        if self.chance(0.7):
            self.env["ACCELERATE_USE_FSDP"] = self.pick((["true"], ["1", "True"]))
            for key, value in self.fsdp().items():
                self.env[f"FSDP_{_VARIABLES.get(key, key).upper()}"] = value
        if self.chance(0.12):
            self.env["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true"
            self.env |= {name.upper(): str(size) for name, size in self.sizes().items()}
        sizes = {"nnodes": self.machines, "nproc_per_node": self.per_node, "master_addr": "node-0"}
        return ["torchrun", *_flags(sizes)]

    def trainer_flags(self):
        words = ["--output_dir", "out", "--report_to", "none"]
        for flags in self.random.sample(TRAINER_FLAGS, self.random.choice([0, 1, 1, 2, 3])):
            words += flags.split()
        if self.chance(0.6):
            options = self.pick(TRAINER_FSDP)
            words += ["--fsdp", *(options.split() if self.chance(0.05) else [options])]
        if self.chance(0.5):
            config = json.dumps(self.some(TRAINER_CONFIG, 0.2))
            if self.chance(0.5):
                self.files["fsdp.json"] = self.pick(([config], [config + ",", "\ufeff" + config]))
                config = self.pick((["fsdp.json"], ["absent.json"]))
            words += ["--fsdp_config", config]
        return words


def _flags(settings, prefix=""):
    return [word for key, value in settings.items() for word in (f"--{prefix}{key}", str(value))]


def generate(seed, trainer=True):
    draft = _Draft(seed, trainer)
    return {"argv": draft.argv, "files": draft.files, "env": draft.env, "gpus": draft.gpus}
