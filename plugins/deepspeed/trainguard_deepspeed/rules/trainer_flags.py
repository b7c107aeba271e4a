"""Flags of the Trainer that a DeepSpeed config silently overrides."""

from __future__ import annotations

import re
from collections.abc import Iterable

from trainguard.api import Finding, Launch, note, rule, warning
from trainguard_deepspeed.config import ACCUMULATION, BATCH, CONFIG
from trainguard_deepspeed.phases import ONCE_COMPLETE
from trainguard_deepspeed.releases import RELEASES
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_deepspeed.usage import USAGE

_SAME_SCHEDULE = {
    "WarmupLR": ("constant", "constant_with_warmup"),
    "WarmupDecayLR": ("linear",),
    "WarmupCosineLR": ("cosine", "cosine_with_min_lr"),
}
# For each flag: the key that passes it to Adam or a warm-up, and the default without that key.
_REACHED_BY_A_KEY = {
    "learning_rate": ("optimizer.params.lr", 1e-3),
    "weight_decay": ("optimizer.params.weight_decay", 0),
    "adam_epsilon": ("optimizer.params.eps", 1e-8),
    "adam_beta1": ("optimizer.params.betas", 0.9),
    "adam_beta2": ("optimizer.params.betas", 0.999),
    "warmup_steps": ("scheduler.params.warmup_num_steps", 1000),
    "warmup_ratio": ("scheduler.params.warmup_num_steps", None),
}


@rule(
    "deepspeed-clipping-ignored",
    "warning",
    needs=DEEPSPEED,
    per_release=RELEASES,
    phases=ONCE_COMPLETE,
)
def clipping_ignored(launch: Launch) -> Iterable[Finding]:
    """`--max_grad_norm` is not applied, because the config has no `gradient_clipping` key.

    DeepSpeed does the clipping, and the flag reaches it only through that key. Without the key,
    DeepSpeed clips at 1.0 since 0.19.3. Earlier releases do not clip.
    """
    config, usage, release = launch[CONFIG], launch[USAGE], RELEASES.of(launch)
    flag = usage.trainer.entries.get("max_grad_norm")
    if flag is None or "gradient_clipping" in config.entries or not (flag.given or flag.known):
        return
    if (flag.value or 0) != release.entries["gradient_clipping"]["default"]:
        message = (
            f"{flag} is silently ignored, because the DeepSpeed config has no gradient_clipping "
            "key. DeepSpeed uses its default, which is 1.0 since 0.19.3 and no clipping before."
        )
        fix = 'Add "gradient_clipping": "auto".'
        yield (warning if flag.given else note)(message, fix, flag if flag.given else config.origin)


@rule("deepspeed-trainer-flag-ignored", "warning", needs=DEEPSPEED, phases=ONCE_COMPLETE)
def trainer_flag_ignored(launch: Launch) -> Iterable[Finding]:
    """The config's `scheduler` or `optimizer` block silently overrides a flag of the Trainer.

    A `scheduler` block overrides `--lr_scheduler_type`, and an `optimizer` block overrides
    `--optim`. Nothing is reported if both name the same thing.

    Flags such as `--learning_rate` reach a block only through a key that is `"auto"`. If the block
    leaves the key out, DeepSpeed uses its own default. Before Accelerate 1.7, the same is true of
    `--gradient_accumulation_steps`.
    """
    config, usage = launch[CONFIG], launch[USAGE]
    for block, field in (("scheduler", "lr_scheduler_type"), ("optimizer", "optim")):
        flag, kind = usage.trainer.entries.get(field), config.entries.get(f"{block}.type")
        if not (flag and flag.given and kind):
            continue
        asked, used = str(flag.value).lower(), str(kind.value)
        if block == "scheduler":
            same = asked in _SAME_SCHEDULE.get(used, ())
        else:
            same = asked.startswith(used.lower()) and "bit" not in asked
        if not same:
            message = f"{flag} is silently ignored, because the DeepSpeed config has {kind}."
            yield warning(message, f"Delete the {block} block, or the flag.", flag)
    yield from _flags_without_a_key(launch)


def _flags_without_a_key(launch: Launch) -> Iterable[Finding]:
    config, usage = launch[CONFIG], launch[USAGE]
    for field, (path, default) in _REACHED_BY_A_KEY.items():
        flag = usage.trainer.entries.get(field)
        kind = config.entries.get(path.partition(".")[0] + ".type")
        if not (flag and flag.given and kind and re.match("(?i)adam|warmup", str(kind.raw))):
            continue
        scheduled = field == "learning_rate" and config.get("scheduler.params.warmup_max_lr")
        if config.get(path) is None and not scheduled and flag.value not in (None, default):
            message = f"{flag} is silently ignored, because the config's {kind} has no {path}."
            yield warning(message, f'Set {path} to "auto".', flag)
    steps = usage.trainer.entries.get(ACCUMULATION)
    # With train_batch_size the job fails instead, and deepspeed-batch-mismatch reports that.
    unset = config.written and not {ACCUMULATION, BATCH} & config.written.keys()
    asked = steps and steps.given and unset and steps.value != 1
    if steps and asked and launch.versions.match("accelerate", "<1.7"):
        message = (
            f"{steps} is silently ignored, because the config has no {ACCUMULATION}. "
            "DeepSpeed runs an optimizer step after every micro batch."
        )
        yield warning(message, f'Set {ACCUMULATION} to "auto".', steps)
