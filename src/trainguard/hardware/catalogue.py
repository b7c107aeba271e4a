"""The GPUs of gpus.csv, and the names that lead to them."""

from __future__ import annotations

import functools
import os
import re
from typing import NamedTuple

from trainguard.model.files import InputError
from trainguard.model.gpu import Gpu
from trainguard.util.suggest import did_you_mean

# Words that tell no GPU from another.
_FILLER = {"nvidia", "tesla", "geforce", "rtx", "amd", "instinct", "gpu", "tensor", "core"}
_FORMS = {"sxm", "pcie", "nvl", "oam"}
_MIG = r"(?i)\s+MIG[\s-]+((?:\d+c\.)?\d+g\.\d+gb\S*)$"


class Entry(NamedTuple):
    gpu: Gpu
    form: str
    sold_gb: int | None
    source: str
    # The data sheet's rates: dense 16-bit FLOP/s, and the bytes per second of the GPU's memory.
    flops: float = 0
    memory_bandwidth: float = 0


@functools.cache
def entries() -> list[Entry]:
    """The first entry of each family is the one that the bare family name stands for."""
    import csv

    with open(os.path.join(os.path.dirname(__file__), "gpus.csv"), encoding="utf-8") as file:
        return [_entry(row) for row in csv.DictReader(file)]


def _entry(row: dict[str, str]) -> Entry:
    def number(column: str, unit: int = 1) -> int | None:
        return round(float(row[column]) * unit) if row[column] else None

    architecture = row["architecture"]
    amd = architecture.startswith("gfx")
    major, _, minor = architecture.partition(".")
    gpu = Gpu(
        row["name"],
        "amd" if amd else "nvidia",
        row["family"],
        capability=None if amd else (int(major), int(minor)),
        memory_bytes=number("reported_mib", 2**20),
        link=row["link"],
        torch_memory_bytes=number("torch_mib", 2**20),
        link_bytes_per_second=number("link_gbs", 10**9),
        pcie_generation=number("pcie"),
        rack_hosts=number("rack_hosts"),
        gfx=architecture if amd else None,
    )
    rates = float(row["tflops"]) * 1e12, float(row["memory_gbs"]) * 1e9
    return Entry(gpu, row["form"], number("sold_gb"), row["source"], *rates)


def _words(name: str) -> list[str]:
    """Whole words, since substrings mislead: H20 is in H200, and B200 in GB200."""
    text = re.sub(r"\b(rtx|pro|rtxpro)(?=\d)", r"\1 ", name.lower().replace("_", " "))
    text = re.sub(r"sxm\d", "sxm", text.replace("rtxpro", "rtx pro"))
    text = re.sub(r"\b(\d\d\d?) ?(?:gb|g)\b", r"\1gb", text)
    return re.findall(r"[^\W_]+", text)


def _traits(entry: Entry) -> set[str]:
    traits = {*_words(entry.gpu.name), entry.form, f"{entry.sold_gb}gb", str(entry.sold_gb)}
    return traits | ({"nvl72"} if entry.gpu.rack_hosts else set())


def match(name: str) -> tuple[Entry, Gpu] | None:
    """The nearest entry of the family in `name`, and as much of it as holds for that name."""
    mig = re.search(_MIG, name)
    spelt = _words(name[: mig.start()] if mig else name)
    words = set(spelt) - _FILLER
    family = [each for each in entries() if set(_words(str(each.gpu.family))) - _FILLER <= words]
    if not family:
        return None
    entry = max(family, key=lambda e: (_words(e.gpu.name) == spelt, len(words & _traits(e))))
    gpu, strange = entry.gpu, words - _traits(entry)
    if strange or mig:
        gpu = gpu._replace(name=name, memory_bytes=None, torch_memory_bytes=None)
    if strange & _FORMS or mig:
        gpu = gpu._replace(link=None, link_bytes_per_second=None, rack_hosts=None)
    return entry, gpu._replace(mig=mig[1] if mig else None)


def find_entry(name: str) -> tuple[Entry, Gpu]:
    found = match(name.strip())
    if found is None:
        names = [text for each in entries() for text in (each.gpu.name, str(each.gpu.family))]
        raise InputError(f"no GPU {name!r} in the catalogue{did_you_mean(name, names)}")
    return found


def find_gpu(name: str) -> Gpu:
    """The GPU that a person means by "h100", "a100-40gb" or "NVIDIA B300 SXM6 AC"."""
    return find_entry(name)[1]
