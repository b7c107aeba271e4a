"""Runs small programs in each mode of confinement, as this user and as one who is not root."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from trainguard.rehearsal.confinement import landlock

OTHER_USER = 54321
CALLER = """
import dataclasses, json, os, sys
from confinement import plan, run, scratch
mode, directory, seconds, memory, *command = sys.argv[1:]
with scratch.scratch_folder() as folder:
    wanted = plan.Plan(command, directory, dict(os.environ), folder, float(seconds), int(memory))
    result = run.run(wanted, [mode], lambda line: print(line, end="", flush=True))
print(json.dumps(dataclasses.asdict(result)))
"""


class Machine:
    """A project, a folder outside it and a temporary folder, which all belong to one user."""

    def __init__(self, root, mode, user):
        self.root, self.mode, self.user = root, mode, user
        self.project, self.outside, self.temporary = (root / n for n in ("project", "out", "tmp"))
        for folder in (self.project, self.outside, self.temporary):
            folder.mkdir()
        # The other user may be unable to read this checkout and its interpreter.
        self.python = "/usr/bin/python3" if user else sys.executable
        self.as_user = {"user": user, "group": user, "extra_groups": []} if user else {}
        package = Path(landlock.__file__).parent
        shutil.copytree(package, root / "code" / "confinement")
        if mode == "oldest landlock":
            self.mode = "landlock"
            with open(root / "code" / "confinement" / "landlock.py", "a") as module:
                module.write("version = lambda: 1")

    def kernel_allows_mode(self):
        if self.mode == "landlock":
            yama = Path("/proc/sys/kernel/yama/ptrace_scope")
            with contextlib.suppress(OSError):
                return landlock.version() and not (yama.exists() and int(yama.read_text()) > 1)
            return False
        probe = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "true"]
        return self.mode == "unconfined" or (
            shutil.which("unshare") and subprocess.run(probe, **self.as_user).returncode == 0
        )

    def give_files_to_user(self):
        for folder in (self.project, self.outside, self.temporary) if self.user else ():
            for path in (folder, *folder.rglob("*")):
                # The group is not the user's own, as in a project's space on a cluster.
                os.lchown(path, self.user, self.user + 1)

    def start(self, source, seconds=120, memory=2**31):
        self.give_files_to_user()
        limits = [self.mode, self.project, str(seconds), str(memory)]
        program = [self.python, "-S", "-c", textwrap.dedent(source)]
        return subprocess.Popen(
            [self.python, "-S", "-c", CALLER, *limits, *program],
            cwd=self.root / "code",
            env={"PATH": os.defpath, "TMPDIR": self.temporary, "OUTSIDE": self.outside},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **self.as_user,
        )

    def finish(self, caller):
        output, errors = caller.communicate()
        assert caller.returncode == 0, errors
        *lines, result = output.splitlines()
        return lines, json.loads(result)

    def run(self, source):
        """Return the lines that a program prints. It must succeed."""
        lines, result = self.finish(self.start(source))
        assert result["ending"] == {"cause": "exit", "status": 0, "detail": ""}, result["errors"]
        return lines

    def snapshot(self):
        self.give_files_to_user()
        found = {}
        for folder in (self.project, self.outside):
            for path in (folder, *folder.rglob("*")):
                status = path.lstat()
                content = path.read_bytes() if path.is_file() else None
                attributes = os.listxattr(path, follow_symlinks=False)
                found[path] = content, attributes, status.st_mode, status.st_uid, status.st_mtime_ns
        return found


def _other_user_can_run_python():
    check = [
        "/usr/bin/python3",
        "-S",
        "-c",
        "import ctypes, sys; assert sys.version_info > (3, 10)",
    ]
    try:
        return subprocess.run(check, user=OTHER_USER, cwd="/").returncode == 0
    except OSError:
        return False


def _machine(mode, who):
    if who == "other user" and not _other_user_can_run_python():
        pytest.skip("only root can become another user, and that user needs the system's Python")
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o755)
        machine = Machine(Path(root).resolve(), mode, OTHER_USER if who == "other user" else None)
        if not machine.kernel_allows_mode():
            pytest.skip(f"this kernel does not allow {mode}")
        yield machine


def _cases(*modes, extra=()):
    cases = [(mode, who) for mode in modes for who in ("this user", "other user")]
    cases += extra
    return {"params": cases, "ids": "-".join}


@pytest.fixture(**_cases("namespaces", "landlock", extra=[("oldest landlock", "this user")]))
def confined(request):
    yield from _machine(*request.param)


@pytest.fixture(
    **_cases("namespaces", extra=[("landlock", "this user"), ("unconfined", "this user")])
)
def any_mode(request):
    yield from _machine(*request.param)
