"""Megatron-Bridge's test of the GPU before DeepEP and HybridEP."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import Finding, Launch, Repair, error, rule, warning
from trainguard.hardware import Gpu
from trainguard_megatron.args import Args
from trainguard_megatron.rules.deepep_limits import LIBRARIES, broken_limits
from trainguard_megatron.rules.flex import JOB

NAME, REFUSED = "megatron-bridge-gpu-name", "megatron-bridge-gpu-refused"
# A section. "backend" is what was asked for, and "stage" is "apply" or "validate" if that function
# refused it, or "switched" for a config that `apply` switched only because of a repair.
GATE = "megatron.bridge"
SWITCH = {
    "moe_token_dispatcher_type": "flex",
    "moe_flex_dispatcher_backend": "deepep",
    "moe_shared_expert_overlap": False,
}
_UPGRADE = "Upgrade to Megatron-Bridge 0.4.0 or later."


def _is_mistaken(launch: Launch) -> bool:
    deepep = launch.sections[GATE].value("backend") == "deepep"
    return deepep and launch.gpu.value.name.startswith(("NVIDIA B200", "NVIDIA B300"))


def _obstacles(launch: Launch) -> list[str]:
    """Why a job that runs without DeepEP might not run with it. A doubt is reason enough."""
    args, job = Args(launch), launch.sections[JOB]
    if not job.value("importable"):
        return ["Megatron-Core cannot import DeepEP"]
    if not job.value("unanimous"):
        return ["some rank lacks trainguard"]
    if not launch.sections[GATE].value("all_switched", True):
        return ["some rank has not switched, as when it lacks DeepEP or has another GPU"]
    reasons = [limit.reason for limit in broken_limits(args, "deepep")[0]]
    if args.rare("moe_pad_expert_input_to_capacity"):
        reasons.append(f"it does not work with {args.moe_pad_expert_input_to_capacity}")
    overlaps = args.rare("moe_shared_expert_overlap") and args.rare(
        "moe_shared_expert_intermediate_size"
    )
    if overlaps and launch.sections[GATE].value("stage") == "switched":
        reasons.append(f"it does not work with {args.moe_shared_expert_overlap}")
    # Recipes set their parallel sizes after `apply`, so only the real groups prove a group of one.
    if job.value("group_size") == 1:
        reasons.append("it needs more than one expert-parallel rank")
    return reasons


@rule(NAME, "error", needs=GATE, repairs=True)
def gpu_name(launch: Launch) -> Iterator[Finding]:
    """Bridge refuses DeepEP on a B200 or B300 whose name is longer than it expects.

    Up to 0.3.1 the name must equal "NVIDIA B200" or "NVIDIA B300". On an "NVIDIA B300 SXM6 AC",
    `apply_flex_dispatcher_backend` leaves the slower dispatcher on and
    `validate_flex_dispatcher_backend` raises ValueError. A guard accepts the name by its prefix.

    So that a job which ran does not start to crash, `apply` switches only if Megatron-Core can
    import DeepEP and none of its limits is broken, and the switch is undone if one is broken later.
    """
    if not _is_mistaken(launch):
        return
    gpu, stage = launch.gpu.value, launch.sections[GATE].value("stage")
    refusal = f"Megatron-Bridge refuses DeepEP on the {gpu} only because of its name"
    if stage == "validate":
        accept = Repair("refused", "accepted")
        yield error(f"{refusal}, and raises ValueError.", _UPGRADE, repair=accept)
        return
    obstacles = "; ".join(_obstacles(launch))
    fix = "Clear that obstacle to use DeepEP, or do not ask for it."
    before = launch.sections[GATE].value("dispatcher")
    if stage == "switched":
        if obstacles:
            message = f"DeepEP was switched on for the {gpu}, but cannot run this job: {obstacles}."
            yield error(message, fix, repair=Repair("flex (deepep)", before))
    elif obstacles and before != "flex":
        yield warning(f"{refusal}. The job stays on {before} all the same: {obstacles}.", fix)
    else:
        switch = Repair(before, "flex (deepep)", SWITCH)
        yield warning(f"{refusal}, and skips it.", _UPGRADE, repair=switch)


def pointer(gpu: Gpu, backend: str) -> str:
    """The sentence that sends a refused rack-scale GPU to HybridEP, or nothing."""
    rack = backend == "deepep" and gpu.rack_hosts
    return f"On the {gpu} use HybridEP: moe_flex_dispatcher_backend='hybridep'." if rack else ""


@rule(REFUSED, "error", needs=GATE)
def gpu_refused(launch: Launch) -> Iterator[Finding]:
    """Bridge refuses DeepEP or HybridEP on this GPU, and the refusal stands.

    DeepEP is for Ampere, Hopper, the B200 and the B300, and HybridEP for compute capabilities 8 to
    10. `apply_flex_dispatcher_backend` skips the backend, which is a warning, and
    `validate_flex_dispatcher_backend` raises ValueError. On a GB200 or GB300, use HybridEP.
    """
    gate, gpu = launch.sections[GATE], launch.gpu.value
    backend, stage = gate.value("backend"), gate.value("stage")
    if stage == "switched" or _is_mistaken(launch):
        return
    refusal = f"Megatron-Bridge does not support {LIBRARIES[backend]} on the {gpu}"
    fix = pointer(gpu, backend) or "Set moe_token_dispatcher_type='alltoall'."
    if stage == "validate":
        yield error(f"{refusal}, and raises ValueError.", fix)
    else:
        yield warning(f"{refusal}, and skips it.", fix)
