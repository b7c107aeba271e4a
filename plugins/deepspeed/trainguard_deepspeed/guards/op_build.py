"""Explains why DeepSpeed could not compile one of its ops.

The guard reports only after the build has failed, so it never warns a job whose ops are prebuilt or
are never needed. DeepSpeed's own exception is raised unchanged.
"""

from __future__ import annotations

import os
import shlex
import shutil
import sys

from trainguard.api import error
from trainguard.live import Call, enforce, live_launch
from trainguard_deepspeed.rules.op_build import OP_CANNOT_COMPILE


def failed_to_build(call: Call) -> None:
    if fault := _cause_and_fix(call.exception):
        cause, fix = fault
        launch = live_launch()
        message = f"DeepSpeed must compile its op {call.get('self').name}, and cannot: {cause}."
        launch.report(OP_CANNOT_COMPILE, error(message, fix))
        # Other nodes may have the tool that this one lacks, so each node reports for itself.
        is_first = os.environ.get("LOCAL_RANK", "0") == "0"
        enforce(launch, only=[OP_CANNOT_COMPILE.id], sole_witness=is_first)


def _cause_and_fix(failure: BaseException | None) -> tuple[str, str] | None:
    cuda = getattr(sys.modules["torch"].version, "cuda", None)
    home = getattr(sys.modules.get("torch.utils.cpp_extension"), "CUDA_HOME", None)
    use_toolkit = f"Set CUDA_HOME to a CUDA {cuda} toolkit, or load its module on the GPU nodes."
    if type(failure).__name__ == "CUDAMismatchException":
        cause = f"torch is built for CUDA {cuda}, but the toolkit in {home} has another version"
        return cause, use_toolkit
    if type(failure).__name__ == "MissingCUDAException":
        return "no CUDA toolkit with nvcc was found", use_toolkit
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler.strip().partition(" ")[0]):
        cause = f"the C++ compiler {shlex.quote(compiler)} was not found"
        return cause, "Install g++ on the GPU nodes, or set CXX to a compiler that they have."
    if not shutil.which("ninja"):
        fix = (
            "Install ninja, and activate the Python environment so that its bin folder is on PATH."
        )
        return "ninja was not found on PATH", fix
    return None
