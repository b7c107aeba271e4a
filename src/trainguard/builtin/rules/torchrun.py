"""Rules about torchrun's own command line."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator

from trainguard.builtin.torchrun import SEPARATED, TORCHRUN
from trainguard.engine.rule import rule
from trainguard.frameworks.flags import ParsedFlags
from trainguard.launchers.torchrun_flags import (
    INTEGERS,
    LEGACY,
    NEWEST_TORCH,
    TORCHRUN_FLAGS,
    node_range,
    split_endpoint,
    uses_file_store,
)
from trainguard.model.command import Word
from trainguard.model.findings import Finding, error, note, warning
from trainguard.model.holes import has_hole
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown, Setting, Settings, Unknown
from trainguard.model.versions import release
from trainguard.util.suggest import nearest_name

_BACKENDS = ("static", "c10d", "etcd", "etcd-v2")
_PATTERNS = {
    "nproc_per_node": (
        r"\s*\+?0*[1-9]\d*\s*|auto|[a-z]pu|[a-z]lu|musa|mtia",
        "a count, gpu or auto",
    ),
    "start_method": ("spawn|fork|forkserver", "spawn, fork or forkserver"),
    "redirects": (r"[0-3]|(\d+:[0-3],)*\d+:[0-3]", "0 to 3, or RANK:STREAMS pairs"),
    "tee": (r"[0-3]|(\d+:[0-3],)*\d+:[0-3]", "0 to 3, or RANK:STREAMS pairs"),
    "rdzv_conf": (r"\s*|[^=,]+=[^,]+(,[^=,]+=[^,]+)*", "KEY=VALUE pairs"),
    "monitor_interval": (r"\s*\+?[\d._]+([eE][+-]?\d+)?\s*", "a number of seconds"),
    "local_ranks_filter": (r"|\s*\d+\s*(,\s*\d+\s*)*", "ranks separated by commas"),
    **dict.fromkeys(INTEGERS, (r"\s*[+-]?\d[\d_]*\s*", "a whole number")),
    "max_restarts": (r"\s*\+?\d[\d_]*\s*", "a whole number from 0"),
}


@rule("torchrun-invalid-arguments", "error")
def torchrun_invalid_arguments(launch: Launch) -> Iterable[Finding]:
    """torchrun refuses its command line.

    A flag is unknown or lacks its value, a value has the wrong form, or no script is named. An
    empty variable is the usual cause of a missing value. torchrun exits before any rank starts.
    """
    parsed = launch.get(TORCHRUN)
    if parsed is None:
        return
    for word, cause in parsed.malformed:
        fix = "Write the whole flag with its value. If a variable gives the value, it may be empty."
        yield error(f"{word.text} {cause}, so {launch.launcher} exits at once.", fix, word.origin)
    for word in parsed.unrecognized:
        yield _unknown_flag(launch, word)
    if parsed.malformed or parsed.unrecognized:
        return
    options = parsed.settings
    bad_values = list(_bad_values(options))
    for setting, expected in bad_values:
        swallowed = str(setting.raw).endswith(".py")
        hint = ". If a variable gives the value, it may be empty" if swallowed else ""
        if str(setting.raw).startswith(("'", '"')):
            hint = ". Quotes inside a variable's value stay in the argument"
        said = setting if setting.raw else f"An empty {setting.name}"
        message = f"{said} is not {expected}, so {launch.launcher} exits at once."
        yield error(message, f"Set {setting.name} to {expected}{hint}.", setting)
    if "no_python" in options and options["no_python"].raw is True:
        yield from _no_python(launch, options)
    if not (parsed.rest or options.gap or bad_values) and "help" not in options:
        # An unknown value may expand to several words, the script among them.
        if unknown := next(filter(None, (options[key].unknown for key in options)), None):
            raise NotKnown(unknown)
        message = f"{launch.launcher} is given no training script, so it exits at once."
        yield error(
            message, "Add the script after the flags. If a variable names it, that may be empty."
        )


def _no_python(launch: Launch, options: Settings) -> Iterator[Finding]:
    flag, ending = options["no_python"], f"so {launch.launcher} exits at once."
    if launch.launcher == LEGACY and options.get("use_env") is None:
        yield error(f"{flag} needs --use-env, {ending}", "Add --use-env.", flag)
    elif options.value("module") and not options.value("run_path"):
        yield error(
            f"{flag} cannot be used with {options['module']}, {ending}", "Remove one of them.", flag
        )


def _unknown_flag(launch: Launch, word: Word) -> Finding:
    name = word.flag_name
    fix = "Remove it. If it is meant for the training script, move it after the script."
    if name.replace("_", "-") == "--use-env":
        fix = "Remove it, since torchrun always sets LOCAL_RANK."
    elif meant := nearest_name(name, TORCHRUN_FLAGS, cutoff=0.8):
        fix = f"Did you mean {meant}?"
    elif launch.versions.of("torch").release[:2] > release(NEWEST_TORCH).release:
        raise NotKnown(Unknown(f"{name} may be a flag that torchrun gained after {NEWEST_TORCH}"))
    return error(f"{launch.launcher} has no flag {name}, so it exits at once.", fix, word.origin)


def _bad_values(options: Settings) -> Iterator[tuple[Setting[str], str]]:
    known = {key: options[key] for key in options if options[key].known}
    if "start_method" in known and known["start_method"].name.startswith("PET_"):
        del known["start_method"]  # argparse checks the choices only for flags
    for key, (pattern, expected) in _PATTERNS.items():
        if key in known and not re.fullmatch(pattern, known[key].value):
            yield known[key], expected
    if "nnodes" in known and not known["nnodes"].convert(node_range).known:
        yield known["nnodes"], "a count from 1, or MIN:MAX"
    if options.gap or ("standalone" in options and options["standalone"].raw):
        return
    backend = options.setting("rdzv_backend", "static").raw
    endpoint = options.setting("rdzv_endpoint", "")
    # Packages may register further backends, so only the usual mix-ups are refused.
    if backend not in _BACKENDS and str(backend).lower() in (*_BACKENDS, "", "nccl", "gloo", "mpi"):
        yield options["rdzv_backend"], "static or c10d"
    elif backend == "static" and endpoint.raw == "":
        port = known.get("master_port")
        if port and re.fullmatch(r"-?\d{1,99}", port.value) and not 0 <= int(port.value) < 2**16:
            yield port, "a port from 0 to 65535"
        alone = "master_port" not in options and options.setting("nnodes", "1").raw in ("1", "1:1")
        if not alone and "master_addr" in known and not _is_host(known["master_addr"].value):
            yield known["master_addr"], "a host's name or address"
    elif backend in ("static", "c10d") and endpoint.known and not uses_file_store(options):
        host, number = split_endpoint(endpoint.value)
        is_port = re.fullmatch(r"[0-9]{1,5}", number or "") and int(number or 0) < 2**16
        port_fits = is_port or (number is None and backend == "c10d")
        if endpoint.value.strip() and not (_is_host(host) and port_fits):
            yield endpoint, "HOST:PORT"


def _is_host(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.:-]+", text.lstrip().strip("[]")))


def _script_flags(parsed: ParsedFlags) -> Iterator[tuple[str, Word]]:
    for word in parsed.rest[1:]:
        name = word.flag_name
        if name == "--":
            return
        if name.startswith("--") and not has_hole(name):
            yield name, word


@functools.lru_cache(maxsize=1024)
def _flags_starting(prefix: str) -> list[str]:
    return [each for each in TORCHRUN_FLAGS if each.startswith(prefix)]


@rule("torchrun-flag-after-script", "warning")
def torchrun_flag_after_script(launch: Launch) -> Iterable[Finding]:
    """One of torchrun's flags comes after the training script.

    Everything after the script goes to the script, so torchrun uses its default: one rank, on one
    node. Move the flag before the script.
    """
    parsed = launch.get(TORCHRUN)
    if parsed is None or parsed.malformed or parsed.unrecognized:
        return
    for name, word in _script_flags(parsed):
        key = TORCHRUN_FLAGS[name].key if name in TORCHRUN_FLAGS else None
        lost = key in ("nproc_per_node", "nnodes", "rdzv_backend", "rdzv_endpoint")
        if key and lost and parsed.settings.get(key) is None:
            script = parsed.rest[0].text
            message = f"{name} comes after {script}, so {launch.launcher} never sees it."
            yield warning(message, f"Move it before {script}.", word.origin)


@rule("torchrun-ambiguous-script-flag", "note")
def torchrun_ambiguous_script_flag(launch: Launch) -> Iterable[Finding]:
    """A flag of the training script is the start of several of torchrun's flags.

    Before Python 3.12, and in its early patch releases, argparse looks at the script's arguments
    too, and stops at one such as `--r` or `--log` with "ambiguous option". Put `--` before the
    script, or rename the flag.
    """
    parsed = launch.get(TORCHRUN)
    if parsed is None or launch.get(SEPARATED):
        return
    for name, word in _script_flags(parsed):
        longer = _flags_starting(name)
        if len(longer) > 1 and name not in longer:
            yield note(
                f"{name} could match torchrun's {longer[0]} or {longer[-1]}. With Python 3.11 or "
                "older, torchrun exits for that reason, although the flag is meant for the script.",
                f"Put -- before {parsed.rest[0].text}.",
                word.origin,
            )
