import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

dist.init_process_group("nccl")
rank, local_rank = dist.get_rank(), int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
torch.manual_seed(0)


class Block(nn.Linear):
    pass


class Model(nn.Sequential):
    _no_split_modules = ()


model = Model(*(Block(16384, 16384) for _ in range(24)))
for module in model:
    if type(module).__name__ in model._no_split_modules:
        fully_shard(module)
fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(1000):
    inputs, targets = torch.randn(2, 8, 16384)[rank], torch.randn(8, 16384)
    loss = nn.functional.mse_loss(model(inputs.cuda()), targets.cuda())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
