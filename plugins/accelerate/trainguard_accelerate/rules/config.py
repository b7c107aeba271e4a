"""The keys and values of Accelerate's config file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainguard.api import (
    Finding,
    Launch,
    Release,
    Setting,
    error,
    nearest_name,
    note,
    one_of,
    rule,
    warning,
)
from trainguard_accelerate.messages import refusal
from trainguard_accelerate.readers.launcher import INVOCATION
from trainguard_accelerate.readers.merge import nested_dest
from trainguard_accelerate.releases import RELEASES, launcher_flags
from trainguard_accelerate.sections import ACCELERATE, ACCELERATE_YAML

# The launcher still accepts these keys, and converts them when it loads the file.
_LEGACY_KEYS = ("fp16", "dynamo_backend")
# The mode in which each block is read, or None for any mode. Other blocks may hold any key.
_BLOCKS = {
    "fsdp_config": "FSDP",
    "deepspeed_config": "DEEPSPEED",
    "parallelism_config": None,
    "dynamo_config": None,
}
_REPORTED_BY_DEEPSPEED_PLUGIN = (
    "deepspeed_config.train_batch_size",
    "deepspeed_config.train_micro_batch_size_per_gpu",
)
_OFF = {"none", "false", "no", "0", "", "no_prefetch", "[]", "{}"}
_SYNONYMS = {"fsdp_cpu_offload": "fsdp_offload_params"}
# What the plugin does anyway in releases that do not read these keys.
_FIXED_BEHAVIOUR = {"fsdp_limit_all_gathers": "true", "fsdp_reshard_after_forward": "full_shard"}


@rule("accelerate-unknown-key", "error", needs=ACCELERATE_YAML)
def unknown_key(launch: Launch) -> Iterator[Finding]:
    """The config file has a top-level key that this release of Accelerate does not know.

    The launcher raises ValueError when it loads the file. The usual causes are a file that a newer
    or older release wrote, and a key that is no longer indented under its block.
    """
    release = RELEASES.of(launch)
    for key, setting in launch[ACCELERATE_YAML].entries.items():
        if key == setting.name and f"key:{key}" not in release.entries and key not in _LEGACY_KEYS:
            release.require_tested()
            cause = _why_missing(release, f"key:{key}")
            if not release.ever_had(f"key:{key}") and key in launcher_flags(release).names:
                cause = "it does not belong at the top level"
            message = f"The launcher fails on the top-level key {key}, because {cause}."
            yield error(message, _key_fix(release, key), setting)


def _why_missing(release: Release, entry: str) -> str:
    return release.why_missing(entry) if release.ever_had(entry) else "Accelerate has no such key"


def _key_fix(release: Release, key: str) -> str:
    if added := release.added_in(f"key:{key}"):
        return f"Install accelerate>={added}, or remove {key}."
    if key in launcher_flags(release).names:
        blocks = [block for block in _BLOCKS if key.startswith(block.removesuffix("_config"))]
        return f"Indent it under {blocks[0]}." if blocks else f"Pass it as the flag --{key}."
    keys = [entry.removeprefix("key:") for entry in release.entries if entry.startswith("key:")]
    meant = None if release.ever_had(f"key:{key}") else nearest_name(key, keys, 0.75)
    return f"Write {meant}." if meant else f"Remove {key}."


@rule("accelerate-invalid-value", "error", needs=ACCELERATE)
def invalid_value(launch: Launch) -> Iterator[Finding]:
    """The launcher fails on a value in its config file, or because a required key is missing.

    YAML reads `no` without quotes as false, and `gpu_ids: 0` as a number, but the launcher expects
    text. `mixed_precision` must be `'no'`, `fp16`, `bf16` or `fp8`; there is no `fp32`.
    `distributed_type` is required and must be in capitals. `num_processes` must come from the file
    or from a flag.
    """
    for refused, expected in launch[INVOCATION].refused:
        message, fix = expected.refusal(refused)
        yield refusal(launch, f"{message} The launcher fails.", fix, refused)
    rendezvous = launch.topology.rendezvous
    port = rendezvous and rendezvous.port
    if port and isinstance(port.raw, int) and not 0 <= port.raw < 2**16:
        message = f"{port} is not a port number, so the launcher fails."
        yield error(message, "Choose a port below 65536.", port)
    config = launch.get(ACCELERATE_YAML)
    if config is None or config.gap:
        return
    if "distributed_type" not in config:
        message = "The config file has no distributed_type, so the launcher raises ValueError."
        yield error(message, "Add distributed_type: MULTI_GPU, FSDP or DEEPSPEED.", config.origin)
    enums = {"distributed_type": "DistributedType", "compute_environment": "ComputeEnvironment"}
    for key, enum in enums.items():
        setting = config.entries.get(key)
        names = RELEASES.of(launch).entries[f"enum:{enum}"].get("values")
        # The launcher does not check a distributed_type that is not text. It selects no mode.
        checked = setting and (isinstance(setting.raw, str) or key == "compute_environment")
        if setting and checked and names and one_of(names).convert(setting) is None:
            message, fix = one_of(names).refusal(setting)
            yield error(f"{message} The launcher fails.", fix, setting)
    block = config.entries.get("deepspeed_config")
    deepspeed = launch[INVOCATION].mode.raw == "DEEPSPEED"
    if block and deepspeed and not isinstance(block.value, dict | None):
        message = f"{block} is not a block of keys, so the launcher raises AttributeError."
        fix = "To name a file, put the key deepspeed_config_file inside the block."
        yield refusal(launch, message, fix, block)
    processes = launch[ACCELERATE].num_processes
    if processes.raw == -1 and not launch.is_lone_config:
        yield error(
            "Neither the config file nor a flag gives num_processes, so the launcher raises"
            " ValueError.",
            "Set num_processes to the total number of GPUs on all nodes.",
            processes,
        )


@rule("accelerate-ignored-key", "warning", needs=ACCELERATE_YAML)
def ignored_key(launch: Launch) -> Iterator[Finding]:
    """The launcher does not read a key that is inside a block of the config file.

    It silently ignores a key that is misspelt, removed, or newer than its release. The keys of
    `fsdp_config` may leave out their prefix, but those of `parallelism_config` may not. If the key
    asks for what happens anyway, this is only a note.
    """
    release, mode = RELEASES.of(launch), launch[INVOCATION].mode
    for path, setting in launch[ACCELERATE_YAML].entries.items():
        block, _, key = path.partition(".")
        if path == "fsdp_config" and mode.raw == "FSDP" and isinstance(setting.value, str | list):
            message = f"{setting} is ignored, because it is not a block of keys."
            fix = "Indent the settings under it, with one `key: value` on each line."
            yield warning(message, fix, setting)
        if not key or block not in _BLOCKS or f"key:{block}" not in release.entries:
            continue
        dest = nested_dest(launch, block, key)
        read = dest in launcher_flags(release).names or f"nested:{dest}" in release.entries
        if read or path in _REPORTED_BY_DEEPSPEED_PLUGIN:
            continue
        if _BLOCKS[block] in (None, mode.value):
            yield _ignored(launch, block, dest, setting)


def _ignored(launch: Launch, block: str, dest: str, setting: Setting[Any]) -> Finding:
    release, merged = RELEASES.of(launch), launch[ACCELERATE]
    release.require_tested()
    entry = f"nested:{dest}" if release.ever_had(f"nested:{dest}") else f"--{dest}"
    asked, cause, meant = str(setting.value).lower(), _why_missing(release, entry), None
    if added := release.added_in(entry):
        fix = f"Install accelerate>={added}, or remove the key."
        default = RELEASES.table.ever()[entry].get("default")
        harmless = asked in (str(default).lower(), _FIXED_BEHAVIOUR.get(dest))
    else:
        options = launcher_flags(release).names
        prefixed = (f"{block}_{dest}", f"{block.removesuffix('_config')}_{dest}")
        meant = next((each for each in prefixed if each in options), _SYNONYMS.get(dest))
        meant = meant or nearest_name(dest, options, cutoff=0.8)
        fix = f"Write {meant}." if meant else "Remove the key."
        if meant == setting.name:
            cause, fix = "it does not belong in that block", f"Move it out of {block}."
        elif meant in prefixed:
            cause = "its prefix is missing"
        elif not meant and block == "deepspeed_config":
            fix = "Remove the key, or move it into a JSON file that deepspeed_config_file names."
        actual = str(merged[meant].raw).lower() if meant else _FIXED_BEHAVIOUR.get(dest, "none")
        harmless = asked == actual or {asked, actual} <= _OFF or bool(meant and merged[meant].given)
    if meant == "fsdp_backward_prefetch" and str(merged.setting("fsdp_version").raw) == "2":
        harmless = True  # FSDP2 would not read the right key either
    message = f"{setting} in {block} is ignored, because {cause}."
    return (note if harmless else warning)(message, fix, setting)


@rule("accelerate-flag-only-key", "warning", needs=ACCELERATE_YAML)
def flag_only_key(launch: Launch) -> Iterator[Finding]:
    """`rdzv_backend` and `enable_cpu_affinity` have an effect only as flags.

    `accelerate config` writes them to the file, but the launcher reads a top-level key only if its
    flag has no default. With `rdzv_backend: c10d` in the file the rendezvous is still static, so
    each node needs its own `machine_rank`.
    """
    config, merged = launch[ACCELERATE_YAML], launch[ACCELERATE]
    # The launch that uses this file may pass the flag too.
    finding = note if launch.is_lone_config else warning
    backend = config.entries.get("rdzv_backend")
    unused = backend and backend.value not in (None, "static") and not merged.rdzv_backend.given
    if backend and unused and merged.rdzv_backend.known and merged.num_machines.value != 1:
        yield finding(
            f"{backend} in the config file is ignored, so the rendezvous is static and each node"
            " needs its own machine_rank.",
            f"Pass --rdzv_backend {backend.value} as a flag.",
            backend,
        )
    affinity = config.entries.get("enable_cpu_affinity")
    if affinity and affinity.value is True and not merged["enable_cpu_affinity"].value:
        message = f"{affinity} in the config file is ignored, so no rank is pinned to its cores."
        yield finding(message, "Pass --enable_cpu_affinity as a flag.", affinity)


@rule("fsdp-loading-without-sync", "error", needs=ACCELERATE)
def loading_without_sync(launch: Launch) -> Iterator[Finding]:
    """The launcher refuses `fsdp_sync_module_states: false` while RAM-efficient loading is on.

    That loading is on by default. The launcher raises ValueError even under FSDP2, where the
    setting has no other effect. It tests the values before it converts them, so only `false`
    without quotes in the config file counts as off.
    """
    merged = launch[ACCELERATE]
    sync, loading = merged["fsdp_sync_module_states"], merged["fsdp_cpu_ram_efficient_loading"]
    if (
        merged.use_fsdp.is_known_true()
        and not merged["cpu"].raw
        and not sync.value
        and loading.value
    ):
        yield refusal(
            launch,
            f"{sync} cannot be combined with {loading.describe()}, so the launcher"
            " raises ValueError.",
            f"Remove {sync.name}, or write fsdp_cpu_ram_efficient_loading: false in the file.",
            sync,
        )
