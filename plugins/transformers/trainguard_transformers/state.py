"""How torch holds the model of a Hugging Face program: on one GPU, under DDP or under FSDP."""

from __future__ import annotations

import re

from trainguard.api import Launch, NotKnown, Settings, Unknown, counted, source_of
from trainguard.cost import (
    Gathering,
    Optimizer,
    Parallel,
    Sharding,
    Share,
    State,
    Workload,
    replicated,
)
from trainguard_accelerate.sections import ACCELERATE, FSDP
from trainguard_transformers.sections import RECIPE, TRAINER, optimizer_name
from trainguard_transformers.training_program import HALF_TYPES, TrainingProgram

# In a program or its arguments, these suggest that it shards the model by itself.
_OWN_ENGINE = r"(?i)deepspeed|fsdp|fully_?shard|lightning|megatron|colossalai"
_OWN_PARALLEL_FLAG = r"--.*(zero.?stage|(tensor|model|pipeline).?parallel|[tp]p.size)"
# A Trainer script often only asks whether they are in use.
_SHARDS_A_TRAINER = r"(?i)\b(deepspeed|fsdp)\w*[\"'\]]*\s*[=:(](?!=)|fully_?shard|deepspeed\.init"
# FSDP1's strategies, by ZeRO stage and by whether there are several shard groups.
_STRATEGIES = {
    "FULL_SHARD": (3, False),
    "SHARD_GRAD_OP": (2, False),
    "HYBRID_SHARD": (3, True),
    "HYBRID_SHARD_ZERO2": (2, True),
    "NO_SHARD": (0, False),
}


def _fsdp_options(launch: Launch) -> Settings:
    """For a recipe that is given alone, what it leaves out is taken to have its default."""
    fsdp = launch.get(FSDP) or Settings()
    if not (launch.is_lone_config and RECIPE in launch):
        return fsdp
    options = dict(fsdp.entries)
    if options and options["version"].unknown == launch.env.gap:  # only a launcher selects FSDP2
        options["version"] = options["version"].holding(1)
        if (name := str(options["asked_strategy"].raw).upper()) in _STRATEGIES:
            options["sharding_strategy"] = options["asked_strategy"].holding(name)
    return Settings({k: each for k, each in options.items() if each.known or k == "version"})


def _why_sharding_is_unknown(launch: Launch, program: TrainingProgram) -> str | None:
    """Return why a launch that does not seem to shard the model may do so after all."""
    trainer, launcher = launch.get(TRAINER) or Settings(), launch.get(ACCELERATE) or Settings()
    switches = [trainer[key] for key in ("fsdp", "deepspeed") if key in trainer]
    switches = [each for each in switches if each.given]
    switches += [launcher[key] for key in ("use_fsdp", "use_deepspeed") if key in launcher]
    if unknown := next((each.unknown for each in switches if each.unknown), None):
        return f"the sharding is not known, because {unknown.reason}"
    if launch.is_lone_config and RECIPE in launch and launch[RECIPE].tool == "TRL":
        return "the recipe is given without its launcher, which chooses the sharding"
    words = launch.program.words if launch.program and not launch.tool else ()
    if source_of(launch).mentions(
        _SHARDS_A_TRAINER if program.uses_trainer else _OWN_ENGINE
    ) or any(re.search(f"{_OWN_ENGINE}|{_OWN_PARALLEL_FLAG}", word.text) for word in words):
        return "the program seems to shard the model by itself"
    return None


def _syncs_each_batch(launch: Launch) -> bool:
    """Otherwise the Trainer accumulates under no_sync, which keeps the gradients whole."""
    config = launch[TRAINER].setting("accelerator_config").raw if TRAINER in launch else None
    if isinstance(config, str) and "{" not in config and launch.program:
        config = launch.program.files.text_at_hand(config)
    return bool(re.search(r"(?i)sync_each_batch\W+true", str(config)))


class TorchLayout:
    """Reads the launch once, so that `build_state` is quick for any layout."""

    def __init__(self, launch: Launch, program: TrainingProgram) -> None:
        self._launch, self._program = launch, program
        self._fsdp = fsdp = _fsdp_options(launch)
        self._is_fsdp1 = bool(fsdp.entries) and fsdp.value("version") != 2
        self._optimizer, self._optimizer_phrase = Optimizer.assumed(optimizer_name(launch))
        self._mixed = program.switch("bf16") or program.switch("fp16")
        self._mixed |= program.text("mixed_precision") in HALF_TYPES
        self._loaded_bytes = {size: program.loaded_bytes(size) for size in (None, 2, 4)}
        self._other_engine = program.uses_other_engine
        # Before 1.15, Accelerate recomputes a layer part by part.
        self._wraps_as_modelled = not fsdp.entries or program.is_since("accelerate", "1.15")
        self._doubt = None if fsdp.entries else _why_sharding_is_unknown(launch, program)
        self._defers_reduction = not _syncs_each_batch(launch)

    def parallel(self) -> Parallel:
        tensor = self._fsdp.value("tp_size", 1)
        context = self._fsdp.value("cp_size", 1) * self._fsdp.value("sp_size", 1)
        data = max(1, self._launch.topology.world_size.value // max(1, tensor * context))
        return Parallel(tensor=tensor, context=context, data=data)

    def sharding(self) -> Sharding:
        fsdp, parallel = self._fsdp, self.parallel()
        if not fsdp.entries:
            return Sharding()
        ranks, offloads = parallel.data * parallel.context, bool(fsdp.value("cpu_offload"))
        if self._is_fsdp1:
            stage, hybrid = _STRATEGIES[
                str(fsdp.value("sharding_strategy", "FULL_SHARD")).lstrip("_")
            ]
            ranks = self._hybrid_ranks(ranks) if hybrid else ranks if stage else 1
        else:
            stage = 3 if fsdp.value("reshard_after_forward", True) else 2
            ranks = max(1, ranks // max(1, fsdp.value("dp_replicate_size", 1)))
        return Sharding(stage, ranks, offloads, offloads)

    def _hybrid_ranks(self, world: int) -> int:
        """torch goes by the visible GPUs, and where that works the guard leaves it so."""
        topology = self._launch.topology
        visible = topology.visible_gpus
        if visible.known and visible.value > 1 and world % visible.value == 0:
            return visible.value
        return topology.ranks_per_node.value if topology.ranks_per_node.value > 1 else world

    def build_state(self, workload: Workload) -> State:
        if self._other_engine:
            reason = "DeepSpeed or Megatron holds the model, and its settings are not known"
            raise NotKnown(Unknown(reason, "`trainguard check` says what was read"))
        parallel, sharding = workload.parallel or Parallel(), workload.sharding or Sharding()
        sharded = bool(sharding.stage or self._fsdp.entries)
        loaded = self._loaded_bytes[workload.model.stored_bytes if workload.model else None]
        world, compute_bytes = parallel.world_size, 2 if self._mixed else loaded
        state = replicated(self._optimizer, world, compute_bytes, loaded)
        # PEFT casts adapters up to fp32, as Accelerate does all that trains under mixed FSDP.
        if workload.lora or (sharded and self._mixed):
            wide = replicated(self._optimizer, world, compute_bytes, 4)
            state = wide._replace(frozen=state.frozen, autocast=state.autocast, least_share=1)
        assumptions = [self._optimizer_phrase, f"weights loaded in {loaded * 8} bits"]
        tracked = world == 1
        if sharded:
            state = self._sharded(state, parallel, sharding)
            tracked = not self._is_fsdp1 and self._wraps_as_modelled
            if not (self._is_fsdp1 or tracked):
                assumptions.append("the units and the recomputation of Accelerate 1.15 and later")
            if self._fsdp.value("auto_wrap_policy") == "SIZE_BASED_WRAP":
                tracked = False
                assumptions.append("one FSDP unit for each layer, in place of wrapping by size")
        elif world > 1:
            assumptions.append("DDP, since the launch asks for no sharding")
        plain = self._optimizer.modelled and self._optimizer.state_bytes == 8
        plain = plain and parallel.tensor * parallel.context == 1 and not sharding.offload_weights
        plain = plain and not (workload.quantization_bits or workload.fp8)
        validated = "state" if plain and (tracked or not workload.lora) else ""
        if validated and not workload.kernels and (tracked or self._is_fsdp1):
            validated = "tracker" if tracked else "rehearsal"
        return state._replace(
            least_share=state.least_share if self._optimizer.modelled else 0,
            weight_copies=Share(2 if workload.fp8 and not sharded else 0),
            validated=validated,
            assumptions=tuple(assumptions),
            doubts=(self._doubt,) if self._doubt else (),
        )

    def _sharded(self, whole: State, parallel: Parallel, sharding: Sharding) -> State:
        ranks, offloads, first = sharding.ranks, sharding.offload_weights, self._is_fsdp1
        replicas = parallel.data * parallel.context // ranks

        def shard(share: Share) -> Share:
            return Share(0 if offloads else share.bytes, ranks)

        name = "FSDP2"
        if first:
            layout = sharding.stage, bool(sharding.stage) and replicas > 1
            name = f"FSDP1 {next((n for n, each in _STRATEGIES.items() if each == layout), '')}"
        name += f" sharded over {counted(ranks, 'GPU')}{' with offload' if offloads else ''}"
        degrees = {
            "TP": parallel.tensor,
            "CP": parallel.context,
            "replicas": replicas * (not first),
        }
        name += "".join(f", {kind} {size}" for kind, size in degrees.items() if size > 1)
        host = whole.weights.bytes + whole.gradients.bytes + whole.optimizer.bytes
        return State(
            name,
            shard(whole.weights),
            shard(whole.gradients),
            shard(whole.optimizer),
            shard(whole.frozen),
            whole.compute_bytes,
            scratch=shard(whole.scratch),
            gathering=Gathering(
                ranks,
                reshard_after_forward=sharding.stage == 3,
                per_layer=self._fsdp.setting("auto_wrap_policy").raw != "NO_WRAP",
                ends_stay=first,
                by_rows=not first,
                defers_reduction=self._defers_reduction,
                replicated=replicas > 1 and not first,
                prefetches=not first
                or self._fsdp.setting("backward_prefetch").raw == "BACKWARD_PRE",
                flat=first,
            ),
            least_share=whole.least_share,
            host=Share(host * offloads, ranks),
            host_frozen=Share(whole.frozen.bytes * offloads, ranks),
            optimizer_may_shrink=whole.optimizer_may_shrink,
        )
