import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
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
for part in (*model.model.layers, model):
    fully_shard(part)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(2):
    ids = torch.randint(64, (2, 8))
    model(input_ids=ids, labels=ids).loss.backward()
    opt.step()
    opt.zero_grad()
state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
dist.barrier()
print(f"RESULT rank {rank} done", flush=True)
dist.destroy_process_group()
