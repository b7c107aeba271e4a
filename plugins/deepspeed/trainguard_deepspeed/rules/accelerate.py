"""Rules that compare a DeepSpeed config with Accelerate's flags and YAML."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from trainguard.api import Finding, Launch, Setting, Settings, error, listed, rule, warning
from trainguard_accelerate.sections import ACCELERATE, ACCELERATE_FLAGS, ACCELERATE_YAML
from trainguard_accelerate.sections import uses_deepspeed as uses_accelerate_plugin
from trainguard_deepspeed.config import BATCH, CONFIG, MICRO
from trainguard_deepspeed.phases import ONCE_COMPLETE
from trainguard_deepspeed.readers.auto_values import ACCELERATE_OPTIONS
from trainguard_deepspeed.readers.detection import accelerate_config_file, trainer_config
from trainguard_deepspeed.rules.precision import model_dtype
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_deepspeed.usage import USAGE


@rule("deepspeed-yaml-beside-file", "error", needs=ACCELERATE_YAML)
def yaml_beside_file(launch: Launch) -> Iterable[Finding]:
    """Accelerate's YAML has DeepSpeed settings, although a DeepSpeed config file is also given.

    With `deepspeed_config_file` or the Trainer's `--deepspeed`, the YAML must not set the stage,
    offloading, clipping, accumulation, `zero3_save_16bit_model` or `mixed_precision` (not even to
    `'no'`). Every worker raises a `ValueError`. `mixed_precision` is allowed if the launcher also
    gets the flag `--mixed_precision`.
    """
    yaml = launch[ACCELERATE_YAML]
    named = trainer_config(launch)
    if not (named and named.given):
        named = accelerate_config_file(launch)
    # The launcher tells the workers about these keys only if it is itself in DeepSpeed mode.
    if not named or not launch[ACCELERATE].use_deepspeed.value:
        return
    keys = [f"deepspeed_config.{name}" for name in (*ACCELERATE_OPTIONS, "mixed_precision")]
    clashes = [yaml[key] for key in keys if key in yaml]
    precision = yaml.entries.get("mixed_precision")
    flags = launch.get(ACCELERATE_FLAGS) or Settings()
    if precision and precision.raw is not None and flags.get("mixed_precision") is None:
        clashes.append(precision)
    if clashes:
        message = (
            f"Accelerate's YAML sets {listed(clashes)}, and {named} gives a DeepSpeed config too. "
            "Accelerate does not allow that beside a deepspeed_config_file, so every worker "
            "raises a ValueError."
        )
        fix = (
            "Delete these keys from the YAML. Set them in the DeepSpeed config, "
            'or write "auto" there and pass them as flags.'
        )
        # A YAML that is checked alone may later be launched with a --mixed_precision flag.
        yield (error if launch.launcher else warning)(message, fix, clashes[0])


@rule("deepspeed-accelerate-flag-ignored", "warning", needs=(DEEPSPEED, ACCELERATE_FLAGS))
def accelerate_flag_ignored(launch: Launch) -> Iterable[Finding]:
    """A flag of `accelerate launch` has no effect, because the DeepSpeed config file overrides it.

    Flags such as `--zero_stage` and `--mixed_precision` only replace values that are `"auto"`. A
    fixed value wins over the flag, and so does the default of a key that the file leaves out.
    """
    config = launch[CONFIG]
    for flag, path, applies in _requests(launch) if config.written else ():
        if not applies and not config.comes_from_flag(path):
            written = config.written.get(path)
            cause = f"has {written}" if written else f"has no {path}"
            message = f"{flag} is silently ignored, because the DeepSpeed config file {cause}."
            yield warning(message, f'Set {path} to "auto" in the file, or remove the flag.', flag)


def _requests(launch: Launch) -> Iterator[tuple[Setting[Any], str, bool]]:
    """Yield each flag, the key that it should fill, and whether the key has that value."""
    config, usage = launch[CONFIG], launch[USAGE]
    flags = launch[ACCELERATE_FLAGS].entries
    for name, (path, convert, default) in ACCELERATE_OPTIONS.items():
        if name in flags and (asked := convert(flags[name].value)) is not None:
            unset = {"zero_stage": 0, "gradient_clipping": 1.0}.get(name, default)
            yield flags[name], path, asked == convert(config.value(path, unset))
    precision = flags.get("mixed_precision")
    if precision and precision.value in ("no", "fp16", "bf16") and not usage.mismatches:
        used = model_dtype(config)
        # If one says fp16 and the other bf16, deepspeed-fp16-and-bf16 reports it.
        if (precision.value == "no") != (used == "fp32"):
            yield precision, f"{precision.value if used == 'fp32' else used}.enabled", False


@rule("deepspeed-yaml-batch-ignored", "warning", needs=ACCELERATE_YAML)
def yaml_batch_ignored(launch: Launch) -> Iterable[Finding]:
    """A batch size in Accelerate's YAML is silently ignored.

    Accelerate takes the micro batch from the data loader or the DeepSpeed config file.
    """
    for key in (MICRO, BATCH):
        setting = launch[ACCELERATE_YAML].entries.get(f"deepspeed_config.{key}")
        if setting and setting.value != "auto" and uses_accelerate_plugin(launch):
            message = f"{setting} is silently ignored. Accelerate does not read it from its YAML."
            fix = "Set the data loader's batch size, or move it to a deepspeed_config_file."
            yield warning(message, fix, setting)


@rule("deepspeed-zero-block-missing", "error", needs=DEEPSPEED, phases=ONCE_COMPLETE)
def zero_block_missing(launch: Launch) -> Iterable[Finding]:
    """The Trainer and Accelerate refuse a DeepSpeed config without a `zero_optimization` block."""
    config, usage = launch[CONFIG], launch[USAGE]
    if usage.consumer in ("trainer", "accelerate") and not config.is_block("zero_optimization"):
        message = "The DeepSpeed config has no zero_optimization block, so Accelerate refuses it."
        yield error(message, 'Add "zero_optimization": {"stage": 0}.', config.origin)
