"""Rehearses published training programs, unchanged, and prints the outcome of each.

    python benchmarks/programs/run.py CLONES --environment VENV [--set SET] [NAME...]

CLONES holds a clone of each repository, as OWNER/NAME or OWNER+NAME/repo. VENV is a virtual
environment with the packages in requirements.txt. The programs are listed in SET.toml, and are run
only by `trainguard rehearse`. The exit status is 1 if any of them is reported as failed.
"""

import argparse
import collections
import json
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import tomllib

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from tools.releases import CACHE, unpacked  # noqa: E402

SETS = ("development", "first-try")
NOT_NEEDED = ("gif", "png", "jpg", "mp4", "pdf", "ipynb", "pth", "pt", "npz", "zip")
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "LIGHTLY_DID_VERSION_CHECK": "True",
    "TIKTOKEN_CACHE_DIR": "$INPUTS/tiktoken",
}


def make_inputs(programs, options):
    """Make each input that a program's command or links name as $INPUTS/NAME."""
    folder = options.work / "inputs"
    folder.mkdir(parents=True, exist_ok=True)
    names = set(re.findall(r"\$INPUTS/(\w+)", json.dumps([programs, ENVIRONMENT])))
    if missing := sorted(name for name in names if not (folder / name).exists()):
        python = options.environment / "bin/python"
        subprocess.run([python, HERE / "inputs.py", folder, *missing], check=True)


def check_out(program, folder, options):
    """Copy the program's files at its commit, and return the directory that it starts in."""
    repository = program["repository"]
    places = (repository, repository.replace("/", "+") + "/repo")
    clone = next((options.clones / p for p in places if (options.clones / p).exists()), None)
    if clone is None:
        sys.exit(f"{options.clones} has no clone of {repository}")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    start = program.get("directory", ".")
    git = ["git", "-C", clone, "archive", program["commit"], *program.get("files", [start])]
    git += [f":(exclude)*.{suffix}" for suffix in NOT_NEEDED]
    archive = subprocess.run(git, check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    for name, target in program.get("links", {}).items():
        link = folder / start / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target.replace("$INPUTS", str(options.work / "inputs")))
    return folder / start


def rehearse(name, program, options):
    directory = check_out(program, options.work / name, options)
    older = [unpacked(*pin.split("==")) for pin in program.get("releases", [])]
    search_path = ":".join(map(str, [HERE / "site", *older]))
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {option}" for option in program.get("sbatch", [])),
        f"source {shlex.quote(str(options.environment / 'bin/activate'))}",
        f"INPUTS={shlex.quote(str(options.work / 'inputs'))}",
        *(f"export {variable}={value}" for variable, value in ENVIRONMENT.items()),
        f"export PYTHONPATH={shlex.quote(search_path)}",
        program["command"],
    ]
    (directory / "rehearsed.sh").write_text("\n".join(lines) + "\n")
    command = [sys.executable, "-m", "trainguard", "rehearse", "rehearsed.sh", "--format=json"]
    command += ["--gpu=H100", f"--gpus-per-node={program.get('gpus', 8)}"]
    command += [f"--timeout={options.timeout}"]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    for link in program.get("links", {}):  # One program has a fixed path outside its folder.
        (directory / link).unlink()
    (options.work / f"{name}.json").write_text(done.stdout or done.stderr)
    if not done.stdout:
        return "refused", done.stderr.strip()
    report = json.loads(done.stdout)
    notes = [f"{report['steps']} steps", *report["phases"][3:]]
    notes += [f"{each['severity']}[{each['rule']}]" for each in report["findings"]]
    notes += [each["stopped"]["reason"] for each in report["rehearsals"] if each["stopped"]]
    return report["outcome"], ", ".join(notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clones", type=Path)
    parser.add_argument("names", nargs="*", help="rehearse only these programs")
    parser.add_argument("--environment", type=Path, required=True)
    parser.add_argument("--set", choices=SETS, help="the default is both")
    parser.add_argument("--work", type=Path, default=CACHE / "programs")
    parser.add_argument("--timeout", default="300", help="the seconds for each program")
    options = parser.parse_intermixed_args()
    options.environment, options.work = options.environment.absolute(), options.work.absolute()

    programs = {}
    for each in [options.set] if options.set else SETS:
        programs |= tomllib.loads((HERE / f"{each}.toml").read_text())
    if unknown := set(options.names) - set(programs):
        parser.error(f"no such program: {', '.join(sorted(unknown))}")
    programs = {name: programs[name] for name in options.names or programs}
    make_inputs(programs, options)
    outcomes = collections.Counter()
    for name, program in programs.items():
        began = time.monotonic()
        outcome, notes = rehearse(name, program, options)
        outcomes[outcome] += 1
        print(f"{name:28}{outcome:11}{time.monotonic() - began:4.0f} s  {notes}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return bool(outcomes["failed"])


if __name__ == "__main__":
    sys.exit(main())
