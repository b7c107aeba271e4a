"""Turns a model's name into the part of a workload that follows from its checkpoint."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any

from trainguard.api import Document, Files, InputError, Launch, NotKnown, Unknown
from trainguard.cost import Model, Workload
from trainguard_transformers.checkpoints import architectures, counting
from trainguard_transformers.checkpoints.locate import count_on_hub, find_model

_TYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
# These keep their weights quantized during training. Others may convert them back to 16 bits.
_TRAINABLE_QUANTIZATION = ("bitsandbytes", "gptq", "awq")


def describe_model(launch: Launch, name: str, files: Files, download: bool) -> Workload:
    """Raises NotKnown if the model cannot be found or read."""
    document, folder = find_model(launch, name, files, download)
    on_hub = download and not os.path.exists(files.locate(name)) and "snapshots" in folder

    def count(stored_bytes: int | None) -> int | None:
        counted = counting.count_in_weight_files(folder, stored_bytes)
        return counted or (count_on_hub(launch, name) if on_hub else None)

    try:
        return _workload(_parse(document), count)
    except InputError as error:
        raise NotKnown(Unknown(f"{document.start.file}: {error}")) from None


def _parse(document: Document) -> dict[str, Any]:
    try:
        config = json.loads(document.text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        reason = f"{document.start.file}:{error.lineno}: not valid JSON: {error.msg}"
        raise NotKnown(Unknown(reason)) from None
    except (RecursionError, ValueError):
        raise InputError("too deeply nested, or a number is too long") from None
    return config if isinstance(config, dict) else {}


def _workload(config: dict[str, Any], count: Callable[[int | None], int | None]) -> Workload:
    key = next((k for k in ("text_config", "llm_config") if isinstance(config.get(k), dict)), None)
    text = config[key] if key else config
    kind = config.get("model_type") or text.get("model_type")
    if not isinstance(kind, str):
        raise InputError("it has no model_type, so it is not a Hugging Face model config")
    if config.get("tie_word_embeddings"):
        text = {**text, "tie_word_embeddings": True}
    types = (each.get(key) for each in (config, text) for key in ("dtype", "torch_dtype"))
    stored_bytes = _TYPE_BYTES.get(str(next(filter(None, types), None)))
    is_modelled, is_multimodal = architectures.is_modelled(text), key or "vision_config" in config
    # Quantized weights are packed, so their files do not show the number of parameters.
    needs_count = (is_multimodal or not is_modelled) and not config.get("quantization_config")
    total = count(stored_bytes) if needs_count else None
    try:
        if is_modelled:
            model = architectures.model_of(text)
        else:
            model = Model.of_size(kind, total or _approximate_count(kind, text, config))
    except InputError as error:
        raise InputError(f"{key}: {error}" if key else str(error)) from None
    workload = Workload()
    if not is_modelled:
        workload = Workload(
            assumptions=()
            if total
            else ("a number of parameters that is derived from the config",),
            omissions=(f"the activations of the architecture {kind[:60]!r} are not modelled",),
            state_backed=False,
        )
    elif is_multimodal:
        others = total - model.parameter_count() if total else counting.count_in_encoders(config)
        model = model._replace(other_parameters=max(0, others))
        assumption = "no activations in the encoders of images and sound"
        workload = Workload(assumptions=(assumption,), state_backed=False)
    return workload.over(_quantization(config.get("quantization_config")))._replace(
        model=model._replace(stored_bytes=stored_bytes),
        eager_attention=model.kind in architectures.EAGER,
        peak_backed=False if model.kind in architectures.UNTRACKED else None,
    )


def _approximate_count(kind: str, text: dict[str, Any], config: dict[str, Any]) -> int:
    try:
        return counting.count_in_config(text) + counting.count_in_encoders(config)
    except InputError as error:
        raise InputError(
            f"the architecture {kind[:60]!r} is not modelled, no weight files give its size, "
            f"and {error}"
        ) from None


def _quantization(settings: Any) -> Workload:
    if not settings:
        return Workload()
    settings = settings if isinstance(settings, dict) else {}
    bits = settings.get("bits")
    bits = 4 if settings.get("load_in_4bit") else 8 if settings.get("load_in_8bit") else bits
    if bits in (2, 3, 4, 8) and settings.get("quant_method", "gptq") in _TRAINABLE_QUANTIZATION:
        return Workload(quantization_bits=int(bits), state_backed=False)
    return Workload(doubts=("the checkpoint is quantized in a format that is not modelled",))
