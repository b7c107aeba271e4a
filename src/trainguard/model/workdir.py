"""Guesses the directory that a job will run in.

People check a script from other directories, and copy scripts away from their repositories. So a
missing file proves nothing, unless the job's other files show that this is the right directory.
"""

from __future__ import annotations

import functools
import os
import re
from typing import NamedTuple

from trainguard.model.holes import has_hole

_MOST_PARENTS = 8
_SHORTEST_NAME_WITH_TYPO = 8


class WorkdirGuess(NamedTuple):
    """The folders from which a job may be started. All paths are absolute."""

    start: str
    # The other directories that the job may start in: the script's own, then those above it.
    candidates: tuple[str, ...] = ()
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
        """Return the file as found from another candidate, if the other files are there too."""
        for candidate in self.candidates:
            moved = self._moved(path, cwd, candidate)
            if candidate != self.start and os.path.exists(moved):
                here = (each for each in self._named() if os.path.isfile(os.path.join(cwd, each)))
                if all(os.path.isfile(self._moved(each, cwd, candidate)) for each in here):
                    return moved
        return None

    def proves_absent(self, path: str, cwd: str) -> bool:
        """Return whether a file that is missing here will also be missing for the job."""
        if not self.words:
            return False
        folder = os.path.dirname(os.path.normpath(os.path.join(cwd, path)))
        if os.path.isabs(path):
            # `$PWD/x` and `$(dirname "$0")/x` follow the script wherever it is copied.
            ours = folder not in self.text and any(
                _related(folder, each) for each in (self.start, *self.candidates[:1])
            )
            if not ours:
                everywhere = folder.count(os.sep) < 2 or folder == os.path.expanduser("~")
                return not everywhere and os.path.isdir(folder)
        return self.lookalike(path, cwd) is not None or any(
            os.path.isfile(self._moved(each, cwd, candidate))
            for each in self._named()
            for candidate in (self.start, *self.candidates)
        )

    def lookalike(self, path: str, cwd: str) -> str | None:
        """Return a nearby file with the same name, or nearly the same."""
        folder, name = os.path.split(os.path.normpath(os.path.join(cwd, path)))
        folders = [folder, cwd]
        if cwd == self.start:
            moved = [
                os.path.dirname(self._moved(path, cwd, candidate)) for candidate in self.candidates
            ]
            folders += [*moved, *self.candidates[:1]]
        for each in dict.fromkeys(folders):
            for entry in _similar_names(each, name):
                if os.path.isfile(found := os.path.join(each, entry)):
                    return found
        return None

    def _moved(self, path: str, cwd: str, candidate: str) -> str:
        """Return where `path` leads if the script is started in `candidate`."""
        full = os.path.normpath(os.path.join(cwd, path))
        if candidate == self.start:
            return full
        follows_start = (
            _within(full, self.start) if os.path.isabs(path) else _related(cwd, self.start)
        )
        if not follows_start:
            return full
        return os.path.normpath(os.path.join(candidate, os.path.relpath(full, self.start)))

    def _named(self) -> list[str]:
        return _files_among(self.words, self.candidates[0] if self.candidates else self.start)


@functools.lru_cache(maxsize=4)
def _files_among(words: tuple[str, ...], folder: str) -> list[str]:
    """Return the words of a command that may name files in the job's project."""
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
    """Clear the caches, since files may have changed after the last check."""
    proves_absent.cache_clear()
    _similar_names.cache_clear()


def _within(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def _related(one: str, other: str) -> bool:
    return _within(one, other) or _within(other, one)


@functools.lru_cache(maxsize=64)
def _similar_names(folder: str, name: str) -> list[str]:
    """Return the names in a folder that differ from `name` by case, dashes or one typo.

    zero2.json and zero3.json are different files, so the digits must be equal.
    """
    try:
        entries = sorted(os.listdir(folder))
    except (OSError, ValueError):
        return []
    wanted, digits = _folded(name), re.findall(r"\d", name)
    similar = [each for each in entries if len(each) == len(name) and _folded(each) == wanted]
    if len(name) < _SHORTEST_NAME_WITH_TYPO:
        return similar
    for entry in entries:
        if abs(len(entry) - len(name)) <= 1 and re.findall(r"\d", entry) == digits:
            import difflib  # most checks never get here

            blocks = difflib.SequenceMatcher(None, wanted, _folded(entry)).get_matching_blocks()
            if sum(block.size for block in blocks) >= max(len(entry), len(name)) - 1:
                similar.append(entry)
    return similar


def _folded(name: str) -> str:
    return name.lower().replace("-", "_")
