"""Megatron-LM launches near the boundary: a valid one, then up to two small changes."""

import random
import shlex
from typing import NamedTuple

from tests.megatron.oracle.changes import CHANGES, CONNECTIONS, CP, DISPATCHER, EP, PP, TP

GPUS = {
    "NVIDIA H100 80GB HBM3": (9, 0),
    "NVIDIA A100-SXM4-80GB": (8, 0),
    "NVIDIA B200": (10, 0),
    "Tesla V100-SXM2-32GB": (7, 0),
}
NUDGED = ["num-layers", "num-attention-heads", "global-batch-size", "micro-batch-size", "nodes"]


class Case(NamedTuple):
    argv: list
    nodes: int
    ranks_per_node: int
    gpu: str
    env: dict
    # The version of Transformer Engine.
    engine: str

    def script(self):
        launcher = f"torchrun --nnodes {self.nodes} --nproc-per-node {self.ranks_per_node}"
        launcher += " --rdzv-backend c10d --rdzv-endpoint head:29500"
        exports = "".join(f"export {name}={value}\n" for name, value in self.env.items())
        return f"#!/bin/bash\n{exports}{launcher} pretrain_gpt.py {shlex.join(self.argv)}\n"

    def question(self):
        return {
            **self._asdict(),
            "world": self.nodes * self.ranks_per_node,
            "capability": GPUS[self.gpu],
        }


def _valid(pick):
    tp, pp, cp = pick([1, 1, 2, 2, 4]), pick([1, 1, 2, 2, 4]), pick([1, 1, 1, 2])
    dp, micro = pick([1, 2, 2, 4] if tp * pp * cp < 16 else [1]), pick([1, 2])
    heads = pick([4, 8, 12, 16])
    flags = {
        "num-layers": pp * pick([2, 4, 6] if pp < 4 else [1, 2, 4]),
        "hidden-size": heads * 64,
        "num-attention-heads": heads,
        "seq-length": 1536,
        "max-position-embeddings": 2048,
        TP: tp,
        PP: pp,
        CP: cp,
        "sequence-parallel": pick([True, True, None]),
        "micro-batch-size": micro,
        "global-batch-size": micro * dp * pick([2, 4, 6, 8]),
        "train-iters": 100,
        "eval-interval": 50,
        "lr": "3e-4",
        "bf16": True,
        "disable-bias-linear": True,
        "use-distributed-optimizer": pick([True, None]),
        "mock-data": True,
        "tokenizer-type": "NullTokenizer",
        "vocab-size": 1000,
        CONNECTIONS: 1,
    }
    if pick([True, False]):
        moe = {"num-experts": pick([4, 8]), EP: pick([1, dp, dp]), DISPATCHER: "alltoall"}
        flags |= moe | {"sequence-parallel": True}
    world = tp * pp * cp * dp
    return flags | {"ranks": min(world, 4), "nodes": max(1, world // 4)}


def _any_flag(pick, table):
    """A switch or a choice from a release's table, whether or not a rule knows of it."""
    plain = [name for name, facts in table.items() if facts.get("nargs") == 0 or "choices" in facts]
    name = pick([name for name in plain if name[:2] == "--" and name != "--help"])
    return {name[2:]: pick(table[name].get("choices", [True]))}


def generate(seed, table=None):
    """With a table of flags, the changes are drawn from all of those instead."""
    pick = random.Random(seed).choice
    flags = _valid(pick)
    for _ in range(pick([1, 1, 2])):
        if table:
            flags |= _any_flag(pick, table)
        elif pick(range(6)):
            flags |= {name: pick(values) for name, values in pick(CHANGES).items()}
        elif isinstance(flags[name := pick(NUDGED)], int):
            flags[name] = max(1, flags[name] + pick([-2, -1, 1, 2]))
    ranks, nodes = flags.pop("ranks"), flags.pop("nodes")
    argv, env = [], {}
    for name, value in flags.items():
        if value is not None and name.isupper():
            env[name] = str(value)
        elif value is not None:
            argv += [f"--{name}"] if value is True else [f"--{name}", *str(value).split()]
    gpu = pick([*GPUS, *list(GPUS)[:2] * 2])
    return Case(argv, nodes, ranks, gpu, env, pick(["2.10.0", "2.21.0"]))
