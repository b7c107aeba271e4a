"""The data and the tokenizer."""

from __future__ import annotations

from collections.abc import Iterator

from trainguard.api import Finding, error, warning
from trainguard_megatron.args import Args, blame, megatron_rule
from trainguard_megatron.rules.constraints import excludes, is_set, needs

_BPE = "GPT2BPETokenizer"
_FROM_A_MODEL = (
    "HuggingFaceTokenizer",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "Llama2Tokenizer",
    "TikTokenizer",
)


@megatron_rule("megatron-data-sources", flags_only=True)
def data_sources(args: Args) -> Iterator[Finding]:
    """More than one source of data is given.

    Choose among `--mock-data`, `--data-path`, and the paths for each split. Those paths also take
    the place of `--split`.
    """
    splits = [getattr(args, f"{split}_data_path") for split in ("train", "valid", "test")]
    per_split = [each for each in splits if each.given and is_set(each)][:1]
    sources = [each for each in (args.mock_data, args.data_path) if each.given and is_set(each)]
    sources += per_split
    if len(sources) > 1:
        yield error(
            f"{' and '.join(each.name for each in sources)} each give the data, and Megatron takes "
            "only one source.",
            "Keep one of them.",
            blame(*sources),
        )
    elif per_split and args.program.pretrains and args.split.given:
        yield from excludes(args.split, *per_split)


@megatron_rule("megatron-tokenizer", flags_only=True)
def tokenizer(args: Args) -> Iterator[Finding]:
    """The tokenizer lacks its files or its size, or is given a file that it does not read.

    Most tokenizers need `--tokenizer-model`, and `NullTokenizer` needs `--vocab-size`.
    `GPT2BPETokenizer`, the default of `pretrain_gpt.py`, reads only `--vocab-file` and
    `--merge-file`. Up to 0.16 it fails without them. From 0.17 it **silently downloads GPT-2's
    vocabulary**, which is a warning if `--tokenizer-model` names another.
    """
    kind, model = args.tokenizer_type, args.tokenizer_model
    if args.program.kind != "stock" or args.rare("metadata_path"):
        return
    if kind.value in _FROM_A_MODEL:
        yield from needs(kind, model)
    elif kind.value == "NullTokenizer":
        yield from needs(kind, args.vocab_size)
    elif kind.value in (_BPE, None) and (kind.given or model.given):
        files = [args.vocab_file] + [args.merge_file] * bool(kind.value)  # BERT's has no merges
        if not (missing := " and ".join(each.name for each in files if not is_set(each))):
            return
        subject = str(kind) if kind.value else f"With no {kind.name}, the default tokenizer"
        subject += f" ignores {model.name} and" * model.given
        fix = f"Add {missing}, or choose a {kind.name} that reads {model.name}."
        if not args.since("0.17"):
            yield error(f"{subject} needs {missing} on {args.release}.", fix, blame(kind, model))
        elif model.given:
            yield warning(
                f"{subject}, without {missing}, downloads a stock vocabulary.", fix, model
            )
