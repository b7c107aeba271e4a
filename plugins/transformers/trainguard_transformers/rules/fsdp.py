"""The Trainer's `fsdp_config`, and FSDP settings that have no effect."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import Finding, Launch, error, rule, source_of, warning
from trainguard_accelerate.sections import (
    FSDP,
    TRAINING_ARGUMENTS_SET,
    fsdp_values,
    switched_on,
    uses_deepspeed,
)
from trainguard_transformers.readers.fsdp import FSDP_CONFIG, PLUGIN_ARGUMENTS
from trainguard_transformers.sections import RECIPE, TRAINER

# Keys that people copy from Accelerate's config, each with the plugin's field and its type.
_ACCELERATE_KEYS = {
    "offload_params": ("cpu_offload", fsdp_values.SWITCH),
    "cpu_offload": ("cpu_offload", fsdp_values.SWITCH),
    "state_dict_type": ("state_dict_type", fsdp_values.STATE_DICT),
    "auto_wrap_policy": ("auto_wrap_policy", fsdp_values.POLICY),
    "backward_prefetch_policy": ("backward_prefetch", fsdp_values.PREFETCH),
}


@rule(
    "trainer-fsdp-config",
    "error",
    needs=(TRAINER, PLUGIN_ARGUMENTS),
    phases=[TRAINING_ARGUMENTS_SET],
)
def config_key(launch: Launch) -> Iterator[Finding]:
    """The Trainer refuses, misreads or ignores a key of its `fsdp_config`.

    Before transformers 5.10, `min_num_params` cannot be combined with
    `transformer_layer_cls_to_wrap`, and RAM-efficient loading needs `sync_module_states`. In a
    file, `"false"` in quotes counts as true for `activation_checkpointing` before 5.10, and for
    `cpu_offload` since 5.10.

    The keys differ from those of Accelerate's `fsdp_config`. The Trainer reads `version` since 5.0,
    and `cpu_offload`, `state_dict_type` and `auto_wrap_policy` since 5.10. It never reads
    `sharding_strategy`, `offload_params` or `backward_prefetch_policy`. A key that asks for what
    happens anyway is not reported.
    """
    config = launch[FSDP_CONFIG]
    size, classes = config.get("min_num_params"), config.get("transformer_layer_cls_to_wrap")
    sync, loading = config.get("sync_module_states"), config.get("cpu_ram_efficient_loading")
    before_rewrite = launch.versions.match("transformers", "<5.10")
    if before_rewrite and size and not isinstance(size.value, int | float):
        message = (
            f"{size.name} is {size.value!r} and not a number, so the Trainer raises TypeError."
        )
        yield error(message, "Write the number without quotes.", size)
    elif before_rewrite and size and classes and size.value and classes.value is not None:
        message = f"{size} and {classes} cannot be combined, so the Trainer raises ValueError."
        yield error(message, "Keep only one of them.", size)
    if (
        before_rewrite
        and sync
        and loading
        and f"{sync.value} {loading.value}".lower() == "false true"
    ):
        message = f"{sync} cannot be combined with {loading}, so the Trainer raises ValueError."
        yield error(message, f"Remove {sync.name}.", sync)
    quoted = config.get("activation_checkpointing" if before_rewrite else "cpu_offload")
    meant = fsdp_values.SWITCH.convert(quoted) if quoted and quoted.value else None
    if quoted and meant and not meant.value:
        message = f"{quoted.name} is the text {quoted.value!r}, which the Trainer treats as true."
        yield warning(message, "Write false without quotes.", quoted)
    elif FSDP in launch:
        yield from _ignored_keys(launch)


def _ignored_keys(launch: Launch) -> Iterator[Finding]:
    config, fsdp, trainer = launch[FSDP_CONFIG], launch[FSDP], launch[TRAINER]
    version = config.get("version")
    if version and version.convert(int).value != fsdp.version.value:
        message = f"The Trainer does not read {version}, so the job runs FSDP{fsdp.version.value}."
        fix = "Set fsdp_version in an Accelerate config, or export FSDP_VERSION."
        yield warning(message, fix, version)
    strategy = config.get("sharding_strategy")
    asked = strategy and fsdp_values.STRATEGY.convert(strategy)
    if asked and asked.value not in ("FULL_SHARD", fsdp.sharding_strategy.raw):
        message = f"The Trainer does not read {asked}, so it has no effect."
        yield warning(message, "Set fsdp_sharding_strategy in an Accelerate config.", asked)
    # A script that names a key, other than to write the config, may apply that key itself.
    written_in_script = isinstance(trainer.fsdp_config.raw, dict) and RECIPE not in launch
    fixes = {
        "cpu_offload": f"Add offload to the options of {trainer.fsdp.name}.",
        "backward_prefetch": "Rename the key to backward_prefetch.",
    }
    for key, (field, expected) in _ACCELERATE_KEYS.items():
        asked = expected.convert(config[key]) if key in config else None
        if field == "backward_prefetch" and fsdp.version.value != 1:
            continue
        if not asked or not asked.value or source_of(launch).text.count(key) > written_in_script:
            continue
        if asked.value != (actual := fsdp[field].value):
            yield warning(
                f"The Trainer does not read {asked}, so {field} is {actual}.",
                fixes.get(field, f"Set fsdp_{field} in an Accelerate config."),
                asked,
            )


@rule("trainer-fsdp-ignored", "warning", needs=TRAINER, phases=[TRAINING_ARGUMENTS_SET])
def ignored(launch: Launch) -> Iterator[Finding]:
    """The job has FSDP settings, but the Trainer does not run FSDP.

    The Trainer's `fsdp_config` alone does not turn FSDP on. The Trainer's `deepspeed` setting has
    priority over the launcher's FSDP mode.
    """
    trainer = launch[TRAINER]
    option, config, deepspeed = trainer.fsdp, trainer.fsdp_config, trainer.deepspeed
    if FSDP in launch or (option.given and option.value):
        return
    if uses_deepspeed(launch):
        if deepspeed.given and switched_on(launch, "ACCELERATE_USE_FSDP"):
            message = f"{deepspeed} selects DeepSpeed, so the launcher's FSDP mode has no effect."
            yield warning(message, "Use either FSDP or DeepSpeed.", deepspeed)
    # A recipe that is checked alone may be launched with an Accelerate config for FSDP.
    elif config.given and not (launch.in_launcher or launch.is_lone_config) and not option.value:
        filled = any(config.value.values()) if isinstance(config.value, dict) else config.value
        if filled:
            message = f"{config.name} is given without {option.name}, so the job runs unsharded."
            yield warning(message, f"Add {option.written_as('full_shard')}.", config)
