import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from transformers import LlamaConfig, LlamaForCausalLM

dist.init_process_group("gloo")
rank = dist.get_rank()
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
model = DDP(model)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(1 + rank)
for step in range(3):
    for micro in range(4):
        ids = torch.randint(64, (2, 8))
        model.require_backward_grad_sync = micro == 3
        loss = model(input_ids=ids, labels=ids).loss / 4
        loss.backward()
    opt.step()
    opt.zero_grad()
print(
    f"RESULT rank {rank} weights {sum(p.sum().item() for p in model.parameters()):.6f}", flush=True
)
dist.destroy_process_group()
