"""How DeepSpeed holds a model, for estimates."""

from __future__ import annotations

from typing import Any

from trainguard.api import Launch, NotKnown, Settings, Unknown, counted
from trainguard.cost import Gathering, Optimizer, Parallel, Sharding, Share, State, Workload
from trainguard_deepspeed.config import ACCUMULATION, BATCH, CONFIG, MICRO, STAGE, ZERO
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_deepspeed.usage import USAGE
from trainguard_transformers.sections import optimizer_name

_FP32 = 4
_HALF_MASTER_WEIGHTS = "bf16.bf16_master_weights_and_grads", "fp16.fp16_master_weights_and_grads"
_TYPE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}
# DeepSpeed's defaults, in parameters.
_DEFAULTS = {
    "reduce_bucket_size": 5 * 10**8,
    "stage3_prefetch_bucket_size": 5 * 10**7,
    "stage3_max_live_parameters": 10**9,
    "sub_group_size": 10**9,
}


def describe(launch: Launch) -> Workload:
    section = launch[DEEPSPEED]
    stage = section.value(STAGE, 0)
    if stage not in (0, 1, 2, 3):
        raise NotKnown(Unknown(f"{section[STAGE]} is not a ZeRO stage"))
    tensor = _count(section, "tensor_parallel.autotp_size") or 1
    ranks = max(1, launch.topology.world_size.value // tensor)
    mics = stage == 3 and _count(section, ZERO + "mics_shard_size")
    accumulation, micro = _count(section, ACCUMULATION), _count(section, MICRO)
    if micro is None and (batch := _count(section, BATCH)):
        micro = max(1, batch // ranks // (accumulation or 1))
    overlaps = _overlaps(section, stage)
    return Workload(
        build_state=_Zero(launch).build_state,
        parallel=Parallel(tensor, data=ranks),
        sharding=Sharding(
            stage,
            min(mics or ranks, ranks) if stage else 1,
            offload_optimizer=stage > 0 and _device(section, "optimizer") in ("cpu", "nvme"),
            offload_weights=stage == 3 and _device(section, "param") in ("cpu", "nvme"),
        ),
        micro_batch=micro,
        accumulation=accumulation,
        overlaps=frozenset({"gradients", "parameters"} if overlaps else ()),
    )


def _count(section: Settings, key: str) -> int | None:
    raw: Any = section.setting(key).raw
    return int(raw) if type(raw) in (int, float) and 1 <= raw < 2**63 else None


def _device(section: Settings, what: str) -> Any:
    return section.value(f"{ZERO}offload_{what}.device")


def _overlaps(section: Settings, stage: int) -> bool:
    overlaps = section.setting(ZERO + "overlap_comm").raw
    return overlaps is True or (stage == 3 and overlaps is not False)


def _may_be_on(section: Settings, *keys: str) -> bool:
    return any(section.setting(key, False).raw is not False for key in keys)


class _Zero:
    """Reads the config once, so that `build_state` is quick for any layout."""

    def __init__(self, launch: Launch) -> None:
        self._section = section = launch[DEEPSPEED]
        self._config, usage = launch[CONFIG], launch[USAGE]
        own = section.entries.get("optimizer.type")
        name = str(own.value) if own else optimizer_name(launch)
        if own and str(name).lower() in ("adam", "adamw"):  # DeepSpeed's own kernel is fused
            unfused = section.setting("optimizer.params.torch_adam").is_known_true()
            name = None if unfused else name
        self._optimizer, phrase = Optimizer.assumed(name)
        self._assumptions = [phrase]
        switches = [section.setting(f"{kind}.enabled", False) for kind in ("bf16", "fp16")]
        left_open = any(not each.known or self._config.is_auto(each.name) for each in switches)
        half = any(each.is_known_true() for each in switches)
        if left_open and not half:
            self._assumptions.append('16-bit precision, which the config leaves to "auto"')
        self._element = 2 if half or left_open else _FP32
        # The program may bring a leaner optimizer, or split the model in ways of its own.
        self._is_certain = self._optimizer.modelled and not usage.may_split
        self._is_certain &= usage.consumer == "trainer"
        self._doubts = (
            ("the program may split the model by itself",) if usage.parallel_flags else ()
        )

    def _size(self, key: str, workload: Workload) -> int:
        """The Trainer and Accelerate fill in "auto" bucket sizes from the model's width."""
        setting = self._section.setting(ZERO + key)
        if setting.raw is None:
            return _DEFAULTS[key]
        if type(setting.raw) in (int, float):
            return _count(self._section, ZERO + key) or 0
        return workload.model.hidden**2 if workload.model else 0

    def build_state(self, workload: Workload) -> State:
        section, element, optimizer = self._section, self._element, self._optimizer
        parallel, sharding = workload.parallel or Parallel(), workload.sharding or Sharding()
        stage, shards = sharding.stage, sharding.ranks
        # Stages 1 and 2 keep a master copy even of fp32 weights.
        master = _FP32 if stage in (1, 2) or element < _FP32 else 0
        if stage and element < _FP32 and _may_be_on(section, *_HALF_MASTER_WEIGHTS):
            master = 0 if stage == 3 else element  # stage 3 updates its own partition in place
            # The optimizer creates its moments and temporaries in the type of the master weights.
            if _may_be_on(section, "bf16.bf16_optimizer_states") and optimizer.state_bytes >= _FP32:
                halves = optimizer.state_bytes / 2, optimizer.scratch_bytes / 2
                optimizer = optimizer._replace(state_bytes=halves[0], scratch_bytes=halves[1])
        accumulated = _TYPE_BYTES.get(str(section.value("data_types.grad_accum_dtype")), element)
        weights = Share(element, shards if stage == 3 else 1)
        plain = parallel.tensor == 1 and optimizer.modelled and not workload.lora
        validated = "rehearsal" if stage and not workload.kernels else "state"
        state = State(
            f"ZeRO-{stage} over {counted(parallel.data, 'GPU')}",
            weights,
            Share(accumulated, shards if stage >= 2 else 1),
            Share(master + optimizer.state_bytes, shards),
            frozen=weights,
            compute_bytes=element,
            # The step works on an fp32 copy of the gradients.
            scratch=Share(master + optimizer.scratch_bytes, shards),
            least_share=1 if self._is_certain else 0,
            optimizer_may_shrink=not optimizer.modelled,
            validated=validated if plain and shards in (1, parallel.data) else "",
            assumptions=tuple(self._assumptions),
            doubts=self._doubts,
        )
        if stage == 3:
            state = self._stage_3(state, workload, shards)
        elif stage:
            state = self._stage_1_or_2(state, workload, stage)
        return self._offloaded(state, sharding)

    def _stage_1_or_2(self, state: State, workload: Workload, stage: int) -> State:
        bucket = self._size("reduce_bucket_size", workload) * self._element
        # The step flattens the gradients, copies them to fp32, and frees them before the update.
        gradient, copy = state.gradients.bytes, state.scratch.bytes - self._optimizer.scratch_bytes
        scratch = max(state.scratch.bytes, gradient * (2 if stage == 2 else 1) + copy)
        return state._replace(
            backward_bytes=bucket * (1 + _overlaps(self._section, stage)),
            new_gradients="moved",
            # Stage 1 frees as many bytes of whole gradients while it fills the bucket.
            reduce_copy_bytes=bucket if stage == 2 else 0,
            # Each micro-batch reduces into a new buffer, which is then added to the first one.
            accumulation_copies=stage,
            scratch=state.scratch._replace(bytes=scratch),
            step_frees_gradients=True,
            # The weights are copied into one flat buffer.
            setup_copy=state.weights,
            norm_bytes=8,
        )

    def _stage_3(self, state: State, workload: Workload, shards: int) -> State:
        """Stage 3 steps one sub-group at a time. ZeRO++ keeps a second partition on fewer ranks."""
        secondary = _count(self._section, ZERO + "zero_hpz_partition_size") or 1
        if secondary > 1:
            state = state._replace(buckets=Share(self._element, secondary), validated="")
        bucket = self._size("reduce_bucket_size", workload) * self._element
        # Every module fetches one more bucket ahead, so the limit is soon reached.
        live = self._size("stage3_max_live_parameters", workload) * self._element
        live *= self._size("stage3_prefetch_bucket_size", workload) > 0
        return state._replace(
            gradients_stay=True,
            new_gradients="moved",
            reduce_copy_bytes=bucket,
            norm_bytes=8,
            scratch_parameters=self._size("sub_group_size", workload) or 1,
            bucket_bytes=bucket,
            gathering=Gathering(shards, live_bytes=live),
        )

    def _offloaded(self, state: State, sharding: Sharding) -> State:
        host = 0.0
        if sharding.offload_optimizer:
            # The host has the master weights, the moments and the gradients, all in fp32.
            host = 0 if _device(self._section, "optimizer") == "nvme" else 4 * _FP32
            state = state._replace(
                name=state.name.replace(" over", " with offload over", 1),
                gradients=state.gradients if sharding.stage == 1 else Share(),
                optimizer=Share(),
                scratch=Share(),
                validated="",
            )
        if sharding.offload_weights:
            weights = 0 if _device(self._section, "param") == "nvme" else self._element
            host += weights
            state = state._replace(
                name=state.name.replace("ZeRO-3", "ZeRO-3 with weights on the host,"),
                weights=Share(),
                frozen=Share(),
                host_frozen=Share(weights, sharding.ranks),
                validated="",
            )
        return state._replace(host=Share(host, sharding.ranks))
