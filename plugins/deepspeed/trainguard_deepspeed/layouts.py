"""The ZeRO stages and offloads of a DeepSpeed config, for `trainguard plan`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainguard.api import Edit, Launch
from trainguard.cost import Sharding, Workload
from trainguard.planning import Choice, SearchSpace
from trainguard_accelerate.sections import ACCELERATE, launcher_edits
from trainguard_deepspeed.config import ACCUMULATION, CONFIG, GATHER, MICRO, STAGE, ZERO
from trainguard_deepspeed.readers.auto_values import ACCELERATE_OPTIONS
from trainguard_deepspeed.sections import DEEPSPEED, EmbeddedConfig
from trainguard_deepspeed.usage import USAGE
from trainguard_transformers.sections import TRAINER

_OPTIMIZER_DEVICE, _WEIGHTS_DEVICE = (f"{ZERO}offload_{x}.device" for x in ("optimizer", "param"))
_OPTION_OF = {path: option for option, (path, _, _) in ACCELERATE_OPTIONS.items()}


def search_space(launch: Launch, workload: Workload) -> SearchSpace:
    config, usage = launch[CONFIG], launch[USAGE]

    def batch_edits(wanted: Workload) -> Iterator[Edit]:
        if wanted.micro_batch == workload.micro_batch:
            return
        for path, value in ((MICRO, wanted.micro_batch), (ACCUMULATION, wanted.accumulation)):
            is_fixed = path in config.written and config.written[path].raw != "auto"
            if is_fixed:
                yield _key_edit(launch, path, value)

    sharding = workload.sharding or Sharding()
    # A program with its own data loader may not take the micro-batch from the config.
    return SearchSpace(
        _splits(launch, sharding, offload=False),
        _splits(launch, sharding, offload=True),
        batch_edits=batch_edits,
        keeps_micro_batch=usage.may_resize or usage.consumer != "trainer",
    )


def _key_edit(launch: Launch, path: str, value: Any) -> Edit:
    named = launch[TRAINER].deepspeed.raw if TRAINER in launch else None
    block = named.path if isinstance(named, EmbeddedConfig) else ()
    return Edit("key", ".".join([*map(str, block), path]), value, launch[CONFIG].origin)


def _splits(launch: Launch, present: Sharding, *, offload: bool) -> Iterator[Choice]:
    usage = launch[USAGE]
    if usage.may_split or usage.consumer is None:  # pipelines and experts restrict the stages
        return
    # Under stage 3, a program must gather the weights whenever it reads or saves them.
    stages = (1, 2, 3) if usage.consumer == "trainer" or present.stage == 3 else (1, 2)
    wanted = [Sharding(stage, offload_optimizer=offload) for stage in stages[offload:]]
    if offload and 3 in stages:
        wanted.append(Sharding(3, offload_optimizer=True, offload_weights=True))
    for sharding in wanted:
        if edits := _sharding_edits(launch, present, sharding):
            yield Choice(edits)


def _sharding_edits(launch: Launch, present: Sharding, wanted: Sharding) -> list[Edit]:
    values: dict[str, Any] = {}
    if wanted.stage != present.stage:
        values[STAGE] = wanted.stage
    if wanted.offload_optimizer != present.offload_optimizer:
        values[_OPTIMIZER_DEVICE] = "cpu" if wanted.offload_optimizer else "none"
    if wanted.offload_weights != present.offload_weights:
        values[_WEIGHTS_DEVICE] = "cpu" if wanted.offload_weights else "none"
    # Without this, stage 3 saves no model that can be loaded as it is.
    if wanted.stage == 3 > present.stage and not launch[DEEPSPEED].setting(GATHER).is_known_true():
        values[GATHER] = True
    if launch[CONFIG].written or ACCELERATE not in launch:
        return [_key_edit(launch, path, value) for path, value in values.items()]
    options = {_OPTION_OF[path]: value for path, value in values.items()}
    if (wanted.stage == 3) != (present.stage == 3):
        options["zero3_init_flag"] = wanted.stage == 3
    return launcher_edits(launch, "deepspeed_config", options)
