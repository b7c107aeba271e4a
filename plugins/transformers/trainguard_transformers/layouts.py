"""The batch, the recomputation and the FSDP settings of the Trainer, for `trainguard plan`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from trainguard.api import Edit, Flag, Launch, NotKnown, Setting, dest_of, edit_of, parse_flags
from trainguard.cost import Sharding, Workload
from trainguard.planning import Choice, SearchSpace
from trainguard_accelerate.sections import ACCELERATE, FSDP
from trainguard_transformers.sections import MODEL_OPTIONS, TRAINER, optimizer_name

# The loss of these methods is a sum over samples, however they are divided into micro-batches.
_ADDITIVE_OBJECTIVES = (None, "sft", "dpo", "rm", "reward")
_ELEMENTWISE_OPTIMIZERS = r"(?i)(fused)?adamw?(_torch|_hf|_apex)?(_fused)?|sgd"
# These tools have a meaning of their own for `fsdp`.
_OWN_FSDP_SETTINGS = ("axolotl", "ms-swift")
# The host memory that a node with several GPUs can be expected to have.
_HOST_BYTES = 2**38


def search_space(launch: Launch, workload: Workload) -> SearchSpace | None:
    micro = _setting(launch, "per_device_train_batch_size")
    accumulation = _setting(launch, "gradient_accumulation_steps")
    checkpointing = _setting(launch, "gradient_checkpointing")

    def batch_edits(wanted: Workload) -> Iterator[Edit]:
        if micro and accumulation and wanted.micro_batch != workload.micro_batch:
            yield edit_of(launch, micro, wanted.micro_batch)
            yield edit_of(launch, accumulation, wanted.accumulation)

    def recomputation(_: Workload) -> Iterator[Choice]:
        # A tool may set this field from a key with another meaning.
        if checkpointing and dest_of(checkpointing.name) == "gradient_checkpointing":
            wanted = not workload.recompute
            if wanted and not checkpointing.known:  # saying that it is off removes the doubt
                yield Choice([edit_of(launch, checkpointing, False)], {"recompute": False})
            if wanted or checkpointing.raw is True:
                yield Choice([edit_of(launch, checkpointing, wanted)], {"recompute": wanted})

    def remarks(wanted: Workload) -> Iterator[str]:
        uses_zero = wanted.state is not None and wanted.state.name.startswith("ZeRO")
        if uses_zero and not ("deepspeed" in launch.sections or launch.versions.text("deepspeed")):
            yield "This layout needs DeepSpeed, which was not found among the job's packages."

    # The batch must be set where it can be seen, and no other config may disagree about it.
    is_uncertain = any(
        setting is None or str(setting.raw) != str(size)
        for setting, size in ((micro, workload.micro_batch), (accumulation, workload.accumulation))
    )
    options = launch.get(MODEL_OPTIONS)
    objective = options.objective.raw if options else None
    return SearchSpace(
        _fsdp_choices(launch, workload, offload=False),
        _fsdp_choices(launch, workload, offload=True),
        recomputation,
        batch_edits,
        keeps_micro_batch=objective not in _ADDITIVE_OBJECTIVES or is_uncertain,
        keeps_sharding=_obstacle_to_sharding(launch, workload),
        remarks=remarks,
    )


def _obstacle_to_sharding(launch: Launch, workload: Workload) -> str | None:
    if launch.launcher == "python" and launch.topology.world_size.raw == 1:
        return "the job runs in one process, without a distributed launcher"
    if workload.quantization_bits:
        return "quantized weights can be sharded only if the program stores them for that"
    name = optimizer_name(launch)
    if name and not re.fullmatch(_ELEMENTWISE_OPTIMIZERS, name):
        return f"{name} may not work on shards, or may compute other updates on them"
    return None


def _setting(launch: Launch, field: str) -> Setting[Any] | None:
    """Return a setting that the program is known to have."""
    if TRAINER in launch:
        setting = launch[TRAINER].setting(field)
        return setting if setting.known or field == "gradient_checkpointing" else None
    # A program with a loop of its own often has the Trainer's names for its batch.
    words = launch.program.words[1:] if launch.program else ()
    found = parse_flags(words, {f"--{field}": Flag(field, "?")}).settings.entries.get(field)
    if found and field == "gradient_checkpointing":
        # Only a flag that has a value now is known to take one.
        return found.holding(found.raw == "True") if found.raw in ("True", "False") else None
    return found


def _fsdp_choices(launch: Launch, workload: Workload, *, offload: bool) -> Iterator[Choice]:
    trainer, sharding = launch.get(TRAINER), workload.sharding or Sharding()
    if trainer is None or {"deepspeed", *_OWN_FSDP_SETTINGS} & launch.sections.keys():
        return
    # Otherwise sharding is chosen in the launcher's config.
    if not trainer.asks_for("fsdp") and (
        FSDP in launch or (ACCELERATE in launch and not launch.tool)
    ):
        return
    if (workload.parallel and workload.parallel.data == 1) and not offload:
        return
    strategies = ["full_shard"] if offload else ["full_shard", "shard_grad_op"]
    is_fsdp2 = launch[FSDP].version.raw == 2 if FSDP in launch else _defaults_to_fsdp2(launch)
    if launch.topology.nodes.value > 1 and not (offload or is_fsdp2):
        strategies.append("hybrid_shard")
    others = [] if _defaults_to_fsdp2(launch) and not sharding.stage else ["auto_wrap"]
    others += ["offload"] if offload else []
    for strategy in strategies:
        value = " ".join([strategy, *others])
        if value != trainer.fsdp.raw:
            yield Choice([edit_of(launch, trainer.fsdp, value), *_loading_edits(launch, workload)])


def _defaults_to_fsdp2(launch: Launch) -> bool:
    """Since 5.10 the Trainer uses FSDP2, and wraps each layer without being asked."""
    try:
        return launch.versions.match("transformers", ">=5.10")
    except NotKnown:
        return False


def _loading_edits(launch: Launch, workload: Workload) -> Iterator[Edit]:
    """By default, every rank loads the whole model into host memory before it is sharded."""
    config, model = launch[TRAINER].fsdp_config, workload.model
    loaded = 4 * model.parameter_count() * launch.topology.ranks_per_node.value if model else 0
    if FSDP not in launch and not config.given and loaded > _HOST_BYTES:
        yield edit_of(launch, config, {"cpu_ram_efficient_loading": True})
