"""Add releases to a settings table: python -m tools.tables PACKAGE VERSION..."""

import argparse
import json
from pathlib import Path
from typing import Any

from packaging.version import Version

from tools.tables.extraction import extractor_of, settings_of
from trainguard.frameworks.tables import Table


def write(path: Path, by_release: dict[str, dict[str, Any]]) -> None:
    releases = sorted(by_release, key=Version)
    entries: dict[str, list[list[Any]]] = {}
    for index, release in enumerate(releases):
        for key, facts in by_release[release].items():
            spans = entries.setdefault(key, [])
            if spans and spans[-1][1] == index - 1 and spans[-1][2] == facts:
                spans[-1][1] = index
            else:
                spans.append([index, index, facts])
    # One entry a line, so that a new release reads well as a diff.
    lines = ",\n".join(
        f"{json.dumps(key)}:{json.dumps(entries[key], separators=(',', ':'), sort_keys=True)}"
        for key in sorted(entries)
    )
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'{{"releases":{json.dumps(releases)},"entries":{{\n{lines}\n}}}}\n')


def read(path: Path) -> dict[str, dict[str, Any]]:
    if not path.exists():
        return {}
    table = Table(path)
    return {release: table.at(Version(release)) for release in table.releases}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package")
    parser.add_argument("versions", nargs="+", metavar="version")
    options = parser.parse_args()
    if (extractor := extractor_of(options.package)) is None:
        parser.error(f"{options.package} has no table")
    by_release = read(extractor.TABLE)
    for version in options.versions:
        by_release[version] = settings_of(options.package, version)
        write(extractor.TABLE, by_release)
        print(f"{options.package} {version}: {len(by_release[version])} entries")


if __name__ == "__main__":
    main()
