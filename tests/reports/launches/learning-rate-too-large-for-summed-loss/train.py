import sys

import torch
from torch import nn


class Model(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).square().mean()[None]


model = nn.DataParallel(Model(16, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=float(sys.argv[1]))
for _ in range(100):
    model(torch.randn(32, 16).cuda()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
