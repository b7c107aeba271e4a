"""Finds a model's config.json: in a folder, in the Hugging Face cache, or on the Hub."""

from __future__ import annotations

import functools
import os
import re
import sys
from typing import Any

from trainguard.api import Document, Files, Launch, NotKnown, Unknown

_REMEDY = "--model"
_HUB_ID = r"(\w[\w.-]*/)?\w[\w.-]*"
_TIMEOUT_SECONDS = 10


def find_model(launch: Launch, name: str, files: Files, download: bool) -> tuple[Document, str]:
    """Return the config and its folder. `name` is a folder, a config.json or an id on the Hub."""
    local = name if name.endswith(".json") else os.path.join(name, "config.json")
    is_local = os.path.exists(files.locate(name)) or files.resolve(local) in files.written
    if is_local or not re.fullmatch(_HUB_ID, name) or name.endswith(".json"):
        if document := files.read(local):
            return document, os.path.dirname(files.locate(local))
        raise NotKnown(Unknown(f"{local} does not exist", _REMEDY))
    disk = Files(files.cwd)
    path = _in_cache(launch, name, disk)
    # A name such as "checkpoints/last" may be a folder that the job has not written yet.
    if path is None and download and not os.path.isdir(files.locate(name.partition("/")[0])):
        path = _download_config(launch, name)
    if path and (document := disk.read(path)):
        return document, os.path.dirname(path)
    reason = f"{name}: no config.json is there or in the Hugging Face cache"
    raise NotKnown(Unknown(reason, _REMEDY))


def count_on_hub(launch: Launch, name: str) -> int | None:
    """Return the number of parameters that the Hub has counted in a model's safetensors files."""
    return None if _is_offline(launch) else _fetch_count(name)


@functools.cache
def _fetch_count(name: str) -> int | None:
    try:
        hub = _hub_library(name)
        _announce(f"the number of parameters of {name}")
        return int(hub.model_info(name, timeout=_TIMEOUT_SECONDS).safetensors.total)
    except Exception:  # the config gives an approximate count
        return None


def _variable(launch: Launch, key: str) -> str | None:
    setting = launch.env.setting(key)
    return setting.value if setting.known and setting.raw else os.environ.get(key)


def _in_cache(launch: Launch, name: str, disk: Files) -> str | None:
    home = _variable(launch, "HOME") or "~"
    cache = _variable(launch, "XDG_CACHE_HOME") or os.path.join(home, ".cache")
    root = _variable(launch, "HF_HOME") or os.path.join(cache, "huggingface")
    hub = _variable(launch, "HF_HUB_CACHE") or _variable(launch, "HUGGINGFACE_HUB_CACHE")
    hub = os.path.expanduser(hub or os.path.join(root, "hub"))
    folder = os.path.join(hub, f"models--{name.replace('/', '--')}")
    revision = disk.read(os.path.join(folder, "refs", "main"))
    path = revision and os.path.join(folder, "snapshots", revision.text.strip(), "config.json")
    return path if path and os.path.exists(path) else None


def _is_offline(launch: Launch) -> bool:
    keys = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
    values = [each for key in keys for each in (os.environ.get(key), _variable(launch, key))]
    return any(str(value).upper() in ("1", "ON", "YES", "TRUE") for value in values)


def _download_config(launch: Launch, name: str) -> str:
    if _is_offline(launch):
        reason = f"{name} is not a folder or a cached model, and HF_HUB_OFFLINE forbids a download"
        raise NotKnown(Unknown(reason, _REMEDY))
    hub = _hub_library(name)
    _announce(f"the config.json of {name}")
    try:
        return str(hub.hf_hub_download(name, "config.json", etag_timeout=_TIMEOUT_SECONDS))
    except Exception as failure:  # its errors have no common base class
        # Their text may quote a URL with a signature, so only their name is shown.
        reason = f"{name} is not a folder here, and the Hub did not give its config.json"
        remedy = "check the id and your access to it, or pass a folder with --model"
        raise NotKnown(Unknown(f"{reason}: {type(failure).__name__}", remedy)) from None


def _hub_library(name: str) -> Any:
    # The library reads these when it is imported.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    try:
        import huggingface_hub
    except ImportError:
        reason = f"{name} is not a folder or a cached model, and huggingface_hub is not installed"
        raise NotKnown(Unknown(reason, "pip install 'trainguard[hub]', or use --model")) from None
    return huggingface_hub


def _announce(what: str) -> None:
    print(f"trainguard: fetching {what} from the Hugging Face Hub", file=sys.stderr)
