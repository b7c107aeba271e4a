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
torch.manual_seed(1 + rank)
for step in range(3):
    ids = torch.randint(64, (2, 8))
    acc.backward(model(input_ids=ids, labels=ids).loss)
    opt.step()
    opt.zero_grad()
    if step == 2:
        with torch.no_grad():
            sample = acc.unwrap_model(model).lm_head(torch.randn(1, 16)).argmax()
print(f"RESULT rank {rank} done", flush=True)
acc.end_training()
