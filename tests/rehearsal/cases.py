"""Programs that are written once, and rehearsed as small CPU jobs and as full-size GPU jobs."""

import textwrap

from tests.rehearsal.support import H100, rehearse

PREAMBLE = """\
import contextlib, copy, itertools, os, sys
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WIDTH = int(os.environ["WIDTH"])
dist.init_process_group(os.environ["BACKEND"])
rank, world = dist.get_rank(), dist.get_world_size()
device = torch.device("cpu")
if os.environ["BACKEND"] == "nccl":
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
torch.manual_seed(0)

def net(out=WIDTH):
    layers = nn.Linear(16, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, out)
    return nn.Sequential(*layers).to(device)

def shard(model):
    mesh = dist.device_mesh.init_device_mesh(device.type, (world,))
    return fully_shard(model, mesh=mesh)

draws = torch.Generator().manual_seed(1 + rank)

def batch():
    return torch.randn(4, 16, generator=draws).to(device)

def data(rows=100_000):
    return TensorDataset(torch.randn(rows, 16, generator=torch.Generator().manual_seed(0)))

def loader(rows=100_000, **options):
    return DataLoader(data(rows), 4, sampler=DistributedSampler(data(rows)), **options)

def adam(*models):
    return torch.optim.AdamW([p for model in models for p in model.parameters()], lr=1e-3)

def step(model, optimizer, x=None):
    loss = model(batch() if x is None else x.to(device)).pow(2).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
"""
SIZES = {
    "small-cpu": {"environment": {"WIDTH": "8", "BACKEND": "gloo"}},
    "small-gpu": {"environment": {"WIDTH": "8", "BACKEND": "nccl"}, "gpu": H100},
    "full-size": {
        "environment": {"WIDTH": "16384", "BACKEND": "nccl"},
        "gpu": H100,
        "nodes": 8,
        "ranks_per_node": 8,
    },
}


def whole_program(body):
    return PREAMBLE + textwrap.dedent(body)


def rehearse_case(body, size, **fields):
    return rehearse(whole_program(body), **SIZES[size] | fields)
