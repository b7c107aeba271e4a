"""Checks the command line in the launcher, which alone sees the settings that it drops."""

from __future__ import annotations

import socket
import sys

from trainguard.api import Launch, Placement
from trainguard.live import Call, enforce, launch_of_command

_PROGRAMS = {"Accelerate CLI tool": "accelerate", "Accelerate launch command": "accelerate-launch"}


def before_parse(call: Call) -> None:
    program = _PROGRAMS.get(call.get("self").prog)
    # A tool that parses its own list of arguments may change the result afterwards.
    if program is None or call.get("args") is not None:
        return
    if launch := launch_of_command([program, *sys.argv[1:]]):
        enforce(launch)
        if _is_second_node_zero(launch):
            launch.placement = Placement("srun", nodes=launch.topology.nodes)
            enforce(launch, only=("node-rank-repeated",), sole_witness=True)


def _is_second_node_zero(launch: Launch) -> bool:
    """Return whether srun's second node takes rank 0, although the main process is elsewhere.

    The first node cannot see this, and the later ones would only repeat it.
    """
    env, rendezvous, nodes = launch.env, launch.topology.rendezvous, launch.topology.nodes
    place = [env.value(f"SLURM_{name}") for name in ("NODEID", "LOCALID", "STEP_NUM_NODES")]
    if place != ["1", "0", str(nodes.raw)] or rendezvous is None or rendezvous.node_rank.raw != 0:
        return False
    import psutil  # Accelerate depends on it

    address = str(rendezvous.address.raw).lower()
    addresses = {each.address for group in psutil.net_if_addrs().values() for each in group}
    # Clusters name a node's other interfaces with a prefix or suffix: node7-ib.
    names = (socket.gethostname().partition(".")[0], env.value("SLURMD_NODENAME"), "localhost")
    return address not in addresses and not any(name and name.lower() in address for name in names)
