"""The data and the tokenizer."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import Finding, Launch, error, listed, rule, warning
from trainguard_megatron.args import Args, first_explicit, has_upstream_flags
from trainguard_megatron.rules.constraints import STOPS, excludes, is_set, requires
from trainguard_megatron.sections import (
    MEGATRON,
)

_BPE = "GPT2BPETokenizer"
_FROM_A_MODEL = (
    "HuggingFaceTokenizer",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "Llama2Tokenizer",
    "TikTokenizer",
)


@rule("megatron-data-sources", "error", needs=MEGATRON, when=has_upstream_flags)
def data_sources(launch: Launch) -> Iterator[Finding]:
    """More than one source of data is given.

    Choose among `--mock-data`, `--data-path`, and the paths for each split. The paths for each
    split cannot be used with `--split`.
    """
    args = Args(launch)
    splits = [getattr(args, f"{split}_data_path") for split in ("train", "valid", "test")]
    per_split = [each for each in splits if each.given and is_set(each)][:1]
    sources = [each for each in (args.mock_data, args.data_path) if each.given and is_set(each)]
    sources += per_split
    if len(sources) > 1:
        yield error(
            f"{listed(each.name for each in sources)} each name the training data, but only one "
            f"source is allowed. {STOPS}",
            "Keep one of them.",
            first_explicit(*sources),
        )
    elif per_split and args.script.pretrains and args.split.given:
        yield from excludes(args.split, *per_split)


@rule("megatron-tokenizer", "error", needs=MEGATRON, when=has_upstream_flags)
def tokenizer(launch: Launch) -> Iterator[Finding]:
    """The tokenizer lacks its files or its size, or is given a file that it does not read.

    Most tokenizers need `--tokenizer-model`, and `NullTokenizer` needs `--vocab-size`.
    `GPT2BPETokenizer`, the default of `pretrain_gpt.py`, reads only `--vocab-file` and
    `--merge-file`. Up to 0.16 it fails without them. From 0.17 it **silently downloads GPT-2's
    vocabulary**, which is a warning if `--tokenizer-model` names another.
    """
    args = Args(launch)
    kind, model = args.tokenizer_type, args.tokenizer_model
    if args.script.kind != "stock" or args.value_if_set("metadata_path"):
        return
    if kind.value in _FROM_A_MODEL:
        yield from requires(kind, model)
    elif kind.value == "NullTokenizer":
        yield from requires(kind, args.vocab_size)
    elif kind.value in (_BPE, None) and (kind.given or model.given):
        # The default may be BERT's tokenizer, which has no merge file.
        files = [args.vocab_file, args.merge_file] if kind.value else [args.vocab_file]
        if not (missing := listed(each.name for each in files if not is_set(each))):
            return
        subject = str(kind) if kind.value else f"With no {kind.name}, the default tokenizer"
        if model.given:
            subject += f" ignores {model.name}. It"
        fix = f"Add {missing}, or choose a {kind.name} that reads {model.name}."
        if not args.since("0.17"):
            message = f"{subject} needs {missing} on {args.release}. {STOPS}"
            yield error(message, fix, first_explicit(kind, model))
        elif model.given:
            yield warning(
                f"{subject} has no {missing}, so it downloads a default vocabulary.", fix, model
            )
