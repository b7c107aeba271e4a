"""Random launches, each a valid one with up to two changes that may break it."""

import json
from typing import NamedTuple

from tests.deepspeed.oracle import mutations
from tests.deepspeed.oracle.mutations import put

KINDS = {"config": 25, "launcher": 25, "engine": 32, "trainer": 10, "accelerate": 8}
HOSTS = ("node-a", "node-b", "node-c")


class Launch(NamedTuple):
    """No `words` means that the config is judged alone."""

    words: list
    files: dict
    env: dict
    gpus: int = 8


def generate(random):
    (kind,) = random.choices(list(KINDS), list(KINDS.values()))
    return globals()[f"{kind}_launch"](random)


def _mutate(random, config, choices, world):
    for _ in range(random.choice((0, 1, 1, 1, 2))):
        random.choice(choices)(random, config, world)


def _saved(random, config):
    text = json.dumps(config, indent=2)
    variants = (
        text.replace("{\n", "{\n  // tuned\n", 1),
        text[:-2] + ",\n}",
        "\ufeff" + text,
        text.replace("\n", "\r\n"),
        text.replace("true", "True", 1),
        text.replace(",\n", "\n", 1),
        text[:-2] + ',\n"wall_clock_breakdown": false, "wall_clock_breakdown": false}',
        text[:-1],
    )
    return random.choice(variants) if random.random() < 0.08 else text


def config_launch(random):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": random.randrange(4)},
    }
    _mutate(random, config, mutations.PARSED, 1)
    return Launch([], {"ds.json": json.dumps(config, indent=2)}, {})


def _native_config(random, world):
    micro, steps = random.choice((1, 2, 4)), random.choice((1, 2, 4))
    return {
        "train_batch_size": micro * steps * world,
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": steps,
        "optimizer": {"type": "AdamW", "params": {"lr": 2e-5}},
        "bf16": {"enabled": random.random() < 0.5},
        "zero_optimization": {"stage": random.randrange(4), "reduce_bucket_size": 1000},
    }


def engine_launch(random):
    world = random.choice((1, 2, 3, 4, 6, 7, 8))
    config = _native_config(random, world)
    _mutate(random, config, mutations.ENGINE, world)
    path = "ds.json" if random.random() < 0.98 else "configs/ds.json"
    words = ["deepspeed", "--num_gpus", str(world), "train.py", "--deepspeed_config", path]
    return Launch(words, {"ds.json": _saved(random, config)}, {})


def _slots(random):
    chosen = sorted(random.sample(range(random.choice((4, 8, 8, 9))), random.randint(1, 4)))
    return random.choice([",".join(map(str, chosen))] * 12 + ["0-3", "GPU-1f3a", "0,"])


def _filter(random, hosts):
    hosts = random.sample(hosts, random.randint(1, len(hosts))) + ["node-z"] * (
        random.random() < 0.06
    )
    return "@".join(host + f":{_slots(random)}" * (random.random() < 0.65) for host in hosts)


def launcher_launch(random):
    def sometimes(share, *words):
        return list(map(str, words)) if random.random() < share else []

    hosts, files, words = ["localhost"], {}, ["deepspeed"]
    if random.random() < 0.6:
        hosts = list(HOSTS[: random.randint(1, 3)])
        lines = [f"{host} slots={random.choice((8, 8, 8, 4))}" for host in hosts]
        odd = (
            "",
            "# spare",
            "node-d",
            "node-d slots=8 # new",
            "node-d:8",
            lines[0],
            "node-d\tslots=8",
            "node-d SLOTS=8",
            "node-d slots=8\r",
            "# r\N{LATIN SMALL LETTER E WITH ACUTE}serve",
        )
        files["hostfile"] = "\n".join(lines + sometimes(0.3, random.choice(odd))) + "\n"
        words += [
            random.choice(("--hostfile", "-H")),
            random.choice(["hostfile"] * 15 + ["hostfiles"]),
        ]
        words += sometimes(
            0.2, "--launcher", random.choice(("PDSH", "openmpi", "mpich", "slurm", "ssh"))
        )
        words += sometimes(0.1, "--no_ssh", *sometimes(0.8, "--node_rank", random.randrange(3)))
        if random.random() < 0.2:
            files[".deepspeed_env"] = random.choice(("A=1\n", "A=1\n\n", "# x\nA=1\n", "A=b=c"))
    words += sometimes(0.3, random.choice(("--include", "-i")), _filter(random, hosts))
    words += sometimes(0.15, "--exclude", _filter(random, hosts))
    words += sometimes(
        0.25, random.choice(("--num_gpus", "--num_gpu")), random.choice((0, 2, 8, 9))
    )
    words += sometimes(0.2, "--num_nodes", random.randint(1, 3))
    odd = (
        "--num-gpus=2",
        "--master_port=x",
        "--no_local_rank",
        "--quiet",
        "--num=2",
        "--force_multi",
    )
    words += sometimes(0.1, random.choice(odd))
    env = {"CUDA_VISIBLE_DEVICES": _slots(random)} if random.random() < 0.25 else {}
    return Launch([*words, "train.py"], files, env)


def _auto_config(random):
    config = dict.fromkeys((*mutations.BATCH_KEYS, "gradient_clipping"), "auto")
    config["zero_optimization"] = {"stage": random.randrange(4), "reduce_bucket_size": "auto"}
    for name in random.sample(("fp16", "bf16"), random.randrange(3)):
        put(config, f"{name}.enabled", "auto")
    if random.random() < 0.4:
        config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}}
        if random.random() < 0.6:
            keys = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
            config["scheduler"] = {"type": "WarmupDecayLR", "params": dict.fromkeys(keys, "auto")}
    return config


def _trainer_flags(random):
    options = {
        "--per_device_train_batch_size": (2, 8),
        "--gradient_accumulation_steps": (1, 2),
        "--learning_rate": (2e-5, 5e-5),
        "--max_grad_norm": (0.3, 1),
        "--weight_decay": (0, 0.1),
        "--warmup_steps": (0, 1, 4),
        "--bf16": (True, False),
    }
    words = ["--output_dir", "out", "--max_steps", "1", "--save_strategy", "no"]
    for flag in random.sample(list(options), random.randint(0, 5)):
        words += [flag, str(random.choice(options[flag]))]
    return words


def trainer_launch(random):
    world, config = random.choice((1, 2, 4)), _auto_config(random)
    _mutate(random, config, mutations.FILLED, world)
    words = ["deepspeed", "--num_gpus", str(world), "train.py", "--deepspeed", "ds.json"]
    return Launch(words + _trainer_flags(random), {"ds.json": _saved(random, config)}, {})


def accelerate_launch(random):
    world, config = random.choice((2, 4)), _auto_config(random)
    _mutate(random, config, mutations.FILLED, world)
    options = {
        "zero_stage": (1, 2, 3),
        "gradient_accumulation_steps": (1, 2),
        "gradient_clipping": (0.3, 1.0),
        "offload_param_device": ("none", "cpu"),
    }
    has_file = random.random() < 0.7
    block = {"deepspeed_config_file": "ds.json"} if has_file else {"zero3_init_flag": False}
    flags = []
    for name, values in options.items():
        if random.random() < (0.04 if has_file else 0.5):
            block[name] = random.choice(values)
        if random.random() < 0.15:
            flags += [f"--{name}", str(random.choice(values))]
    yaml = (
        f"compute_environment: LOCAL_MACHINE\ndistributed_type: DEEPSPEED\nnum_processes: {world}\n"
    )
    yaml += f"num_machines: 1\ndeepspeed_config: {json.dumps(block)}\n"
    if random.random() < 0.2:
        yaml += f"mixed_precision: '{random.choice(('no', 'bf16'))}'\n"
    if random.random() < 0.4:
        flags += ["--mixed_precision", random.choice(("no", "bf16", "fp16"))]
    program = _trainer_flags(random) if random.random() < 0.4 else []
    words = ["accelerate", "launch", "--config_file", "a.yaml", *flags, "train.py", *program]
    return Launch(words, {"ds.json": _saved(random, config), "a.yaml": yaml}, {})
