"""`tune run`, whose ranks are read although its settings are not."""

from __future__ import annotations

from collections.abc import Sequence

from trainguard.api import Command, Launch, Unknown, Word
from trainguard_recipes.readers.launcher_line import words_at


def expand(command: Command, _: str, words: Sequence[Word], launch: Launch) -> Command | None:
    """torchtune borrows torchrun's parser, and runs torchrun if any of its flags is given."""
    if not (words and words[0].text.startswith("-")):
        return None
    launch.unread.append(Unknown("trainguard does not read the settings of tune run"))
    return command._replace(words=(*words_at(command.origin, "torchrun"), *words))
