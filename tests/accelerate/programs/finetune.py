"""Trains a tiny Llama with TRL, with TRL and LoRA, and with LoRA in a plain Accelerate loop."""

import json
import os

import accelerate
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer, TrlParser

from examples.faults.pretend_gpus import let_gloo_finish
from tests.support.fake_gpus import fake_gpus

WORDS = ["<end>", *"abcdefg"]
STEPS = 3


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=2, **sizes))


def lora():
    return LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def with_trl(arguments, peft_config=None):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = SFTTrainer(
        llama(),
        arguments,
        train_dataset=Dataset.from_dict({"text": ["a b c d e f g "] * 16}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>"),
        peft_config=peft_config,
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def with_accelerate(accelerator):
    model = get_peft_model(llama(), lora())
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    tokens, losses = torch.arange(len(WORDS))[None], []
    for _ in range(STEPS):
        loss = model(input_ids=tokens, labels=tokens).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


fake_gpus(int(os.environ["LOCAL_WORLD_SIZE"]), accelerate_backend="gloo")
(arguments,) = TrlParser(SFTConfig).parse_args_and_config()
losses = {"trl": with_trl(arguments), "trl-lora": with_trl(arguments, lora())}
accelerator = accelerate.Accelerator()
losses["accelerate-lora"] = with_accelerate(accelerator)
outcome = {"mode": accelerator.distributed_type, "losses": losses}
accelerator.print("RESULT", json.dumps(outcome), flush=True)
accelerator.wait_for_everyone()
accelerator.end_training()
let_gloo_finish()
