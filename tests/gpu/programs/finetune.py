"""Trains a causal language model on random tokens, and prints its peak memory and step time."""

import json
import statistics
import time
from dataclasses import dataclass

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    HfArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


@dataclass
class ModelArguments:
    model_name_or_path: str
    max_length: int


class StepTimer(TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, args, state, control, **_):
        torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


options, arguments = HfArgumentParser(
    (ModelArguments, TrainingArguments)
).parse_args_into_dataclasses()
config = AutoConfig.from_pretrained(options.model_name_or_path)
with torch.device(arguments.device):
    model = AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
tokens = torch.randint(config.vocab_size, (256, options.max_length))
rows = [{"input_ids": row, "labels": row} for row in tokens]
timer = StepTimer()
torch.cuda.empty_cache()
torch.cuda.reset_peak_memory_stats()
Trainer(model, arguments, train_dataset=rows, callbacks=[timer]).train()

# The first steps load kernels and make the optimizer's state.
seconds = [later - earlier for earlier, later in zip(timer.ends, timer.ends[1:], strict=False)]
figures = {
    "tensor_bytes": torch.cuda.max_memory_allocated(),
    "reserved_bytes": torch.cuda.max_memory_reserved(),
    "step_seconds": statistics.median(seconds[len(seconds) // 2 :]),
}
if arguments.process_index == 0:
    print("\n" + json.dumps(figures))
