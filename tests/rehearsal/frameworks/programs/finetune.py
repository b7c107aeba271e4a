"""Fine-tunes a Llama model with the Trainer. The first argument is the model's config."""

import sys

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)

arguments, (folder, length) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(
    sys.argv[1:], return_remaining_strings=True
)
config = AutoConfig.from_pretrained(folder, use_cache=False)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
tokens = torch.randint(config.vocab_size, (1024, int(length)))
rows = [{"input_ids": row, "labels": row} for row in tokens]
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:128])
trainer.train()
trainer.save_model()
