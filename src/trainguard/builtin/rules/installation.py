"""Faults of the job's Python environment. They are read from its files, and nothing is imported."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from trainguard.engine.rule import EVERY_PHASE, diagnostic, rule
from trainguard.model.files import Files
from trainguard.model.findings import Finding, error, note, warning
from trainguard.model.launch import Launch
from trainguard.model.versions import Versions, matches, release
from trainguard.util import package_metadata
from trainguard.util.package_metadata import Distribution

EXTENSION_LOCK_STALE = diagnostic(
    "extension-lock-stale",
    "error",
    """torch waits for a lock in its extension cache that an earlier build left behind.

    The job hangs with no message until the file is removed. trainguard never removes it. This is
    reported in a running job, and only with proof: the lock is on a local disk and no process has
    it open. On a shared file system another host may hold it, so there nothing in its folder must
    have changed for a day.
    """,
)


class _TorchBuild(NamedTuple):
    version: Version
    # "cuda", "rocm" or "cpu".
    platform: str
    cuda: tuple[int, int] = (0, 0)
    # Whether it is one of PyTorch's own wheels. Other builds may include PTX for newer GPUs.
    official: bool = True


@rule(
    "torch-lacks-gpu-kernels",
    "error",
    phases=[EVERY_PHASE],
    evidence="the architectures that PyTorch lists for each of its wheels",
)
def torch_lacks_gpu_kernels(launch: Launch) -> Iterator[Finding]:
    """The job's build of torch has no kernels for its GPU.

    Blackwell GPUs need a build for CUDA 12.8 or later. GPUs older than Turing, such as the V100,
    are left out of the builds for CUDA 13, and from torch 2.11 also of those for CUDA 12.8 and
    12.9. The first operation on the GPU then fails with "no kernel image is available".

    The build is known from a version such as `2.5.1+cu121`, or from the files of the installed
    torch. A build that is not one of PyTorch's own wheels gets a warning, because it may include
    PTX that the driver can compile. A CPU build is reported only if the script names its
    environment, or if it is given with `--assume`.
    """
    build = _torch_build(launch.versions) if launch.gpu.known else None
    if build is None:
        return
    gpu, versions = launch.gpu.value, launch.versions
    torch, wanted = f"torch {versions.text('torch')}", "ROCm" if gpu.vendor == "amd" else "CUDA"
    if build.platform != wanted.lower():
        # trainguard's own environment may have a small build of torch that no job uses.
        is_the_jobs = versions.is_assumed("torch") or versions.installation.folders is not None
        if is_the_jobs and not launch.live:
            yield (warning if build.platform == "cpu" else error)(
                f"{torch} is not built for {wanted}, so the job cannot use the {gpu}.",
                f"Install a build of torch for {wanted}.",
            )
        return
    if gpu.capability is None or not (needed := _cuda_needed(build, gpu.capability)):
        return
    facts = (
        f"{torch} is built for CUDA {build.cuda[0]}.{build.cuda[1]} and has no kernels for the "
        f"{gpu} (sm_{gpu.capability[0]}{gpu.capability[1]})."
    )
    failure = 'the first operation on the GPU fails with "no kernel image is available".'
    fix = f"Install a build of torch for CUDA {needed}."
    if build.official:
        yield error(f"{facts} So {failure}", fix)
    elif not launch.live:  # in a running job, torch itself knows more and prints a warning
        yield warning(f"{facts} Unless it includes PTX, {failure}", fix)


def _cuda_needed(build: _TorchBuild, capability: tuple[int, int]) -> str | None:
    """Return the CUDA releases that have kernels for a GPU, if this build does not.

    See PYTORCH_RELEASES_CODE_CC in torch.cuda and https://github.com/pytorch/pytorch/issues/172352.
    """
    if capability >= (10, 0):
        return "12.8 or later" if build.cuda < (12, 8) else None
    was_dropped = build.official and build.cuda >= (12, 8) and build.version >= release("2.11")
    return "12.6" if capability < (7, 5) and (was_dropped or build.cuda >= (13, 0)) else None


def _torch_build(versions: Versions) -> _TorchBuild | None:
    try:
        version = Version(versions.text("torch") or "")
    except InvalidVersion:
        return None
    tag, source = version.local or "", ""
    installed = package_metadata.find("torch", versions.installation.folders)
    if installed and not tag.startswith(("cu", "cpu", "rocm")) and not versions.is_assumed("torch"):
        # The metadata of the wheels on PyPI has no such tag, but torch/version.py does.
        source = Files(os.path.dirname(installed.path)).text_at_hand("torch/version.py") or ""
        found = re.search(r"""__version__ = ['"][^+'"]*\+(\w[\w.]*)""", source)
        tag = found[1] if found else _tag_from_requirements(installed)
    if found := re.fullmatch(r"cu(\d\d)(\d)", tag):
        cuda = (int(found[1]), int(found[2]))
        return _TorchBuild(release(str(version)), "cuda", cuda, not version.is_prerelease)
    if tag.startswith(("cpu", "rocm")):
        return _TorchBuild(version, "cpu" if tag.startswith("cpu") else "rocm")
    if found := re.search(r"""(?m)^cuda\b[^=\n]*= ['"](\d\d)\.(\d)""", source):
        return _TorchBuild(version, "cuda", (int(found[1]), int(found[2])), official=False)
    return None


def _tag_from_requirements(torch: Distribution) -> str:
    pin = r"nvidia-cuda-runtime(?:-cu\d+)? ?\(?==(\d\d)\.(\d)"
    found = re.search(pin, "\n".join(torch.requirements))
    return f"cu{found[1]}{found[2]}" if found else ""


# These and the plugins' frameworks are compared. A training job probably imports no others.
_TRAINING_LIBRARIES = tuple(
    """bitsandbytes datasets flash-attn huggingface-hub liger-kernel peft tokenizers torchao
    torchvision transformer-engine unsloth vllm xformers""".split()  # noqa: SIM905
)
# A requirement with a marker is left out, since it may belong to an extra or to another platform.
_REQUIREMENT = r"([\w.-]+)(?:\[[^\]]*\])? ?\(?([<>=!~][^;()]*)\)?"


@rule("requirements-conflict", "note")
def requirements_conflict(launch: Launch) -> Iterator[Finding]:
    """A training package declares that it needs another version of a package than is installed.

    The job may fail at an import, or on a function that has changed. This is only a note, since
    many working containers have such conflicts. Only common training packages are compared, and
    none whose version is given with `--assume`.
    """
    versions = launch.versions
    if launch.live or launch.launcher is None:
        return
    folders = versions.installation.folders
    packages = filter(versions.text, sorted({*versions.packages, *_TRAINING_LIBRARIES}))
    found = ((each, package_metadata.find(each, folders)) for each in packages)
    for package, other, specifier in _conflicts(tuple(found)):
        if not (versions.is_assumed(package) or versions.is_assumed(other)):
            yield note(
                f"{package} {versions.text(package)} requires {other}{specifier}, but the job has "
                f"{other} {versions.text(other)}. It may fail when {package} uses {other}.",
                f"Install '{other}{specifier}', or a release of {package} that accepts this one.",
            )


@functools.lru_cache(maxsize=8)
def _conflicts(found: tuple[tuple[str, Distribution | None], ...]) -> list[tuple[str, str, str]]:
    installed = {name: each for name, each in found if each}
    conflicts = []
    for package, distribution in installed.items():
        for line in distribution.requirements:
            parts = None if ";" in line else re.fullmatch(_REQUIREMENT, line)
            other = package_metadata.canonical(parts[1]) if parts else ""
            if parts and other in installed and not _satisfies(installed[other], parts[2]):
                conflicts.append((package, other, parts[2].strip()))
    return conflicts


def _satisfies(distribution: Distribution, specifier: str) -> bool:
    try:
        version = Version(distribution.version or "")
        return matches(release(str(version)), specifier) or matches(version, specifier)
    except ValueError:  # either is not valid, so nothing is known
        return True
