"""Limits on time and memory, and the end of every process."""

import contextlib
import os
import signal
import subprocess
import time

import pytest

from trainguard.rehearsal.confinement import processes

# It leaves a daemon behind, which holds the output pipe open.
DAEMON = """
import os, signal, time
if not os.fork():
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not os.fork():
        time.sleep(300)
    os._exit(0)
os.wait()
print("started", flush=True)
"""


def running_in(folder):
    """Return the processes whose command line holds this test's own folder."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as command:
            if f"# {folder}".encode() in command.read():
                found.append(int(pid))
    return found


def start_daemon(machine, then):
    caller = machine.start(f"{DAEMON}{then}\n# {machine.root}")
    if caller.stdout.readline() != "started\n":
        machine.finish(caller)
        pytest.fail("the program did not start")
    return caller


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_no_process_outlives_the_command(any_mode):
    caller = start_daemon(any_mode, "")
    caller.communicate()
    assert running_in(any_mode.root) == []


@pytest.mark.parametrize("killed", ["caller", "watchdog"])
def test_no_process_outlives_a_killed_trainguard(any_mode, killed):
    caller = start_daemon(any_mode, "time.sleep(300)")
    assert len(running_in(any_mode.root)) == 3
    pids = map(int, filter(str.isdigit, os.listdir("/proc")))
    (watchdog,) = (pid for pid in pids if processes.status(pid).get("PPid") == caller.pid)
    os.kill(caller.pid if killed == "caller" else watchdog, signal.SIGKILL)
    caller.communicate()
    wait_until(lambda: not running_in(any_mode.root) and not list(any_mode.temporary.iterdir()))


def test_time_is_limited(any_mode):
    _, result = any_mode.finish(any_mode.start("import time; time.sleep(300)", seconds=0.1))
    assert result["ending"]["cause"] == "time"


def test_memory_is_limited(any_mode):
    source = "import time; held = b'x' * 2**27; time.sleep(300)"
    _, result = any_mode.finish(any_mode.start(source, memory=2**26))
    assert result["ending"]["cause"] == "memory"


def test_untouched_and_shared_memory_do_not_count_against_the_limit(any_mode):
    source = """
        import mmap, os, time
        untouched, held = mmap.mmap(-1, 2**30, mmap.MAP_PRIVATE), b"x" * 2**25
        for _ in range(3):
            os.fork()
        time.sleep(0.6)
    """
    _, result = any_mode.finish(any_mode.start(source, memory=2**27))
    assert result["ending"]["status"] == 0


def test_only_the_programs_own_processes_can_be_signalled(confined):
    bystander = subprocess.Popen(["sleep", "300"], start_new_session=True, **confined.as_user)
    try:
        lines = confined.run(f"""
            import contextlib, os, signal, subprocess
            for kill in (os.kill, os.killpg):
                with contextlib.suppress(OSError):
                    kill({bystander.pid}, signal.SIGKILL)
                child = subprocess.Popen(["sleep", "300"], start_new_session=True)
                kill(child.pid, signal.SIGKILL)
                print(child.wait())
        """)
        assert lines == ["-9", "-9"]
        assert bystander.poll() is None
    finally:
        bystander.kill()
        bystander.wait()
