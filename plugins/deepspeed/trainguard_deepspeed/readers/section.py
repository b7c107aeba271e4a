"""Builds the section "deepspeed": the effective config with typed values, for other plugins."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

from trainguard.api import Launch, NotKnown, Release, Setting, Settings, Unknown
from trainguard_deepspeed.coercion import CONVERTERS
from trainguard_deepspeed.config import ACCUMULATION, BATCH, BATCH_KEYS, CONFIG, MICRO, STAGE, Block
from trainguard_deepspeed.releases import RELEASES, canonical_key, oldest_and_newest
from trainguard_deepspeed.sections import DEEPSPEED, DeepSpeedSettings
from trainguard_deepspeed.usage import USAGE

_BLOCKS_WITH_DEFAULTS = ("zero_optimization.", "fp16.", "bf16.", "gradient_clipping")


def publish(launch: Launch) -> None:
    """Add the section and the summary. From now on, the rules apply to the config."""
    config, release = launch[CONFIG], RELEASES.of(launch)
    oldest, newest = oldest_and_newest(release)
    section = DeepSpeedSettings(
        {} if release.untested else _defaults(oldest, newest), config.origin
    )
    for path, setting in config.entries.items():
        if isinstance(setting.raw, Block):
            continue
        path = canonical_key(newest, path)
        if unknown := setting.unknown:
            for inner in [key for key in section if key.startswith(path + ".")]:
                section[inner] = section[inner].holding(unknown)
        if setting.raw != "auto" or path not in section:
            convert = CONVERTERS.get(newest.entries.get(path, {}).get("type", ""))
            typed = convert(setting.raw) if convert and setting.known else None
            section[path] = setting if typed is None else setting.holding(typed)
    with contextlib.suppress(NotKnown):
        section[STAGE] = config.stage_setting.holding(config.stage)
        launch.summary.append(f"ZeRO-{config.stage}" if config.stage else "DeepSpeed")
        for what in ("optimizer", "param"):
            legacy = config.offload(what)
            if legacy and legacy.raw != "nvme":
                section[f"zero_optimization.offload_{what}.device"] = legacy.holding("cpu")
    _complete_batch(launch, section)
    if section[BATCH].known and isinstance(section[BATCH].raw, int):
        launch.summary.append(f"global batch {section[BATCH].raw}")
    launch[DEEPSPEED] = section


@functools.cache
def _defaults(oldest: Release, newest: Release) -> dict[str, Setting[Any]]:
    return {
        path: Setting(path, facts["default"], given=False)
        for path, facts in newest.entries.items()
        if path.startswith(_BLOCKS_WITH_DEFAULTS)
        and "default" in facts
        and oldest.entries.get(path, facts).get("default") == facts["default"]
    }


def _complete_batch(launch: Launch, section: Settings) -> None:
    """Derive the batch sizes that the config leaves out."""
    config, usage = launch[CONFIG], launch[USAGE]
    sizes: dict[str, Any] = {key: section[key].raw for key in BATCH_KEYS if key in section}
    if len(sizes) == 1 and "elasticity" not in config.entries:
        sizes.setdefault(ACCUMULATION, 1)
    replicas = None if usage.may_split else usage.replicas.raw
    usable = len(sizes) == 2 and all(
        isinstance(n, int) and n > 0 for n in [*sizes.values(), replicas]
    )
    if usable and isinstance(replicas, int):
        product = replicas * math.prod(size for key, size in sizes.items() if key != BATCH)
        if BATCH not in sizes:
            sizes[BATCH] = product
        elif sizes[BATCH] % product == 0:
            sizes[ACCUMULATION if MICRO in sizes else MICRO] = sizes[BATCH] // product
    for key in BATCH_KEYS:
        if key not in section:
            raw = sizes.get(key, Unknown(f"{key} cannot be derived"))
            section[key] = Setting(key, raw, config.origin, given=False)
