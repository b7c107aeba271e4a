import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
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
model = FSDP(model, device_id=torch.device("cpu"), use_orig_params=True)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(2):
    ids = torch.randint(3, 64, (2, 8))
    model(input_ids=ids, labels=ids).loss.backward()
    opt.step()
    opt.zero_grad()
model.eval()
with FSDP.summon_full_params(model, writeback=False):
    model.generate(ids, max_new_tokens=2, synced_gpus=True)
print(f"RESULT rank {rank} done", flush=True)
dist.destroy_process_group()
