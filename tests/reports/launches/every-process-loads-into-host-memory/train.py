import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

arguments = TrainingArguments("out", per_device_train_batch_size=1, report_to="none")
model = AutoModelForCausalLM.from_pretrained("models/llama-2-7b", dtype=torch.float32)
model.requires_grad_(False)
model.model.layers[-1].self_attn.q_proj.requires_grad_(True)
tokens = torch.randint(100, (64, 32))
rows = [{"input_ids": row, "labels": row} for row in tokens]
Trainer(model, arguments, train_dataset=rows).train()
