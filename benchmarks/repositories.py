"""How much `check` makes of other people's launch scripts.

python -m benchmarks.repositories FOLDER [--nodes N] [--gpus-per-node G] [--misses]

FOLDER holds one checkout in each subfolder. Each script is read from its checkout's root, with no
arguments and a bare environment.
"""

import argparse
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from trainguard.checking.api import read_launches
from trainguard.model.files import InputError
from trainguard.model.launch import Launch

SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
ENV = {"HOME": "/home/nobody", "USER": "nobody", "PATH": "/usr/bin:/bin"}
COLUMNS = ("scripts", "launchers", "found", "world size", "name a config", "config read", "crashes")
# The scripts that count are chosen by their text, so that the reader does not mark its own work.
LAUNCHER = re.compile(
    r"(?<![\w.-])(torchrun\s|accelerate\s+launch|torch\.distributed\.(run|launch)"
    r"|deepspeed\s+(\\\s+)?(--(num_|inc|exc|master|hostf|no_|module)|\$|\S+\.py))"
)
CONFIG = re.compile(r"--deepspeed([_-]config)?[ =]+[^-\s\\]|launch\s[^;]*--config_file")


def has_config(launch: Launch) -> bool:
    sections = (launch.sections.get(name) for name in ("deepspeed", "accelerate.yaml"))
    return any(each is not None and not each.gap for each in sections)


def judge(script: Path, options: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    """Each column that applies to the script, and whether it counts there."""
    yield "scripts", True
    launches: list[Launch] = []
    try:
        launches = read_launches(
            script, nodes=options.nodes, gpus_per_node=options.gpus_per_node, env=ENV
        )
    except InputError as error:
        if "trainguard failed" in str(error):
            yield "crashes", True
    code = re.sub(r"(?m)(^|\s)#.*", "", script.read_text(errors="replace"))
    if LAUNCHER.search(code):
        yield "launchers", True
        yield "found", bool(launches)
        yield "world size", bool(launches) and all(e.topology.world_size.known for e in launches)
        if CONFIG.search(code):
            yield "name a config", True
            yield "config read", any(map(has_config, launches))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nodes", type=int)
    parser.add_argument("--gpus-per-node", type=int)
    parser.add_argument("--misses", action="store_true", help="list the scripts that fall short")
    options = parser.parse_args()
    rows: dict[str, Counter[str]] = {}
    for root in sorted(options.folder.resolve().glob("*/.git")):
        os.chdir(root.parent)
        counts = rows[root.parent.name] = Counter()
        for script in sorted(Path().rglob("*")):
            if script.suffix in SUFFIXES and script.is_file() and not script.is_symlink():
                for column, holds in judge(script, options):
                    counts[column] += holds
                    if options.misses and not holds:
                        print(f"{column}: {root.parent.name}/{script}")
    rows["All"] = sum(rows.values(), Counter())
    print("| Repository |", " | ".join(map(str.capitalize, COLUMNS)), "|")
    print("|---" * (len(COLUMNS) + 1) + "|")
    for name, counts in rows.items():
        print(f"| {name} |", " | ".join(f"{counts[column]:,}" for column in COLUMNS), "|")


if __name__ == "__main__":
    main()
