"""Whether the directories here are the ones that a job will run in.

People check a script from elsewhere, and scripts get copied away from their repositories. So a
path that is absent proves nothing until something else shows that this is the job's tree.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from typing import NamedTuple

from trainguard.model.holes import has_hole

_MOST_PARENTS = 8


class WorkdirGuess(NamedTuple):
    """Where a launch is being checked. Directories are absolute."""

    start: str
    # The other directories that the job may start in: the script's own, then those above it.
    homes: tuple[str, ...] = ()
    # The script's text, and the words of the command that is being read.
    text: str = ""
    words: tuple[str, ...] = ()

    @classmethod
    def around(cls, script: str, text: str) -> WorkdirGuess:
        chain = [os.path.abspath(os.path.dirname(script))]
        while not os.path.exists(os.path.join(chain[-1], ".git")):
            if len(chain) > _MOST_PARENTS or chain[-1] == os.path.dirname(chain[-1]):
                # With no repository, only the script's own paths show how far up its tree goes.
                unnamed = (i for i, d in enumerate(chain) if f"{os.path.basename(d)}/" not in text)
                del chain[next(unnamed, 0) + 1 :]
                break
            chain.append(os.path.dirname(chain[-1]))
        return cls(os.getcwd(), tuple(chain), text)

    def relocated(self, path: str, cwd: str) -> str | None:
        """The file, if the job would find it from a home that explains its other files too."""
        for home in self.homes:
            moved = self._moved(path, cwd, home)
            if home != self.start and os.path.exists(moved):
                here = (each for each in self._named() if os.path.isfile(os.path.join(cwd, each)))
                if all(os.path.isfile(self._moved(each, cwd, home)) for each in here):
                    return moved
        return None

    def proves_absent(self, path: str, cwd: str) -> bool:
        if not self.words:
            return False
        folder = os.path.dirname(os.path.normpath(os.path.join(cwd, path)))
        if os.path.isabs(path):
            # `$PWD/x` and `$(dirname "$0")/x` follow the script wherever it is copied.
            ours = folder not in self.text and any(
                _related(folder, each) for each in (self.start, *self.homes[:1])
            )
            if not ours:
                everywhere = folder.count(os.sep) < 2 or folder == os.path.expanduser("~")
                return not everywhere and os.path.isdir(folder)
        return self.lookalike(path, cwd) is not None or any(
            os.path.isfile(self._moved(each, cwd, home))
            for each in self._named()
            for home in (self.start, *self.homes)
        )

    def lookalike(self, path: str, cwd: str) -> str | None:
        """A file nearby that has the same name, or all but."""
        folder, name = os.path.split(os.path.normpath(os.path.join(cwd, path)))
        folders = [folder, cwd]
        if cwd == self.start:
            moved = [os.path.dirname(self._moved(path, cwd, home)) for home in self.homes]
            folders += [*moved, *self.homes[:1]]
        for each in dict.fromkeys(folders):
            index = _names_in(each)
            keys = (key for length in (0, -1, 1) for key in _keys(name, len(name) + length))
            for entry in (entry for key in keys for entry in index.get(key, ())):
                if _alike(name, entry) and os.path.isfile(found := os.path.join(each, entry)):
                    return found
        return None

    def _moved(self, path: str, cwd: str, home: str) -> str:
        """Where `path` would lead had the script been started in `home`."""
        full = os.path.normpath(os.path.join(cwd, path))
        follows_start = (
            _within(full, self.start) if os.path.isabs(path) else _related(cwd, self.start)
        )
        if not follows_start:
            return full
        return os.path.normpath(os.path.join(home, os.path.relpath(full, self.start)))

    def _named(self) -> list[str]:
        return _files_among(self.words, self.homes[0] if self.homes else self.start)


@functools.lru_cache(maxsize=4)
def _files_among(words: tuple[str, ...], folder: str) -> list[str]:
    """The words of a command that may be files of the job's tree."""
    files = []
    for previous, word in zip(("", *words), words, strict=False):
        value = word.partition("=")[2] if word.startswith("-") else word
        if previous in ("-m", "--module"):
            value = value.replace(".", os.sep) + ".py"
        named = "." in value and re.search(r"\.[A-Za-z]\w*$", value) and not has_hole(value)
        if named and (not os.path.isabs(value) or _within(value, folder)):
            files.append(value)
    return files


# Each plugin asks about the training script in turn.
proves_absent = functools.lru_cache(maxsize=8)(WorkdirGuess.proves_absent)


def forget_disk() -> None:
    """Files may have come or gone since the last check."""
    proves_absent.cache_clear()
    _names_in.cache_clear()


def _within(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def _related(one: str, other: str) -> bool:
    return _within(one, other) or _within(other, one)


@functools.lru_cache(maxsize=32)
def _names_in(folder: str) -> dict[tuple[int, str, str], list[str]]:
    """A folder's names by their keys, so that a thousand scripts in it cost no million looks."""
    index: dict[tuple[int, str, str], list[str]] = {}
    with contextlib.suppress(OSError, ValueError):
        for name in sorted(os.listdir(folder)):
            for key in _keys(name, len(name)):
                index.setdefault(key, []).append(name)
    return index


def _keys(name: str, length: int) -> tuple[tuple[int, str, str], ...]:
    """One slip leaves the start or the end of a name as it was, and its digits too."""
    name, digits = _folded(name), re.sub(r"\D", "", name)
    return (length, digits, name[:3]), (length, digits, name[-3:])


def _folded(name: str) -> str:
    return name.lower().replace("-", "_")


def _alike(one: str, other: str) -> bool:
    """One slip apart. zero2.json and zero3.json are different files, so digits must agree."""
    one, other = _folded(one), _folded(other)
    if one == other:
        return True
    head = _shared_start(one, other)
    tail = _shared_start(one[head:][::-1], other[head:][::-1])
    left, right = one[head : len(one) - tail], other[head : len(other) - tail]
    slip = max(len(left), len(right)) == 1 or (len(left) == 2 and left == right[::-1])
    return slip and len(one) > 7 and not any(map(str.isdigit, left + right))


def _shared_start(one: str, other: str) -> int:
    differing = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
