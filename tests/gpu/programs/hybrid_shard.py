"""Hybrid sharding on real GPUs."""

import json
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

dist.init_process_group("nccl")
started_early = torch.cuda.is_initialized()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
model = FSDP(
    layers.cuda(),
    sharding_strategy=ShardingStrategy.HYBRID_SHARD,
    auto_wrap_policy=ModuleWrapPolicy({torch.nn.Linear}),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
rows = torch.randn(8, 12).cuda()
losses = []
for _ in range(4):
    loss = torch.nn.functional.mse_loss(model(rows[:, :8]), rows[:, 8:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
if dist.get_rank() == 0:
    print(json.dumps({"losses": losses, "cuda_started_early": started_early}))
dist.destroy_process_group()
