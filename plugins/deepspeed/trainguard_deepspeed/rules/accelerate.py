"""A DeepSpeed config against Accelerate's flags and YAML."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from trainguard.api import Finding, Launch, Setting, Settings, error, rule, warning
from trainguard_deepspeed.config import BATCH, MICRO, Config
from trainguard_deepspeed.readers.auto_values import ACCELERATE_OPTIONS
from trainguard_deepspeed.readers.locate import accelerate_config_file, uses_accelerate_plugin
from trainguard_deepspeed.rules.judging import on_config, spelt
from trainguard_deepspeed.rules.precision import model_dtype

_NONE = Settings()


@rule("deepspeed-yaml-beside-file", "error", needs="accelerate.yaml")
def yaml_beside_file(launch: Launch) -> Iterable[Finding]:
    """Accelerate's YAML sets what belongs in the DeepSpeed config file that is also given.

    With `deepspeed_config_file`, or the Trainer's `--deepspeed`, the YAML may not hold
    `mixed_precision` (even `'no'`), the stage, offloading, clipping, accumulation or
    `zero3_save_16bit_model`. Every worker raises a `ValueError`. A `--mixed_precision` flag excuses
    the first.
    """
    yaml = launch.sections["accelerate.yaml"]
    named = launch.sections.get("trainer", _NONE).entries.get("deepspeed")
    if not (named and named.given and named.raw):
        named = accelerate_config_file(launch)
    if not named or not uses_accelerate_plugin(launch):
        return
    keys = [f"deepspeed_config.{name}" for name in (*ACCELERATE_OPTIONS, "mixed_precision")]
    clashes = [yaml[key] for key in keys if key in yaml]
    precision = yaml.entries.get("mixed_precision")
    flags = launch.sections.get("accelerate.flags", _NONE)
    if precision and precision.raw is not None and flags.get("mixed_precision") is None:
        clashes.append(precision)
    if clashes:
        message = (
            f"Accelerate refuses {', '.join(map(str, clashes))} in its YAML beside a "
            f"deepspeed_config_file ({named}), so every worker raises a ValueError."
        )
        fix = 'Delete them from the YAML. Set them in the DeepSpeed file, or by flag over "auto".'
        # A YAML on its own may yet be launched with flags that excuse it.
        yield (error if launch.launcher else warning)(message, fix, clashes[0])


@rule("deepspeed-accelerate-flag-ignored", "warning", needs=("deepspeed", "accelerate.flags"))
@on_config
def accelerate_flag_ignored(config: Config) -> Iterable[Finding]:
    """A flag of `accelerate launch` silently loses to the DeepSpeed config file.

    Flags such as `--zero_stage` and `--mixed_precision` only fill values that are `"auto"`. A fixed
    value wins, and so does the default of a key that the file leaves out.
    """
    for flag, path, applies in _wishes(config) if config.written else ():
        if not applies and path not in config.sources:
            written = config.written.get(path)
            cause = f"has {spelt(written)}" if written else f"has no {path}"
            message = f"{flag} is silently ignored, since the DeepSpeed config file {cause}."
            yield warning(message, f'Set {path} to "auto" in the file, or drop the flag.', flag)


def _wishes(config: Config) -> Iterator[tuple[Setting[Any], str, bool]]:
    """Each flag, the key that it is meant for, and whether that key has its value anyway."""
    flags = config.launch.sections["accelerate.flags"].entries
    for name, (path, convert, default) in ACCELERATE_OPTIONS.items():
        if name in flags and (asked := convert(flags[name].value)) is not None:
            unset = {"zero_stage": 0, "gradient_clipping": 1.0}.get(name, default)
            yield flags[name], path, asked == convert(config.value(path, unset))
    precision = flags.get("mixed_precision")
    if precision and precision.value in ("no", "fp16", "bf16") and not config.mismatches:
        used = model_dtype(config)
        # Where each names another half precision, that is an error with a rule of its own.
        if (precision.value == "no") != (used == "fp32"):
            yield precision, f"{precision.value if used == 'fp32' else used}.enabled", False


@rule("deepspeed-yaml-batch-ignored", "warning", needs="accelerate.yaml")
def yaml_batch_ignored(launch: Launch) -> Iterable[Finding]:
    """A batch size in Accelerate's YAML is silently ignored.

    Accelerate takes the micro batch from the data loader or the DeepSpeed config file.
    """
    for key in (MICRO, BATCH):
        setting = launch.sections["accelerate.yaml"].entries.get(f"deepspeed_config.{key}")
        if setting and setting.value != "auto" and uses_accelerate_plugin(launch):
            message = f"{setting} is silently ignored: Accelerate does not read it from its YAML."
            fix = "Set the data loader's batch size, or move it to a deepspeed_config_file."
            yield warning(message, fix, setting)


@rule("deepspeed-zero-block-missing", "error", needs="deepspeed")
@on_config
def zero_block_missing(config: Config) -> Iterable[Finding]:
    """The Trainer and Accelerate refuse a DeepSpeed config without a `zero_optimization` block."""
    if config.consumer in ("trainer", "accelerate") and not config.is_block("zero_optimization"):
        message = "The DeepSpeed config has no zero_optimization block, so Accelerate raises."
        yield error(message, 'Add "zero_optimization": {"stage": 0}.', config.origin)
