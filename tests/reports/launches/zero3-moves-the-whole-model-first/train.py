import deepspeed
import torch
from torch import nn

deepspeed.init_distributed()
with deepspeed.zero.Init(config_dict_or_path="ds.json", enabled=False):
    model = nn.Sequential(*(nn.Linear(49152, 49152, dtype=torch.bfloat16) for _ in range(24)))
engine, *_ = deepspeed.initialize(model=model, config="ds.json")
for _ in range(1000):
    inputs = torch.randn(1, 49152, dtype=torch.bfloat16, device=engine.device)
    engine.backward(engine(inputs).square().mean())
    engine.step()
