"""`trainguard gpu`: one entry of the catalogue, or a list of them."""

from __future__ import annotations

import argparse
import json
from typing import Any

from trainguard.cost.units import show_bytes
from trainguard.hardware import Gpu, supports
from trainguard.hardware.capabilities import FEATURES
from trainguard.hardware.catalogue import Entry, entries, find_entry
from trainguard.model.settings import NotKnown


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="*", help='"h100", or a device name; none lists them all')
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(options: argparse.Namespace) -> int:
    if options.name:
        record = _record(*find_entry(" ".join(options.name)))
        print(json.dumps(record, indent=2) if options.format == "json" else _text(record))
    elif options.format == "json":
        print(json.dumps([_record(entry, entry.gpu) for entry in entries()], indent=2))
    else:
        for gpu in (entry.gpu for entry in entries()):
            size = gpu.memory_bytes or gpu.torch_memory_bytes
            memory = show_bytes(size) if size else ""
            print(f"{gpu.name:56}{memory:>10}  {gpu.link}")
    return 0


def _answer(gpu: Gpu, feature: str) -> bool | None:
    try:
        return supports(gpu, feature)
    except NotKnown:
        return None


def _record(entry: Entry, gpu: Gpu) -> dict[str, Any]:
    return {
        **gpu._asdict(),
        "capability": gpu.capability and "{}.{}".format(*gpu.capability),
        "sold_as_gb": entry.sold_gb if gpu.name == entry.gpu.name else None,
        "supports": {feature: _answer(gpu, feature) for feature in FEATURES},
        "source": entry.source,
    }


def _text(record: dict[str, Any]) -> str:
    def memory(key: str) -> str | None:
        return record[key] and f"{record[key] // 2**20} MiB ({show_bytes(record[key])})"

    rate = record["link_bytes_per_second"]
    lines = {
        "family": record["family"],
        "capability": record["capability"] or record["gfx"],
        "memory": memory("memory_bytes") or "not known",
        "torch sees": memory("torch_memory_bytes"),
        "sold as": record["sold_as_gb"] and f"{record['sold_as_gb']} GB",
        "link": f"{record['link']}, {rate / 1e9:g} GB/s each way" if rate else record["link"],
        "rack": record["rack_hosts"] and f"{record['rack_hosts']} hosts share NVLink",
        "formats": ", ".join(name for name, answer in record["supports"].items() if answer),
        "source": record["source"],
    }
    return "\n".join([record["name"], *(f"  {k:12}{v}" for k, v in lines.items() if v)])
