"""Trainer settings that conflict with FSDP, with DeepSpeed or with the launcher's settings."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import Finding, Launch, error, listed, rule, warning
from trainguard_accelerate.sections import (
    FSDP,
    TRAINING_ARGUMENTS_SET,
    caller_arguments,
    fsdp_values,
    uses_deepspeed,
)
from trainguard_transformers.readers.fsdp import PLUGIN_ARGUMENTS
from trainguard_transformers.sections import TRAINER

# The fields that both the launcher and the Trainer may set, with the FSDP version that reads each.
_SHARED_FIELDS = {
    "version": None,
    "state_dict_type": None,
    "auto_wrap_policy": None,
    "cpu_ram_efficient_loading": None,
    "reshard_after_forward": 2,
    "sharding_strategy": 1,
    "backward_prefetch": 1,
    "forward_prefetch": 1,
    "use_orig_params": 1,
}
_FAILS = "so the Trainer raises ValueError"


@rule("trainer-sharding-conflict", "error", needs=TRAINER, phases=[TRAINING_ARGUMENTS_SET])
def sharding_conflict(launch: Launch) -> Iterator[Finding]:
    """The Trainer does not accept a setting together with FSDP or DeepSpeed.

    It fails only after the model has loaded. FSDP's activation checkpointing cannot be combined
    with the Trainer's `gradient_checkpointing`. `save_only_model` cannot be combined with
    `load_best_model_at_end`, or with a sharded state dict since transformers 4.50. The Trainer's
    `fsdp` setting needs a distributed launch, and cannot be combined with DeepSpeed.
    """
    trainer, fsdp = launch[TRAINER], launch.get(FSDP)
    only_model = trainer.setting("save_only_model")
    sharded = fsdp is not None or uses_deepspeed(launch)
    if sharded and only_model.is_known_true() and trainer.is_on("load_best_model_at_end"):
        yield error(
            f"{only_model} and {trainer['load_best_model_at_end']} cannot be combined under"
            f" {'FSDP' if fsdp else 'DeepSpeed'}, {_FAILS}.",
            "Keep only one of them.",
            only_model,
        )
    option = trainer.fsdp
    if option.given and uses_deepspeed(launch) and option.value:
        other = trainer.deepspeed if trainer.deepspeed.given else "the launcher's DeepSpeed mode"
        message = f"{option} and {other} cannot be combined, {_FAILS}."
        yield error(message, "Use either FSDP or DeepSpeed.", option)
    if fsdp is None:
        return
    if option.given and option.value and caller_arguments(launch).lacks_process_group:
        yield error(
            f"{option} needs a distributed launch, but the job is one plain process, {_FAILS}.",
            "Start 2 or more processes with torchrun or accelerate launch.",
            option,
        )
    if trainer.is_on("gradient_checkpointing") and fsdp.activation_checkpointing.value:
        own = trainer.gradient_checkpointing
        yield error(
            f"{own.describe()} and {fsdp.activation_checkpointing} cannot be combined, {_FAILS}.",
            f"Write {own.written_as('false')}. FSDP's own checkpointing needs fewer all-gathers.",
            own,
        )
    state = fsdp.state_dict_type
    in_shards = only_model.is_known_true() and state.value == "SHARDED_STATE_DICT"
    if in_shards and launch.versions.match("transformers", ">=4.50"):
        message = f"{only_model} cannot be combined with {state.describe()}, {_FAILS}."
        fix = f"Write {state.written_as('FULL_STATE_DICT')}, or remove {only_model.name}."
        yield error(message, fix, only_model)


# A worker cannot tell the launcher's defaults from what the user asked for.
@rule("trainer-overrides-launcher", "warning", needs=TRAINER, when=lambda it: not it.in_worker)
def overrides_launcher(launch: Launch) -> Iterator[Finding]:
    """A Trainer setting replaces a value that the launcher was given.

    If the Trainer's `fsdp` setting is on, the Trainer sets up FSDP from its own `fsdp_config` and
    its own defaults, and these replace the launcher's `fsdp_config`. The Trainer's `fp16` and
    `bf16` replace the launcher's `mixed_precision`.
    """
    trainer, env = launch[TRAINER], launch.env
    precision = env.setting("ACCELERATE_MIXED_PRECISION")
    for used, other in (("fp16", "bf16"), ("bf16", "fp16")):
        if trainer.is_on(used) and not trainer.is_on(other) and precision.raw == other:
            message = (
                f"{trainer[used].describe()} replaces {precision}, so the job trains in {used}."
            )
            yield warning(message, "Ask for the same precision in both places.", trainer[used])
    arguments, fsdp = launch.get(PLUGIN_ARGUMENTS), launch.get(FSDP)
    if arguments is None or fsdp is None:
        return
    replaced = []
    for field, version in _SHARED_FIELDS.items():
        old = env.entries.get(fsdp_values.variable_of(field))
        if old and old.given and field in arguments and version in (None, fsdp.version.value):
            expected = fsdp_values.STRATEGY if field == "sharding_strategy" else fsdp_values.SWITCH
            meaning = old if field == "version" else expected.convert(old) or old
            if str(meaning.value).lower() != str(fsdp[field].value).lower():
                replaced.append(f"{old} with {fsdp[field].value!s}")
    if replaced:
        yield warning(
            f"{trainer.fsdp} makes the Trainer set up FSDP by itself. It replaces the launcher's"
            f" {listed(replaced)}.",
            f"Remove {trainer.fsdp.name} to keep the launcher's settings, or repeat them in the"
            f" Trainer's {trainer.fsdp_config.name}.",
            trainer.fsdp,
        )
