"""Generates small training programs, each with or without one seeded fault.

`python -m tests.rehearsal.generated FOLDER...` runs the program in each folder on two real gloo
ranks, and prints what went wrong there: "nothing", "crash or hang", or a silent fault.
"""

import os
import pickle
import random
import runpy
import sys
import textwrap
from pathlib import Path

FAULTS = (
    "rank-0 collective",
    "rank-0 barrier",
    "uneven batches",
    "unused layer",
    "no sampler",
    "bypassed wrapper",
    "forgotten layer",
    "cleared gradients",
    "rank-0 state",
    "wrong attribute",
)
OPTIMIZERS = ("SGD({}, lr=0.1)", "AdamW({}, lr=0.01)", "RMSprop({}, lr=0.01)")
LAYERS = ("nn.Tanh()", "nn.LayerNorm(8)", "nn.Dropout(0.1)", "nn.Linear(8, 8)", "nn.GELU()")
WRAPPERS = {
    "ddp": "model = DDP(core)",
    "fsdp2": "model = fully_shard(core, mesh=dist.device_mesh.init_device_mesh('cpu', (2,)))",
}


def generate(seed):
    """Odd seeds have a fault, which under some settings does no harm."""
    choose = random.Random(seed).choice
    fault = choose(FAULTS) if seed % 2 else None
    wrapper, accumulation = choose(list(WRAPPERS)), choose([1, 2])
    layers = ", ".join(choose(LAYERS) for _ in range(choose([1, 2, 3])))
    rows, epochs = choose([16, 32, 160]), choose([1, 2])

    def when(name, faulty, healthy=""):
        return faulty if fault == name else healthy

    held = when("forgotten layer", "list(model.parameters())[2:]", "model.parameters()")
    dataset = when("uneven batches", "data[rank::2][: len(data) // 2 - 4 * rank]", "data[rank::2]")
    loader = choose([f"DataLoader({dataset}, 2)", f"DataLoader({dataset}, 2, shuffle=True)"])
    if fault != "uneven batches":
        loader = choose([loader, "DataLoader(data, 2, sampler=DistributedSampler(data))"])
    state = "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))"
    return textwrap.dedent(f"""\
        import torch
        import torch.distributed as dist
        from torch import nn
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        from torch.distributed.fsdp import fully_shard
        from torch.nn.parallel import DistributedDataParallel as DDP
        from torch.utils.data import DataLoader, DistributedSampler

        if not dist.is_initialized():
            dist.init_process_group("gloo")
        rank = dist.get_rank()
        torch.manual_seed({seed})
        data = torch.randn({rows}, 4)
        core = nn.Sequential(nn.Linear(4, 8), {layers}, nn.Linear(8, 2))
        {when("unused layer", "core[0].spare = nn.Linear(2, 2)")}
        {WRAPPERS[wrapper]}
        optimizer = torch.optim.{choose(OPTIMIZERS).format(held)}
        before, seen = [p.detach().clone() for p in model.parameters()], []
        for epoch in range({epochs}):
            for index, x in enumerate({when("no sampler", "DataLoader(data, 2)", loader)}):
                seen.append(x.tolist())
                loss = {when("bypassed wrapper", "core", "model")}(x).pow(2).mean()
                loss.backward()
                if (index + 1) % {accumulation} == 0:
                    {choose(["pass", "nn.utils.clip_grad_norm_(model.parameters(), 1.0)"])}
                    {when("cleared gradients", "optimizer.zero_grad()")}
                    optimizer.step()
                    optimizer.zero_grad()
            if {when("rank-0 collective", "rank == 0", choose(["True", "False"]))}:
                dist.all_reduce(loss.detach())
        {when("wrong attribute", "model[0].weight")}
        state = {when("rank-0 state", "model.state_dict()", state)}
        if rank == 0:
            torch.save(state, "model.pt")
        if {when("rank-0 barrier", "rank == 0", choose(["True", "False"]))}:
            dist.barrier()
        """)


def _run_rank(folder, rank):
    import datetime

    import torch.distributed as dist

    os.chdir(folder)
    timeout = datetime.timedelta(seconds=30)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, 2, rank)
    found = runpy.run_path("train.py")
    local = [getattr(p, "_local_tensor", p).tolist() for p in found["model"].parameters()]
    before = [getattr(p, "_local_tensor", p).tolist() for p in found["before"]]
    facts = {
        "replica": local if isinstance(found["model"], found["DDP"]) else None,
        "idle": any(old == new for old, new in zip(before, local, strict=True)),
        "partial": any(type(value).__name__ == "DTensor" for value in found["state"].values()),
        "seen": found["seen"],
    }
    with open(f"facts-{rank}", "wb") as file:
        pickle.dump(facts, file)


def _run_for_real(folder):
    ranks = []
    for rank in range(2):
        if not (pid := os.fork()):
            try:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                _run_rank(folder, rank)
                os._exit(0)
            finally:
                os._exit(1)
        ranks.append(pid)
    if any([os.waitpid(pid, 0)[1] for pid in ranks]):  # noqa: C419 - Both must be waited for.
        return "crash or hang"
    first, second = (pickle.loads(Path(folder, f"facts-{rank}").read_bytes()) for rank in range(2))
    silent = {
        "replicas-drift": first["replica"] != second["replica"],
        "never-updated": first["idle"],
        "same-samples": first["seen"] == second["seen"],
        "partial-checkpoint": first["partial"],
    }
    return next((kind for kind, happened in silent.items() if happened), "nothing")


if __name__ == "__main__":
    import torch._dynamo
    import torch.distributed.checkpoint.state_dict  # noqa: F401 - Once, for all forks.

    for each in sys.argv[1:]:
        print(_run_for_real(each), flush=True)
