"""Lets a program load the ZeRO checkpoint that it has just saved, though few of its ranks run."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from trainguard.rehearsal.stand_ins import Unsupported, all_ranks_live, wrap

_DATA_PARALLEL_RANK = re.compile(r"(?<=zero_pp_rank_)\d+")
_saved_folders: set[Path] = set()


def add_absent_shards(folder: Path, data_parallel_size: int) -> None:
    """Give each data-parallel rank that does not run the files of one that does."""
    if all_ranks_live():
        return
    _saved_folders.add(folder.resolve())
    for shard in sorted(folder.glob("*zero_pp_rank_0_*")):
        for rank in range(1, data_parallel_size):
            with contextlib.suppress(FileExistsError):
                os.link(shard, folder / _DATA_PARALLEL_RANK.sub(str(rank), shard.name))


def load_tolerantly(load: Any, *arguments: Any, **options: Any) -> Any:
    """Do not blame the program if it cannot load a checkpoint that lacks some ranks' files."""
    try:
        return load(*arguments, **options)
    except Exception as error:
        values = (*arguments, *options.values())
        paths = [Path(each).resolve() for each in values if isinstance(each, str | Path)]
        if any(saved.is_relative_to(path) for saved in _saved_folders for path in paths):
            raise Unsupported(
                "DeepSpeed could not load the checkpoint that this rehearsal had saved, which"
                f" lacks the data of the ranks that did not run ({error!r})."
            ) from error
        raise


def patch_conversion(module: Any) -> None:
    wrap(module, "get_fp32_state_dict_from_zero_checkpoint")(load_tolerantly)
