"""A Hugging Face training program under DDP or FSDP, for estimates of memory."""

from __future__ import annotations

import os
import re

from trainguard.api import Launch, NotKnown, Settings, Unknown, counted, dest_of, source_of
from trainguard.cost import Gathering, Optimizer, Parallel, Share, State, Workload, replicated
from trainguard_accelerate.sections import FSDP
from trainguard_transformers.training_program import TrainingProgram

_HALF = ("bf16", "fp16", "fp8", "bfloat16", "float16")
# Flags that only a training program takes, and the sections that only one has.
_TRAINING_FLAGS = {"do_train", "learning_rate", "lr", "per_device_train_batch_size", "use_peft"}
_TRAINING_SECTIONS = {"trainer", "accelerate", "fsdp", "deepspeed"}
# The name of a script that uses a training launcher for something else.
_OTHER_WORK = r"(?!.*(train|tun|sft)).*(chat|convert|eval|generat|infer|predict|serv)"
# Flags that quantize the model, or make it one part of another.
_NOT_MODELLED = r"qlora|quantiz|^bits$|vision_tower"
# In a program or its arguments, these suggest that it shards the model by itself.
_OWN_ENGINE = r"(?i)deepspeed|fsdp|fully_?shard|lightning|megatron|colossalai"


def describe(launch: Launch) -> Workload | None:
    if "megatron" in launch.sections:
        return None
    flags = TrainingProgram(launch)
    fsdp = launch.get(FSDP) or Settings()
    recompute = (
        flags.switch("gradient_checkpointing") or fsdp.setting("activation_checkpointing").raw
    )
    lora, attention = flags.lora(), flags.text("attn_implementation")
    assumptions = ["no fused norms or loss"]
    if not lora:
        assumptions.append("every parameter trains")
    if flags.quantized:
        assumptions.append("an unquantized base model, since quantization is not modelled")
    workload = Workload(
        model_name=flags.text("model"),
        seq_len=flags.count("seq_len"),
        micro_batch=flags.count("per_device_train_batch_size"),
        accumulation=flags.count("gradient_accumulation_steps"),
        recompute=recompute is True,
        lora=lora,
        eager_attention=attention == "eager" if attention else None,
        trains_all=not lora and flags.proves_full_training(),
        doubtful=_is_doubtful(launch, flags),
        assumptions=tuple(assumptions),
    )
    if "deepspeed" in launch.sections:
        return workload._replace(state_backed=not lora)
    if flags.uses_other_engine:
        reason = "DeepSpeed or Megatron holds the model, and its settings are not known"
        raise NotKnown(Unknown(reason, "`trainguard check` says what was read"))
    return _held(launch, flags, fsdp).over(workload)


def _is_doubtful(launch: Launch, flags: TrainingProgram) -> bool:
    words = launch.program.words if launch.program else ()
    fields = {dest_of(word.text) for word in words if word.text.startswith("--")}
    if flags.quantized or any(re.search(_NOT_MODELLED, field) for field in fields):
        return True
    text = " ".join([source_of(launch).text, *(word.text for word in words)])
    if not {"fsdp", "deepspeed"} & launch.sections.keys() and re.search(_OWN_ENGINE, text):
        return True
    return not _seems_to_train(launch, flags, fields)


def _seems_to_train(launch: Launch, flags: TrainingProgram, fields: set[str]) -> bool:
    """Converters, servers and evaluations name a model too."""
    asks = (
        fields & {"do_train", "do_eval", "do_predict"} or "args.do_train" in source_of(launch).text
    )
    if asks and "trainer" in launch.sections and not flags.switch("do_train"):
        return False
    script = launch.program.words[0].text if launch.program and launch.program.words else ""
    if re.match(_OTHER_WORK, os.path.basename(script)):
        return False
    return bool(fields & _TRAINING_FLAGS or _TRAINING_SECTIONS & launch.sections.keys())


def _wraps_as_modelled(launch: Launch) -> bool:
    """Before 1.15, Accelerate recomputes a layer part by part; before 1.14 its units differ too."""
    try:
        return launch.versions.match("accelerate", ">=1.15")
    except NotKnown:
        return True


def _held(launch: Launch, flags: TrainingProgram, fsdp: Settings) -> Workload:
    optimizer, assumption = Optimizer.assumed(flags.text("optim"))
    mixed = flags.switch("bf16") or flags.switch("fp16") or flags.text("mixed_precision") in _HALF
    loaded_bytes = 2 if flags.text("dtype") in _HALF else 4
    world, compute_bytes = launch.topology.world_size.value, 2 if mixed else loaded_bytes
    state = replicated(optimizer, world, compute_bytes, loaded_bytes)
    # PEFT casts adapters up to fp32, as Accelerate does all that trains under mixed FSDP.
    if flags.lora() or (fsdp.entries and mixed):
        wide = replicated(optimizer, world, compute_bytes, 4)
        state = wide._replace(frozen=state.frozen, autocast=state.autocast, least_share=1)
    parallel = Parallel()
    if fsdp.entries:
        context = fsdp.value("cp_size", 1) * fsdp.value("sp_size", 1)
        parallel = Parallel(tensor=fsdp.value("tp_size", 1), context=context)
        state = _sharded(launch, fsdp, state)
        degrees = {"TP": parallel.tensor, "CP": context, "replicas": _replicas(fsdp)}
        extras = "".join(f", {name} {size}" for name, size in degrees.items() if size > 1)
        state = state._replace(name=state.name + extras)
    if not optimizer.modelled:
        state = state._replace(least_share=0)
    assumptions = [assumption, f"weights loaded in {loaded_bytes * 8} bits"]
    if world > 1 and not fsdp.entries:
        assumptions.append("DDP, since the launch asks for no sharding")
    second = fsdp.value("version") == 2
    tracked = _wraps_as_modelled(launch) if second else world == 1 and not fsdp.entries
    if second and not tracked:
        assumptions.append("the units and the recomputation of Accelerate 1.15 and later")
    if fsdp.value("auto_wrap_policy") == "SIZE_BASED_WRAP":
        tracked = False
        assumptions.append("one FSDP unit for each layer, in place of wrapping by size")
    plain = optimizer == Optimizer() and parallel == Parallel() and not flags.quantized
    plain = plain and not fsdp.value("cpu_offload")
    return Workload(
        state,
        parallel=parallel,
        state_backed=plain and (tracked or (loaded_bytes == 4 and not flags.lora())),
        peak_backed=plain and tracked,
        assumptions=tuple(assumptions),
    )


def _replicas(fsdp: Settings) -> int:
    return int(fsdp.value("dp_replicate_size", 1)) if fsdp.value("version") == 2 else 1


def _shard_ranks(launch: Launch, fsdp: Settings) -> tuple[str, int, bool]:
    """The layout's name, the ranks of a shard group, and whether a layer is freed after use."""
    world = launch.topology.world_size.value
    if fsdp.value("version") == 2:
        others = _replicas(fsdp) * fsdp.value("tp_size", 1)
        return "FSDP2", max(1, world // others), bool(fsdp.value("reshard_after_forward", True))
    strategy = fsdp.value("sharding_strategy")
    ranks = 1 if strategy == "NO_SHARD" else world
    if strategy.startswith("HYBRID"):
        ranks = launch.topology.ranks_per_node.value
        visible = launch.topology.visible_gpus
        # torch goes by the visible GPUs, and where that works the guard leaves it so.
        if visible.known and visible.value > 1 and world % visible.value == 0:
            ranks = visible.value
        elif ranks == 1:
            ranks = world
    return f"FSDP1 {strategy}", ranks, strategy in ("FULL_SHARD", "HYBRID_SHARD")


def _sharded(launch: Launch, fsdp: Settings, whole: State) -> State:
    name, ranks, reshards = _shard_ranks(launch, fsdp)
    second, offloads = fsdp.value("version") == 2, fsdp.value("cpu_offload")

    def shard(share: Share) -> Share:
        return Share(0 if offloads else share.bytes, ranks)

    return State(
        f"{name} sharded over {counted(ranks, 'GPU')}{' with offload' if offloads else ''}",
        shard(whole.weights),
        shard(whole.gradients),
        shard(whole.optimizer),
        shard(whole.frozen),
        whole.compute_bytes,
        scratch=shard(whole.scratch),
        gathering=Gathering(
            ranks,
            reshards,
            per_layer=fsdp.value("auto_wrap_policy") != "NO_WRAP",
            ends_stay=not second,
            by_rows=second,
            # Accelerate accumulates under no_sync.
            defers_reduction=True,
            replicated=_replicas(fsdp) > 1,
        ),
        least_share=whole.least_share,
    )
