import deepspeed
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, no compiling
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


class Experts(torch.nn.Module):
    """One module for each expert, skipped if it has no token, as in transformers 4."""

    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(8))

    def forward(self, x):
        choice, out = x.detach()[..., :8].argmax(-1), torch.zeros_like(x)
        for e in choice.unique().tolist():
            out[choice == e] = self.experts[e](x[choice == e])
        return out


for layer in model.model.layers:
    layer.mlp = Experts()
settings = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 10000,
        "stage3_prefetch_bucket_size": 0,
    },
}
engine, *_ = deepspeed.initialize(
    model=model, config=settings, optimizer=torch.optim.AdamW(model.parameters(), lr=1e-3)
)
torch.manual_seed(1 + rank)
for step in range(3):
    ids = torch.randint(64, (1, 6))
    engine.backward(engine(input_ids=ids, labels=ids).loss)
    engine.step()
print(f"RESULT rank {rank} done", flush=True)
dist.destroy_process_group()
