"""`llamafactory-cli train`, which starts torchrun with flags that it takes from variables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trainguard.api import Command, Launch, Setting, Word, error, warning
from trainguard.launchers import visible_gpus
from trainguard_recipes.diagnostics import NODES_APART
from trainguard_recipes.readers.launcher_line import (
    as_flag,
    imply_absent_variables,
    start,
    text_of,
    variable,
    words_at,
)
from trainguard_recipes.readers.llamafactory import MODULE, OTHER_MODES, is_enabled, since
from trainguard_recipes.releases import LLAMAFACTORY_RELEASES


def expand(command: Command, _: str, words: Sequence[Word], launch: Launch) -> Command | None:
    env = command.env
    if any(is_enabled(env, name) for name in OTHER_MODES):
        return None
    forced = variable(command, "FORCE_TORCHRUN")
    nodes = variable(command, "NNODES", "1")
    one_gpu = visible_gpus(command.placement, env).raw in (0, 1)
    if one_gpu and forced.known and not is_enabled(env, "FORCE_TORCHRUN"):
        if _several(nodes):
            message = (
                f"With one GPU, LLaMA-Factory starts no torchrun and ignores {nodes}, so each node "
                "trains alone."
            )
            launch.report(NODES_APART, warning(message, "Set FORCE_TORCHRUN=1.", nodes))
        return start(command, "python", [], MODULE, words)

    rank = variable(command, "NODE_RANK" if since(launch, "0.9.1") else "RANK", "0")
    imply_absent_variables(launch, env, node_rank=rank.name)
    address = variable(command, "MASTER_ADDR", "127.0.0.1")
    # The real default is a random port, which is harmless on one node and reported on several.
    port = variable(command, "MASTER_PORT", "29500")
    flags = as_flag("--nproc_per_node", variable(command, "NPROC_PER_NODE", "gpu"))
    elastic = "RDZV_ID" in env and since(launch, "0.9.3")
    if elastic:
        if "MIN_NNODES" in env and "MAX_NNODES" in env:
            bounds = env["MIN_NNODES"], env["MAX_NNODES"]
            nodes = Setting(
                "MIN_NNODES:MAX_NNODES", ":".join(map(text_of, bounds)), bounds[0].origin
            )
        flags += as_flag("--rdzv_id", env["RDZV_ID"]) + words_at(
            command.origin, "--rdzv_backend=c10d"
        )
        flags += as_flag("--rdzv_endpoint", address, f"{text_of(address)}:{text_of(port)}")
    else:
        flags += as_flag("--node_rank", rank) + as_flag("--master_addr", address)
        flags += as_flag("--master_port", port)
    if _several(nodes):
        _report_nodes_apart(launch, command, nodes, port, None if elastic else rank)
    # It joins its arguments into one line, and splits that at every space.
    split = [word._replace(text=text) for word in words for text in word.text.split()]
    return start(command, "torchrun", as_flag("--nnodes", nodes) + flags, MODULE, split)


def _several(nodes: Setting[Any]) -> bool:
    most = str(nodes.raw).rpartition(":")[2]
    return most.isdecimal() and most.lstrip("0") not in ("", "1")


def _report_nodes_apart(
    launch: Launch,
    command: Command,
    nodes: Setting[Any],
    port: Setting[Any],
    rank: Setting[Any] | None,
) -> None:
    if port.known and not port.given:
        message = (
            "MASTER_PORT is not set, so LLaMA-Factory picks a random port on each node, and the "
            f"nodes that {nodes} asks for never find each other. The job hangs."
        )
        fix = "Export the same MASTER_PORT on every node, such as 29500."
        launch.report(NODES_APART, error(message, fix, nodes))
    # Under srun or mpirun, the rule node-rank-repeated reports this.
    if rank and rank.known and not rank.given and not command.placement.spawner:
        old = command.env.entries.get("RANK")
        if old and rank.name == "NODE_RANK":
            message = (
                f"LLaMA-Factory reads NODE_RANK from 0.9.1 on and ignores {old}. With {nodes}, "
                "every node then acts as node 0, so the job hangs."
            )
            severity = error if LLAMAFACTORY_RELEASES.of(launch).version else warning
            launch.report(NODES_APART, severity(message, "Set NODE_RANK in place of RANK.", old))
