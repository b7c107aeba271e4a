"""Tells Megatron-LM's own scripts from those that extend it, from forks and from other programs."""

from __future__ import annotations

import os
import re

from packaging.version import Version

from trainguard.api import Command, Launch, NotKnown, Setting, Unknown, derive
from trainguard_megatron.args import Program
from trainguard_megatron.readers.schema import legacy_flags

_STOCK = re.compile(r"pretrain_(gpt|bert|t5|mamba|hybrid)(\.py)?")
# Other trainers borrow the common names, and hardly ever these.
_TELLING = {"--max-position-embeddings", "--tensor-model-parallel-size", "--tokenizer-type"}
_COMMON = {
    "--num-layers",
    "--hidden-size",
    "--num-attention-heads",
    "--seq-length",
    "--micro-batch-size",
    "--global-batch-size",
    "--pipeline-model-parallel-size",
    "--expert-model-parallel-size",
    "--train-iters",
    "--train-samples",
}
_FORK_PATH = re.compile(r"deepspeed|patch|mindspeed|swift|bigscience|flagscale", re.IGNORECASE)
_FORK_FLAG = re.compile(r"deepspeed|zero-stage|^--ds-|patch-|pp-partition")
# `from megatron import` is the layout before 0.6, which most forks keep.
_FORK_IMPORT = re.compile(
    r"^(from megatron import|(from|import) (deepspeed|megatron_patch|mindspeed|flagscale))",
    re.MULTILINE,
)
_ADDS_FLAGS = re.compile(r"add_argument\(|extra_args_provider=(?!add_modelopt_args)")
# A training script adds a few flags, which seldom touch the model's layout. A fork has many.
_MOST_OWN_FLAGS, _MOST_LAYOUT_FLAGS = 6, 2
_LAYOUT_FLAG = re.compile(r"parallel|pipeline|layer|stage|expert|moe|batch|seq|head|fused|comm")
_MOST_FOLDERS = 20


def is_megatron(command: Command) -> bool:
    names = {word.text.partition("=")[0] for word in command.words[1:]}
    count = len(names & _TELLING) + len(names & _COMMON)
    return (
        count >= 1
        if has_stock_name(command.words[0].text)
        else count >= 4 and bool(names & _TELLING)
    )


def identify(launch: Launch, command: Command, own_flags: set[str]) -> Program:
    """`own_flags` are those that no tested release has and that are not slips of the pen."""
    path = command.words[0].text
    release = derive("megatron-core", lambda: _release(launch, command))
    installed, named = launch.versions.text("megatron-core"), has_stock_name(path)
    source = _text(command, path)
    if release.known and "megatron.training" in source:
        own_flags = own_flags - legacy_flags()  # an old launch line for a new Megatron
    own_world = _own_world(launch, named, own_flags)
    most = _MOST_LAYOUT_FLAGS if any(map(_LAYOUT_FLAG.search, own_flags)) else _MOST_OWN_FLAGS
    if (
        len(own_flags) > (most if release.known else 0)
        or own_flags & legacy_flags()
        or any(map(_FORK_FLAG.search, own_flags))
        or _FORK_PATH.search(path)
        or _FORK_IMPORT.search(source)
    ):
        return Program(Setting(release.name, Unknown("it runs a fork")), "fork", True, own_world)
    if installed and not release.known:
        return Program(release, "fork", True, own_world)
    # With no release to go by, a script of the stock name may still be from any copy. A release
    # candidate is cut from the main branch, and its flags are those of no release.
    exact = installed and not Version(installed).is_prerelease
    stock = named and exact and not own_flags and not _ADDS_FLAGS.search(source)
    return Program(release, "stock" if stock else "extended", True, own_world, pretrains=named)


def has_stock_name(path: str) -> bool:
    return bool(_STOCK.fullmatch(os.path.basename(path)))


def _text(command: Command, path: str) -> str:
    """Empty if the file is not here."""
    return command.files.text_at_hand(path) or ""


def _release(launch: Launch, command: Command) -> Version:
    """A `megatron` folder that the script can import comes before the installed package."""
    release = launch.versions.of("megatron-core")
    listed = launch.env.setting("PYTHONPATH").raw
    folders = listed.split(":")[:_MOST_FOLDERS] if isinstance(listed, str) else []
    for folder in dict.fromkeys([os.path.dirname(command.words[0].text), *folders, ""]):
        info = _text(command, os.path.join(folder, "megatron/core/package_info.py"))
        beside = ".".join(re.findall(r"^(?:MAJOR|MINOR) = (\d+)", info, re.MULTILINE))
        if beside == f"{release.major}.{release.minor}":
            break
        if beside:
            reason = f"the script runs Megatron-Core {beside} from its own folder, not {release}"
            raise NotKnown(Unknown(reason, f"--assume megatron-core=={beside}"))
        if _text(command, os.path.join(folder, "megatron/arguments.py")):
            raise NotKnown(Unknown("the script runs an old Megatron-LM from its own folder"))
    return release


def _own_world(launch: Launch, named: bool, own_flags: set[str]) -> Unknown | None:
    for name in sorted(own_flags):
        if re.search("parallel|hetero", name) and name != "--no-pipeline-parallel":
            return Unknown(f"{name} may divide the ranks in its own way")
    if launch.launcher == "python" and not named:
        return Unknown("the program may start ranks of its own")
    return None
