"""Keys that a release refuses or ignores."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any

from trainguard.api import (
    Finding,
    Launch,
    Release,
    Setting,
    error,
    nearest_name,
    note,
    rule,
    source_of,
    warning,
)
from trainguard_deepspeed.config import CONFIG, Config
from trainguard_deepspeed.phases import ELASTIC_CALL, ONCE_COMPLETE, ONCE_LOADED
from trainguard_deepspeed.releases import (
    RELEASES,
    canonical_key,
    is_strict,
    key_facts,
    keys_of_all_releases,
)
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_deepspeed.usage import USAGE

_REPLACEMENTS = {
    "elasticity": (
        "Delete the block and set train_micro_batch_size_per_gpu and train_batch_size. "
        "torchrun can restart a job at another size. Or stay on deepspeed<0.19.8."
    ),
    "amp": "Delete the block, and use fp16, bf16 or torch_autocast.",
    "curriculum_learning": "Move it to data_efficiency.data_sampling.curriculum_learning.",
    "zero_optimization.mics_shard_size": "Delete it. zero_hpz_partition_size is similar.",
}
# Names from other tools that people write instead of a DeepSpeed key.
_MISTAKEN_FOR = {
    "max_grad_norm": "gradient_clipping",
    "clip_grad": "gradient_clipping",
    "zero_stage": "zero_optimization.stage",
    "grad_clip": "gradient_clipping",
    "zero_optimizer": "zero_optimization",
    "zero": "zero_optimization",
    "lr_scheduler": "scheduler",
    "per_device_train_batch_size": "train_micro_batch_size_per_gpu",
    "train_micro_batch_size": "train_micro_batch_size_per_gpu",
    "micro_batch_size": "train_micro_batch_size_per_gpu",
    "float16": "fp16",
    "optimizer.parameters": "optimizer.params",
    "scheduler.parameters": "scheduler.params",
    "optimizer.lr": "optimizer.params.lr",
    "optimizer.betas": "optimizer.params.betas",
    "optimizer.weight_decay": "optimizer.params.weight_decay",
}
# Blocks that accept any key, and whose real keys are all in the table.
_LISTED = ("optimizer", "scheduler", "elasticity", "fp16", "bf16", "activation_checkpointing")
_OFFLOAD_BLOCKS = ("zero_optimization.offload_optimizer", "zero_optimization.offload_param")
_MISPLACEABLE = ("zero_optimization.", "fp16.", "activation_checkpointing.")


@rule("deepspeed-removed-key", "error", needs=DEEPSPEED, per_release=RELEASES, phases=ONCE_LOADED)
def removed_key(launch: Launch) -> Iterable[Finding]:
    """The config has a key of a feature that this DeepSpeed release has removed.

    DeepSpeed raises a `DeepSpeedConfigError` if the key is present, even as `false` or
    `{"enabled": false}`. 0.19.7 removed `nebula`, compression, quantized training, sparse attention
    and MiCS. 0.19.8 removed `elasticity`, `amp`, `sparse_gradients` and others. Delete the key.
    """
    config, release = launch[CONFIG], RELEASES.of(launch)
    for path, setting in config.entries.items():
        if f"removed:{path}" in release.entries and setting.known:
            since = RELEASES.exactly(RELEASES.versions[0]).added_in(f"removed:{path}")
            yield error(
                f"{path} was removed in DeepSpeed {since}. {release} raises a "
                "DeepSpeedConfigError if the key is present, even when it is switched off.",
                _REPLACEMENTS.get(path, f"Delete {path}, or stay on deepspeed<{since}."),
                setting,
            )


def _unknown_keys(config: Config, release: Release) -> Iterable[tuple[str, str, Setting[Any]]]:
    for path, setting in config.entries.items():
        known = path in release.entries or key_facts(release, path) is not None
        if not known and f"removed:{path}" not in release.entries:
            yield path.rpartition(".")[0], path, setting


@rule("deepspeed-unknown-key", "error", needs=DEEPSPEED, per_release=RELEASES, phases=ONCE_LOADED)
def unknown_key(launch: Launch) -> Iterable[Finding]:
    """A block that refuses unknown keys has a key that this DeepSpeed release does not know.

    These blocks are `zero_optimization` and its offload blocks, the monitors, `compile`,
    `tensor_parallel` and, since 0.17.1, `fp16` and `bf16`. They raise a `ValidationError` for a
    misspelt or misplaced key, for a key of a later release, and for two spellings of one key.
    """
    config, release = launch[CONFIG], RELEASES.of(launch)
    for block, path, setting in _unknown_keys(config, release):
        if not is_strict(release, block) or setting.raw == "auto":
            continue
        if not setting.known and not isinstance(setting.raw, str):
            continue  # it may be an "auto" that is dropped, or the program may remove it
        cause, fix = "is not a key of DeepSpeed", f"Delete {setting.name}."
        if added := release.added_in(path):
            cause, fix = f"was added in DeepSpeed {added}", f"Delete it, or upgrade to {added}."
        elif removed := release.removed_in(path):
            cause = f"was removed in DeepSpeed {removed}"
        elif meant := _meant(path, 0.7):
            fix = f"Did you mean {meant}?"
        message = f"{setting.name} {cause}, so the block {block} raises a ValidationError."
        yield error(message, fix, setting)
    for path, setting in config.entries.items():
        other = config.entries.get(canonical_key(release, path), setting)
        both = other is not setting and "alias_of" in release.entries.get(path, {})
        if both and all(each.known and each.raw != "auto" for each in (setting, other)):
            message = (
                f"{path} and {other.name} are two names for one setting. "
                "With both present, DeepSpeed raises a ValidationError."
            )
            yield error(message, f"Delete {path}.", setting)


@rule(
    "deepspeed-ignored-key",
    "warning",
    needs=DEEPSPEED,
    per_release=RELEASES,
    phases=(*ONCE_COMPLETE, ELASTIC_CALL),
)
def ignored_key(launch: Launch) -> Iterable[Finding]:
    """DeepSpeed silently ignores a misspelt, misplaced or renamed key.

    The top level and most small blocks accept any key. This is a warning if the key is close to a
    real one or belongs in another block. Otherwise it is a note, because the program may read it.
    """
    config, release = launch[CONFIG], RELEASES.of(launch)
    for block, path, setting in _unknown_keys(config, release):
        if block and (block not in _LISTED or is_strict(release, block)):
            continue
        key = path.rpartition(".")[2]
        if key.startswith(("_", "$", "#", "//", "comment")) or not setting.given:
            continue
        meant = _meant(path, 0.85)
        cause, fix = "it has no such key there", "Delete it, if nothing else reads it."
        if added := release.added_in(path):
            cause, fix = f"the key was only added in {added}", f"Upgrade to {added}, or delete it."
        elif setting.name != path and setting.name in release.entries:
            meant = setting.name
            cause, fix = "a dot in a key does not make a block", "Write it as nested blocks."
        elif meant and (meant in release.entries or meant.startswith("optimizer.params")):
            fix = f"Did you mean {meant}?"
        else:
            meant = None
        # Nothing is lost if the real key is there too, or if the program reads this one.
        lost = (meant or added) and meant not in config.written
        lost = lost and not _is_read_by_program(launch, key)
        # bf16 does not need the loss scaling of fp16.
        scales_bf16 = block == "bf16" and str(meant).startswith("fp16.")
        idle = setting.raw is False or setting.raw is None or scales_bf16
        message = f"DeepSpeed silently ignores {setting.name}, because {cause}."
        yield (warning if lost and not idle else note)(message, fix, setting)


def _is_read_by_program(launch: Launch, key: str) -> bool:
    """Return whether the program names the key for another purpose than to set it."""
    written = r"\s*:|\]\s*=(?!=)"
    return source_of(launch).mentions(rf"""["']{re.escape(key)}["'](?!{written})""")


@functools.lru_cache(maxsize=256)
def _meant(path: str, cutoff: float) -> str | None:
    """Return the key that was probably meant, in the same block or another."""
    if path in _MISTAKEN_FOR:
        return _MISTAKEN_FOR[path]
    block, _, key = path.rpartition(".")
    others = sorted(each for each in keys_of_all_releases() if each != path)
    elsewhere = [
        each
        for each in others
        if (each.endswith(f".{key}") and each.startswith(_MISPLACEABLE)) or (block and each == key)
    ]
    if elsewhere and key not in ("enabled", "device", "profile", "ratio", "offload"):
        return min(elsewhere, key=len)
    beside = {each.rpartition(".")[2]: each for each in others if each.rpartition(".")[0] == block}
    if not block:
        beside |= {each.partition(".")[2]: each for each in _OFFLOAD_BLOCKS}
    near = nearest_name(key[:100], beside, cutoff)
    return near and beside[near]


@rule(
    "deepspeed-deprecated-key", "error", needs=DEEPSPEED, per_release=RELEASES, phases=ONCE_LOADED
)
def deprecated_key(launch: Launch) -> Iterable[Finding]:
    """A key is deprecated, or it is given together with the key that replaces it.

    On its own, a deprecated key still works, and this is a note. Together with its replacement,
    such as `cpu_offload` with `offload_optimizer`, it makes DeepSpeed fail an assertion.
    """
    config, release = launch[CONFIG], RELEASES.of(launch)
    for path, setting in config.entries.items():
        facts = release.entries.get(path, {})
        if not facts.get("deprecated") or not setting.known or setting.raw == "auto":
            continue
        block, new = path.rpartition(".")[0], facts.get("new_param")
        wanted = canonical_key(release, f"{block}.{new}")
        successors = [
            each for key, each in config.entries.items() if canonical_key(release, key) == wanted
        ]
        if successors and successors[0].known and successors[0].raw != "auto":
            message = (
                f"{path} is deprecated, and its replacement {successors[0].name} is set too. "
                "DeepSpeed refuses the two together."
            )
            yield error(message, f"Delete {path}.", setting)
        else:
            yield note(f"{path} is deprecated.", f"Use {new}." if new else "Delete it.", setting)
    for path, fix in (
        ("bfloat16", "Rename it to bf16."),
        ("zero_optimization", 'Give it a "stage".'),
    ):
        old = config.entries.get(path)
        if old and (path == "bfloat16" or isinstance(old.raw, bool)):
            yield note(f"This form of {path} is deprecated.", fix, old)


@rule("deepspeed-duplicate-key", "error", needs=DEEPSPEED, phases=ONCE_LOADED)
def duplicate_key(launch: Launch) -> Iterable[Finding]:
    """The config file gives one key twice.

    DeepSpeed raises a `ValueError`. The Trainer and Accelerate silently use the last value.
    """
    config, usage = launch[CONFIG], launch[USAGE]
    for setting in config.duplicates:
        start, fix = f"The duplicate key {setting.name}", "Keep one of them."
        if usage.consumer == "deepspeed":
            yield error(f"{start} makes DeepSpeed raise a ValueError.", fix, setting)
        else:
            yield warning(f"{start} silently replaces its first value.", fix, setting)
