"""Writes a launch script and its files to a folder, and checks them."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import trainguard

SCRIPT = "job.sh"


def check_script(script, files=None, *, folder=None, **options):
    """Return the report on a launch.

    script: the text of job.sh, exactly as given. A list holds the words of one command instead.
        With None, the first of `files` is checked alone.
    files: text or bytes, by relative path.
    folder: where to write them. By default it is a temporary folder that is removed afterwards.
    options: those of `trainguard.check`. `env` holds only HOME and what the test adds to it.
    """
    files = dict(files or {})
    if isinstance(script, str):
        files[SCRIPT], targets = script, [SCRIPT]
    elif script is None:
        targets = [next(iter(files))]
    else:
        targets, options = [], {**options, "args": script}
    with contextlib.ExitStack() as stack:
        folder = Path(folder or stack.enter_context(tempfile.TemporaryDirectory())).absolute()
        write_files(folder, files)
        # A file is certainly missing only when it is looked for from where the job is launched.
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        env = {"HOME": str(folder), **options.pop("env", {})}
        return trainguard.check(*targets, env=env, **options)


def write_files(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        is_text = isinstance(content, str)
        path.write_bytes(content.encode(errors="surrogateescape") if is_text else content)


def alarms(report):
    """Return the errors and warnings, each as "error rule-id"."""
    return [f"{each.severity} {each.rule}" for each in report.findings if each.severity != "note"]


class Job(NamedTuple):
    """The arguments of `check_script`, kept for a later call. `job` makes one."""

    script: str | list | None
    files: dict
    options: dict

    def check(self, **options):
        return check_script(self.script, self.files, **self.options | options)

    def __str__(self):
        script = " ".join(self.script) if isinstance(self.script, list) else self.script
        files = {name: " ".join(str(text).split()) for name, text in self.files.items()}
        return f"{script}\n    {files}\n    {self.options}"


def job(script, files=None, **options):
    return Job(script, files or {}, options)
