"""Settings that both the config and the training program provide."""

from __future__ import annotations

import re
from collections.abc import Iterable

from trainguard.api import Finding, Launch, error, rule, source_of
from trainguard_deepspeed.config import CONFIG
from trainguard_deepspeed.phases import ONCE_COMPLETE, ONCE_PARSED
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_deepspeed.usage import USAGE, program_name

# For each block: Accelerate's placeholder class, and the calls that build a real object.
_BUILDS = {
    "optimizer": ("DummyOptim", r"(?:torch\.)?optim\.\w+|AdamW?"),
    "scheduler": ("DummyScheduler", r"get_\w*schedule\w*|[\w.]*lr_scheduler\.\w+"),
}


@rule("deepspeed-config-twice", "error", needs=DEEPSPEED, phases=ONCE_PARSED)
def config_twice(launch: Launch) -> Iterable[Finding]:
    """`deepspeed.initialize` gets a config both in its `args` and as its `config`.

    It raises an `AssertionError` ("Not sure how to proceed"), even if the two are the same.
    """
    if flag := launch[USAGE].named_twice:
        message = (
            f"deepspeed.initialize gets {flag.name} in its args, and the program also passes a "
            "config. DeepSpeed refuses to choose between them, and raises an AssertionError."
        )
        yield error(message, f"Remove {flag.name}, or one of the two arguments in the call.", flag)


@rule("deepspeed-optimizer-twice", "error", needs=DEEPSPEED, phases=ONCE_COMPLETE)
def optimizer_twice(launch: Launch) -> Iterable[Finding]:
    """The config has an optimizer or scheduler, and the program also prepares its own.

    `Accelerator.prepare` raises a `ValueError`. To use those of the config, a program must pass a
    `DummyOptim` and a `DummyScheduler`.
    """
    written, source = launch[CONFIG].written, source_of(launch)
    may_replace_config = source.mentions("Trainer|DeepSpeedPlugin|deepspeed_c")
    if launch[USAGE].consumer != "accelerate" or may_replace_config:
        return
    for block, (dummy, builders) in _BUILDS.items():
        if block not in written or source.mentions(dummy):
            continue
        built = re.findall(rf"(\w+)\s*=\s*(?:{builders})\(", source.text)
        if any(source.mentions(rf"\.prepare\([^()]*\b{each}\b") for each in built):
            message = (
                f"The DeepSpeed config defines the {block}, and {program_name(launch)} also "
                "prepares its own, so Accelerate raises a ValueError."
            )
            yield error(message, f"Delete the {block} block, or use a {dummy}.", written[block])
