"""The settings of Accelerate's FSDP plugin."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import (
    Finding,
    Launch,
    rule,
    warning,
)
from trainguard_accelerate.fsdp_values import STRATEGY, SWITCH
from trainguard_accelerate.messages import refusal
from trainguard_accelerate.phases import (
    FSDP_OPTIONS_SET,
    SHARDING_CHOSEN,
)
from trainguard_accelerate.sections import (
    FSDP,
    caller_arguments,
)


@rule("fsdp-conflict", "error", needs=FSDP, phases=[FSDP_OPTIONS_SET])
def conflict(launch: Launch) -> Iterator[Finding]:
    """Two FSDP settings cannot be combined.

    FSDP2 does not support `LOCAL_STATE_DICT`. In Accelerate 1.6 it also supports neither
    `FULL_STATE_DICT` nor a size-based wrap policy. Offloading activations needs FSDP2 and
    activation checkpointing.
    """
    fsdp = launch[FSDP]
    version, state = fsdp.version, fsdp.setting("state_dict_type")
    if version.raw != 1 and _lacks_in_fsdp2(launch, state.raw) and version.value == 2:
        message = f"{version.describe()} does not support {state.describe()}, so the job fails."
        yield refusal(launch, message, f"Write {state.written_as('SHARDED_STATE_DICT')}.", state)
    policy = fsdp.setting("auto_wrap_policy")
    by_size = policy.raw == "SIZE_BASED_WRAP" and version.value == 2
    if by_size and launch.versions.match("accelerate", "<1.7"):
        message = f"{policy} is broken under {version} in accelerate 1.6, so the job crashes."
        yield refusal(launch, message, "Install accelerate>=1.7.", policy)
    offload = fsdp.setting("activation_checkpointing_offload")
    if offload.is_known_true():
        checkpointing = fsdp.activation_checkpointing
        for other, needed in ((checkpointing, "true"), (version, "2")):
            if str(other.value).lower() != needed:
                message = f"{offload} cannot be combined with {other.describe()}, so the job fails."
                yield refusal(launch, message, f"Write {other.written_as(needed)}.", offload)


def _lacks_in_fsdp2(launch: Launch, state_dict_type: object) -> bool:
    if state_dict_type == "FULL_STATE_DICT":
        return launch.versions.match("accelerate", "<1.7")
    return state_dict_type == "LOCAL_STATE_DICT"


@rule("fsdp-strategy-ignored", "warning", needs=FSDP, phases=[SHARDING_CHOSEN])
def strategy_ignored(launch: Launch) -> Iterator[Finding]:
    """The sharding strategy is given in a setting that this version of FSDP does not read.

    FSDP1 reads only `fsdp_sharding_strategy`. However, `accelerate config` writes the strategy into
    `fsdp_reshard_after_forward`, and since transformers 5.4 the Trainer does the same with its
    `fsdp` setting. FSDP2 reads only `fsdp_reshard_after_forward`, and it makes replicas only
    through `parallelism_config`.
    """
    fsdp = launch[FSDP]
    if "asked_strategy" in fsdp:
        yield from (_under_fsdp1 if fsdp.version.value == 1 else _under_fsdp2)(launch)


def _under_fsdp1(launch: Launch) -> Iterator[Finding]:
    fsdp = launch[FSDP]
    reshard, strategy = fsdp.reshard_after_forward, fsdp.sharding_strategy
    if not reshard.given:
        return
    named, as_boolean = STRATEGY.convert(reshard), SWITCH.convert(reshard)
    if as_boolean and as_boolean.value is False and not strategy.given:
        asked = "SHARD_GRAD_OP"
    elif named and named.value not in ("FULL_SHARD", strategy.value):
        asked = named.value
    else:
        return
    fix = f"Write {strategy.written_as(asked)}."
    if "reshard_after_forward" in (caller_arguments(launch).fsdp or ()):
        fix = f"Export FSDP_SHARDING_STRATEGY={asked}, or set it in an Accelerate config."
    yield warning(
        f"FSDP1 ignores {reshard}, so the job trains with {strategy.describe()}.", fix, reshard
    )


def _under_fsdp2(launch: Launch) -> Iterator[Finding]:
    fsdp = launch[FSDP]
    reshard, asked = fsdp.reshard_after_forward, STRATEGY.convert(fsdp["asked_strategy"])
    if asked is None or not asked.given:
        return
    said = f"{asked} is ignored under {fsdp.version.describe()}"
    if asked.value in ("FULL_SHARD", "SHARD_GRAD_OP"):
        wanted = asked.value == "FULL_SHARD"
        if reshard.value != wanted and not (wanted and reshard.given):
            fix = f"Remove it, and write {reshard.written_as(str(wanted).lower())}."
            yield warning(f"{said}, so the job trains with {reshard.describe()}.", fix, asked)
    elif fsdp.value("dp_replicate_size", 1) == 1:
        yield warning(
            f"{said}, so the model is sharded over all ranks.{_hybrid_costs(launch, asked.value)}",
            "Remove it, and set parallelism_config_dp_replicate_size to the number of nodes and"
            " parallelism_config_dp_shard_size to the ranks per node."
            if asked.value != "NO_SHARD"
            else "Use distributed_type: MULTI_GPU to train without sharding.",
            asked,
        )


def _hybrid_costs(launch: Launch, asked: str) -> str:
    nodes, ranks = launch.topology.nodes, launch.topology.ranks_per_node
    known = nodes.known and ranks.known and launch.topology.world_size.known
    if asked == "NO_SHARD" or not known or nodes.value == 1:
        return ""
    from trainguard.cost import quote_sharding

    layouts = {"over all ranks": launch.topology.world_size.value, "per node": ranks.value}
    regathers = launch[FSDP].reshard_after_forward.raw is not False
    return f" {quote_sharding(launch, layouts, nodes.value, regathers=regathers)}."


@rule("fsdp-single-process", "warning", needs=FSDP, phases=[SHARDING_CHOSEN])
def single_process(launch: Launch) -> Iterator[Finding]:
    """FSDP runs with a single process, so nothing is sharded.

    FSDP1 switches to `NO_SHARD`, and the one GPU holds all parameters, gradients and optimizer
    state. This is not reported if CPU offload is on, because offload may be the reason to use FSDP.
    """
    fsdp = launch[FSDP]
    if (
        launch.is_lone_config
        or "cpu_offload" not in fsdp
        or fsdp.sharding_strategy.raw == "NO_SHARD"
    ):
        return
    if caller_arguments(launch).lacks_process_group:
        return  # a rule of the caller reports that as an error
    ranks = launch.topology.ranks_per_node
    if launch.topology.world_size.value == 1 and not fsdp.cpu_offload.value:
        yield warning(
            f"FSDP has a single process ({ranks}), so it shards nothing, as with NO_SHARD.",
            "Start one process per GPU, or train without FSDP.",
            ranks,
        )
