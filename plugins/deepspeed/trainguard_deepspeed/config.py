"""A DeepSpeed config, as the user wrote it and as DeepSpeed will get it."""

from __future__ import annotations

import enum
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from trainguard.api import ConfigFile, NotKnown, Origin, Section, Setting, Unknown, is_secret_name
from trainguard_deepspeed.coercion import to_bool, to_float, to_int

BATCH, MICRO, ACCUMULATION = BATCH_KEYS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)
ZERO = "zero_optimization."
STAGE = ZERO + "stage"
GATHER = ZERO + "stage3_gather_16bit_weights_on_model_save"
_MAX_DEPTH = 32

# Stands for a value that the running job fills in. Rules assume that it will be valid.
FILLED_LATER = Unknown('an "auto" value is filled in only when the job runs')


class Block(tuple[str, ...]):
    """The keys of a nested object. Its values are separate entries."""


class ConfigValue(Setting[Any]):
    """One value of the config. `source` is the flag or variable that replaced its "auto"."""

    __slots__ = ("source",)

    def __init__(
        self,
        name: str,
        raw: Any,
        origin: Origin,
        *,
        given: bool = True,
        source: Setting[Any] | None = None,
    ) -> None:
        super().__init__(name, raw, origin, given=given)
        self.source = source

    def __str__(self) -> str:
        """Quote text as JSON does, because "8" and 8 mean different things to DeepSpeed."""
        if isinstance(self.raw, Block) or is_secret_name(self.name):
            return self.name
        text = f'{self.name}="{self.raw}"' if isinstance(self.raw, str) else super().__str__()
        text = text if len(text) < 160 else text[:157] + "..."
        return f"{text} (from {self.source})" if self.source else text


class Config:
    """Holds a copy of every block and value by dotted path. It starts at `root` in `file`."""

    def __init__(self, file: ConfigFile, root: tuple[str | int, ...] = ()) -> None:
        self.origin = file.origin(*root)
        self.written = dict(_flatten(file, file.get(*root), root, ()))
        # What DeepSpeed will get, after the Trainer or Accelerate has filled it in.
        self.entries = dict(self.written)
        repeated = (_dotted(path) for path in file.duplicates if not root)
        self.duplicates = [self.written[path] for path in repeated if path in self.written]

    def get(self, path: str) -> ConfigValue | None:
        """Return None if the key is certainly absent. Raises NotKnown inside an unknown block."""
        setting = self.entries.get(path)
        while setting is None and (path := path.rpartition(".")[0]):
            block = self.entries.get(path)
            if block and (unknown := block.unknown):
                raise NotKnown(unknown)
        return setting

    def value(self, path: str, default: Any = None) -> Any:
        setting = self.get(path)
        return default if setting is None else setting.value

    def setting(self, path: str, default: Any) -> ConfigValue:
        return self.get(path) or ConfigValue(path, default, self.origin, given=False)

    def is_block(self, path: str) -> bool:
        return isinstance(self.value(path), Block)

    def is_auto(self, path: str) -> bool:
        return path in self.entries and self.entries[path].raw == "auto"

    def comes_from_flag(self, path: str) -> bool:
        return path in self.entries and self.entries[path].source is not None

    def children(self, block: str) -> dict[str, ConfigValue]:
        """Return the settings directly inside a block, by their own key."""
        keys = self.value(block)
        found = keys if isinstance(keys, Block) else ()
        return {key: self.entries[f"{block}.{_dotted((key,))}"] for key in found}

    def known_entries(self) -> Iterator[tuple[str, ConfigValue]]:
        """Yield every known entry. Raises NotKnown at the end if a script hides a value."""
        hidden = None
        for path, setting in self.entries.items():
            if (unknown := setting.unknown) is None:
                yield path, setting
            elif unknown is not FILLED_LATER:
                hidden = hidden or unknown
        if hidden:
            raise NotKnown(hidden)

    # These two return the default for "auto" and for an invalid value, which other rules report.

    def switch(self, path: str, default: bool = False) -> bool:
        found = to_bool(self.value(path, default))
        return default if found is None else found

    def number(self, path: str, default: float) -> float:
        found = to_float(self.value(path, default))
        return default if found is None else found

    @property
    def stage(self) -> int:
        if self.value("zero_optimization") is True:
            return 1
        return to_int(self.value(STAGE, 0)) or 0

    @property
    def stage_setting(self) -> ConfigValue:
        legacy = self.value("zero_optimization") is True
        return self.entries["zero_optimization"] if legacy else self.setting(STAGE, 0)

    def offload(self, what: Literal["optimizer", "param"]) -> ConfigValue | None:
        """Return the setting that turns offloading on, if there is one."""
        device = self.get(f"{ZERO}offload_{what}.device")
        if device and device.value in ("cpu", "nvme"):
            return device
        legacy = ZERO + ("cpu_offload_param" if what == "param" else "cpu_offload")
        return self.entries[legacy] if self.switch(legacy) else None

    def precision_key(self, name: str) -> str:
        """Return the path of the switch for "fp16" or "bf16"."""
        old = name == "bf16" and "bfloat16" in self.entries and self.value("bf16") is None
        return "bfloat16.enabled" if old else f"{name}.enabled"


CONFIG = Section[Config]("deepspeed.config")


def _flatten(
    file: ConfigFile, block: Mapping[Any, Any], root: tuple[str | int, ...], outer: tuple[str, ...]
) -> Iterator[tuple[str, ConfigValue]]:
    for key, value in block.items():
        path = (*outer, str(key))
        nested = isinstance(value, Mapping) and len(outer) < _MAX_DEPTH
        raw = Block(map(str, value)) if nested else _plain(value)
        yield _dotted(path), ConfigValue(".".join(path), raw, file.origin(*root, *path))
        if nested:
            yield from _flatten(file, value, root, path)


def _dotted(path: tuple[str | int, ...]) -> str:
    """A dot inside a key does not nest, so it is replaced by a similar character."""
    return ".".join(str(key).replace(".", "\N{ONE DOT LEADER}") for key in path)


def _plain(value: Any, in_list: bool = False) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple) and not in_list:
        items = [Setting("", _plain(item, in_list=True)) for item in value]
        return next((item.unknown for item in items if item.unknown), [i.raw for i in items])
    return FILLED_LATER  # a Python object, or something nested too deeply to be a setting
