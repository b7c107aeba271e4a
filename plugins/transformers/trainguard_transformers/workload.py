"""Describes a Hugging Face training program for estimates."""

from __future__ import annotations

import os
import re

from trainguard.api import Launch, dest_of, source_of
from trainguard.cost import Workload
from trainguard_accelerate.sections import FSDP
from trainguard_transformers.state import TorchLayout
from trainguard_transformers.training_program import TrainingProgram

# Flags that only a training program takes, and the sections that only one has.
_TRAINING_FLAGS = {"do_train", "learning_rate", "lr", "per_device_train_batch_size", "use_peft"}
_TRAINING_SECTIONS = {"trainer", "accelerate", "fsdp", "deepspeed"}
# The name of a script that uses a training launcher for something else.
_OTHER_WORK = r"(?!.*(train|tun|sft)).*(chat|convert|eval|generat|infer|predict|serv)"
# Flags that quantize the model, or make it one part of another.
_NOT_MODELLED = r"qlora|quantiz|^bits$|vision_tower"
# The settings that change the memory a lot, apart from the batch.
_DECISIVE = ("tuning", "quantization_bits")
_SAVINGS = {"gradient_checkpointing": "recomputation", "fused_loss": "fused loss"}
# These methods compute the logits of one model for one batch, as plain training does.
_PLAIN_OBJECTIVES = (None, "sft")
# These have a small head in place of the logits.
_WITHOUT_LOGITS = ("rm", "reward", "classification")


def describe(launch: Launch) -> Workload:
    program = TrainingProgram(launch)
    layout, fsdp = TorchLayout(launch, program), launch.get(FSDP)
    recompute = program.switch("gradient_checkpointing")
    recompute |= bool(fsdp and fsdp.activation_checkpointing.is_known_true())
    lora, attention = program.lora(), program.text("attn_implementation")
    kernels, objective = program.kernels(), program.text("objective")
    assumptions = [] if kernels else ["no fused norms or loss"]
    assumptions += [] if lora else ["every parameter trains"]
    omissions = []
    if objective in _WITHOUT_LOGITS:
        kernels = {**(kernels or {}), "loss": "fused"}
    if objective not in _PLAIN_OBJECTIVES:
        omissions.append(
            f"the further models and batches of the method {objective} are not counted"
        )
    sizes = {"seq_len": "seq_len", "micro_batch": "per_device_train_batch_size"}
    return Workload(
        build_state=layout.build_state,
        model_name=program.text("model"),
        parallel=layout.parallel(),
        sharding=layout.sharding(),
        seq_len=program.count("seq_len"),
        micro_batch=program.count("per_device_train_batch_size"),
        accumulation=program.count("gradient_accumulation_steps"),
        may_be_shorter=program.may_be_shorter,
        steps=program.count("max_steps"),
        recompute=recompute,
        lora=lora,
        quantization_bits=program.count("quantization_bits"),
        fp8=program.text("mixed_precision") == "fp8",
        eager_attention=attention == "eager" if attention else None,
        kernels=kernels,
        compiled=program.switch("torch_compile") or program.switch("dynamo_backend"),
        overlaps=frozenset({"gradients", "parameters"}),
        trains_all=not lora and program.proves_full_training(),
        may_need_less=program.may_need_less(),
        assumptions=tuple(assumptions),
        doubts=tuple(_doubts(launch, program)),
        omissions=tuple(omissions),
        possible_savings=tuple(name for key, name in _SAVINGS.items() if program.why_unknown(key)),
        unread=tuple(field for field, key in sizes.items() if program.why_unknown(key)),
        fallback=True,
    )


def _doubts(launch: Launch, program: TrainingProgram) -> list[str]:
    words = launch.program.words if launch.program else ()
    fields = {dest_of(word.text) for word in words if word.text.startswith("--")}
    doubts = [reason for key in _DECISIVE if (reason := program.why_unknown(key))]
    quantized = program.switch("quantization_bits")
    if program.text("tuning") == "other" or (quantized and not program.lora()):
        doubts.append("only a part of the model trains, in a way that is not modelled")
    if not quantized and any(re.search(_NOT_MODELLED, field) for field in fields):
        doubts.append("the program's own flags quantize or extend the model")
    if not _seems_to_train(launch, program, fields):
        doubts.append("the program does not seem to train")
    return list(dict.fromkeys(doubts))


def _seems_to_train(launch: Launch, program: TrainingProgram, fields: set[str]) -> bool:
    """Converters, servers and evaluations name a model too."""
    asks = (
        fields & {"do_train", "do_eval", "do_predict"} or "args.do_train" in source_of(launch).text
    )
    if asks and program.uses_trainer and not program.switch("do_train"):
        return False
    script = launch.program.words[0].text if launch.program and launch.program.words else ""
    if re.match(_OTHER_WORK, os.path.basename(script)):
        return False
    return bool(fields & _TRAINING_FLAGS or _TRAINING_SECTIONS & launch.sections.keys())
