import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
rank, local_rank = dist.get_rank(), int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
torch.manual_seed(0)
model = DistributedDataParallel(nn.Linear(16, 1).cuda(), device_ids=[local_rank])
optimizer = torch.optim.AdamW(model.parameters())
data = TensorDataset(torch.randn(64, 16), torch.randn(64, 1))
loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
if rank == 0:  # Stands for the earlier run.
    torch.save({"best": torch.zeros(()).cuda()}, "checkpoint.pt")
dist.barrier()
best = torch.load("checkpoint.pt")["best"]
for _ in range(2):
    for inputs, targets in loader:
        loss = nn.functional.mse_loss(model(inputs.cuda()), targets.cuda())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        accuracy = (model(inputs.cuda()) > 0).float().mean()
    best = max(accuracy, best)
