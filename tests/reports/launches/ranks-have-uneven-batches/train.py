import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

dist.init_process_group("nccl")
rank, local_rank = dist.get_rank(), int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
torch.manual_seed(0)
model = DistributedDataParallel(nn.Linear(16, 1).cuda(), device_ids=[local_rank])
optimizer = torch.optim.AdamW(model.parameters())
rows = 1601
data = TensorDataset(torch.randn(rows, 16)[rank::2], torch.randn(rows, 1)[rank::2])
with model.join(enable=False):
    for inputs, targets in DataLoader(data, batch_size=8):
        loss = nn.functional.mse_loss(model(inputs.cuda()), targets.cuda())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
dist.barrier()
