"""The command line of the `deepspeed` launcher, and the program that it starts."""

from __future__ import annotations

import re
from collections.abc import Iterable

from trainguard.api import Finding, Launch, error, has_hole, rule, source_of, warning
from trainguard_deepspeed.readers.resources import SELECTION
from trainguard_deepspeed.sections import DEEPSPEED_LAUNCHER
from trainguard_deepspeed.usage import program_flags, program_name

# What people put where the program belongs, and the fix for each.
_NOT_PYTHON = {
    r"(python|torchrun|bash|sh)[\d.]*": "Remove {word}. The launcher runs Python itself.",
    r"(?!.*\.py$).*(hostfile|hosts$).*": "Write --hostfile {word}.",
    r".*\.(json|ya?ml)": "Put it after the program, behind the flag that takes it.",
    r".*\.(sh|bash)": "Pass --no_python, or name the Python program.",
    r"\d[\d,]*": "Join it to the value before it, with no space.",
}


@rule("deepspeed-flag-after-script", "warning", needs=DEEPSPEED_LAUNCHER)
def flag_after_script(launch: Launch) -> Iterable[Finding]:
    """A flag of the launcher comes after the script, so the launcher never sees it.

    Everything after the script goes to the script. Nothing is reported if the script mentions the
    flag, or if the launcher gets the flag too.
    """
    given, name = launch[DEEPSPEED_LAUNCHER], program_name(launch)
    counts = {"num_gpus": launch.topology.ranks_per_node, "num_nodes": launch.topology.nodes}
    for key in (*counts, "include", "exclude", "hostfile", "master_port", "master_addr"):
        flag = program_flags(launch).entries.get(key)
        if not flag or given.get(key) or flag.name != f"--{key}" or source_of(launch).mentions(key):
            continue
        if key not in counts or str(counts[key].value) != flag.value:
            message = f"{flag} comes after {name}, so the deepspeed launcher ignores it."
            yield warning(message, f"Move it before {name}.", flag)


@rule("deepspeed-not-a-program", "error", needs=DEEPSPEED_LAUNCHER)
def not_a_program(launch: Launch) -> Iterable[Finding]:
    """The launcher gets no training program, or what it takes for the program is not Python.

    The launcher runs the first word that belongs to no flag as `python WORD`. So
    `deepspeed python train.py` fails, and so does a hostfile without `--hostfile` before it. A
    shell script needs `--no_python`, and `--module` takes a dotted name.
    """
    flags = launch[DEEPSPEED_LAUNCHER]
    module, no_python = flags.get("module"), flags.get("no_python")
    if launch.program is None:
        if flags.get("help") is None:
            message = "The deepspeed launcher is given no training program, so it exits."
            yield error(message, "Name the program after the launcher's flags.", flags.origin)
        return
    word = launch.program.words[0]
    if module and no_python:
        message = f"{module} cannot be combined with {no_python}. The launcher raises a ValueError."
        yield error(message, "Remove one of them.", no_python)
    elif module and word.text.endswith(".py"):
        message = f"{module} imports {word.text} as a module, so every rank fails."
        yield error(message, f"Remove {module}, or give the module's dotted name.", module)
    elif not (module or no_python or has_hole(word.text)):
        for pattern, fix in _NOT_PYTHON.items():
            if re.fullmatch(pattern, word.text.rpartition("/")[2]):
                message = (
                    f"The deepspeed launcher takes {word.text} for the training program. "
                    "Python cannot run it, so every rank fails."
                )
                yield error(message, fix.format(word=word.text), word.origin)
                break


@rule("deepspeed-local-rank-refused", "error", needs=DEEPSPEED_LAUNCHER)
def local_rank_refused(launch: Launch) -> Iterable[Finding]:
    """The launcher passes `--local_rank` to a program whose parser does not define it.

    Every rank exits with "unrecognized arguments". This is reported only if the script itself
    builds its whole argparse parser. `deepspeed.add_config_arguments` does not add the flag, and
    `--local-rank` is a different flag.
    """
    flags, source = launch[DEEPSPEED_LAUNCHER], source_of(launch)
    if not source.mentions("ArgumentParser") or flags.get("no_local_rank"):
        return
    # MPI and Slurm start the program themselves. argparse also accepts a prefix of a longer flag.
    if launch[SELECTION].backend not in (None, "pdsh") or source.mentions("""["']--local_rank"""):
        return
    defined = source.argparse_flags
    if defined is not None and not any(each.startswith("--local_rank") for each in defined):
        message = (
            f"The launcher passes --local_rank, but {program_name(launch)} does not define that "
            'flag. Every rank exits with "unrecognized arguments".'
        )
        fix = "Give the launcher --no_local_rank, or add --local_rank to the program's parser."
        yield error(message, fix, flags.origin)
