"""Prints and logs each message once per job, however many processes have it."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import time
import zlib
from typing import TYPE_CHECKING

from trainguard import __version__
from trainguard.runtime import rank_info, session
from trainguard.runtime.session import PRINTED_VARIABLE, Action
from trainguard.util.internal_errors import contained

if TYPE_CHECKING:
    from trainguard.model.findings import Finding
    from trainguard.model.launch import Launch


def print_once(text: str) -> None:
    """Print a line that is not a finding."""
    if _is_first_to_print(_fingerprint(text)):
        _write(text)


def mark_text_printed(text: str) -> None:
    """Keep `print_once` from printing this text, here and in child processes."""
    mark_printed(_fingerprint(text))


def mark_printed(name: str) -> None:
    """Remember a fingerprint or a rule id, for this process and for its children."""
    if name not in _printed():
        os.environ[PRINTED_VARIABLE] = " ".join([*_printed(), name])


def announce(finding: Finding, action: Action, launch: Launch, *, sole_witness: bool) -> None:
    """Send a finding to the sink or to standard error, and to the log."""
    own = session.current()
    fingerprint = _fingerprint(f"{action} {finding.rule} {finding.message}")
    if own.sink is not None and fingerprint not in own.sent_to_sink:
        own.sent_to_sink.add(fingerprint)
        with contained("the sink for findings"):
            own.sink(without_secrets(finding), action)
    # A worker and its launcher word one fault differently, so the launcher marks the rule's id.
    if action == "reported" and finding.rule in _printed():
        return
    is_first = _is_first_to_print(fingerprint, sole_witness)
    if is_first and (sole_witness or action == "stopped" or not _is_later_launcher(launch)):
        finding = without_secrets(finding)
        if own.sink is None:
            _write(_format(finding, action))
        if own.config.log:
            with contained(f"writing to {own.config.log}"):
                _log(own.config.log, finding, action)


def _printed() -> list[str]:
    return os.environ.get(PRINTED_VARIABLE, "").split()


def _fingerprint(text: str) -> str:
    return format(zlib.crc32(text.encode(errors="replace")), "x")


def _is_first_to_print(fingerprint: str, sole_witness: bool = False) -> bool:
    if fingerprint in _printed():
        return False
    mark_printed(fingerprint)
    if sole_witness:
        return True
    exchange = session.current().exchange
    if exchange and (claimed := exchange.claim(f"printed/{fingerprint}")) is not None:
        return claimed
    # Without a store, the workers of torchrun's first node compete for a name in torchrun's own
    # folder. If only rank 0 printed, the message would be lost when another rank crashes first.
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if error_file and rank_info.integer_variable("GROUP_RANK") == 0:
        attempt = os.path.dirname(os.path.dirname(error_file))
        try:
            os.mkdir(os.path.join(attempt, f".trainguard-{fingerprint}"))
        except OSError as error:
            return not isinstance(error, FileExistsError) and not rank_info.own_rank()
        return True
    return not rank_info.own_rank()


def _is_later_launcher(launch: Launch) -> bool:
    rendezvous = launch.topology.rendezvous
    return bool(rendezvous and rendezvous.node_rank.known and rendezvous.node_rank.value)


def without_secrets(finding: Finding) -> Finding:
    """Return the finding without the secrets of this process's arguments and variables."""
    from trainguard.util.redaction import Secrets

    hide = Secrets([" ".join(sys.argv)], os.environ).hide
    return finding.masked(hide)


def _format(finding: Finding, action: Action) -> str:
    severity, message = finding.severity, finding.message
    if action == "repaired" and finding.repair:
        severity, (old, new, _) = "warning", finding.repair
        message = f"repaired {old} -> {new}. Without the repair: {message}"
    lines = [f"trainguard: {severity}[{finding.rule}]: {message}"]
    if finding.origin.file:
        lines.append(f"  --> {':'.join(str(part) for part in finding.origin if part)}")
    lines.append(f"  fix: {finding.fix}")
    if action == "stopped":
        lines.append(f"  The launch is stopped. TRAINGUARD_DISABLE={finding.rule} lets it run.")
    return "\n".join(lines)


def _write(text: str) -> None:
    # A closed or missing standard error must not undo the repair that is being announced.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text + "\n")
        sys.stderr.flush()


def _log(path: str, finding: Finding, action: Action) -> None:
    user, job = _user_name(), os.environ.get("SLURM_JOB_ID")
    record = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "action": action,
        **finding.as_json(),
        "host": rank_info.node_name(),
        "job": job,
        "user": user,
        "script": rank_info.script(),
        "versions": {"trainguard": __version__, **rank_info.software_versions(imported_only=True)},
    }
    expanded = re.sub(r"%u|\$USER\b|\$\{USER\}", lambda _: user, path)
    expanded = re.sub(r"%j|\$SLURM_JOB_ID\b|\$\{SLURM_JOB_ID\}", lambda _: job or "none", expanded)
    if os.path.dirname(expanded) != os.path.dirname(path):
        os.makedirs(os.path.dirname(expanded), exist_ok=True)
    with open(expanded, "a", encoding="utf-8") as log:
        log.write(json.dumps(record) + "\n")


def _user_name() -> str:
    import getpass

    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container often has no name for the user's id.
        return str(os.getuid())
