"""How DeepSpeed holds a model, for estimates of memory."""

from __future__ import annotations

from typing import Any

from trainguard.api import Launch, NotKnown, Settings, Unknown, counted
from trainguard.cost import Gathering, Optimizer, Parallel, Share, State, Workload
from trainguard_deepspeed.config import ACCUMULATION, BATCH, CONFIG, MICRO, STAGE, ZERO
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_deepspeed.usage import USAGE
from trainguard_transformers.sections import TRAINER

_FP32 = 4
_HALF_MASTER_WEIGHTS = "bf16.bf16_master_weights_and_grads", "fp16.fp16_master_weights_and_grads"
_TYPE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}


def describe(launch: Launch) -> Workload:
    section = launch[DEEPSPEED]
    if "megatron" in launch.sections:
        raise NotKnown(Unknown("Megatron-DeepSpeed's memory is not modelled"))
    tensor = _count(section, "tensor_parallel.autotp_size") or 1
    ranks = max(1, launch.topology.world_size.value // tensor)
    optimizer, assumption = Optimizer.assumed(_optimizer_name(launch, section))
    assumptions = [assumption]
    switches = [section.setting(f"{kind}.enabled", False) for kind in ("bf16", "fp16")]
    left_open = any(not each.known or launch[CONFIG].is_auto(each.name) for each in switches)
    half = any(each.is_known_true() for each in switches)
    if left_open and not half:
        assumptions.append('16-bit precision, which the config leaves to "auto"')
    if (section.value(STAGE, 0) or 0) > 0 and not _count(section, ZERO + "reduce_bucket_size"):
        assumptions.append("no reduce bucket, whose size is filled in at run time")
    state = _state(section, ranks, optimizer, 2 if half or left_open else _FP32)
    # The program may bring a leaner optimizer, or split the model in ways of its own.
    usage = launch[USAGE]
    if not optimizer.modelled or usage.may_split or usage.consumer != "trainer":
        state = state._replace(least_share=0)
    accumulation, micro = _count(section, ACCUMULATION), _count(section, MICRO)
    if micro is None and (batch := _count(section, BATCH)):
        micro = max(1, batch // ranks // (accumulation or 1))
    return Workload(
        state,
        parallel=Parallel(tensor),
        micro_batch=micro,
        accumulation=accumulation,
        state_backed=tensor == 1 and optimizer.modelled and not _is_special(section),
        peak_backed=False,
        assumptions=tuple(assumptions),
    )


def _is_special(section: Settings) -> bool:
    """Return whether it offloads, or partitions in a way that no real run has validated."""
    groups = (_count(section, ZERO + key) for key in ("mics_shard_size", "zero_hpz_partition_size"))
    offloads = _offloads(section, "optimizer") or _offloads(section, "param")
    return offloads or any(size not in (None, 1) for size in groups)


def _count(section: Settings, key: str) -> int | None:
    raw: Any = section.setting(key).raw
    return int(raw) if type(raw) in (int, float) and 1 <= raw < 2**63 else None


def _optimizer_name(launch: Launch, section: Settings) -> str | None:
    chosen = section.entries.get("optimizer.type")
    flag = launch[TRAINER].entries.get("optim") if TRAINER in launch else None
    chosen = chosen or (flag if flag and flag.given else None)
    return str(chosen.value) if chosen else None


def _offloads(section: Settings, what: str) -> bool:
    return section.value(f"{ZERO}offload_{what}.device") in ("cpu", "nvme")


def _may_be_on(section: Settings, *keys: str) -> bool:
    return any(section.setting(key, False).raw is not False for key in keys)


def _state(section: Settings, ranks: int, optimizer: Optimizer, element: int) -> State:
    stage = section.value(STAGE, 0)
    if stage not in (0, 1, 2, 3):
        raise NotKnown(Unknown(f"{section[STAGE]} is not a ZeRO stage"))
    mics = stage == 3 and _count(section, ZERO + "mics_shard_size")
    shards = min(mics or ranks, ranks) if stage else 1
    # Stages 1 and 2 keep a master copy even of fp32 weights.
    master = _FP32 if stage in (1, 2) or element < _FP32 else 0
    if stage and element < _FP32 and _may_be_on(section, *_HALF_MASTER_WEIGHTS):
        master = 0 if stage == 3 else element  # stage 3 updates its own partition in place
        # The optimizer creates its moments and temporaries in the type of the master weights.
        if _may_be_on(section, "bf16.bf16_optimizer_states") and optimizer.state_bytes >= _FP32:
            halves = optimizer.state_bytes / 2, optimizer.scratch_bytes / 2
            optimizer = optimizer._replace(state_bytes=halves[0], scratch_bytes=halves[1])
    accumulated = _TYPE_BYTES.get(str(section.value("data_types.grad_accum_dtype")), element)
    bucket = _count(section, ZERO + "reduce_bucket_size") or 0
    overlaps = stage in (1, 2) and section.value(ZERO + "overlap_comm") is True
    weights = Share(element, shards if stage == 3 else 1)
    state = State(
        f"ZeRO-{stage} over {counted(ranks, 'GPU')}",
        weights,
        Share(accumulated, shards if stage >= 2 else 1),
        Share(master + optimizer.state_bytes, shards),
        frozen=weights,
        compute_bytes=element,
        gradients_stay=stage == 3,
        # The step works on an fp32 copy of the gradients.
        scratch=Share(master + optimizer.scratch_bytes, shards),
        bucket_bytes=bucket * element * (2 if overlaps else 1) if stage else 0,
        gathering=Gathering(shards) if stage == 3 else None,
    )
    if stage == 3:
        state = _with_stage_3_extras(section, state, shards)
    if stage and _offloads(section, "optimizer"):
        gradients = state.gradients if stage == 1 else Share()
        state = state._replace(gradients=gradients, optimizer=Share(), scratch=Share())
        state = state._replace(name=state.name.replace(" over", " with offload over", 1))
    return state


def _with_stage_3_extras(section: Settings, state: State, shards: int) -> State:
    """Stage 3 steps one sub-group at a time. ZeRO++ keeps a second partition on fewer ranks."""
    if group := _count(section, ZERO + "sub_group_size"):
        state = state._replace(scratch_parameters=group)
    secondary = _count(section, ZERO + "zero_hpz_partition_size") or 1
    if secondary > 1:
        state = state._replace(buckets=Share(state.compute_bytes, secondary))
    if _offloads(section, "param"):
        name = state.name.replace("ZeRO-3", "ZeRO-3 with weights on the host,")
        state = state._replace(name=name, weights=Share(), frozen=Share())
    return state
