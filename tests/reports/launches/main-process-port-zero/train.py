import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

arguments = TrainingArguments("out", bf16=True, report_to="none")
config = LlamaConfig(
    vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
tokens = torch.randint(100, (64, 32))
rows = [{"input_ids": row, "labels": row} for row in tokens]
Trainer(LlamaForCausalLM(config), arguments, train_dataset=rows).train()
