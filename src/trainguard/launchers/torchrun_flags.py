"""torchrun's command line. A test compares these tables with the installed parser."""

from __future__ import annotations

from trainguard.frameworks.flags import Flag
from trainguard.model.settings import Settings

LEGACY = "torch.distributed.launch"
# The last release that the tables were compared with.
NEWEST_TORCH = "2.13"

INTEGERS = ("max_restarts", "node_rank", "master_port", "shutdown_timeout")
_TEXTS = (
    "nnodes",
    "nproc_per_node",
    "rdzv_backend",
    "rdzv_endpoint",
    "rdzv_id",
    "rdzv_conf",
    "monitor_interval",
    "start_method",
    "event_log_handler",
    "role",
    "log_dir",
    "redirects",
    "tee",
    "local_ranks_filter",
    "duplicate_stdout_filters",
    "duplicate_stderr_filters",
    "master_addr",
    "local_addr",
    "logs_specs",
    "numa_binding",
    "signals_to_handle",
)
_SWITCHES = ("standalone", "module", "no_python", "run_path", "virtual_local_rank", "help")
_SHORT = {"module": "-m", "redirects": "-r", "tee": "-t", "help": "-h"}
_WITHOUT_VARIABLE = ("logs_specs", "numa_binding", "help")


def _spellings(keys: tuple[str, ...], nargs: int) -> dict[str, Flag]:
    return {
        name: Flag(key, nargs)
        for key in keys
        for name in (f"--{key}".replace("_", "-"), f"--{key}", _SHORT.get(key))
        if name
    }


TORCHRUN_FLAGS = _spellings(INTEGERS + _TEXTS, 1) | _spellings(_SWITCHES, 0)
LEGACY_FLAGS = TORCHRUN_FLAGS | _spellings(("use_env",), 0)
_VARIABLES = {
    f"PET_{key.upper()}": key
    for key in INTEGERS + _TEXTS + _SWITCHES
    if key not in _WITHOUT_VARIABLE
}


def add_pet_variables(options: Settings, env: Settings) -> None:
    """Use variables such as PET_NNODES for the flags that are not given, as torchrun does."""
    for name, key in _VARIABLES.items():
        if name in env and key not in options:
            setting = env[name].holding(options.gap) if options.gap else env[name]
            is_switch = key in _SWITCHES
            options[key] = setting.convert(lambda text: bool(int(text))) if is_switch else setting


def uses_file_store(options: Settings) -> bool:
    """Whether the endpoint may be a path, as under `--rdzv_conf store_type=file`."""
    conf = options.setting("rdzv_conf", "")
    return "store_type" in str(conf.raw) and "file" in str(conf.raw).lower()


def node_range(text: str) -> tuple[int, int]:
    """Parse `N` or `MIN:MAX`. Raises ValueError if torchrun would refuse it."""
    least, most = map(int, text.split(":") if ":" in text else (text, text))
    if not 0 < least <= most:
        raise ValueError(text)
    return least, most


def split_endpoint(text: str) -> tuple[str, str | None]:
    """The host, and the port if one is written."""
    text = text.strip()
    if ":" not in text or (text.startswith("[") and text.endswith("]")):
        return text.strip("[]"), None
    host, _, port = text.rpartition(":")
    return host.strip("[]"), port
