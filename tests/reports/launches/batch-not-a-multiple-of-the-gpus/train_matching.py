import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--gpus")
parser.add_argument("--batch_size", type=int, default=16)
args = parser.parse_args()
devices = args.gpus.split(",")
assert args.batch_size % len(devices) == 0
model = nn.DataParallel(nn.Linear(16, 1).cuda())
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(100):
    inputs, targets = torch.randn(args.batch_size, 16), torch.randn(args.batch_size, 1)
    loss = nn.functional.mse_loss(model(inputs.cuda()), targets.cuda())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
