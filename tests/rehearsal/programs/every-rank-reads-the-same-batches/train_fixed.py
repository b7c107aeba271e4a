import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM

acc = Accelerator(cpu=True)
rank = acc.process_index
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=64,
    hidden_size=16,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    use_cache=False,
)
model = LlamaForCausalLM(config)
model, opt = acc.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
torch.manual_seed(1)
loader = torch.utils.data.DataLoader(torch.randint(64, (12, 8)), batch_size=2, shuffle=True)
seen = []
for ids in acc.prepare(loader):
    acc.backward(model(input_ids=ids, labels=ids).loss)
    opt.step()
    opt.zero_grad()
    seen.append(ids.sum().item())
print(f"RESULT rank {rank} batches {seen}", flush=True)
acc.end_training()
