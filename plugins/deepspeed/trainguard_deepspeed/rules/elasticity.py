"""The `elasticity` block and the size of an elastic job. DeepSpeed 0.19.8 removed both."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

from packaging.version import InvalidVersion, Version

from trainguard.api import (
    Finding,
    Launch,
    Release,
    Repair,
    Setting,
    either,
    error,
    listed,
    rule,
    warning,
)
from trainguard_deepspeed import elastic
from trainguard_deepspeed.coercion import is_number, to_float
from trainguard_deepspeed.config import BATCH_KEYS, CONFIG, Config
from trainguard_deepspeed.elastic import ElasticBlock
from trainguard_deepspeed.phases import ELASTIC_CALL, ONCE_COMPLETE
from trainguard_deepspeed.releases import RELEASES
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_deepspeed.usage import ELASTIC_ARGUMENTS, USAGE

CAP, MICROS = "elasticity.max_train_batch_size", "elasticity.micro_batch_sizes"
_LEAST = {
    "max_train_batch_size": 1,
    "min_gpus": 1,
    "max_gpus": 1,
    "num_gpus_per_node": 1,
    "model_parallel_size": 1,
    "min_time": 0,
}


def _is_on(config: Config, release: Release) -> bool:
    return "elasticity" in release.entries and bool(config.value("elasticity.enabled"))


def _setting(config: Config, release: Release, key: str) -> Setting[Any]:
    path = f"elasticity.{key}"
    return config.setting(path, release.entries[path].get("default"))


def _malformed(config: Config, release: Release) -> Iterator[tuple[Setting[Any], str, str]]:
    """Yield each setting that is invalid on its own, with the cause and the fix."""
    for path in (CAP, MICROS):
        if config.get(path) is None:
            yield config.entries["elasticity"], f"has no {path}", f"Add {path}."
            return
    for key, least in _LEAST.items():
        setting = _setting(config, release, key)
        if not is_number(setting.value) or not least <= setting.value < math.inf:
            yield setting, f"is not a number of at least {least}", "Write a number, without quotes."
    micros = config.entries[MICROS]
    sizes = micros.value if isinstance(micros.value, list) else []
    whole = all(isinstance(each, int) and each > 0 for each in sizes)
    if not whole or all(isinstance(each, bool) for each in sizes):
        yield micros, "is not a list of positive whole numbers", "Write it as in [2, 4, 6]."
    version = _setting(config, release, "version")
    if to_float(version.value) not in (0.1, 0.2):
        yield version, "is not a version of elasticity", "Use 0.1 or 0.2."


def _block(config: Config, release: Release) -> ElasticBlock:
    def value(key: str) -> Any:
        return _setting(config, release, key).value

    return ElasticBlock(
        float(value("version")),
        value("max_train_batch_size"),
        tuple(value("micro_batch_sizes")),
        value("min_gpus"),
        value("max_gpus"),
        value("num_gpus_per_node"),
        value("model_parallel_size"),
        bool(value("prefer_larger_batch")),
    )


def _contradictory(config: Config, release: Release) -> Iterator[tuple[Setting[Any], str, str]]:
    block = _block(config, release)
    parallel, per_node, low, high = (
        _setting(config, release, key)
        for key in ("model_parallel_size", "num_gpus_per_node", "min_gpus", "max_gpus")
    )
    if block.max_gpus < block.min_gpus:
        yield low, f"is above {high}", "Swap them."
    elif block.model_parallel > 1 and block.version != 0.2:
        yield parallel, "needs elasticity.version 0.2", "Use version 0.2."
    elif block.version == 0.2 and block.gpus_per_node % block.model_parallel:
        yield parallel, f"does not divide {per_node}", "Set num_gpus_per_node to the node's GPUs."
    elif (least := max(block.micro_batches) * block.replicas_per_node) > block.cap:
        each = f" on each replica of a node ({per_node})" if block.replicas_per_node > 1 else ""
        cause = f"is too small for {config.entries[MICROS]}{each}"
        yield config.entries[CAP], cause, f"Raise it to {least}, or remove the largest micro batch."


def _faults(config: Config, release: Release) -> list[tuple[Setting[Any], str, str]]:
    return list(_malformed(config, release)) or list(_contradictory(config, release))


def _usable_block(config: Config, release: Release) -> ElasticBlock | None:
    if not _is_on(config, release) or _faults(config, release):
        return None
    return _block(config, release)


@rule(
    "deepspeed-elastic-block",
    "error",
    needs=DEEPSPEED,
    per_release=RELEASES,
    phases=(*ONCE_COMPLETE, ELASTIC_CALL),
)
def elastic_block(launch: Launch) -> Iterable[Finding]:
    """The `elasticity` block is invalid, or the config also sets a batch size.

    Many of these faults end in a `TypeError` or `ValueError` that does not name the key.
    Elasticity chooses the three batch sizes itself, so it refuses them in the config unless
    `ignore_non_elastic_batch_info` is set. It also writes them into a config dict, so the same
    dict cannot be used twice.
    """
    config, release = launch[CONFIG], RELEASES.of(launch)
    if not _is_on(config, release):
        return
    for setting, cause, fix in _faults(config, release):
        yield error(f"{setting} {cause}, so DeepSpeed refuses the block.", fix, setting)
    if call := launch.get(ELASTIC_ARGUMENTS):
        target = call["target_deepspeed_version"]
        try:
            Version(target.value)
        except (InvalidVersion, TypeError):
            message = f"{target} is not a version, so compute_elastic_config fails."
            yield error(message, "Pass deepspeed.__version__.", config.origin)
    elif not config.value("elasticity.ignore_non_elastic_batch_info"):
        yield from _batch_keys(launch)


def _batch_keys(launch: Launch) -> Iterator[Finding]:
    config, usage = launch[CONFIG], launch[USAGE]
    fix = "set elasticity.ignore_non_elastic_batch_info to true."
    if present := [config.entries[key] for key in BATCH_KEYS if key in config.entries]:
        message = (
            f"elasticity chooses the batch sizes itself, but the config also sets "
            f"{listed(each.name for each in present)}. DeepSpeed raises an ElasticityConfigError."
        )
        certain = any(each.known for each in present) or any(
            each.name in config.written for each in present if usage.consumer
        )
        yield (error if certain else warning)(message, f"Delete them, or {fix}", present[0])
    elif config.stage == 3 and _is_parsed_twice(launch):
        message = (
            f"With {config.stage_setting}, DeepSpeed parses the config twice. The second time, "
            "elasticity finds the batch sizes that it added, and raises an ElasticityConfigError."
        )
        yield usage.engine_fault(message, fix.capitalize(), config.stage_setting)


def _is_parsed_twice(launch: Launch) -> bool:
    """Return whether stage 3 parses the dict again after elasticity has written into it."""
    config, usage, release = launch[CONFIG], launch[USAGE], RELEASES.of(launch)
    is_dict = release.since("0.18.6") or not config.origin.file
    return is_dict and not usage.partitioned and not release.since("0.19.7")


def _refusal(launch: Launch, message: str, fix: str, at: Setting[Any], *, old: str) -> Finding:
    """Return an error that the guard in a worker turns into an ElasticityConfigError."""
    repair = Repair(old, "ElasticityConfigError", {"refuse": f"{message} {fix}"})
    return error(message, fix, at, repair=repair if launch.in_worker else None)


def _size_of_call(launch: Launch, block: ElasticBlock) -> Setting[Any] | None:
    """Return the world size that a call uses, or None if it needs none."""
    call = launch[ELASTIC_ARGUMENTS]
    size = call["world_size"]
    if not isinstance(size.raw, numbers.Real | str | None):
        return None  # another type, such as a tensor, may work as a number
    number = float(size.raw) if isinstance(size.raw, numbers.Real) else math.nan
    if number <= 0 and block.version == 0.1 and not call["return_microbatch"].value:
        return None  # the size is not used, so -1 works as 0 does
    if number != 0:
        return size
    text = launch.env.value("WORLD_SIZE")
    return Setting("WORLD_SIZE", int(text) if text and text.isdecimal() else text)


def _is_size(size: Setting[Any]) -> bool:
    return isinstance(size.value, numbers.Real) and 0 < float(size.value) < math.inf


@rule(
    "deepspeed-elastic-world-size",
    "error",
    needs=(DEEPSPEED, ELASTIC_ARGUMENTS),
    per_release=RELEASES,
    phases=[ELASTIC_CALL],
    repairs=True,
)
def elastic_world_size(launch: Launch) -> Iterable[Finding]:
    """`compute_elastic_config` is called without a usable world size.

    Up to 0.19.5, a version 0.1 block with `return_microbatch=True` and no `world_size` divides by
    zero, even if `WORLD_SIZE` is set. The guard takes the size from `WORLD_SIZE`, as 0.19.6 does.

    If the size is missing, zero, negative or invalid, DeepSpeed divides by zero or answers as if
    it were valid. The guard raises an `ElasticityConfigError` that says what to set.
    """
    config, release = launch[CONFIG], RELEASES.of(launch)
    block = _usable_block(config, release)
    size = block and _size_of_call(launch, block)
    if not block or not size:
        return
    divides_by_zero = (
        block.version == 0.1 and size.name == "WORLD_SIZE" and not release.since("0.19.6")
    )
    if size.name == "WORLD_SIZE" and not str(size.raw).isnumeric() and not divides_by_zero:
        return  # DeepSpeed's own ElasticityConfigError explains this
    if not _is_size(size):
        state = "is not set" if size.raw is None else f"is {size.raw!r}"
        message = f"compute_elastic_config needs a world size above 0, but {size.name} {state}."
        fix = "Pass world_size=N, or set the environment variable WORLD_SIZE."
        old = "ZeroDivisionError" if divides_by_zero or size.raw == 0 else "an unchecked size"
        yield _refusal(launch, message, fix, size, old=old)
    elif divides_by_zero:
        message = (
            "compute_elastic_config(return_microbatch=True) without a world_size raises a "
            f"ZeroDivisionError for elasticity version 0.1 on {release}."
        )
        fix = "Pass world_size, or upgrade to DeepSpeed 0.19.6."
        repair = Repair("world_size=0", f"{size.raw} from WORLD_SIZE", {"world_size": size.raw})
        yield error(message, fix, repair=repair)


def _job_size(launch: Launch, block: ElasticBlock) -> tuple[float, bool] | None:
    """Return the size that elasticity gets, and whether it must be in the list of valid sizes."""
    usage = launch[USAGE]
    if ELASTIC_ARGUMENTS not in launch:
        return None if usage.may_split and usage.consumer else (usage.replicas.value, True)
    size = _size_of_call(launch, block)
    if size is None or not _is_size(size):
        return None
    return size.value, size.name != "WORLD_SIZE" or block.version == 0.1


@rule(
    "deepspeed-elastic-size",
    "error",
    needs=DEEPSPEED,
    per_release=RELEASES,
    phases=(*ONCE_COMPLETE, ELASTIC_CALL),
    repairs=True,
)
def elastic_size(launch: Launch) -> Iterable[Finding]:
    """The job's size does not fit the elastic batch, or the batch is outside the block's limits.

    Version 0.1 refuses a size that is not in its list of valid sizes. Version 0.2, the default,
    silently uses another global batch, even if the size is outside `min_gpus` to `max_gpus`. If
    one micro batch on every rank already exceeds `max_train_batch_size`, it uses a batch of 0. The
    guard turns that into an `ElasticityConfigError`. Up to 0.19.5, the batch may also exceed
    `max_train_batch_size`.
    """
    config, release = launch[CONFIG], RELEASES.of(launch)
    block = _usable_block(config, release)
    if block is None:
        return
    plan = elastic.planned(block, keeps_to_cap=release.since("0.19.6"))
    cap, at = config.entries[CAP], config.entries["elasticity"]
    limits = ", ".join(str(_setting(config, release, key)) for key in ("min_gpus", "max_gpus"))
    if plan.batch > block.cap:
        message = f"elasticity picks a global batch of {plan.batch}, which is above {cap}."
        fix = f"Choose {MICROS} with a smaller common multiple, or upgrade to DeepSpeed 0.19.6."
        yield warning(message, fix, cap)
    # Version 0.2 makes a new plan, unless its search for a smaller batch found no size at all.
    if not plan.sizes and (block.version == 0.1 or not block.prefer_larger):
        message = f"No number of GPUs within {limits} fits a batch of up to {cap}."
        finding = warning if ELASTIC_ARGUMENTS in launch and block.version == 0.1 else error
        yield finding(message, "Lower min_gpus, or raise max_train_batch_size.", at)
        return
    sized = _job_size(launch, block)
    if sized is None:
        return
    size, checked = sized
    actual = elastic.for_size(block, plan, size)
    near = [n for n in plan.sizes if n < size][-1:] + [n for n in plan.sizes if n > size][:1]
    resize = f"Run on {either(near)} ranks" if near else "Lower min_gpus"
    if actual.batch == 0:
        message = (
            f"elasticity gives a global batch of 0 on {size:g} ranks, because a micro batch of "
            f"{config.entries[MICROS]} on each of them exceeds {cap}."
        )
        yield _refusal(
            launch, message, f"{resize}, or raise max_train_batch_size.", cap, old="a batch of 0"
        )
    elif checked and size not in actual.sizes:
        message = (
            f"A world size of {size:g} is not valid for elasticity's batch of {plan.batch} "
            f"({cap}, {limits}), so DeepSpeed raises ElasticityIncompatibleWorldSize."
        )
        if block.model_parallel > 1:
            message += " With model_parallel_size, it counts GPUs first and replicas afterwards."
        yield error(message, f"{resize}, or change {MICROS}.", at)
    elif actual is not plan or size > block.max_gpus:
        changed = f" with a global batch of {actual.batch} instead of {plan.batch}"
        message = (
            f"A world size of {size:g} is not valid for elasticity ({limits}), but version 0.2 "
            f"silently runs it{changed if actual.batch != plan.batch else ''}."
        )
        yield warning(message, f"{resize}, or widen min_gpus and max_gpus.", at)
    if not checked and actual.batch:
        yield from _micro_batch_of_call(launch, block, actual.batch, size)


def _micro_batch_of_call(
    launch: Launch, block: ElasticBlock, batch: int, gpus: float
) -> Iterator[Finding]:
    """Version 0.2 picks the micro batch differently if the size comes from WORLD_SIZE."""
    config = launch[CONFIG]
    if not launch[ELASTIC_ARGUMENTS]["return_microbatch"].value:
        return
    fitting = elastic.fitting_micro_batches(block, batch, gpus)
    returned = (max(fitting) if block.prefer_larger else fitting[0]) if fitting else None
    replicas = max(gpus // block.model_parallel, 1)
    trained = max(elastic.fitting_micro_batches(block, batch, replicas), default=None)
    if (
        returned is None
        or batch % (returned * replicas)
        or (gpus == replicas and returned != trained)
    ):
        message = (
            f"With the size from WORLD_SIZE, compute_elastic_config returns the micro batch "
            f"{returned}, but a batch of {batch} on {replicas:g} replicas trains with {trained}."
        )
        yield warning(message, f"Use the micro batch {trained}.", config.origin)
