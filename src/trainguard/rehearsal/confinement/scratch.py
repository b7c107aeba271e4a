"""The temporary folder that receives a confined command's writes."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    # The name is short, because the path of a Unix socket in it may have only 107 characters.
    folder = os.path.realpath(tempfile.mkdtemp(prefix="trainguard-"))
    try:
        yield folder
    finally:
        remove_scratch(folder)


def remove_scratch(scratch: str) -> None:
    # The program may have made folders read-only.
    for parent, folders, _ in os.walk(scratch):
        for path in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(scratch, ignore_errors=True)
