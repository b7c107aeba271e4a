"""Loads a model whose weights are not on this machine, and keeps generation short."""

from __future__ import annotations

import copy
import os
import sys
import tempfile
from typing import Any

import torch

from trainguard.rehearsal.stand_ins import (
    is_full_size,
    note_loop_cut,
    scratch_folder,
    wrap,
    write_empty_safetensors,
)

_GENERATED_TOKENS = 4
# A model up to this size gets random weights, so that its values can be computed.
_SMALL_MODEL_BYTES = 64 << 20
# safetensors maps a whole file, and Linux refuses one mapping that is larger than its memory.
_SHARD_BYTES = 2 << 30
_TYPE_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def switch_off_hub_kernels(module: Any) -> None:
    os.environ["USE_HUB_KERNELS"] = "NO"  # They are compiled for a GPU, and are downloaded.


def invent_missing_weights(module: Any) -> None:
    @wrap(module, "_get_resolved_checkpoint_files")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except OSError:
            # By now from_pretrained has read config.json, so the model itself is known.
            frame: Any = sys._getframe()
            while frame and frame.f_code.co_name != "from_pretrained":
                frame = frame.f_back
            if not frame:
                raise
            local = frame.f_locals
            dtype = _saved_dtype(local["config"], local["pretrained_model_name_or_path"])
            return _write_weights(local["cls"], local["config"], dtype)


def _saved_dtype(config: Any, location: Any) -> Any:
    """Return the type that config.json states. `config` holds the type that was asked for."""
    saved = type(config).get_config_dict(location)[0]
    stated = getattr(torch, str(saved.get("dtype") or saved.get("torch_dtype")), None)
    asked = getattr(config, "dtype", None) or getattr(config, "torch_dtype", None)
    return next((each for each in (stated, asked) if each in _TYPE_NAMES), torch.float32)


def _write_weights(
    model_class: Any, config: Any, dtype: Any
) -> tuple[list[str], dict[str, Any] | None]:
    """Return the files and, if there are several, their index."""
    with torch.device("meta"):
        model = model_class(copy.deepcopy(config))
    shapes = {
        name: getattr(each, "ds_shape", each.shape) for name, each in model.named_parameters()
    }
    folder, size = tempfile.mkdtemp(dir=scratch_folder()), 0
    shards: dict[str, dict[str, Any]] = {}
    for name, shape in shapes.items():
        path = os.path.join(folder, f"model-{size // _SHARD_BYTES:05}.safetensors")
        nbytes = shape.numel() * dtype.itemsize
        shards.setdefault(path, {})[name] = (_TYPE_NAMES[dtype], shape, nbytes)
        size += nbytes
    for path, layout in shards.items():
        write_empty_safetensors(path, layout, {"format": "pt"})
    if len(shards) > 1:
        files = {name: os.path.basename(path) for path in shards for name in shards[path]}
        return list(shards), {"all_checkpoint_keys": list(files), "weight_map": files}
    if size <= _SMALL_MODEL_BYTES and not is_full_size():
        generator = torch.Generator().manual_seed(0)
        with open(path, "r+b") as file:
            file.seek(-size, os.SEEK_END)
            for name, shape in shapes.items():
                weight = torch.randn(shape.numel(), generator=generator, device="cpu") * 0.02
                weight += "norm" in name.lower() and name.endswith("weight")
                file.write(weight.to(dtype).view(torch.uint8).numpy().tobytes())
    return [path], None


def shorten_generation(module: Any) -> None:
    @wrap(module.MaxLengthCriteria, "__call__")
    def _(original: Any, self: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        done = original(self, input_ids, *args, **kwargs)
        start = vars(self).setdefault("_trainguard_start", input_ids.shape[-1])
        if is_full_size() and input_ids.shape[-1] - start + 1 >= _GENERATED_TOKENS:
            note_loop_cut()
            return torch.ones_like(done)
        return done
