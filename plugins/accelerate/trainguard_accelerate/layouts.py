"""The sharding that `accelerate launch` can select, for `trainguard plan`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainguard.api import Edit, Launch, NotKnown
from trainguard.cost import Workload
from trainguard.planning import Choice, SearchSpace
from trainguard_accelerate.sections import (
    ACCELERATE,
    ACCELERATE_FLAGS,
    ACCELERATE_YAML,
    FSDP,
    PARALLELISM,
    caller_arguments,
    launcher_edits,
    uses_deepspeed,
)

_ACCUMULATION = "gradient_accumulation_steps"
_PER_LAYER = "TRANSFORMER_BASED_WRAP"


def search_space(launch: Launch, workload: Workload) -> SearchSpace:
    def batch_edits(wanted: Workload) -> list[Edit]:
        """If the launcher also has the accumulation, it must agree with the program."""
        option = launch[ACCELERATE].setting(_ACCUMULATION)
        if not option.given or option.raw == "auto" or wanted.micro_batch == workload.micro_batch:
            return []
        return launcher_edits(launch, "deepspeed_config", {_ACCUMULATION: wanted.accumulation})

    def recomputation(_: Workload) -> Iterator[Choice]:
        if FSDP not in launch:
            return
        is_on = launch[FSDP].activation_checkpointing.is_known_true()
        # The Trainer's own switch is the smaller change, and works with every release.
        if is_on or not (workload.recompute or "trainer" in launch.sections):
            edits = _fsdp_edits(launch, activation_checkpointing=not is_on)
            yield Choice(edits, {"recompute": not is_on})

    if uses_deepspeed(launch) or caller_arguments(launch).fsdp:
        return SearchSpace(batch_edits=batch_edits)
    return SearchSpace(
        _splits(launch, offload=False), _splits(launch, offload=True), recomputation, batch_edits
    )


def _fsdp_edits(launch: Launch, **fields: Any) -> list[Edit]:
    return launcher_edits(launch, "fsdp_config", {f"fsdp_{k}": v for k, v in fields.items()})


def _splits(launch: Launch, *, offload: bool) -> Iterator[Choice]:
    if FSDP in launch:
        version, edits = launch[FSDP].version.value, []
        if launch[FSDP].auto_wrap_policy.raw == "NO_WRAP":
            edits = _fsdp_edits(launch, auto_wrap_policy=_PER_LAYER)
    elif "trainer" in launch.sections:  # a loop of the user's own may not work under FSDP
        version = 2 if _has_mature_fsdp2(launch) else 1
        edits = _switch_to_fsdp(launch, version)
        if launch.versions.text("deepspeed"):
            yield from _zero_choices(launch, offload)
        elif offload and launch.versions.installation.hidden:  # the job may have it, or may not
            yield from (*_zero_choices(launch, False), *_zero_choices(launch, True))
    else:
        return
    if offload or (FSDP in launch and launch[FSDP].cpu_offload.is_known_true()):
        edits += _fsdp_edits(launch, offload_params=offload)
    strategies = _fsdp2_strategies if version == 2 else _fsdp1_strategies
    for more in strategies(launch):
        if edits or more:
            yield Choice(edits + more)


def _has_mature_fsdp2(launch: Launch) -> bool:
    try:
        return launch.versions.match("accelerate", ">=1.10")
    except NotKnown:
        return False


def _mode_edits(launch: Launch, mode: str) -> list[Edit]:
    config, flags = launch.get(ACCELERATE_YAML), launch[ACCELERATE_FLAGS]
    if config and config.origin.file and "multi_gpu" not in flags:
        return [Edit("key", "distributed_type", mode, config.origin)]
    removed = [Edit("launcher", flags["multi_gpu"].name, None)] if "multi_gpu" in flags else []
    return [Edit("launcher", f"--use_{mode.lower()}", True), *removed]


def _zero_choices(launch: Launch, offload: bool) -> Iterator[Choice]:
    """Unlike FSDP, ZeRO keeps the gradients sharded while they accumulate."""
    for stage in (2, 3):
        options: dict[str, Any] = {"zero_stage": stage}
        if stage == 3:
            options |= {"zero3_init_flag": True, "zero3_save_16bit_model": True}
        if offload:
            options["offload_optimizer_device"] = "cpu"
        if launch.topology.nodes.value > 1:  # each node goes on starting its own processes
            options["deepspeed_multinode_launcher"] = "standard"
        edits = launcher_edits(launch, "deepspeed_config", options)
        yield Choice(_mode_edits(launch, "DEEPSPEED") + edits)


def _switch_to_fsdp(launch: Launch, version: int) -> list[Edit]:
    """Only rank 0 loads the weights, and the model is saved in one piece, as it is now."""
    fields: dict[str, Any] = {"version": 2} if version == 2 else {"use_orig_params": True}
    fields |= {"auto_wrap_policy": _PER_LAYER, "state_dict_type": "FULL_STATE_DICT"}
    fields |= {"cpu_ram_efficient_loading": True}
    if version == 1:
        fields["sync_module_states"] = True
    return _mode_edits(launch, "FSDP") + _fsdp_edits(launch, **fields)


def _fsdp1_strategies(launch: Launch) -> Iterator[list[Edit]]:
    names = ["FULL_SHARD", "SHARD_GRAD_OP"]
    if launch.topology.nodes.value > 1:
        names += ["HYBRID_SHARD", "_HYBRID_SHARD_ZERO2"]
    for name in names:
        fields = {"sharding_strategy": name}
        # Newer releases have a second name for the strategy. The two must not disagree.
        second = launch[ACCELERATE].setting("fsdp_reshard_after_forward")
        if second.given and isinstance(second.raw, str):
            fields["reshard_after_forward"] = name
        yield _fsdp_edits(launch, **fields)


def _fsdp2_strategies(launch: Launch) -> Iterator[list[Edit]]:
    for group_edits in _shard_groups(launch):
        for reshards in (True, False):
            yield _fsdp_edits(launch, reshard_after_forward=reshards) + group_edits


def _shard_groups(launch: Launch) -> Iterator[list[Edit]]:
    """Keep the present groups, or shard within a number of nodes and replicate across them."""
    yield []
    sizes, topology = launch.get(PARALLELISM), launch.topology
    if not _has_mature_fsdp2(launch):
        return
    others = sizes.tp_size.value * sizes.cp_size.value * sizes.sp_size.value if sizes else 1
    present = sizes.dp_replicate_size.value if sizes else 1
    nodes, ranks = topology.nodes.value, topology.world_size.value // others
    # Small groups are the fast ones. Beyond them, sharding over all nodes costs little more.
    for group in sorted({nodes, *(size for size in (1, 2, 4, 8) if nodes % size == 0)}):
        replicas = nodes // group
        if replicas != present and ranks % replicas == 0 and ranks > replicas:
            values = {"dp_replicate_size": replicas, "dp_shard_size": ranks // replicas}
            options = {f"parallelism_config_{key}": value for key, value in values.items()}
            edits = launcher_edits(launch, "parallelism_config", options)
            if not sizes and any(edit.kind == "launcher" for edit in edits):
                edits.append(Edit("launcher", "--use_parallelism_config", True))
            yield edits
