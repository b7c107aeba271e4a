"""What Accelerator builds in each worker, from its environment and from its caller's arguments."""

from __future__ import annotations

import re

from trainguard.api import Launch, Settings, Unknown, source_of
from trainguard_accelerate.readers.fsdp import read_fsdp
from trainguard_accelerate.readers.parallelism import SIZES, read_parallelism
from trainguard_accelerate.releases import RELEASES
from trainguard_accelerate.sections import (
    FSDP,
    PARALLELISM,
    FsdpOptions,
    caller_arguments,
    switched_on,
    uses_deepspeed,
)


def read_workers(launch: Launch) -> None:
    """Add the sections FSDP and PARALLELISM if the job uses those features."""
    caller = caller_arguments(launch)
    if takes_sizes_from_variables(launch) and "ParallelismConfig(" not in source_of(launch).text:
        launch[PARALLELISM] = read_parallelism(launch, Settings())
    arguments = caller.fsdp
    if uses_deepspeed(launch) or not (arguments or switched_on(launch, "ACCELERATE_USE_FSDP")):
        return
    if arguments is None and "FullyShardedDataParallelPlugin(" in source_of(launch).text:
        arguments = Settings(gap=Unknown("the script builds its own FSDP plugin"))
    fsdp = add_fsdp(launch, arguments or Settings())
    policy = fsdp.auto_wrap_policy
    if policy.raw == "NO_WRAP" and _may_add_wrap_policy(launch):
        fsdp["auto_wrap_policy"] = policy.holding(Unknown("the script may set a wrap policy"))
    fsdp.entries.update(caller.fsdp_changes)
    launch.summary.append(_summary(fsdp))


def takes_sizes_from_variables(launch: Launch) -> bool:
    wanted = switched_on(launch, "ACCELERATE_USE_PARALLELISM_CONFIG")
    return wanted and "key:parallelism_config" in RELEASES.of(launch).entries


def add_fsdp(launch: Launch, arguments: Settings) -> FsdpOptions:
    fsdp = launch[FSDP] = read_fsdp(launch, arguments)
    sizes = launch.get(PARALLELISM) or Settings()
    fsdp.entries.update({name: sizes.setting(name, 1) for name in SIZES})
    return fsdp


def _may_add_wrap_policy(launch: Launch) -> bool:
    """A script may add a wrap policy to the FSDP plugin, as the Trainer does for PEFT."""
    source = source_of(launch)
    if caller_arguments(launch).may_add_wrap_policy or (launch.live and not source):
        return True
    uses_peft = r"(?i)peft|(?<![a-z])q?lora"
    words = launch.program.words if launch.program else ()
    in_arguments = any(re.search(uses_peft, word.text) for word in words)
    return in_arguments or source.mentions(uses_peft) or source.mentions("wrap_policy")


def _summary(fsdp: FsdpOptions) -> str:
    if fsdp.version.raw == 1 and fsdp.sharding_strategy.known:
        return f"FSDP1 {fsdp.sharding_strategy.value}"
    return "FSDP2" if fsdp.version.raw == 2 else "FSDP"
