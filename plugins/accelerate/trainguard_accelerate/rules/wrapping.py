"""Rules about how FSDP divides the model into units."""

from __future__ import annotations

import re
from collections.abc import Iterator

from trainguard.api import (
    Finding,
    Launch,
    derive,
    rule,
    warning,
)
from trainguard_accelerate.messages import refusal
from trainguard_accelerate.phases import (
    FSDP_OPTIONS_SET,
    WRAP_POLICY_FINAL,
)
from trainguard_accelerate.sections import (
    FSDP,
    FsdpOptions,
    caller_arguments,
)

# The size from which torch's size-based policy makes a unit by default.
_UNIT_PARAMETERS = 100_000_000


@rule("fsdp-wrap-classes", "error", needs=FSDP, phases=[FSDP_OPTIONS_SET])
def wrap_classes(launch: Launch) -> Iterator[Finding]:
    """The classes to wrap are not plain names that are joined by commas.

    The value reaches the workers as text. They split it at commas and do not remove spaces. So a
    YAML list, a space after a comma or a module path matches no class, and the job raises
    ValueError after the model has loaded. This rule does not check whether the model has a class of
    that name.
    """
    fsdp = launch[FSDP]
    classes = fsdp.setting("transformer_cls_names_to_wrap")
    if classes.raw is None or fsdp.auto_wrap_policy.value != "TRANSFORMER_BASED_WRAP":
        return
    names = classes.value.split(",") if isinstance(classes.value, str) else classes.value
    wrong = [name for name in map(str, names) if not name.isidentifier()]
    if wrong:
        meant = ",".join(re.findall(r"(\w+)\b(?!\.)", str(classes.value)))
        yield refusal(
            launch,
            f"{classes} is split at commas, and no class is named {wrong[0]!r}. The job raises"
            " ValueError after the model has loaded.",
            f"Write {classes.written_as(meant)}." if meant else f"Remove {classes.name}.",
            classes,
        )


def _missing_policy(fsdp: FsdpOptions) -> str | None:
    """Return why the model will be a single unit, or None if it will not."""
    policy = fsdp.get("auto_wrap_policy")
    if policy and policy.value == "NO_WRAP":
        return str(policy) if policy.given else f"{policy.name} is not set"
    if policy and policy.value == "SIZE_BASED_WRAP" and fsdp.min_num_params.value <= 0:
        return f"{policy} has {fsdp.min_num_params.describe()}"
    return None


def _policy_fix(launch: Launch) -> str:
    fsdp = launch[FSDP]
    policy = fsdp.auto_wrap_policy
    if policy.value == "SIZE_BASED_WRAP":
        return f"Write {fsdp.min_num_params.written_as(_UNIT_PARAMETERS)}, or another size above 0."
    caller = caller_arguments(launch)
    if caller.fsdp and not policy.given:
        return f"Add auto_wrap to the options of {caller.fsdp_switch}."
    return f"Write {policy.written_as('TRANSFORMER_BASED_WRAP')}."


def _needs_policy(launch: Launch) -> str | None:
    """Return a clause that names the setting that fails without a policy, or None."""
    fsdp = launch[FSDP]
    if fsdp.version.value == 1:
        strategy = fsdp.sharding_strategy
        return f"{strategy} raises ValueError" if "HYBRID" in str(strategy.value) else None
    checkpointing = fsdp.activation_checkpointing
    if checkpointing.value and launch.versions.match("accelerate", ">=1.8"):
        return f"{checkpointing} raises TypeError under FSDP2"
    return None


def depends_on_model(launch: Launch) -> bool:
    """Return whether only the size of the model decides if a missing policy matters."""
    fsdp = launch[FSDP]
    unasked = fsdp.auto_wrap_policy.raw == "NO_WRAP"
    unasked = unasked and not fsdp.transformer_cls_names_to_wrap.raw
    return unasked and derive("", lambda: _needs_policy(launch)).raw is None


@rule("fsdp-no-wrap-policy", "error", needs=FSDP, phases=[WRAP_POLICY_FINAL])
def no_wrap_policy(launch: Launch) -> Iterator[Finding]:
    """FSDP has no wrap policy, so the whole model is a single unit.

    Every rank then gathers all parameters at once, and FSDP saves little memory. Naming the classes
    to wrap does not select a policy, and a size-based policy with a size of 0 counts as no policy.
    Hybrid sharding under FSDP1 and activation checkpointing under FSDP2 fail without a policy.

    If a running job asks for no wrapping at all, this is reported when the model is prepared, and
    only if the model has at least 100 million parameters.
    """
    fsdp = launch[FSDP]
    cause = _missing_policy(fsdp)
    if cause is None:
        return
    policy, classes = fsdp.auto_wrap_policy, fsdp.transformer_cls_names_to_wrap
    at = next((each for each in (policy, classes) if each.given), fsdp.version)
    if failure := _needs_policy(launch):
        message = f"{cause}, so FSDP has no wrap policy. Without one, {failure}."
        yield refusal(launch, message, _policy_fix(launch), at)
        return
    if launch.live and depends_on_model(launch) and fsdp.value("parameters", 0) < _UNIT_PARAMETERS:
        return
    deliberate = policy.value == "NO_WRAP" and (policy.given or launch.is_lone_config)
    pointless = fsdp.sharding_strategy.raw == "NO_SHARD" or launch.topology.world_size.raw == 1
    if not pointless and (classes.value or not deliberate):
        unused = f", and {classes} has no effect" if classes.value else ""
        from trainguard.cost import quote_wrapping

        message = f"{cause}, so each rank gathers the whole model at once as one FSDP unit{unused}."
        cost = quote_wrapping(launch)
        yield warning(
            f"{message} {cost}." if cost else message,
            _policy_fix(launch),
            at,
        )
