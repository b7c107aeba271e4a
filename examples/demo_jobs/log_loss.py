"""Trains with DDP, and averages the loss for its log on rank 0 only."""

import os

import torch
import torch.distributed as dist

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16384, 16384).cuda())
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(100_000):
    loss = model(torch.randn(8, 16384, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        dist.all_reduce(loss, dist.ReduceOp.AVG)
        print(loss.item())
