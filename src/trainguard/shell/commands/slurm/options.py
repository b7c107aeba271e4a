"""The options that sbatch, salloc and srun share, from `#SBATCH` lines and command lines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from trainguard.model.files import Document
from trainguard.model.holes import has_hole
from trainguard.model.settings import Origin, Setting, Unknown
from trainguard.shell.commands.options import leading_options, names
from trainguard.shell.syntax.text import origin_of, placed

# By long name, without the dashes.
Options: TypeAlias = "dict[str, Setting[str]]"

_SHORT = {
    "N": "nodes",
    "n": "ntasks",
    "G": "gpus",
    "c": "cpus-per-task",
    "D": "chdir",
    "J": "job-name",
    "w": "nodelist",
    "p": "partition",
    "a": "array",
}
_SYNONYMS = {"tasks-per-node": "ntasks-per-node", "tasks": "ntasks"}
USED = (*_SHORT.values(), "ntasks-per-node", "gpus-per-node", "gpus-per-task", "gres", "export")
# With one of these, the command runs in an image. The last two are those of the Alps system.
IMAGE_OPTIONS = frozenset(("container-image", "container-name", "container", "environment", "uenv"))
# These take no value, or take one only after an equals sign.
_SWITCHES = names(
    "-E -H -h -I -K -k -l -O -Q -s -u -V -v -X -Z --contiguous --disable-status --exact "
    "--exclusive --get-user-env --help --hold --ignore-pbs --immediate --kill-on-bad-exit "
    "--label --multi-prog --nice --no-allocate --no-kill --no-requeue --no-shell --overcommit "
    "--overlap --oversubscribe --parsable --preserve-env --propagate --pty --quiet "
    "--quit-on-interrupt --reboot --requeue --spread-job --test-only --unbuffered "
    "--use-min-nodes --verbose --version --x11 --bcast --compress --send-libs --whole "
    "--interactive --external-launcher --stepmgr --async --consolidate-segments --external "
    "--kill-command --oom-kill-step --resv-ports --spread-segments --usage --wait-for-children "
    "--bell --no-bell --container-mount-home --no-container-mount-home --container-remap-root "
    "--no-container-remap-root --container-entrypoint --no-container-entrypoint "
    "--container-entrypoint-log --container-writable --container-readonly"
)
_SBATCH_SWITCHES = _SWITCHES | {"-W", "--wait"}
_DIRECTIVE_WORD = r"""(?:[^\s"'\\#]|\\.|"[^"]*"|'[^']*')+|#"""


def parse_options(words: Sequence[str], program: str) -> tuple[Options, list[str]]:
    """The options, of which the last use wins, and the words after them."""
    switches = _SWITCHES if program == "srun" else _SBATCH_SWITCHES
    pairs, rest = leading_options(words, switches=switches)
    options: Options = {}
    for spelt, value in pairs:
        name = _SHORT.get(spelt[1:]) or _SYNONYMS.get(spelt[2:]) or spelt.lstrip("-")
        if name not in USED and len(name) > 3:
            longer = [each for each in USED if each.startswith(name)]
            name = longer[0] if len(longer) == 1 else name
        options[name] = Setting(f"{program} --{name}", value, origin_of(value))
    return options, rest


def directives(document: Document) -> Iterator[tuple[list[str], Origin, bool]]:
    """The words of each `#SBATCH` line, and whether it comes before the first command."""
    live = True
    for number, line in enumerate(document.text.split("\n"), 1):
        if line.startswith("#SBATCH"):
            origin, words = document.at(number), []
            for found in re.finditer(_DIRECTIVE_WORD, line[7:4096]):
                if found[0] == "#":
                    break
                words.append(placed(re.sub(r"""\\(.)|["']""", r"\1", found[0]), origin))
            yield list(words), origin, live
        elif line.startswith("#!") and not live:
            return
        elif line.strip() and not line.lstrip().startswith("#"):
            if "<<" in line:
                # What follows may be another script, which this one writes.
                return
            live = False


def count(setting: Setting[str]) -> Setting[int]:
    """A count, with or without a GPU type before it. A range of nodes is unknown."""
    if unknown := setting.unknown:
        return setting.holding(unknown)
    found = re.fullmatch(r"(?:[\w.-]+:)?([0-9]{1,7})(?:-\1)?", setting.value)
    return setting.holding(int(found[1]) if found else Unknown(f"{setting} is not one number"))


class _Gres(Setting[int]):
    """A GPU count whose name already shows it, as in `--gres=gpu:4`."""

    def __str__(self) -> str:
        return self.name


def gres_gpus(setting: Setting[str]) -> Setting[int] | None:
    """The GPUs in `--gres=gpu:a100:4,nvme:1`."""
    text, total = str(setting.raw), 0
    if has_hole(text):
        return count(setting)
    for entry in text.split(","):
        name, *details = entry.removeprefix("gres/").removeprefix("gres:").split(":")
        if name == "gpu":
            total += int(details[-1]) if details and re.fullmatch("[0-9]{1,7}", details[-1]) else 1
    return _Gres(f"{setting.name}={text}", total, setting.origin) if total else None
