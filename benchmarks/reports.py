"""Tries the public reports in tests/reports, and prints the share that is caught by kind of cause.

    python -m benchmarks.reports [NAME...] [--output FOLDER]

Each launch is checked, and then rehearsed if `check` did not name the cause. Its fixed twin gets
the same commands.
"""

import argparse
import json
import resource
import tempfile
from collections import Counter
from pathlib import Path

from tests.reports.sample import REPORTS, RESTATED, alarms


def cpu_seconds():
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def run(report, command, fixed, output):
    label = f"{report.name}{'.fixed' if fixed else ''}.{command}"
    with tempfile.TemporaryDirectory() as folder:
        report.write(Path(folder), fixed, output / "inputs")
        before = cpu_seconds()
        result = report.run(command, folder)
    (output / f"{label}.json").write_text(json.dumps(result, indent=2))
    rules = [alarm.partition(":")[0] for alarm in alarms(result)]
    print(label, result.get("outcome", ""), *rules, f"({cpu_seconds() - before:.0f} s)", flush=True)
    return result


def try_report(report, output):
    """Return whether the cause was named, and whether the twin drew an alarm."""
    is_caught = has_false_alarm = False
    for command in ["check"] if report.cannot_run else ["check", "rehearse"]:
        is_caught = report.is_named_by(run(report, command, False, output))
        has_false_alarm |= bool(alarms(run(report, command, True, output)))
        if is_caught:
            break
    return is_caught, has_false_alarm


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="try only these reports")
    parser.add_argument("--output", type=Path, help="keep each command's JSON in this folder")
    options = parser.parse_args()
    if unknown := set(options.names) - {report.name for report in RESTATED}:
        parser.error(f"no launch is named {', '.join(sorted(unknown))}")
    chosen = [each for each in REPORTS if each.name in options.names or not options.names]

    total, caught, false_alarms = Counter(), Counter(), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        output = options.output or Path(scratch)
        output.mkdir(parents=True, exist_ok=True)
        for report in (each for each in chosen if each.is_knowable):
            is_caught, has_false_alarm = try_report(report, output) if report.fix else (0, 0)
            for kind in (report.kind, "all that were knowable"):
                total[kind] += 1
                caught[kind] += is_caught
                false_alarms[kind] += has_false_alarm
    for kind in sorted(total, key=total.get):
        print(f"{kind}: {caught[kind]} of {total[kind]} caught, {false_alarms[kind]} false alarms")


if __name__ == "__main__":
    main()
