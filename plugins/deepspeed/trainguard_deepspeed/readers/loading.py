"""Loads a config from a path, inline JSON, base64, a dict or a block of a recipe."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from typing import Any

from trainguard.api import (
    CONFIG_SYNTAX,
    ConfigFile,
    Document,
    Launch,
    NotKnown,
    Setting,
    Unknown,
    error,
    find_config,
    read_config,
)
from trainguard_deepspeed.config import Config
from trainguard_deepspeed.sections import EmbeddedConfig
from trainguard_deepspeed.usage import Consumer, attach

# Comments, and then the first key of an object. In Hjson the outer braces are optional.
_COMMENT = r"(?:#|//)[^\r\n]*[\r\n]|/\*(?:[^*]|\*(?!/))*\*/"
_OPENING = rf"""\ufeff?(?:\s|{_COMMENT}|(\{{))*["']?([\w$.-]+)["']?\s*:"""
_DEEPSPEED_KEY = (
    r"""\b(?:train_batch_size|train_micro_batch_size_per_gpu|zero_optimization|steps_per_print"""
    r"""|gradient_clipping)["']?\s*:|\b(?:fp16|bf16|elasticity|optimizer)["']?\s*:\s*\{"""
)
_OTHER_KEY = r"""\b(?:compute_environment|distributed_type|per_device_train_batch_size)["']?\s*:"""
_STRICT_READERS = {"trainer": "The Trainer", "accelerate": "Accelerate"}


def is_deepspeed_config(text: str) -> bool:
    opening = re.match(_OPENING, text[:8192])
    if not opening or not re.search(_DEEPSPEED_KEY, text) or re.search(_OTHER_KEY, text):
        return False
    # Without outer braces it may be YAML, whose blocks are indented instead.
    return bool(
        opening[1] or (re.search(r":\s*\{", text) and not re.search(r":\s*\n *[\w-]", text))
    )


def load(launch: Launch, reference: Setting[Any], consumer: Consumer) -> None:
    """Attach the config that a setting holds or names.

    Raises NotKnown if it cannot be loaded. If the job will fail too, that is also reported.
    """
    raw = reference.raw
    if isinstance(raw, Mapping):
        config = Config(ConfigFile(dict(raw), reference.origin, {}))
    elif isinstance(raw, EmbeddedConfig):
        if not isinstance(raw.file.get(*raw.path), Mapping):
            raise NotKnown(Unknown(f"{reference.name} is not a block of keys"))
        config = Config(raw.file, raw.path)
    else:
        text = raw if isinstance(raw, str) else str(reference.value)
        config = Config(_parse(launch, reference, text, consumer))
    attach(launch, config, consumer)


def _parse(launch: Launch, reference: Setting[Any], text: str, consumer: Consumer) -> ConfigFile:
    def read(document: Document, name: str | None = None) -> ConfigFile:
        reader = _STRICT_READERS.get(consumer or "")
        grammar: Any = "json" if reader else "hjson"
        return read_config(launch, document, grammar, reader or "DeepSpeed", name)

    inline = f"the value of {reference.name}"
    if text.lstrip().startswith("{"):
        if consumer != "deepspeed":
            return read(Document(text, reference.origin), inline)
        message = f"{reference.name} holds inline JSON. DeepSpeed decodes it as base64, and fails."
        fix = "Write the JSON to a file and pass its path."
        launch.report(CONFIG_SYNTAX, error(message, fix, reference))
        raise NotKnown(Unknown(f"DeepSpeed cannot read {inline}"))
    if decoded := _from_base64(text):
        # In base64, every consumer accepts a duplicate key.
        return read(Document(decoded, reference.origin), inline)._replace(duplicates=())
    if launch.program is None:
        raise NotKnown(Unknown(f"{reference} is relative to a launch that is not given"))
    # The program may accept names of its own, such as `--deepspeed zero3`.
    must_be_file = consumer is not None and re.search(r"[./]", text)
    if not must_be_file and launch.program.files.read(text) is None:
        raise NotKnown(Unknown(f"{reference} is not a file here"))
    return read(find_config(launch, launch.program.files, reference))


def _from_base64(text: str) -> str | None:
    if not re.fullmatch(r"e[w-z0-9_-][\w=+/-]+", text):  # only these encode an opening brace
        return None
    try:
        decoded = base64.urlsafe_b64decode(text).decode()
    except ValueError:
        return None
    return decoded if decoded.startswith("{") and decoded.rstrip().endswith("}") else None
