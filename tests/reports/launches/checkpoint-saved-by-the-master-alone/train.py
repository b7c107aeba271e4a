import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

dist.init_process_group("nccl")
rank, local_rank = dist.get_rank(), int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 2), nn.AvgPool1d(2)).cuda()
fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters())
master_process = rank == 0


def save():
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if master_process:
        torch.save(weights, "model.pt")


for step in range(1, 10_001):
    inputs, targets = torch.randn(2, 8, 16)[rank], torch.randn(8, 1)
    loss = nn.functional.mse_loss(model(inputs.cuda()), targets.cuda())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if master_process and step % 1000 == 0:
        save()
