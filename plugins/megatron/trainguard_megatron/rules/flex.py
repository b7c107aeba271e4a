"""DeepEP and HybridEP against the GPU, the hosts and the model."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import Finding, Repair, error, warning
from trainguard_megatron import sizes
from trainguard_megatron.args import Args, blame, megatron_rule, spelt
from trainguard_megatron.rules.deepep_limits import LIBRARIES, broken_limits

UNFIT = "megatron-flex-unfit"
# A section of facts that only a guard has. "unanimous": every rank runs trainguard.
JOB = "megatron.job"
_FALLBACK = {"moe_token_dispatcher_type": "alltoall", "moe_enable_deepep": False}
# Features that `alltoall` lacks.
_FLEX_ONLY = ("moe_expert_rank_capacity_factor", "moe_virtual_expert_load_balance")


@megatron_rule(UNFIT, forks=True, repairs=True, evidence="the source of DeepEP and HybridEP")
def flex_unfit(args: Args) -> Iterator[Finding]:
    """DeepEP or HybridEP cannot run on this GPU, these hosts or this model.

    Megatron-Core checks nothing and Bridge passes GPUs that cannot work, so the job fails or hangs
    at the first token dispatch. The group is expert tensor x expert parallelism. Both libraries
    need NVLink and bf16. DeepEP has kernels for certain group sizes and takes each 8 consecutive
    ranks for one host, which rules out groups across GB200 hosts; on Ampere it stays in one host.
    HybridEP needs Hopper.

    Once the job has its GPU and process group, a guard falls back to the `alltoall` dispatcher,
    which computes the same. A limit that some build or port lifts is only a warning.
    """
    launch = args.launch
    if launch.live and JOB not in launch.sections:
        return
    if (backend := sizes.flex_backend(args)) not in LIBRARIES or backend is None:
        return
    broken, unknown = broken_limits(args, backend)
    firm = [limit for limit in broken if limit.firm]
    if limits := firm or broken:
        dispatcher, enable = args.moe_token_dispatcher_type, args.moe_enable_deepep
        chosen = [enable] * bool(enable.value)
        chosen += [args.moe_flex_dispatcher_backend] * bool(
            args.rare("moe_flex_dispatcher_backend")
        )
        where = f" on the {launch.gpu.value}" if launch.gpu.known else ""
        message = (
            f"{LIBRARIES[backend]} ({', '.join(map(str, [dispatcher, *chosen]))}) "
            f"{'cannot' if firm else 'may not'} run{where} "
            f"with {args.expert_model_parallel_size} x {sizes.expert_tensor_parallel(args)}: "
            f"{'; '.join(limit.reason for limit in limits)}."
        )
        fix = f"Set {spelt(dispatcher, 'alltoall')}" + f" and drop {enable}" * bool(enable.value)
        if all(limit.way_out for limit in limits):
            fix += ", or " + " and ".join(dict.fromkeys(str(limit.way_out) for limit in limits))
        at = blame(*chosen, dispatcher)
        if firm:
            yield error(message, fix + ".", at, repair=_fallback(args, backend))
        else:
            yield warning(
                message, f"Check your build of {LIBRARIES[backend]}. Otherwise: {fix}.", at
            )
    if unknown and not firm:
        raise unknown


def _fallback(args: Args, backend: str) -> Repair | None:
    job = args.launch.sections.get(JOB)
    if (job and not job.value("unanimous")) or any(args.rare(key) for key in _FLEX_ONLY):
        return None
    return Repair(f"flex ({backend})", "alltoall", _FALLBACK)


@megatron_rule("megatron-deepep-version", evidence="the source of Megatron-Core and DeepEP")
def deepep_version(args: Args) -> Iterator[Finding]:
    """Megatron-Core up to 0.19 cannot import DeepEP 2.1.

    It imports `EventOverlap` from a module that no longer exports it, and then says that DeepEP is
    not installed.
    """
    versions = args.launch.versions
    if sizes.flex_backend(args) != "deepep" or not versions.text("deep-ep"):
        return
    if versions.match("deep-ep", ">=2.1") and not args.since("0.20"):
        yield error(
            f"{args.moe_token_dispatcher_type} needs DeepEP, and {args.release} cannot import "
            f'deep-ep {versions.text("deep-ep")}, so it fails with "DeepEP is not installed".',
            "Use DeepEP 1.2.1, or Megatron-Core 0.20 or later.",
            args.moe_token_dispatcher_type,
        )
