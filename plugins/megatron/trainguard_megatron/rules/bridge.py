"""Megatron-Bridge's test of the GPU before DeepEP and HybridEP."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import Finding, Launch, Repair, error, rule, warning
from trainguard.hardware import Gpu
from trainguard_megatron.args import Args
from trainguard_megatron.phases import BRIDGE_TESTED_GPU
from trainguard_megatron.rules.deepep_limits import LIBRARIES, broken_limits
from trainguard_megatron.sections import (
    DISPATCH,
    GATE,
)

SWITCH = {
    "moe_token_dispatcher_type": "flex",
    "moe_flex_dispatcher_backend": "deepep",
    "moe_shared_expert_overlap": False,
}
_UPGRADE = "Upgrade to Megatron-Bridge 0.4.0 or later."


def is_wrongly_refused(launch: Launch) -> bool:
    """Return whether Bridge means to support DeepEP on this GPU."""
    deepep = launch[GATE].backend == "deepep"
    return deepep and launch.gpu.value.name.startswith(("NVIDIA B200", "NVIDIA B300"))


def _obstacles(launch: Launch) -> list[str]:
    """Return why a job that runs without DeepEP might not run with it. A doubt is enough."""
    args, job = Args(launch), launch[DISPATCH]
    if not job.can_import_deepep:
        return ["Megatron-Core cannot import DeepEP"]
    if not job.all_ranks_guarded:
        return ["not every rank can take part in a repair"]
    if not launch[GATE].all_ranks_switched:
        return ["some rank has not switched, perhaps because it lacks DeepEP or has another GPU"]
    reasons = [limit.reason for limit in broken_limits(args, "deepep")[0]]
    if args.value_if_set("moe_pad_expert_input_to_capacity"):
        reasons.append(f"it does not work with {args.moe_pad_expert_input_to_capacity}")
    overlaps = args.value_if_set("moe_shared_expert_overlap") and args.value_if_set(
        "moe_shared_expert_intermediate_size"
    )
    if overlaps and launch[GATE].stage == "switched":
        reasons.append(f"it does not work with {args.moe_shared_expert_overlap}")
    # Recipes set their parallel sizes after `apply`, so only the real groups prove a group of one.
    if job.group_size == 1:
        reasons.append("it needs more than one expert-parallel rank")
    return reasons


@rule("megatron-bridge-gpu-name", "error", needs=GATE, phases={BRIDGE_TESTED_GPU}, repairs=True)
def gpu_name(launch: Launch) -> Iterator[Finding]:
    """Bridge refuses DeepEP on a B200 or B300 whose name is longer than it expects.

    Up to 0.3.1 the name must equal "NVIDIA B200" or "NVIDIA B300". On an "NVIDIA B300 SXM6 AC",
    `apply_flex_dispatcher_backend` leaves the slower dispatcher on and
    `validate_flex_dispatcher_backend` raises ValueError. A guard accepts the name by its prefix.

    A job that worked must not start to crash. So `apply` switches to DeepEP only if Megatron-Core
    can import it and the job is within all its limits. If later settings break a limit, the switch
    is undone.
    """
    if not is_wrongly_refused(launch):
        return
    gpu, stage = launch.gpu.value, launch[GATE].stage
    refusal = f"Megatron-Bridge refuses DeepEP on the {gpu} only because of its name"
    if stage == "validate":
        accept = Repair("refused", "accepted")
        yield error(f"{refusal}, so the job stops with a ValueError.", _UPGRADE, repair=accept)
        return
    obstacles = "; ".join(_obstacles(launch))
    fix = "Remove that cause to use DeepEP, or do not ask for DeepEP."
    before = launch[GATE].dispatcher
    if stage == "switched":
        if obstacles:
            message = f"DeepEP was switched on for the {gpu}, but cannot run this job: {obstacles}."
            yield error(message, fix, repair=Repair("flex (deepep)", before))
    elif obstacles and before != "flex":
        yield warning(f"{refusal}. The job still stays on {before}, because {obstacles}.", fix)
    else:
        switch = Repair(before, "flex (deepep)", SWITCH)
        yield warning(f"{refusal}, so the job runs without it.", _UPGRADE, repair=switch)


def pointer(gpu: Gpu, backend: str) -> str:
    """Return a sentence that suggests HybridEP on a rack-scale GPU, or nothing."""
    rack = backend == "deepep" and gpu.rack_hosts
    return f"On the {gpu} use HybridEP: moe_flex_dispatcher_backend='hybridep'." if rack else ""


@rule("megatron-bridge-gpu-refused", "error", needs=GATE, phases={BRIDGE_TESTED_GPU})
def gpu_refused(launch: Launch) -> Iterator[Finding]:
    """Bridge refuses DeepEP or HybridEP on this GPU, and the refusal stands.

    DeepEP is for Ampere, Hopper, the B200 and the B300, and HybridEP for compute capabilities 8 to
    10. `apply_flex_dispatcher_backend` skips the backend, which is a warning, and
    `validate_flex_dispatcher_backend` raises ValueError. On a GB200 or GB300, use HybridEP.
    """
    gate, gpu = launch[GATE], launch.gpu.value
    backend, stage = gate.backend, gate.stage
    if stage == "switched" or is_wrongly_refused(launch):
        return
    refusal = f"Megatron-Bridge does not support {LIBRARIES[backend]} on the {gpu}"
    fix = pointer(gpu, backend) or "Set moe_token_dispatcher_type='alltoall'."
    if stage == "validate":
        yield error(f"{refusal}, so the job stops with a ValueError.", fix)
    else:
        yield warning(f"{refusal}, so the job runs without it.", fix)
