import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


class LoggingTrainer(Trainer):
    def _maybe_log_save_evaluate(self, loss, grad_norm, model, *args, **kwargs):
        if self.control.should_log:
            print(model.model.norm.weight.norm())
        super()._maybe_log_save_evaluate(loss, grad_norm, model, *args, **kwargs)


config = LlamaConfig(
    vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
tokens = torch.randint(100, (64, 32))
rows = [{"input_ids": row, "labels": row} for row in tokens]
arguments = TrainingArguments("out", max_steps=400_000, logging_steps=50, report_to="none")
LoggingTrainer(LlamaForCausalLM(config), arguments, train_dataset=rows).train()
