"""The `scheduler` block, which DeepSpeed checks only when it builds an engine."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.api import Finding, Launch, either, listed, nearest_name, rule, warning
from trainguard_deepspeed.coercion import is_number
from trainguard_deepspeed.config import CONFIG
from trainguard_deepspeed.phases import ONCE_COMPLETE
from trainguard_deepspeed.releases import RELEASES, entry_names
from trainguard_deepspeed.rules.optimizer import block_type, parameter_faults
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_deepspeed.usage import USAGE


@rule("deepspeed-scheduler", "error", needs=DEEPSPEED, per_release=RELEASES, phases=ONCE_COMPLETE)
def scheduler(launch: Launch) -> Iterable[Finding]:
    """The scheduler's type is unknown, or its `params` do not fit that type.

    The type must be the exact name of one of DeepSpeed's five schedulers, or of a class in
    `torch.optim.lr_scheduler`. It needs a `params` block that holds only its own parameters. The
    decaying schedulers need `total_num_steps`. Since 0.19.3, `warmup_num_steps` must be a whole
    number above 0. DeepSpeed treats any `warmup_type` other than `linear` as `log`.
    """
    config, usage, release = launch[CONFIG], launch[USAGE], RELEASES.of(launch)
    kind = block_type(launch, "scheduler")
    if kind is None:
        return
    facts = release.entries.get(f"scheduler:{kind.value}")
    if facts is None:
        usual = ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]
        near = nearest_name(str(kind.value), entry_names(release, "scheduler:"), cutoff=0.8)
        message = f"{kind} is not a scheduler of DeepSpeed or torch, so building the engine fails."
        yield usage.engine_fault(message, f"Use {near or either(usual)}.", kind)
        return
    params = config.children("scheduler.params")
    missing = [f"scheduler.params.{key}" for key in facts["required"] if key not in params]
    if missing or not config.is_block("scheduler.params"):
        needed = listed(missing) or "scheduler.params"
        message = f"{kind} needs {needed}. Without that, the engine raises a TypeError."
        yield usage.engine_fault(message, f"Add {needed}.", kind)
    # The schedulers of older torch releases also take `verbose`.
    older = [] if "last_batch_iteration" in facts["params"] else ["verbose"]
    yield from parameter_faults(usage, kind, params, [*facts["params"], *older])
    warmup = params.get("warmup_num_steps") if "warmup_num_steps" in facts["params"] else None
    unfit = warmup and is_number(warmup.raw) and (warmup.value <= 0 or type(warmup.raw) is float)
    if warmup and unfit and release.since("0.19.3"):
        message = f"{warmup} is not a whole number above 0, so {release} raises a ValueError."
        yield usage.engine_fault(message, "Warm up for 1 step or more.", warmup)
    shape = params.get("warmup_type") if "warmup_type" in facts["params"] else None
    if shape and shape.known and shape.raw not in ("log", "linear", "auto"):
        message = f"{shape} is not a kind of warm-up, so DeepSpeed uses a logarithmic one."
        yield warning(message, 'Use "linear" or "log".', shape)
