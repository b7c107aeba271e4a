"""Changes to a config, near the boundary between what is accepted and what is refused."""

from trainguard_deepspeed.releases import RELEASES

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
ZERO = "zero_optimization."
ODD_VALUES = (
    0,
    1,
    -1,
    2,
    0.5,
    2.0,
    5e8,
    "500",
    "5e8",
    "0.5",
    True,
    False,
    "false",
    "cpu",
    None,
    [],
)
_EVER = RELEASES.table.ever()
STRICT_KEYS = sorted(
    key for key in _EVER if ":" not in key and _EVER.get(key.rpartition(".")[0], {}).get("strict")
)
REMOVED_KEYS = sorted(key.removeprefix("removed:") for key in _EVER if key.startswith("removed:"))
BLOCKS = sorted(k for k, facts in _EVER.items() if facts.get("type") == "block" and "." not in k)


def put(config, path, value):
    *blocks, key = path.split(".")
    for block in blocks:
        if not isinstance(config.get(block), dict):
            config[block] = {}
        config = config[block]
    config[key] = value


def one_of(**choices):
    """Sets one of the keys, whose dots are spelt `__`, to one of its values."""

    def mutate(random, config, world):
        key = random.choice(list(choices))
        put(config, key.replace("zero__", ZERO).replace("__", "."), random.choice(choices[key]))

    return mutate


def strict_value(random, config, world):
    key = random.choice(STRICT_KEYS)
    usual = [_EVER[key]["default"]] * 8 if "default" in _EVER[key] else []
    put(config, key, random.choice([*ODD_VALUES, *usual]))


def misspelt_key(random, config, world):
    key = random.choice([*STRICT_KEYS, "gradient_clipping", "steps_per_print"])
    put(config, random.choice((key[:-1], key + "s", key.rpartition(".")[2])), 1)


def removed_key(random, config, world):
    key = random.choice(REMOVED_KEYS)
    put(config, key, {"enabled": False} if key in BLOCKS and key != "sparse_attention" else False)


def scalar_block(random, config, world):
    config[random.choice(BLOCKS)] = random.choice((True, False, None, {}))


def both_spellings(random, config, world):
    pairs = (
        ("cpu_offload", True, "offload_optimizer", {"device": "cpu"}),
        ("max_live_parameters", 10, "stage3_max_live_parameters", 10),
        (
            "stage3_gather_fp16_weights_on_model_save",
            True,
            "gather_16bit_weights_on_model_save",
            True,
        ),
    )
    first, value, second, other = random.choice(pairs)
    put(config, ZERO + first, value)
    if random.random() < 0.6:
        put(config, ZERO + second, other)


def batch_size(random, config, world):
    key = random.choice(BATCH_KEYS)
    old = config.get(key) if isinstance(config.get(key), int) else 2
    config[key] = random.choice((old + 1, old * 2, old // 2, str(old), float(old), 0, "auto", None))
    if random.random() < 0.4:
        config.pop(random.choice(BATCH_KEYS), None)


def dropped_key(random, config, world):
    config.pop(random.choice(list(config)))


def sequence_parallel(random, config, world):
    if world % 2 == 0 and isinstance(config.get("train_batch_size"), int):
        config["sequence_parallel_size"] = 2
        config["train_batch_size"] //= random.choice((1, 2))


def elasticity(random, config, world):
    for key in BATCH_KEYS if random.random() < 0.85 else ():
        config.pop(key, None)
    config["elasticity"] = {
        "enabled": True,
        "max_train_batch_size": random.choice((8, 32, 100, 2000)),
        "micro_batch_sizes": random.choice(([2, 4, 6], [1], [2, 4], [7, 8, 9])),
        "version": random.choice((0.1, 0.2)),
    }
    if random.random() < 0.6:
        one_of(
            elasticity__min_gpus=(0, 4, "1"),
            elasticity__max_gpus=(2, 6, None),
            elasticity__micro_batch_sizes=([], [0], 4, [2.5]),
            elasticity__version=(0.3, 0.15, "0.1", "latest"),
            elasticity__num_gpus_per_node=(2, 8),
            elasticity__model_parallel_size=(2,),
            elasticity__prefer_larger_batch=(False,),
            elasticity__ignore_non_elastic_batch_info=(True,),
        )(random, config, world)


def scheduler(random, config, world):
    params = {"warmup_num_steps": random.choice((0, 1, 10, 10, "auto")), "total_num_steps": 100}
    params.update(random.choice(({}, {}, {"warmup_max_lr": 1e-4}, {"warmup_min_ratio": 0.1})))
    if random.random() < 0.4:
        del params["total_num_steps"]
    kind = random.choice(("WarmupLR", "WarmupDecayLR", "WarmupCosineLR") * 3 + ("cosine", "StepLR"))
    config["scheduler"] = (
        {"type": kind, "params": params} if random.random() < 0.9 else {"type": kind}
    )


def optimizer(random, config, world):
    kinds = ("Adam", "adamw", "SGD", "sgd", "adamw_torch", "Lamb", "Lion", "Adagrad", "RMSprop")
    put(config, "optimizer.type", random.choice(kinds))
    if random.random() < 0.4:
        config["zero_allow_untested_optimizer"] = True
    if random.random() < 0.2:
        put(config, "fp16.loss_scale", 128)


optimizer_parameter = one_of(
    optimizer__params__max_grad_norm=(1.0,),
    optimizer__params__weight_decay=(0.1, "0.1", "auto"),
    optimizer__params__wieght_decay=(0.1,),
    optimizer__params__torch_adam=(True,),
    optimizer__params__bias_correction=(True,),
    optimizer__params__adam_w_mode=(False,),
    optimizer__params__momentum=(0.9,),
    optimizer__params__betas=([0.8, 0.99], "0.8,0.99", 0.9),
)
lax_value = one_of(
    communication_data_type=("fp32", "FP32", "float32"),
    wall_clock_breakdown=(True, "true", None),
    checkpoint__tag_validation=("Warn", "strict"),
    log_level=("Info", "loud"),
    gradient_allreduce_op=("sum", "max"),
    fp16__enabled=(True, False),
    fp16__loss_scale=(-1, 0, 128),
    fp16__min_loss_scale=(0, 1, 1e-10),
    bf16__loss_scale=(0,),
    zero__stage=(4, "2", 2.0),
    zero__offload_optimizer__ratio=(0.5, 1.5),
)
engine_value = one_of(
    gradient_clipping=(0, 1.0, "1.0", "auto"),
    steps_per_print=(0, 10, "10"),
    prescale_gradients=(True, False),
    gradient_predivide_factor=(1.0, 2.0),
    data_types__grad_accum_dtype=("fp32", "bf16", "fp64"),
    zero__stage=("auto",),
    zero__allgather_bucket_size=(1001, 1000, 1000.5),
    zero__reduce_scatter=(False,),
    zero__zero_hpz_partition_size=(2, 3, 4, 16),
    zero__offload_optimizer__device=("cpu", "nvme", "gpu"),
    zero__offload_param__device=("cpu", "nvme"),
    zero__legacy_stage1=(True,),
    fp16__fp16_master_weights_and_grads=(False, True),
)
fixed_value = one_of(
    train_batch_size=(8, 16, 32),
    train_micro_batch_size_per_gpu=(2, 8),
    gradient_accumulation_steps=(1, 2),
    gradient_clipping=(1.0, 0.3),
    bf16__enabled=(True, False),
    fp16__enabled=(True, False),
    zero__stage=("auto",),
    zero__stage3_prefetch_bucket_size=("auto", 57.6),
    zero__stage3_max_live_parameters=("auto", 1e9),
    zero__offload_param__device=("auto",),
    zero__offload_optimizer=(None, {"device": "cpu"}),
    zero__cpu_offload=(True, False),
    steps_per_print=(0, "auto"),
)


def fixed_parameter(random, config, world):
    if "scheduler" in config:
        one_of(
            scheduler__params__warmup_num_steps=(1, 4),
            scheduler__params__warmup_max_lr=(2e-5, 5e-5),
            scheduler__params__total_num_steps=(1, 100),
        )(random, config, world)
    elif "optimizer" in config:
        one_of(
            optimizer__params__lr=(2e-5, 5e-5),
            optimizer__params__betas=("auto", [0.9, 0.999], [0.9, 0.95]),
            optimizer__params__eps=("auto", 1e-8, 1e-6),
            optimizer__params__weight_decay=(0, 0.1),
        )(random, config, world)


PARSED = (*[strict_value] * 6, misspelt_key, removed_key, scalar_block, both_spellings, lax_value)
ENGINE = (
    *(batch_size, engine_value) * 3,
    *(elasticity, scheduler, optimizer, optimizer_parameter, lax_value, dropped_key),
    sequence_parallel,
)
FILLED = (fixed_value, fixed_value, fixed_value, fixed_parameter, fixed_parameter, dropped_key)
