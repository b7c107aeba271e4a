"""List the flags that Megatron-LM dropped before the first release of its table.

MEGATRON_LM=CLONE python -m tools.tables.megatron_history
"""

import json
import os
import re
import subprocess

from packaging.version import Version

from tools.tables.megatron_core import TABLE
from trainguard.frameworks.tables import Table

_PARSERS = ("megatron/arguments.py", "megatron/training/arguments.py")


def _git(*arguments: str) -> str:
    command = ["git", "-C", os.environ["MEGATRON_LM"], *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def _flags(tag: str) -> set[str]:
    paths = _git("ls-tree", "--name-only", tag, *_PARSERS).split()
    source = "".join(_git("show", f"{tag}:{path}") for path in paths)
    return set(re.findall(r"add_argument\(\s*['\"](--[\w-]+)", source))


def main() -> None:
    table = Table(TABLE)
    numbered = [tag for tag in _git("tag").split() if re.fullmatch(r"core_v[\d.]+\d", tag)]
    old = [tag for tag in numbered if Version(tag[6:]) < Version(table.releases[0])]
    flags = set().union(*map(_flags, ["v2.0", "v2.5", "v2.6", *old])) - set(table.ever())
    TABLE.with_name("legacy_flags.json").write_text(json.dumps(sorted(flags), indent=0) + "\n")
    print(f"{len(flags)} flags")


if __name__ == "__main__":
    main()
