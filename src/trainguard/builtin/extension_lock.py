"""Reports a lock in torch's extension cache that no process holds.

torch creates the file `lock` while it compiles an extension, keeps it open, and removes it at the
end. If that process is killed the file stays, and every later job waits for it with no message.
"""

from __future__ import annotations

import os
import shlex
import time

from trainguard.builtin.rules.installation import EXTENSION_LOCK_STALE
from trainguard.model.findings import error
from trainguard.runtime.calls import Call
from trainguard.runtime.live_launch import live_launch
from trainguard.runtime.policy import enforce

_LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")
# Linux gives this number to the PID namespace from which every process is visible.
_ROOT_PID_NAMESPACE = "pid:[4026531836]"
_LONGER_THAN_ANY_BUILD = 24 * 3600


def before_wait(call: Call) -> None:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return
    baton = call.get("self")
    path = os.path.realpath(baton.lock_file_path)
    try:
        proof = why_stale(path, baton.wait_seconds)
    except OSError:  # the lock has been released, or too little is visible to prove anything
        return
    if proof:
        launch = live_launch()
        message = (
            f"torch is waiting for the lock {path}, which an earlier build left behind: {proof}. "
            "The job hangs until the file is removed."
        )
        launch.report(EXTENSION_LOCK_STALE, error(message, f"Run: rm {shlex.quote(path)}"))
        enforce(launch, only=[EXTENSION_LOCK_STALE.id], sole_witness=True)


def why_stale(path: str, pause_seconds: float) -> str | None:
    """Return the proof that nobody will remove the lock, or None if there is none."""
    lock = os.stat(path)
    if not _all_users_are_visible(path):
        with os.scandir(os.path.dirname(path)) as entries:
            idle = time.time() - max(each.stat().st_mtime for each in entries)
        if idle < _LONGER_THAN_ANY_BUILD or _may_be_open(path, lock.st_uid):
            return None
        return f"nothing in its folder has changed for {idle / 3600:.0f} hours"
    if _may_be_open(path, lock.st_uid):
        return None
    # A healthy build closes the lock just before it removes it. torch would sleep here too.
    time.sleep(pause_seconds)
    is_same_lock = os.stat(path).st_ctime_ns == lock.st_ctime_ns
    return "no process has it open" if is_same_lock else None


def _all_users_are_visible(path: str) -> bool:
    """Return whether only processes that this one can see may have opened the file."""
    with open("/proc/self/mounts", encoding="utf-8", errors="surrogateescape") as file:
        mounts = [line.split() for line in file]
    kinds = {folder.replace("\\040", " "): kind for _, folder, kind, *_ in mounts}
    mount = max((each for each in kinds if path.startswith(each.rstrip("/") + "/")), key=len)
    # A folder that is mounted into a container may be shared with other containers.
    is_private = mount == "/" or os.readlink("/proc/self/ns/pid") == _ROOT_PID_NAMESPACE
    return kinds[mount] in _LOCAL_FILE_SYSTEMS and is_private


def _may_be_open(path: str, owner: int) -> bool:
    if os.geteuid() not in (0, owner):
        return True
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            descriptors = os.listdir(f"/proc/{pid}/fd")
        except OSError:  # it has ended, is another user's, or is a daemon such as sshd
            continue
        for descriptor in descriptors:
            try:
                # Only the link is read. Following it could block on another file system.
                target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
            except OSError:
                continue
            # Inside a container the same file has another path, but its last parts are the same.
            if target.split("/")[-2:] == path.split("/")[-2:]:
                return True
    return False
