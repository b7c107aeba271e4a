"""A lock in torch's extension cache that a killed build left behind."""

import os
import time

import pytest

from tests.support.processes import environment, python
from trainguard.builtin import extension_lock

# The job is left to hang until it has polled a few times, and then the lock is removed for it.
PROGRAM = """
import os, sys, time, types
from torch.utils import cpp_extension, file_baton

def load(name, held):
    os.mkdir(name)
    holder = file_baton.FileBaton(f"{name}/lock")
    assert holder.try_acquire()
    if not held:
        os.close(holder.fd)
    polls = []
    def sleep(seconds):
        polls.append(seconds)
        if len(polls) == 3:
            os.remove(f"{name}/lock")
    file_baton.time = types.SimpleNamespace(sleep=sleep, time=time.time)
    try:
        cpp_extension.load_inline(name, "", build_directory=name)
    except ImportError:
        print(name, "waited", len(polls))

load("building", held=True)
load("killed", held=False)
"""


@pytest.mark.frameworks
def test_only_an_abandoned_lock_is_reported_and_it_is_not_removed(here):
    if not extension_lock._all_users_are_visible(str(here)):
        pytest.skip("the temporary folder may be shared with other hosts or containers")
    done = python("-c", PROGRAM, cwd=here, env=environment())
    assert done.stdout == "building waited 3\nkilled waited 3\n", done.output
    (said,) = done.said
    assert f"error[extension-lock-stale]: torch is waiting for the lock {here}/killed/lock" in said


def test_on_a_shared_file_system_only_a_day_of_silence_is_proof(write, here, monkeypatch):
    monkeypatch.setattr(extension_lock, "_LOCAL_FILE_SYSTEMS", ())
    lock = str(here / write("op/lock"))
    assert extension_lock.why_stale(lock, 0) is None
    os.utime(lock, (time.time() - 30 * 3600,) * 2)
    assert "30 hours" in extension_lock.why_stale(lock, 0)
    write("op/main.o")
    assert extension_lock.why_stale(lock, 0) is None
