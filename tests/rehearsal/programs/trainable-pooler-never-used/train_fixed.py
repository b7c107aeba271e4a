import torch
from accelerate import Accelerator
from transformers import BertConfig, BertModel

acc = Accelerator(cpu=True)
rank = acc.process_index
model = BertModel(
    BertConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
)
model.pooler.requires_grad_(False)
model, opt = acc.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
for step in range(3):
    acc.backward(model(torch.randint(64, (2, 8))).last_hidden_state.pow(2).mean())
    opt.step()
    opt.zero_grad()
print(f"RESULT rank {rank} done", flush=True)
acc.end_training()
