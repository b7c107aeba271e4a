"""Rules about variables that hide GPUs, or that break or slow the links between them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from trainguard.builtin.rules.topology import tasks_are_ranks
from trainguard.engine.rule import rule
from trainguard.launchers.devices import device_mask, granted_gpus, parse_devices
from trainguard.model.findings import Finding, error, note, warning
from trainguard.model.launch import Launch
from trainguard.util.wording import counted

_ON = r"0*[1-9]\d*"
# Variable, the values that do harm, whether only between nodes, and the harm. All are in the
# "Environment Variables" page of NCCL's user guide.
_SLOW_TRANSPORTS = (
    ("NCCL_IB_DISABLE", _ON, True, "turns NCCL's own InfiniBand and RoCE transport off"),
    ("NCCL_NET", "(?i)socket", True, "sends traffic over IP sockets instead of RDMA"),
    ("NCCL_NET_GDR_LEVEL", "0|LOC", True, "turns GPUDirect RDMA off"),
    ("NCCL_P2P_DISABLE", "1", False, "keeps GPUs from reaching each other over NVLink or PCIe"),
    ("NCCL_P2P_LEVEL", "0|LOC", False, "keeps GPUs from reaching each other directly"),
    ("NCCL_SHM_DISABLE", _ON, False, "turns the shared-memory transport within a node off"),
)


@rule(
    "visible-devices-invalid",
    "error",
    evidence="torch.cuda's own parser of the variable, which follows the CUDA runtime's",
)
def visible_devices_invalid(launch: Launch) -> Iterable[Finding]:
    """CUDA_VISIBLE_DEVICES does not show the GPUs that it seems to list.

    The list is separated by commas and cannot contain ranges. CUDA ignores the first entry that is
    not a GPU of the node, and all entries after it. A repeated entry hides all GPUs. Under Slurm, a
    job's GPUs are usually numbered from 0, even if they have other numbers on the node.
    """
    mask = device_mask(launch.env, launch.placement)
    if launch.launcher is None or mask is None or not (mask.known and mask.given):
        return
    text, topology = str(mask.value), launch.topology
    granted = granted_gpus(launch.placement)
    listed = parse_devices(text, granted.value if granted.known and granted.value else None)
    shown, entry = len(listed.devices), listed.stopped_at
    fix = "List each GPU once, separated by commas, as in 0,1,2,3."
    if listed.cause == "repeated":
        cause = f"lists {entry} twice"
    elif listed.cause == "absent":
        cause = f"lists GPU {entry}, but {granted} numbers them 0 to {granted.value - 1}"
        fix = f"List only GPUs from 0 to {granted.value - 1}, or leave the variable unset."
    elif entry and (re.search(r"(?<![-\d])\d", entry) or entry.lower() == "all"):
        cause = f"contains {entry!r}, which is not the number of a GPU"
    elif text[:1].isdigit() and (run := re.search(r"(?<![^,])\s*(\d+[^\d,]+\d[^,]*)", text)):
        cause = f"contains {run[1]!r}, and CUDA reads only the first number of that"
    else:
        return
    ranks = topology.ranks_per_node
    if ranks.known and ranks.value > shown > 0 and not tasks_are_ranks(launch):
        return  # ranks-exceed-gpus reports it
    # Slurm numbers GPUs from 0 only where it confines them.
    unconfined = listed.cause == "absent" and launch.placement.batch
    outcome = f"The job sees only {counted(shown, 'GPU')}." if shown else "The job sees no GPU."
    if unconfined:
        outcome += " If the scheduler does not confine jobs, it may use another job's GPUs instead."
    report = warning if shown or unconfined else error
    yield report(f"{mask} {cause}. {outcome}", fix, mask)


@rule(
    "nccl-loopback-interface",
    "error",
    evidence="NCCL's user guide on NCCL_SOCKET_IFNAME",
)
def nccl_loopback_interface(launch: Launch) -> Iterable[Finding]:
    """NCCL is limited to a network interface that cannot reach other nodes.

    NCCL opens every connection over the interfaces in `NCCL_SOCKET_IFNAME`, even if the data then
    goes over InfiniBand. With only `lo`, ranks on other hosts cannot connect. This is a note if the
    job may run on one host, and for `docker0`, which some sites route between hosts.
    """
    if launch.launcher is None or "NCCL_SOCKET_IFNAME" not in launch.env:
        return
    chosen, placement = launch.env["NCCL_SOCKET_IFNAME"], launch.placement
    if not re.fullmatch(r"=?(lo|docker0?)", str(chosen.raw)) or launch.topology.nodes.value < 2:
        return
    hosts = placement.nodes if placement.spawner else placement.allocated_nodes
    certain = chosen.value.endswith("lo") and hosts.known and hosts.value > 1
    yield (error if certain else note)(
        f"{chosen} limits NCCL to an interface inside each host. With {launch.topology.nodes}, "
        "the ranks on different hosts cannot connect.",
        "Name the cluster's interface, or exclude the local ones: NCCL_SOCKET_IFNAME=^lo,docker.",
        chosen,
    )


@rule("nccl-transport-disabled", "note")
def nccl_transport_disabled(launch: Launch) -> Iterable[Finding]:
    """A variable turns one of NCCL's fast transports off.

    `NCCL_IB_DISABLE`, `NCCL_NET=Socket` and `NCCL_NET_GDR_LEVEL=LOC` slow traffic between nodes;
    `NCCL_P2P_DISABLE`, `NCCL_P2P_LEVEL=LOC` and `NCCL_SHM_DISABLE` slow it within one. They are
    often copied from another cluster's script. They do no harm on hardware that lacks the
    transport, and some hardware needs them.
    """
    topology = launch.topology
    if launch.launcher is None or topology.world_size.raw == 1:
        return
    for name, harmful, between_nodes, harm in _SLOW_TRANSPORTS:
        if name in launch.env and re.fullmatch(harmful, str(launch.env[name].raw)):
            count = topology.nodes if between_nodes else topology.ranks_per_node
            if count.known and count.value > 1:
                fix = f"Unset {name}, unless this cluster lacks the transport or needs it off."
                yield note(
                    f"{launch.env[name]} {harm}, which may slow the job.", fix, launch.env[name]
                )


@rule("cuda-launch-blocking", "note")
def cuda_launch_blocking(launch: Launch) -> Iterable[Finding]:
    """CUDA_LAUNCH_BLOCKING is left on in a distributed job.

    It makes every kernel launch wait for the kernel, so computation no longer overlaps with
    communication. It is meant for finding the line that raises a CUDA error.
    """
    if launch.launcher and "CUDA_LAUNCH_BLOCKING" in launch.env:
        setting = launch.env["CUDA_LAUNCH_BLOCKING"]
        if setting.raw == "1" and launch.topology.world_size.raw != 1:
            message = f"{setting} makes every kernel launch synchronous, which slows each step."
            yield note(message, "Unset it, unless you are debugging.", setting)
