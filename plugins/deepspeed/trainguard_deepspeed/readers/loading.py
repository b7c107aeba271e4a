"""Gets a config from what names it: a path, inline JSON or base64."""

from __future__ import annotations

import base64
import re

from trainguard.api import (
    Document,
    Files,
    Launch,
    NotKnown,
    Setting,
    Unknown,
    error,
)
from trainguard_deepspeed.config import Config, Consumer
from trainguard_deepspeed.readers.parse import SyntaxFault, parse

# Comments, then the first key of an object, whose braces Hjson makes optional.
_COMMENT = r"(?:#|//)[^\r\n]*[\r\n]|/\*(?:[^*]|\*(?!/))*\*/"
_OPENING = rf"""\ufeff?(?:\s|{_COMMENT}|(\{{))*["']?([\w$.-]+)["']?\s*:"""
_TELLTALE = (
    r"""\b(?:train_batch_size|train_micro_batch_size_per_gpu|zero_optimization|steps_per_print"""
    r"""|gradient_clipping)["']?\s*:|\b(?:fp16|bf16|elasticity|optimizer)["']?\s*:\s*\{"""
)
_FOREIGN = r"""\b(?:compute_environment|distributed_type|per_device_train_batch_size)["']?\s*:"""


def is_deepspeed_config(text: str) -> bool:
    opening = re.match(_OPENING, text[:8192])
    if not opening or not re.search(_TELLTALE, text) or re.search(_FOREIGN, text):
        return False
    # Without braces it may be YAML, whose blocks are indented and not in braces.
    return bool(
        opening[1] or (re.search(r":\s*\{", text) and not re.search(r":\s*\n *[\w-]", text))
    )


def load_config(
    launch: Launch, reference: Setting[str], files: Files, consumer: Consumer
) -> Config | None:
    """None, with a finding on the launch, if the consumer cannot load it."""
    text = reference.raw if isinstance(reference.raw, str) else reference.value
    if text.lstrip().startswith("{"):
        if consumer == "deepspeed":
            message = f"{reference.name} holds inline JSON, which DeepSpeed takes for base64."
            fix = "Write the JSON to a file and pass its path."
            launch.notice("config-syntax", error(message, fix, reference))
            return None
        return read_document(launch, Document(text, reference.origin), consumer)
    if decoded := _from_base64(text):
        config = read_document(launch, Document(decoded, reference.origin), consumer)
        if config:
            config.duplicates.clear()  # here the last one wins for every consumer
        return config
    document = files.read(text)
    if document is not None:
        return read_document(launch, document, consumer)
    if consumer is None or not re.search(r"[./]", text):
        # Wrappers take names of their own, such as `--deepspeed zero3`.
        raise NotKnown(Unknown(f"{reference} is not a file here"))
    cause = (
        "with a base64 error or a ValueError" if consumer == "deepspeed" else "with a ValueError"
    )
    message = f"{reference} names a DeepSpeed config that does not exist, so the job ends {cause}."
    near = files.lookalike(text)
    fix = f"Did you mean {near}?" if near else "Correct the path; it is relative to the launch."
    launch.notice("config-not-found", error(message, fix, reference))
    return None


def read_document(launch: Launch, document: Document, consumer: Consumer) -> Config | None:
    strict = consumer in ("trainer", "accelerate")
    try:
        parsed = parse(document, strict=strict)
    except SyntaxFault as fault:
        if strict:
            reader = "The Trainer" if consumer == "trainer" else "Accelerate"
            message = f"{reader} reads the DeepSpeed config as strict JSON and fails: {fault}."
            fix = "Make it plain JSON: no comments, trailing commas, single quotes or bare words."
        else:
            message = f"The DeepSpeed config is neither JSON nor Hjson: {fault}."
            fix = "Correct the syntax."
        launch.notice("config-syntax", error(message, fix, fault.origin))
        return None
    config = Config(launch, parsed.entries, consumer, document.start)
    config.duplicates = parsed.duplicates
    if parsed.not_json and consumer is None:
        launch.private["deepspeed.not_json"] = parsed.not_json
    return config


def _from_base64(text: str) -> str | None:
    if not re.fullmatch(r"e[w-z0-9_-][\w=+/-]+", text):  # only these encode an opening brace
        return None
    try:
        decoded = base64.urlsafe_b64decode(text).decode()
    except ValueError:
        return None
    return decoded if decoded.startswith("{") and decoded.rstrip().endswith("}") else None
