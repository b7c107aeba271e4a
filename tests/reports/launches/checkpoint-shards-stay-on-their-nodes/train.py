import deepspeed
import torch

engine, *_ = deepspeed.initialize(model=torch.nn.Linear(16, 16), config="ds.json")
engine.load_checkpoint("zero-checkpoint-of-node-0")
for _ in range(1000):
    inputs = torch.randn(1, 16, dtype=torch.bfloat16, device=engine.device)
    engine.backward(engine(inputs).square().mean())
    engine.step()
