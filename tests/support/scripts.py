"""Reads shell text with trainguard's reader, and runs it under real bash for comparison."""

import os
import subprocess

from trainguard.engine.registry import load_registry
from trainguard.launchers.names import launcher_names
from trainguard.model.command import Placement
from trainguard.model.files import Document
from trainguard.model.holes import shown
from trainguard.model.settings import Origin, Setting
from trainguard.shell.script import read_script

# Stands in for a launcher: one record for each call, with the arguments and the variable E.
_RECORDER = """#!/bin/bash
printf '%s\\0' "E=${E-unset}" "$@" $'\\1' >> "$RECORDS"
"""


def read(text, args=(), env=None, nodes=None, gpus=None):
    document = Document(text, Origin("job.sh", 1))
    return read_script(document, args, env or {}, *surroundings(nodes, gpus))


def surroundings(nodes=None, gpus=None):
    """Return the placement and the launchers that `check` gives to the shell reader."""
    placement = Placement()
    if nodes:
        placement = placement._replace(allocated_nodes=Setting("--nodes", nodes))
    if gpus:
        placement = placement._replace(gpus_per_node=Setting("--gpus-per-node", gpus))
    return placement, launcher_names(load_registry())


def launches(text, **options):
    return [each for each in read(text, **options).commands if each.words[0].text == "torchrun"]


def launch(text, **options):
    (command,) = launches(text, **options)
    return command


def line(command):
    """The arguments as one string, with each hole as `${label}`."""
    return shown(" ".join(word.text for word in command.words[1:]))


def findings(text, **options):
    found = read(text, **options).findings
    return [(rule.id, each.severity, each.origin.line) for rule in found for each in found[rule]]


def computed_calls(text, args=()):
    return [
        [f"E={each.env.value('E', 'unset')}", *(word.text for word in each.words[1:])]
        for each in launches(text, args=args, env={"HOME": "/home/me"})
    ]


def real_calls(text, folder, args=()):
    """What bash hands to torchrun. The script runs in a directory under `folder`."""
    tools = folder / "bin"
    tools.mkdir(exist_ok=True)
    (tools / "torchrun").write_text(_RECORDER)
    (tools / "torchrun").chmod(0o755)
    records = folder / "records"
    env = {"PATH": f"{tools}:{os.environ['PATH']}", "RECORDS": str(records), "HOME": "/home/me"}
    (folder / "run").mkdir(exist_ok=True)
    records.write_text("")
    (folder / "job.sh").write_text(text)
    command = ["bash", "../job.sh", *args]
    subprocess.run(command, cwd=folder / "run", env=env, input=b"", capture_output=True, timeout=20)
    return [call.split("\0")[:-1] for call in records.read_text().split("\1\0")[:-1]]
