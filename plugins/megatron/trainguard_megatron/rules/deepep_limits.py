"""What DeepEP and HybridEP can run. Megatron checks none of it.

These limits come from DeepEP 1.2.1 and 2.1.0 (`csrc/kernels`, `deep_ep/buffer.py`) and its
hybrid-ep branch (`csrc/hybrid_ep/config.cuh`, `deep_ep/hybrid_ep_buffer.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from trainguard.api import NotKnown, Unknown, either
from trainguard.topology import Layout, Topology
from trainguard_megatron import sizes
from trainguard_megatron.args import Args

LIBRARIES = {"deepep": "DeepEP", "hybridep": "HybridEP"}
DOMAIN = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"
_HOST_RANKS = 8
_GROUPS = (2, 4, 8, 16, 32, 64, 128, 144, 160)
_NEWER_GROUPS = (24, 48, 96)


class Limit(NamedTuple):
    reason: str
    # A fix that keeps the library.
    alternative: str | None = None
    # False if some build or port does not have this limit.
    firm: bool = True


def broken_limits(args: Args, backend: str) -> tuple[list[Limit], NotKnown | None]:
    """Return the limits that the job is known to break, and why it may break more."""
    broken: list[Limit] = []
    unknown = None
    for check in _CHECKS[backend]:
        try:
            broken += check(args, backend)
        except NotKnown as stop:
            unknown = unknown or stop
    return broken, unknown


def _cuts_block(topology: Topology, block: int) -> bool:
    """Return whether the ranks, cut into blocks of this size, give a block that spans hosts."""
    if topology.listed_nodes:
        host = {rank: i for i, node in enumerate(topology.listed_nodes) for rank in node.ranks}
        layout = Layout.fit(len(host), block=block, others=None)
        blocks = layout.groups("block") if layout else []
        return any(len({host[rank] for rank in ranks}) > 1 for ranks in blocks)
    return bool(topology.ranks_per_node.value % block) and not topology.world_size.value % block


def _ranks_on_host(topology: Topology) -> int:
    if topology.listed_nodes:
        return min(len(node.ranks) for node in topology.listed_nodes)
    return topology.ranks_per_node.value


def _gpu(args: Args, backend: str) -> Iterator[Limit]:
    gpu, group = args.launch.gpu.value, sizes.dispatch_group_size(args)
    least = 8 if backend == "deepep" else 9
    if gpu.capability is None:
        yield Limit("it supports only CUDA, unless you have a ROCm port", firm=False)
    elif gpu.capability[0] < least:
        yield Limit(f"it needs compute capability {least}.0")
    elif gpu.link == "pcie":
        yield Limit("it needs NVLink, which this GPU lacks")
    elif gpu.link == "bridge" and group > (4 if gpu.family == "H200" else 2):
        yield Limit(
            f"it needs NVLink between all ranks of a host, but no bridge joins {group} GPUs"
        )
    elif gpu.capability[0] == 8:
        if group > _HOST_RANKS or _cuts_block(args.launch.topology, group):
            alternative = "keep the group of ranks inside one host"
            yield Limit(
                "on Ampere it runs inside one host only, and the group spans hosts", alternative
            )
        else:
            yield Limit("on Ampere it needs a build with DISABLE_SM90_FEATURES=1", firm=False)
    elif gpu.mig:
        yield Limit("it needs peer access, which MIG slices are not known to have", firm=False)


def _tokens(args: Args, backend: str) -> Iterator[Limit]:
    alternative = f"train with {args.bf16.name}"
    if args.fp16.value:
        yield Limit(f"it combines only bf16 tokens, and the job has {args.fp16}", alternative)
    elif args.script.from_flags and not args.bf16.value:  # Python may cast the model later
        yield Limit(f"it combines only bf16 tokens, and {args.bf16.name} is missing", alternative)


def _width(args: Args, backend: str) -> Iterator[Limit]:
    width = args.moe_latent_size if args.value_if_set("moe_latent_size") else args.hidden_size
    if not width.value:
        return
    across = backend == "deepep" and sizes.dispatch_group_size(args) > _HOST_RANKS
    if width.value % (step := 256 if across else 16):
        yield Limit(f"{width} is not a multiple of {step}")
    elif backend == "deepep" and width.value >= 8192:
        gpu = args.launch.gpu
        if not (gpu.known and (gpu.value.capability or (0,))[0] < 9):  # only Hopper has TMA
            yield Limit(f"{width} overflows its TMA buffer, which holds less than 8192")


def _deepep_group(args: Args, backend: str) -> Iterator[Limit]:
    group = sizes.dispatch_group_size(args)
    if group == 1:  # Megatron's own assertion
        return
    if group not in _GROUPS:
        nearest = [each for each in _GROUPS if each < group][-1:]
        nearest += [each for each in _GROUPS if each > group][:1]
        newer = group in _NEWER_GROUPS
        reason = "only builds since September 2025 have" if newer else "it has no"
        alternative = f"use a group of {either(nearest)} ranks"
        yield Limit(f"{reason} kernels for a group of {group}", alternative, firm=not newer)
        if not newer:
            return
    topology, block = args.launch.topology, min(group, _HOST_RANKS)
    if _cuts_block(topology, block):
        gpu = args.launch.gpu
        rack = gpu.known and gpu.value.rack_hosts
        yield Limit(
            f"each {block} consecutive ranks must share a host, and with "
            f"{_ranks_on_host(topology)} ranks per node they do not",
            f"use HybridEP ({args.moe_flex_dispatcher_backend.holding('hybridep')})"
            if rack
            else "keep the group of ranks inside one host",
        )


def _deepep_routing(args: Args, backend: str) -> Iterator[Limit]:
    tensor, topk = sizes.expert_tensor_parallel(args), args.moe_router_topk
    if topk.value * tensor.value > 32:
        yield Limit(f"{topk} x {tensor} exceeds its limit of 32 choices for a token")
    local = args.num_experts.value // args.expert_model_parallel_size.value
    if local > 128 and 1 < sizes.dispatch_group_size(args) <= _HOST_RANKS:
        yield Limit(f"{args.num_experts} puts {local} experts on a rank, but its limit is 128")
    for key in ("moe_deepep_num_sms", "moe_flex_dispatcher_num_sms"):
        if (args.value_if_set(key) or 0) % 2:
            yield Limit(f"{getattr(args, key)} is odd", "use an even number of SMs")


def _hybridep_domain(args: Args, backend: str) -> Iterator[Limit]:
    group, gpu = sizes.dispatch_group_size(args), args.launch.gpu.value
    on_host = _ranks_on_host(args.launch.topology)
    reach = on_host * (gpu.rack_hosts or 1)
    if group > on_host and (gpu.link is None or gpu.family in (None, "GH200")):
        raise NotKnown(Unknown(f"it is not known whether NVLink joins hosts that have the {gpu}"))
    variable = args.launch.env.setting(DOMAIN)
    if variable.value:
        domain = variable.convert(int).value
        if domain < 1 or group % domain:
            yield Limit(f"the group is not a multiple of {variable}", f"unset {DOMAIN}")
            return
        if domain > reach:
            yield Limit(
                f"{variable} exceeds the {reach} ranks that NVLink joins", f"unset {DOMAIN}"
            )
            return
    elif group <= reach:
        domain = group
    elif gpu.rack_hosts:  # the scheduler decides how the group falls over racks
        return
    elif group % (domain := reach):
        yield Limit(f"the group is not a multiple of the {reach} ranks that NVLink joins")
        return
    experts = args.num_experts.value // args.expert_model_parallel_size.value * domain
    if experts % 4:
        yield Limit(
            f"{args.num_experts} gives each NVLink domain {experts} experts, which is not a "
            "multiple of 4"
        )
    if group > domain and args.seq_length.value and args.micro_batch_size.value:
        shards = args.tensor_model_parallel_size.value if sizes.sequence_parallel(args) else 1
        tokens = args.micro_batch_size.value * args.seq_length.value
        tokens //= args.context_parallel_size.value * shards
        if tokens > 21844:
            yield Limit(
                f"{args.micro_batch_size} x {args.seq_length} gives a rank {tokens} tokens, but "
                "its limit between NVLink domains is 21844",
                "lower the micro batch",
            )


_CHECKS: dict[str, tuple[Callable[[Args, str], Iterator[Limit]], ...]] = {
    "deepep": (_gpu, _deepep_group, _tokens, _width, _deepep_routing),
    "hybridep": (_gpu, _hybridep_domain, _tokens, _width),
}
