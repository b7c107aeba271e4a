import deepspeed
import torch
from transformers import AutoModelForCausalLM


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gptj = AutoModelForCausalLM.from_pretrained(
            "models/gpt-j-6b", dtype=torch.bfloat16, attn_implementation="eager"
        )

    def forward(self, tokens):
        hidden = self.gptj.transformer.wte(tokens)
        hidden = self.gptj.transformer(inputs_embeds=hidden, use_cache=False).last_hidden_state
        return self.gptj(inputs_embeds=hidden, labels=tokens, use_cache=False).loss


engine, *_ = deepspeed.initialize(model=Model().train(), config="ds.json")
for _ in range(1000):
    engine.backward(engine(torch.randint(50000, (4, 1024), device=engine.device)))
    engine.step()
