"""The hosts and GPUs that the `deepspeed` launcher picks."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from typing import Any

from trainguard.api import (
    FIRST_HOST,
    Document,
    Finding,
    NotKnown,
    Rule,
    Setting,
    Unknown,
    either,
    error,
    has_hole,
    hole,
    shown,
)
from trainguard_deepspeed.diagnostics import HOSTFILE_INVALID, RESOURCE_FILTER

# The GPU numbers of each host, or None if it is not known how many GPUs the host has.
Slots = dict[str, Sequence[int] | None]
MAX_SLOTS = 2**16


class Refusal(Exception):
    """The launcher raises an exception at this point."""

    def __init__(self, rule: Rule, finding: Finding) -> None:
        super().__init__(finding.message)
        self.rule = rule
        self.finding = finding


def first_slots(count: int) -> range:
    if count > MAX_SLOTS:
        raise NotKnown(Unknown(f"more than {MAX_SLOTS} GPUs on a host are not supported"))
    return range(count)


def lines_of(document: Document) -> list[str]:
    """Split the text as `readlines` does, and remove the line ends."""
    return [line.removesuffix("\n") for line in io.StringIO(document.text, newline=None)]


def is_utf8(text: str) -> bool:
    return re.search("[\udc80-\udcff]", text) is None


def _name_unknown_hosts(document: Document, nodes: object) -> list[str]:
    """Return the lines. A script may list its job's nodes, whose names are unknown but differ."""
    lines = [line.strip() for line in lines_of(document)]
    if not has_hole(document.text):
        return lines
    # A lone unknown word may hold whole lines, unless the list starts with this host's name.
    names_only = lines[0] == FIRST_HOST
    for index, line in enumerate(lines):
        host, _, rest = line.partition(" ")
        if len(lines) != nodes or has_hole(rest) or not (rest or names_only):
            raise NotKnown(Unknown.within(document.text))
        lines[index] = f"{hole(f'host{index}')} {rest}".strip() if has_hole(host) else line
    return lines


def parse_hostfile(
    document: Document, flag: Setting[Any], nodes: object, *, uses_ssh: bool
) -> Slots:
    """`nodes` is the job's node count. `uses_ssh` says that the launcher logs in to a host."""

    def refuse(cause: str, fix: str, line: int, raised: str = "ValueError") -> Refusal:
        message = f"The hostfile ({flag}) {cause}, so the launcher raises a {raised}."
        return Refusal(HOSTFILE_INVALID, error(message, fix, document.at(line)))

    pool: Slots = {}
    for number, line in enumerate(_name_unknown_hosts(document, nodes), 1):
        if not is_utf8(line):
            raise refuse("is not UTF-8", "Save it as UTF-8.", number, "UnicodeDecodeError")
        if not line or line.startswith("#"):
            continue
        entry = re.match(r"(\S+)\s+slots=(\d{1,18})", line)
        if line.startswith("\ufeff") and (uses_ssh or not entry):
            cause = "starts with a byte-order mark, which becomes part of the first host's name"
            raised = "RuntimeError" if entry else "ValueError"
            raise refuse(cause, "Save it without the mark.", number, raised)
        if not entry:
            fix = f"Write each line as `HOST slots=N`, as in `{line.split()[0][:40]} slots=8`."
            raise refuse(f"has the line {shown(line)[:60]!r} without slots=N", fix, number)
        if entry[1] in pool:
            raise refuse(f"lists {entry[1]} twice", "List each host once.", number)
        pool[entry[1]] = first_slots(int(entry[2]))
    if not pool:
        raise refuse("is empty or has only comments", "Add a line `HOST slots=N` for each host.", 1)
    return pool


def _refuse_filter(flag: Setting[Any], cause: str, fix: str) -> Refusal:
    message = f"{flag} {cause}, so the deepspeed launcher raises a ValueError."
    return Refusal(RESOURCE_FILTER, error(message, fix, flag))


def parse_filter(flag: Setting[Any], text: str) -> dict[str, list[int]]:
    """Parse `host:0,2@other`. A host without GPU numbers gets an empty list."""
    chosen: dict[str, set[int]] = {}
    for part in text.split("@"):
        host, colon, slots = part.partition(":")
        try:
            chosen.setdefault(host, set()).update(map(int, slots.split(",")) if colon else ())
        except ValueError:
            fix = "List each GPU by number, as in 0,1,2,3. Ranges and UUIDs do not work."
            raise _refuse_filter(flag, "is not a list of GPU numbers", fix) from None
    return {host: sorted(slots) for host, slots in chosen.items()}


def apply_filter(
    pool: Slots, flag: Setting[Any], named: dict[str, list[int]], *, keep: bool, checked: bool
) -> Slots:
    """`checked` says that the release compares included GPUs with the host's real slots."""
    if unnamed := next(filter(has_hole, pool), None):
        raise NotKnown(Unknown.within(unnamed))
    for host, slots in named.items():
        if host not in pool:
            cause = f"names the host {host!r}, which is not in the hostfile"
            fix = f"Use {either(list(pool)[:4])}."
            if pool.keys() == {"localhost"}:
                fix = "Use localhost, which is the only host if there is no --hostfile."
            raise _refuse_filter(flag, cause, fix)
        have = pool[host]
        beyond = [] if have is None else [slot for slot in slots if slot not in have]
        if have is not None and beyond and (checked or not keep):
            cause = f"names GPU {beyond[0]} on {host}, which has only {len(have)} slots"
            raise _refuse_filter(flag, cause, f"Use GPU numbers below {len(have)}.")
    active: Slots = {}
    for host, have in pool.items():
        if keep and host in named:
            active[host] = named[host] or (have if checked else [])
        elif not keep and host not in named:
            active[host] = have
        elif not keep and named[host]:
            active[host] = have and [slot for slot in have if slot not in named[host]]
    return {host: slots for host, slots in active.items() if slots is None or slots}
