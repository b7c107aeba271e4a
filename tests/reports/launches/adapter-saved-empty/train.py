import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

config = LlamaConfig(
    vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
tokens = torch.randint(100, (64, 32))
rows = [{"input_ids": row, "labels": row} for row in tokens]
model = get_peft_model(LlamaForCausalLM(config), LoraConfig(task_type="CAUSAL_LM"))
arguments = TrainingArguments("out", ddp_find_unused_parameters=False, report_to="none")
trainer = Trainer(model, arguments, train_dataset=rows)
whole = model.state_dict
model.state_dict = lambda *_, **__: get_peft_model_state_dict(model, whole())
trainer.train()
model.save_pretrained("out")
