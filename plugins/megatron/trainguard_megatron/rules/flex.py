"""Rules on whether DeepEP and HybridEP can run with the job's GPU, hosts and model."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import Finding, Launch, Repair, error, rule, warning
from trainguard_megatron import sizes
from trainguard_megatron.args import Args, first_explicit, is_upstream
from trainguard_megatron.phases import DISPATCHER_CHOSEN
from trainguard_megatron.rules.deepep_limits import LIBRARIES, broken_limits
from trainguard_megatron.sections import (
    DISPATCH,
    MEGATRON,
)

_FALLBACK = {"moe_token_dispatcher_type": "alltoall", "moe_enable_deepep": False}
# Features that `alltoall` lacks.
_FLEX_ONLY = ("moe_expert_rank_capacity_factor", "moe_virtual_expert_load_balance")


@rule(
    "megatron-flex-unfit",
    "error",
    needs=MEGATRON,
    phases={DISPATCHER_CHOSEN},
    repairs=True,
    evidence="the source of DeepEP and HybridEP",
)
def flex_unfit(launch: Launch) -> Iterator[Finding]:
    """DeepEP or HybridEP cannot run on this GPU, these hosts or this model.

    Megatron-Core checks none of this, and Bridge accepts some GPUs that cannot work. The job then
    fails or hangs at the first token dispatch. The dispatch group has expert tensor x expert
    parallel ranks. Both libraries need NVLink and bf16. DeepEP has kernels only for certain group
    sizes. It assumes that each 8 consecutive ranks share a host, so a group cannot span GB200
    hosts. On Ampere it works only inside one host. HybridEP needs Hopper or later.

    Once the job has its GPU and process group, a guard falls back to the `alltoall` dispatcher,
    which gives the same results. A limit that some builds or ports do not have is only a warning.
    """
    args = Args(launch)
    if launch.live and DISPATCH not in launch:
        return
    if (backend := sizes.flex_backend(args)) not in LIBRARIES or backend is None:
        return
    broken, unknown = broken_limits(args, backend)
    firm = [limit for limit in broken if limit.firm]
    if limits := firm or broken:
        dispatcher, enable = args.moe_token_dispatcher_type, args.moe_enable_deepep
        named = args.if_enabled("moe_flex_dispatcher_backend")
        chosen = [each for each in (enable, named) if each and each.value]
        where = f" on the {launch.gpu.value}" if launch.gpu.known else ""
        message = (
            f"{LIBRARIES[backend]} ({', '.join(map(str, [dispatcher, *chosen]))}) "
            f"{'cannot' if firm else 'may not'} run{where} "
            f"with {args.expert_model_parallel_size} x {sizes.expert_tensor_parallel(args)}: "
            f"{'; '.join(limit.reason for limit in limits)}."
        )
        fix = f"Set {dispatcher.holding('alltoall')}"
        if enable.value:
            fix += f" and remove {enable}"
        if all(limit.alternative for limit in limits):
            fix += ", or " + " and ".join(dict.fromkeys(str(limit.alternative) for limit in limits))
        at = first_explicit(*chosen, dispatcher)
        if firm:
            message += " The job fails or hangs at the first token dispatch."
            yield error(message, fix + ".", at, repair=_fallback(args, backend))
        else:
            yield warning(
                message, f"Check your build of {LIBRARIES[backend]}. Otherwise: {fix}.", at
            )
    if unknown and not firm:
        raise unknown


def _fallback(args: Args, backend: str) -> Repair | None:
    job = args.launch.get(DISPATCH)
    if (job and not job.all_ranks_guarded) or any(args.value_if_set(key) for key in _FLEX_ONLY):
        return None
    return Repair(f"flex ({backend})", "alltoall", _FALLBACK)


@rule(
    "megatron-deepep-version",
    "error",
    needs=MEGATRON,
    when=is_upstream,
    evidence="the source of Megatron-Core and DeepEP",
)
def deepep_version(launch: Launch) -> Iterator[Finding]:
    """Megatron-Core up to 0.19 cannot import DeepEP 2.

    It imports `EventOverlap` from a module that no longer exports it, and then says that DeepEP is
    not installed.
    """
    args = Args(launch)
    versions = args.launch.versions
    if sizes.flex_backend(args) != "deepep" or not versions.text("deep-ep"):
        return
    if versions.match("deep-ep", ">=2") and not args.since("0.20"):
        yield error(
            f"{args.moe_token_dispatcher_type} needs DeepEP, and {args.release} cannot import "
            f'deep-ep {versions.text("deep-ep")}, so it fails with "DeepEP is not installed".',
            "Use DeepEP 1.2.1, or Megatron-Core 0.20 or later.",
            args.moe_token_dispatcher_type,
        )
