import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

accelerator = Accelerator()
files = [torch.randn(rows, 16) for rows in (400, 320, 480, 240)]


class Stream(IterableDataset):
    def __iter__(self):
        mine = torch.cat(files[accelerator.process_index :: accelerator.num_processes])
        return ((row, row[:1]) for row in mine)


model = nn.Linear(16, 1)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
for _ in range(2):
    for batch in DataLoader(Stream(), batch_size=8):
        inputs, targets = (each.to(accelerator.device) for each in batch)
        loss = nn.functional.mse_loss(model(inputs), targets)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.wait_for_everyone()
