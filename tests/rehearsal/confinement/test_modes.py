"""The choice of a mode where the machine forbids some."""

import subprocess
import sys

import pytest

from trainguard.rehearsal.confinement import landlock

# It forbids the given system calls to itself and its children, as Docker does with `unshare`.
CALLER = """
import ctypes, errno, os, struct, sys
from trainguard.rehearsal.confinement import linux, plan, run, scratch

steps = [(0x20, 0, 0, 0)]
for name in sys.argv[1:]:
    steps += [(0x15, 0, 1, linux.SYSCALLS[name]), (0x06, 0, 0, 0x50000 | errno.EPERM)]
steps.append((0x06, 0, 0, 0x7FFF0000))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
linux.syscall("seccomp", 1, 0, struct.pack("HP", len(steps), ctypes.addressof(code)))

with scratch.scratch_folder() as folder:
    command = ["sh", "-c", "mkdir new && touch new/result"]
    wanted = plan.Plan(command, os.getcwd(), {"PATH": os.defpath}, folder, 120, 2**30)
    try:
        result = run.run(wanted, run.confining_modes(), print)
        print(result.mode, result.ending.status)
    except run.Unavailable as error:
        print("refused", error)
"""


def run_without(folder, *calls):
    output = subprocess.check_output([sys.executable, "-c", CALLER, *calls], cwd=folder, text=True)
    assert not list(folder.iterdir())
    return output.strip()


@pytest.mark.parametrize("call", ["unshare", "mount"])
def test_landlock_is_used_where_namespaces_are_forbidden(tmp_path, call):
    try:
        landlock.version()
    except OSError:
        pytest.skip("this kernel has no Landlock")
    assert run_without(tmp_path, call) == "landlock 0"


@pytest.mark.parametrize("calls", [("unshare", "landlock_create_ruleset"), ("seccomp",)])
def test_nothing_runs_where_no_mode_holds(tmp_path, calls):
    output = run_without(tmp_path, *calls)
    assert output.startswith("refused") and calls[-1] in output
