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


class Wrapper(torch.nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.lm, self.project = lm, torch.nn.Linear(4, 16)

    def forward(self, ids, pictures):
        seen = self.project(pictures).sum(0)
        return self.lm(inputs_embeds=self.lm.model.embed_tokens(ids) + seen, labels=ids).loss


model = Wrapper(model)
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
for step in range(3):
    pictures = torch.randn(1 + 2 * rank, 4)
    engine.backward(engine(torch.randint(64, (1, 8)), pictures))
    engine.step()
print(f"RESULT rank {rank} done", flush=True)
dist.destroy_process_group()
