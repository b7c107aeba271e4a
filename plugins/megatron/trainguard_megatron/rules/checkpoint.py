"""The checkpoint that a run loads."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from trainguard.api import Finding, Launch, error, has_hole, rule
from trainguard_megatron.args import Args, has_upstream_flags
from trainguard_megatron.sections import MEGATRON

_TRACKERS = ("latest_checkpointed_iteration.txt", "latest_train_state.pt")
# With any of these, Megatron can find weights in a folder that has no tracker file.
_OTHER_SOURCES = ("pretrained_checkpoint", "ckpt_step", "non_persistent_ckpt_type")


@rule("megatron-load-folder", "error", needs=MEGATRON, when=has_upstream_flags)
def load_folder(launch: Launch) -> Iterator[Finding]:
    """`--load` names a folder inside a checkpoint, or a Hugging Face model.

    Megatron looks for `latest_checkpointed_iteration.txt` in that folder. Without the file it
    **silently trains from random weights**, or exits if `--exit-on-missing-checkpoint` is set. A
    folder that is empty or missing is not reported, because another job may still fill it.
    """
    args = Args(launch)
    load = args.load
    if launch.program is None or not load.known or not isinstance(load.value, str):
        return
    files = launch.program.files
    folder = files.resolve(load.value)
    if has_hole(folder) or files.doubt or any(map(args.value_if_set, _OTHER_SOURCES)):
        return
    if _has_tracker(folder) or any(os.path.join(folder, n) in files.written for n in _TRACKERS):
        return
    parent, name = os.path.split(folder)
    is_stock = args.script.kind == "stock"
    if re.fullmatch(r"iter_\d{7}|release", name) and _has_tracker(parent):
        what = "one iteration of a checkpoint, and not the folder above it"
        fix = f"Remove {name} from {load.name}. To choose an iteration, add --ckpt-step."
    elif is_stock and load.value != args.save.raw and _is_hugging_face_model(folder):
        what = "a Hugging Face model, and not a Megatron checkpoint"
        fix = f"Convert the model to Megatron's format, and give that folder to {load.name}."
    else:
        return
    exits = args.if_enabled("exit_on_missing_checkpoint")
    result = f"exits, because {exits.name} is set" if exits else "trains from random weights"
    yield error(f"{load} names {what}. Megatron finds no checkpoint, and {result}.", fix, load)


def _has_tracker(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in _TRACKERS)


def _is_hugging_face_model(folder: str) -> bool:
    weights = ("model.safetensors", "model.safetensors.index.json")
    return any(os.path.isfile(os.path.join(folder, name)) for name in weights)
