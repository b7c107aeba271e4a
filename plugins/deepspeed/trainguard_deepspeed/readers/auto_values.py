"""What the Trainer and Accelerate do to a config before DeepSpeed sees it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from trainguard.api import Launch, NotKnown, Setting, Settings, Unknown, derive
from trainguard_accelerate.sections import ACCELERATE
from trainguard_deepspeed.coercion import to_float, to_int
from trainguard_deepspeed.config import (
    ACCUMULATION,
    BATCH,
    CONFIG,
    FILLED_LATER,
    GATHER,
    MICRO,
    STAGE,
    Block,
    Config,
    ConfigValue,
)
from trainguard_deepspeed.usage import USAGE, Mismatch

_OFFLOAD = "zero_optimization.offload_"


def _truth(value: Any) -> bool:
    return str(value).lower() == "true"


def _lower(value: Any) -> str:
    return str(value).lower()


# Accelerate's options: the key that each fills, how it is converted, and its default.
ACCELERATE_OPTIONS: Mapping[str, tuple[str, Callable[[Any], Any], Any]] = {
    "gradient_accumulation_steps": (ACCUMULATION, to_int, "auto"),
    "gradient_clipping": ("gradient_clipping", to_float, "auto"),
    "zero_stage": (STAGE, to_int, 2),
    "offload_optimizer_device": (f"{_OFFLOAD}optimizer.device", _lower, "none"),
    "offload_param_device": (f"{_OFFLOAD}param.device", _lower, "none"),
    "offload_optimizer_nvme_path": (f"{_OFFLOAD}optimizer.nvme_path", str, "none"),
    "offload_param_nvme_path": (f"{_OFFLOAD}param.nvme_path", str, "none"),
    "zero3_save_16bit_model": (GATHER, _truth, False),
}
# The Trainer's arguments that go into the config as they are.
TRAINER_FIELDS = {
    MICRO: "per_device_train_batch_size",
    ACCUMULATION: "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
}
TRAINER_ARGUMENTS = {
    *TRAINER_FIELDS.values(),
    *("adam_beta1", "adam_beta2", "max_steps", "warmup_steps", "warmup_ratio"),
    *("fp16", "fp16_full_eval", "bf16", "bf16_full_eval", "lr_scheduler_type", "optim"),
    *("do_train", "do_eval", "do_predict"),
}
# The keys that are filled from the model, the data loader or the optimizer while the job runs.
_FROM_THE_PROGRAM = (
    *TRAINER_FIELDS,
    BATCH,
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_prefetch_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
    "scheduler.params.warmup_min_lr",
    "scheduler.params.warmup_num_steps",
    "scheduler.params.total_num_steps",
)
_ONLY_THE_TRAINER = ("optimizer.params.betas", "optimizer.params.eps")


def accelerate_option(launch: Launch, name: str) -> Setting[Any] | None:
    """Return an option as the workers get it: from `accelerate launch`, or from a variable."""
    if ACCELERATE in launch and (option := launch[ACCELERATE].setting(name)).raw is not None:
        return option
    general = name in ("mixed_precision", "gradient_accumulation_steps", "gradient_clipping")
    variable = f"ACCELERATE_{'' if general else 'DEEPSPEED_'}{name.upper()}"
    return launch.env.entries.get(variable)


def _fill(config: Config, path: str, raw: Any, source: Setting[Any] | None = None) -> None:
    if not config.is_auto(path):
        return
    if source and source.given:
        config.entries[path] = ConfigValue(path, raw, source.origin, source=source)
    else:
        config.entries[path] = ConfigValue(path, raw, config.entries[path].origin, given=False)


def _add(config: Config, path: str, raw: Any) -> None:
    config.entries.setdefault(path, ConfigValue(path, raw, config.origin, given=False))


def leave_to_the_job(config: Config, paths: tuple[str, ...] | None = None) -> None:
    """Assume that the running job fills in these "auto" values, or by default all of them."""
    for path in paths or tuple(config.entries):
        _fill(config, path, FILLED_LATER)


def generated_config() -> dict[str, Any]:
    """Return the config that Accelerate makes if it is given no file."""
    offload = {"device": "auto", "nvme_path": "auto"}
    zero = {"offload_optimizer": offload, "offload_param": offload, GATHER.split(".")[1]: "auto"}
    keys = dict.fromkeys((BATCH, MICRO, ACCUMULATION, "gradient_clipping"), "auto")
    return {**keys, "zero_optimization": {"stage": "auto", **zero}}


def fill_from_accelerate(launch: Launch, precision: Setting[Any] | None) -> None:
    """Do what DeepSpeedPlugin does. The Trainer uses that class too."""
    config = launch[CONFIG]
    launch[USAGE].mixed_precision = precision
    _add(config, ACCUMULATION, 1)
    config.entries.pop("steps_per_print", None)  # Accelerate overwrites it
    for name, (path, convert, default) in ACCELERATE_OPTIONS.items():
        option = accelerate_option(launch, name)
        raw = option.convert(convert).raw if option else None
        _fill(config, path, default if raw is None else raw, None if raw is None else option)
    mode = (precision or Setting("mixed_precision", "no")).convert(_lower)
    for name, modes in (("fp16", ("fp16",)), ("bf16", ("bf16", "fp8"))):
        if name not in config.entries:
            _add(config, name, Block(["enabled"]))
            _add(config, f"{name}.enabled", "auto")
        _fill(config, f"{name}.enabled", mode.unknown or mode.raw in modes, precision)


def fill_from_the_program(config: Config, *, may_be_trainer: bool) -> None:
    """Mark the keys that `Accelerator.prepare` fills in."""
    skipped = [] if may_be_trainer else [*_ONLY_THE_TRAINER]
    if not may_be_trainer and MICRO not in config.entries:
        skipped.append(BATCH)  # Accelerate computes it from the micro batch
    paths = (*_FROM_THE_PROGRAM, *_ONLY_THE_TRAINER)
    leave_to_the_job(config, tuple(path for path in paths if path not in skipped))


def trainer_precision(launch: Launch, trainer: Settings) -> Setting[Any] | None:
    flags = {name: trainer.setting(name, False) for name in ("fp16", "bf16")}
    asked = [flag.holding(name) for name, flag in flags.items() if flag.is_known_true()]
    unknown = [flag for flag in flags.values() if not flag.known]
    return next(iter(asked + unknown), None) or accelerate_option(launch, "mixed_precision")


def fill_from_trainer(launch: Launch, trainer: Settings) -> None:
    """Fill each "auto" from the Trainer's arguments, and record the fixed values that differ."""
    config = launch[CONFIG]

    def match(path: str, compute: Callable[..., Any], *fields: str) -> None:
        present = config.entries.get(path)
        if present is None or present.raw is None:
            return
        flags = tuple(trainer.setting(field, None, f"--{field}") for field in fields)
        expected = derive(path, lambda: compute(*(flag.value for flag in flags)))
        if present.raw == "auto":
            _fill(config, path, expected.raw, next((f for f in flags if f.given), None))
        elif not (present.known and expected.known):
            unknown = present.unknown or expected.unknown
            if unknown and unknown is not FILLED_LATER:
                launch.unread.append(unknown)
        elif expected.raw is not None and present.raw != expected.raw:
            launch[USAGE].mismatches.append(Mismatch(present, expected.raw, flags))

    world = launch.topology.world_size
    for path, field in TRAINER_FIELDS.items():
        match(path, lambda value: value, field)
    sizes = TRAINER_FIELDS[MICRO], TRAINER_FIELDS[ACCUMULATION]
    match(BATCH, lambda micro, steps: _batch(micro, steps, world), *sizes)
    match("optimizer.params.betas", lambda *betas: list(betas), "adam_beta1", "adam_beta2")
    for name in ("fp16", "bf16"):
        fields = [name] if trainer.setting(name).is_known_true() else [name, f"{name}_full_eval"]
        match(f"{name}.enabled", lambda *flags: any(flags), *fields)
    match("scheduler.params.total_num_steps", _total_steps, "max_steps")
    warmup = "warmup_steps", "warmup_ratio", "max_steps"
    match("scheduler.params.warmup_num_steps", lambda *a: _warmup(launch, *a), *warmup)


def _batch(micro: Any, steps: Any, world: Setting[int]) -> int:
    if not (isinstance(micro, int) and isinstance(steps, int)):
        raise NotKnown(Unknown("the Trainer's batch size is not known"))
    return micro * steps * world.value


def _total_steps(max_steps: Any) -> int:
    if not isinstance(max_steps, int) or max_steps <= 0:
        raise NotKnown(FILLED_LATER)  # it follows from the length of the data set
    return max_steps


def _warmup(launch: Launch, steps: Any, ratio: Any, max_steps: Any) -> int:
    steps, ratio = to_float(steps) or 0, to_float(ratio) or 0
    if steps >= 1:
        return int(steps)
    if share := steps or ratio:
        return math.ceil(_total_steps(max_steps) * float(share))
    if launch.versions.match("transformers", "<5"):
        return 0
    if launch.versions.match("transformers", ">=5.27"):
        return 1
    raise NotKnown(FILLED_LATER)
