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
total = 0.0
for inputs, targets in loader:
    loss = nn.functional.mse_loss(model(inputs.cuda()), targets.cuda())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    total += loss.item() * len(inputs)
print(total / len(loader.dataset))
