"""Says each thing once per job, however many processes find it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
import zlib
from typing import TYPE_CHECKING

from trainguard.runtime import rank_info, session
from trainguard.runtime.session import PRINTED_VARIABLE, Action
from trainguard.util.internal_errors import contained

if TYPE_CHECKING:
    from trainguard.model.findings import Finding
    from trainguard.model.launch import Launch


def print_once(text: str) -> None:
    if _is_news(_fingerprint(text)):
        _write(text)


def mark_text_printed(text: str) -> None:
    mark_printed(_fingerprint(text))


def announce(finding: Finding, action: Action, launch: Launch, *, sole_witness: bool) -> None:
    own = session.current()
    fingerprint = _fingerprint(f"{action} {finding.rule} {finding.message}")
    if own.sink and fingerprint not in own.sent_to_sink:
        own.sent_to_sink.add(fingerprint)
        with contained("the sink for findings"):
            own.sink(_without_secrets(finding), action)
    # A worker words a finding differently from its launcher, so there the rule's id stands for it.
    if action == "reported" and finding.rule in _said():
        return
    news = _is_news(fingerprint, sole_witness)
    if news and (sole_witness or action == "stopped" or not _is_later_launcher(launch)):
        finding = _without_secrets(finding)
        if own.sink is None:
            _write(_worded(finding, action))
        _log(finding, action)


def mark_printed(name: str) -> None:
    if name not in _said():
        os.environ[PRINTED_VARIABLE] = " ".join([*_said(), name])


def _said() -> list[str]:
    return os.environ.get(PRINTED_VARIABLE, "").split()


def _fingerprint(text: str) -> str:
    return format(zlib.crc32(text.encode(errors="replace")), "x")


def _is_news(fingerprint: str, sole_witness: bool = False) -> bool:
    if fingerprint in _said():
        return False
    mark_printed(fingerprint)
    if sole_witness:
        return True
    # If the module is not loaded, this process has joined no group.
    module = sys.modules.get("trainguard.runtime.ranks.exchange")
    if exchange := module and module.current():
        with contextlib.suppress(RuntimeError):
            return bool(exchange.roster.claim(f"said/{fingerprint}"))
    # Without a store, a torchrun worker of the first node claims it in its agent's own folder.
    # Leaving it to rank 0 would lose it whenever another rank crashes first.
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if error_file and rank_info.integer_variable("GROUP_RANK") == 0:
        attempt = os.path.dirname(os.path.dirname(error_file))
        try:
            os.mkdir(os.path.join(attempt, f".trainguard-{fingerprint}"))
        except OSError as error:
            return not isinstance(error, FileExistsError) and not rank_info.launcher_rank()
        return True
    return not rank_info.launcher_rank()


def _is_later_launcher(launch: Launch) -> bool:
    rendezvous = launch.topology.rendezvous
    return bool(rendezvous and rendezvous.node_rank.known and rendezvous.node_rank.value)


def _without_secrets(finding: Finding) -> Finding:
    from trainguard.util.redaction import Secrets

    hide = Secrets([" ".join(sys.argv)], os.environ).hide
    return finding._replace(message=hide(finding.message), fix=hide(finding.fix))


def _worded(finding: Finding, action: Action) -> str:
    severity, message = finding.severity, finding.message
    if action == "repaired" and finding.repair:
        severity = "warning"
        message = f"repaired {finding.repair.old} -> {finding.repair.new}. Unguarded: {message}"
    lines = [f"trainguard: {severity}[{finding.rule}]: {message}"]
    if finding.origin.file:
        lines.append(f"  --> {':'.join(str(part) for part in finding.origin if part)}")
    lines.append(f"  fix: {finding.fix}")
    if action == "stopped":
        lines.append(f"  The launch is stopped. TRAINGUARD_DISABLE={finding.rule} lets it run.")
    return "\n".join(lines)


def _write(text: str) -> None:
    # A closed or missing stderr must not undo the repair that is being announced.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text + "\n")
        sys.stderr.flush()


def _log(finding: Finding, action: Action) -> None:
    if path := session.current().config.log:
        record = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "action": action,
            **finding.as_json(),
            "host": rank_info.node_name(),
            "job": os.environ.get("SLURM_JOB_ID"),
        }
        with contained(f"writing to {path}"), open(path, "a", encoding="utf-8") as log:
            log.write(json.dumps(record) + "\n")
