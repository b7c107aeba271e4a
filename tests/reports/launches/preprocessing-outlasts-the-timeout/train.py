import time
from datetime import timedelta

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def embed(row):
    time.sleep(0.1)  # Stands for the text encoders.
    return row


waiting = InitProcessGroupKwargs(timeout=timedelta(minutes=10))
accelerator = Accelerator(kwargs_handlers=[waiting])
with accelerator.main_process_first():
    rows = torch.stack([embed(row) for row in torch.randn(20_000, 16)])
model = nn.Linear(16, 1)
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(TensorDataset(rows, rows[:, :1]), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for inputs, targets in loader:
    loss = nn.functional.mse_loss(model(inputs), targets)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
