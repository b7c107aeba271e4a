"""Checks damaged scripts and configs: nothing may crash, hang, run or be written.

python -m tests.check.fuzz FIRST_SEED SECONDS    # under a cap of 1 GiB
"""

import contextlib
import os
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import trainguard
from tests.shell.slurm_oracle import generate
from tests.support.random_scripts import Writer
from trainguard.cli import formats
from trainguard.model.files import InputError
from trainguard.shell.commands.handlers import HANDLERS

CASES = sorted(path.parent for path in (Path(__file__).parents[1] / "cases").rglob("case.json"))
_MARKS = "( ) { } [ ] [[ ]] (( )) $( ${ ` ' \" \\ ; ;; & && | < > << <<< # : , if then fi do done"
_ARGUMENTS = (
    "= * ? ~ -- - $ $@ $1 $X '' -n -d -c -i -e -m -N -F -f -1 0 1e9 %s %d . .. / null auto in run"
    " exec start show hostnames --nodes= --export= --gres=gpu: --wrap -np -x -H -genv A[ L[-9]"
    " ${L[@]:-9} ${!X} {1..9} s/a/\\9/ BEGIN $'\\0' --token= http://a:b@ t.py torchrun deepspeed"
    " é ² \u2013 \ufeff \ufdd0 \ufdd1 \U000f0000 \udcff \x1b"
)
SYNTAX = [*_MARKS.split(), "\n", "\r\n", " ", "\t", "\n#SBATCH ", "\n# trainguard: ignore["]
WORDS = [*_ARGUMENTS.split(), "accelerate launch", "{print $1/0}", "\xa0", "9" * 20, "9" * 5000]
COMMANDS = sorted(HANDLERS)
_FORBIDDEN = ("subprocess.", "os.exec", "os.fork", "os.system", "os.mkdir", "os.remove", "socket.")
_watching = []


def _listen(event, arguments):
    if _watching and "__pycache__" not in str(arguments[:1]):
        # A descriptor was seen, with its path, when it was opened.
        by_path = event == "open" and not isinstance(arguments[0], int)
        writes = by_path and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event.startswith(_FORBIDDEN):
            _watching.append(event)


sys.addaudithook(_listen)


def damaged(text, dice):
    for _ in range(dice.randint(1, 4)):
        at = dice.randrange(len(text) + 1)
        if dice.random() < 0.5:
            at = text.find(" ", at) + 1
        new = dice.choice(dice.choice([SYNTAX, WORDS, WORDS, COMMANDS]))
        new *= dice.choice([1] * 30 + [2, 40, 2000]) if len(new) < 20 else 1
        text = text[:at] + new + text[at + dice.choice([0, 0, 1, 2, 3, 30]) :]
    return text


def files_of(seed):
    """Files by name, of which the first is the one to check."""
    dice = random.Random(seed)
    kind = dice.randrange(6)
    if kind == 0:
        calls = ([dice.choice(COMMANDS), *dice.choices(WORDS, k=dice.randrange(5))] for _ in "abc")
        return {"a.sh": "".join(f"torchrun $(echo 1,a | {' '.join(c)}\n)\n" for c in calls)}
    if kind == 1:
        return {"a.sh": damaged(Writer(seed).script(), dice)}
    if kind == 2:
        return {"a.sh": damaged(generate(seed).replace("./probe", "torchrun --nnodes 2"), dice)}
    paths = sorted(dice.choice(CASES).glob("*"), key=lambda path: (path.name != "launch.sh", path))
    files = {p.name: p.read_text() for p in paths if p.is_file() and p.name != "case.json"}
    name = dice.choice(list(files))
    files[name] = damaged(files[name], dice)
    return {name: "", **files} if kind == 3 else files


def attempt(files):
    """Check the files in the working directory, and return the CPU seconds that it took."""
    for name, text in files.items():
        Path(name).write_bytes(text.encode(errors="surrogateescape"))
    start = time.process_time()
    _watching[:] = ["started"]
    try:
        with contextlib.suppress(InputError):
            report = trainguard.check(next(iter(files)), gpus_per_node=8, gpu="H100", env={})
            formats.as_json(report)
            printed = formats.TextFormat(colour=False)(report) + formats.as_github(report)
            assert printed.replace("\n", "").isprintable()
        assert _watching == ["started"]
    finally:
        _watching.clear()
        for name in files:
            os.remove(name)
    return time.process_time() - start


def main(first, seconds):
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
    os.environ["TRAINGUARD_DEBUG"] = "1"
    seed, slowest, failures = first, (0.0, first), 0
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        while time.process_time() < seconds:
            try:
                slowest = max(slowest, (attempt(files_of(seed)), seed))
            except Exception as failure:
                failures += 1
                print(f"seed {seed}: {failure!r}"[:200], flush=True)
            seed += 1
    print(f"{seed - first} inputs, {failures} failures; seed {slowest[1]} took {slowest[0]:.1f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
