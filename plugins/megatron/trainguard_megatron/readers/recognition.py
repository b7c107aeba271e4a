"""Tells Megatron's programs from others, before any reader is imported."""

from __future__ import annotations

import os
import re

from trainguard.api import Command

# Other trainers borrow the common names, but hardly ever these.
_DISTINCTIVE = {"--max-position-embeddings", "--tensor-model-parallel-size", "--tokenizer-type"}
_COMMON = {
    "--num-layers",
    "--hidden-size",
    "--num-attention-heads",
    "--seq-length",
    "--micro-batch-size",
    "--global-batch-size",
    "--pipeline-model-parallel-size",
    "--expert-model-parallel-size",
    "--train-iters",
    "--train-samples",
}


def is_megatron(command: Command) -> bool:
    names = {word.flag_name for word in command.words[1:]}
    count = len(names & _DISTINCTIVE) + len(names & _COMMON)
    if count and has_stock_name(command.words[0].text):
        return True
    return count >= 4 and bool(names & _DISTINCTIVE)


def has_stock_name(path: str) -> bool:
    return bool(re.fullmatch(r"pretrain_(gpt|bert|t5|mamba|hybrid)(\.py)?", os.path.basename(path)))
