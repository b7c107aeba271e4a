"""Exported variables that Accelerate never reads."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import (
    Finding,
    Launch,
    listed,
    rule,
    source_of,
    warning,
)
from trainguard_accelerate.fsdp_values import SWITCH
from trainguard_accelerate.phases import (
    ACCELERATOR_CREATED,
)
from trainguard_accelerate.readers.parallelism import SIZES
from trainguard_accelerate.releases import RELEASES
from trainguard_accelerate.sections import (
    ACCELERATE,
    CREATES_ACCELERATOR,
    FSDP,
    PARALLELISM,
    uses_deepspeed,
)

# Variables that only make sense as a request for FSDP.
_FSDP_REQUESTS = (
    "FSDP_SHARDING_STRATEGY",
    "FSDP_VERSION",
    "FSDP_AUTO_WRAP_POLICY",
    "FSDP_RESHARD_AFTER_FORWARD",
    "FSDP_TRANSFORMER_CLS_TO_WRAP",
    "FSDP_OFFLOAD_PARAMS",
)


@rule("accelerate-variable-too-new", "warning", phases=[ACCELERATOR_CREATED])
def variable_too_new(launch: Launch) -> Iterator[Finding]:
    """This release of Accelerate is too old to read an exported variable.

    Accelerate reads `FSDP_VERSION` since 1.6, and `PARALLELISM_CONFIG_*` since 1.10.
    """
    release = RELEASES.of(launch)
    version = launch.env.setting("FSDP_VERSION")
    sizes = launch.env.setting("ACCELERATE_USE_PARALLELISM_CONFIG")
    for setting, asked, entry, outcome in (
        (version, version.raw == "2" and FSDP in launch, "--fsdp_version", "runs FSDP1"),
        (sizes, sizes.raw == "true", "key:parallelism_config", "ignores the parallel sizes"),
    ):
        if asked and entry not in release.entries and (added := release.added_in(entry)):
            message = f"{setting} is not read, so the job {outcome}: {release.why_missing(entry)}."
            yield warning(message, f"Install accelerate>={added}.", setting)


@rule("fsdp-not-enabled", "warning", phases=[ACCELERATOR_CREATED])
def not_enabled(launch: Launch) -> Iterator[Finding]:
    """`FSDP_*` variables are exported, but nothing turns FSDP on.

    Outside the FSDP mode of `accelerate launch`, Accelerator reads them only if
    `ACCELERATE_USE_FSDP` is the word `true`; `1` does not count. The job runs as DDP. A script that
    may turn FSDP on by itself is not reported.
    """
    env = launch.env
    asked = [env[name] for name in _FSDP_REQUESTS if name in env]
    flag = env.entries.get("ACCELERATE_USE_FSDP")
    meant_on = flag is not None and (SWITCH.convert(flag) or flag).is_known_true()
    if not (asked or meant_on) or FSDP in launch or uses_deepspeed(launch):
        return
    if _may_enable(launch, "fsdp"):
        return
    if env.value("ACCELERATE_USE_FSDP") is not None and not meant_on:
        return
    cause = f"{flag} is not the word true" if flag else "ACCELERATE_USE_FSDP is not set"
    unread = f", and {listed(asked)} {'is' if len(asked) == 1 else 'are'} not read" if asked else ""
    yield warning(
        f"FSDP stays off, because {cause}. The job runs unsharded{unread}.",
        "Pass --use_fsdp to the launcher."
        if ACCELERATE in launch
        else "Export ACCELERATE_USE_FSDP=true.",
        flag or asked[0],
    )


@rule("accelerate-parallelism-not-enabled", "warning", phases=[ACCELERATOR_CREATED])
def parallelism_not_enabled(launch: Launch) -> Iterator[Finding]:
    """`PARALLELISM_CONFIG_*` sizes are exported, but nothing turns them on.

    Accelerator reads them only if `ACCELERATE_USE_PARALLELISM_CONFIG` is the word `true`. Otherwise
    the job uses plain data parallelism over all ranks. This is not reported if the script may build
    the config itself.
    """
    names = (f"PARALLELISM_CONFIG_{size.upper()}" for size in SIZES)
    asked = [launch.env[name] for name in names if name in launch.env]
    asked = [size for size in asked if size.value != "1"]
    if not asked or PARALLELISM in launch or _may_enable(launch, "parallel"):
        return
    data_parallel = len(asked) == 1 and "_DP_" in asked[0].name
    if data_parallel and asked[0].value == str(launch.topology.world_size.value):
        return
    if str(launch.env.value("ACCELERATE_USE_PARALLELISM_CONFIG")).lower() != "true":
        yield warning(
            f"The job ignores {listed(asked)}, because"
            " ACCELERATE_USE_PARALLELISM_CONFIG is not true.",
            "Put the sizes in the config file's parallelism_config."
            if ACCELERATE in launch
            else "Export ACCELERATE_USE_PARALLELISM_CONFIG=true.",
            asked[0],
        )


def _may_enable(launch: Launch, feature: str) -> bool:
    """A script can turn a feature on until it creates its Accelerator."""
    if launch.live or launch.program is None:
        return CREATES_ACCELERATOR not in launch
    arguments = [word.text.lower() for word in launch.program.words[1:]]
    named = any(feature in each or each.endswith((".json", ".yaml", ".yml")) for each in arguments)
    return named or source_of(launch).mentions(f"(?i){feature}")
