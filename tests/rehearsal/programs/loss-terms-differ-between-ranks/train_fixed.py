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
for step in range(4):
    ids = torch.randint(64, (2, 8))
    has_positives = not (rank == 1 and step == 2)
    out = model(input_ids=ids, labels=ids)
    terms = {"main": out.loss}
    terms["aux"] = out.logits.pow(2).mean() * has_positives
    sum(terms.values()).backward()
    opt.step()
    opt.zero_grad()
    logged = torch.stack([terms[k].detach() for k in sorted(terms)])
    dist.all_reduce(logged)
print(f"RESULT rank {rank} done", flush=True)
dist.destroy_process_group()
