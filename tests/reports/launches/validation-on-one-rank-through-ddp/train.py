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
network = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 1)).cuda()
model = DistributedDataParallel(network, device_ids=[local_rank])
optimizer = torch.optim.AdamW(model.parameters())
data = TensorDataset(torch.randn(1600, 16), torch.randn(1600, 1))
loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
for _ in range(10):
    model.train()
    for inputs, targets in loader:
        loss = nn.functional.mse_loss(model(inputs.cuda()), targets.cuda())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0:
        model.eval()
        with torch.no_grad():
            print(model(torch.randn(8, 16).cuda()).mean())
    dist.barrier()
