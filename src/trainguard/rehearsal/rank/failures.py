"""Describes the exception that ended the program, and whether the rehearsal may be its cause."""

from __future__ import annotations

import dis
import errno
import inspect
import itertools
import linecache
import os
import re
import socket
import subprocess
import traceback
from types import FrameType

from trainguard.rehearsal.protocol import Failure
from trainguard.rehearsal.rank import memory
from trainguard.rehearsal.rank.frames import is_our_frame, is_user_frame, module_of, user_place
from trainguard.rehearsal.rank.state import Unsupported, rank
from trainguard.rehearsal.result import Place

_Frames = list[tuple[FrameType, int]]
_REFUSED = (errno.EROFS, errno.EACCES, errno.EPERM, errno.EXDEV, errno.ENOSPC, errno.ENOSYS)
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_DOUBTFUL_TEXTS = {
    "it needs a real GPU or its driver": (
        r"NVIDIA driver|libcuda|libnvidia|NVML|nvidia-smi|nvcc|CUDA_HOME|not compiled with CUDA"
        r"|not linked with|active drivers?|_cuda_|CUDA driver|accelerator device|ATen_cuda"
        r"|'CUDA' backend|dummy base class|No CUDA GPUs|CUDAGuardImpl|cudaGetDevice"
        r"|(?i:must be (a |on )?cuda|is_cuda\(\)|expected (a )?cuda)|FakeProcessGroup|backend fake"
    ),
    "it needs the network, which a rehearsal does not have": (
        r"(?i)offline|couldn't connect|network is unreachable|name resolution|connection refused"
        r"|max retries exceeded|couldn't reach|urlopen error"
    ),
    "the confinement refused something that the real job may be allowed": (
        r"Read-only file system|Permission denied|Operation not permitted|cross-device link"
    ),
    "it needs more real memory than the rehearsal has": (
        r"DefaultCPUAllocator|Cannot allocate memory|Unable to allocate|bad_alloc|unable to mmap"
    ),
    "it needs TorchScript or torch.compile, which are switched off": (
        r"(?i)torchscript|torch\.jit|ScriptModule|torch\._dynamo|inductor"
    ),
}
_MISSING_FILE = re.compile(
    r"No such file|does not exist|doesn't exist|not found in director|no file named"
    r"|not a local folder|Repo id must|Unable to find|Can't load|Couldn't find|cannot be opened"
)
_TYPICAL_OF_SHORT_RUNS = re.compile(
    r"NoneType|(?i:empty|at least one|not enough|\bnan\b|sample|invalid gradient)"
)
_OUR_FUNCTION = re.compile(r"((_cuda_functions|install|Stream|Event)\.\S*|_cuda|_type)\(\)")
_GPU_INTERFACE = re.compile(r"torch\.(cuda|accelerator|_C|Stream|Event)\b|get_accelerator\(|nccl")
# The lines of ours that call torch. An exception that arises on them comes from torch itself.
_CALLS_THROUGH = re.compile(
    r"\b(func|original|function|operator|iter|next|_Device|_Base\.\w+|run_backward)\(|% period"
)


def describe(error: BaseException) -> Failure:
    frames = list(traceback.walk_tb(error.__traceback__))
    chain = _chain(error)
    place = _user_place(error, chain)
    text = str(error).strip()
    classes = tuple(kind.__name__ for kind in type(error).__mro__)
    if isinstance(error, AssertionError) and not text and frames:
        text = _failed_assertion(*frames[-1])
    if isinstance(error, SystemExit):
        status = f"status {error.code}" if isinstance(error.code, int) else repr(error.code)
        text = f"The program exits with {status}."
    if needed := getattr(error, "_trainguard_bytes", 0):
        rank.report.gpu_peak = needed
    needs_gpu = next(
        (
            vars(each)["_trainguard_needs_gpu"]
            for each in chain
            if "_trainguard_needs_gpu" in vars(each)
        ),
        None,
    )
    if needs_gpu is not None:
        return Failure(classes, text, place, independent=True, needs_gpu=needs_gpu)
    doubt = next(filter(None, map(_doubt, chain)), None)
    depends = _depends_on_values(error, frames)
    return Failure(classes, text, place, doubt, False, depends, needs_gpu=bool(memory.gpus))


def _failed_assertion(frame: FrameType, line: int) -> str:
    """Describe an `assert` that has no message by its text and the whole numbers that it names."""
    statement = linecache.getline(frame.f_code.co_filename, line).strip()
    variables = {**frame.f_globals, **frame.f_locals}
    numbers = []
    for name in dict.fromkeys(re.findall(r"(?<![\w.])[a-zA-Z_][\w.]*", statement)):
        first, *attributes = name.split(".")
        value = variables.get(first)
        for attribute in attributes:
            value = inspect.getattr_static(value, attribute, None)
        if type(value) is int:
            numbers.append(f"{name} is {value}")
    return f"{statement} ({', '.join(numbers)})" if numbers else statement


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return chain


def _user_place(error: BaseException, chain: list[BaseException]) -> Place:
    if isinstance(error, SyntaxError) and error.filename:
        return Place(error.filename, error.lineno)
    for each in chain:
        for frame, line in reversed(list(traceback.walk_tb(each.__traceback__))):
            if is_user_frame(frame):
                return Place(frame.f_code.co_filename, line)
    return user_place()


def _doubt(error: BaseException) -> str | None:
    frames = list(traceback.walk_tb(error.__traceback__))
    text = str(error)
    if isinstance(error, Unsupported):
        return "the rehearsal cannot follow it"
    if isinstance(error, (MemoryError, RecursionError)):
        return "it needs more memory or stack than the rehearsal has"
    for reason, pattern in _DOUBTFUL_TEXTS.items():
        if re.search(pattern, text):
            return reason
    if isinstance(error, (ConnectionError, socket.gaierror, socket.herror, TimeoutError)):
        return "it needs the network, which a rehearsal does not have"
    if isinstance(error, OSError) and error.errno in _REFUSED:
        return "the confinement refused something that the real job may be allowed"
    if isinstance(error, subprocess.SubprocessError) or type(error).__name__.startswith("Process"):
        return "another process failed, which the rehearsal does not follow"
    if isinstance(error, ModuleNotFoundError) or type(error).__name__ == "PackageNotFoundError":
        return "this interpreter lacks a package, which the job's environment may have"
    if isinstance(error, ImportError) and frames and not is_user_frame(frames[-1][0]):
        return "a library cannot be loaded here, and it may load in the job's environment"
    says_missing = isinstance(error, (OSError, RuntimeError, ValueError)) and _MISSING_FILE.search(
        text
    )
    if (isinstance(error, FileNotFoundError) or says_missing) and _may_exist_in_job(error):
        return "a file or folder is missing here, and it may exist when the job runs"
    return _doubt_about_frames(error, frames) if frames else None


def _may_exist_in_job(error: BaseException) -> bool:
    if not rank.all_live:
        return True  # A rank that is not running may write it.
    path = getattr(error, "filename", None)
    if not isinstance(path, str):
        return not rank.steps  # It may be a model or a dataset that the job downloads.
    # A file system that only the compute nodes have would lack the whole folder.
    inside = os.path.abspath(path).startswith(os.path.join(rank.job.directory, ""))
    return not inside and not os.path.isdir(os.path.dirname(path))


def _doubt_about_frames(error: BaseException, frames: _Frames) -> str | None:
    frame, line = frames[-1]
    module = module_of(frame)
    if isinstance(error, KeyError) and module == "os" and error.args[0] not in _LAUNCHER_VARIABLES:
        return "an environment variable is not set here, and it may be set when the job runs"
    if isinstance(error, AttributeError):
        owner = getattr(error, "obj", None)
        home = (owner if isinstance(owner, type) else type(owner)).__module__
        is_ours = home.startswith("trainguard") or hasattr(owner, "_trainguard_stand_in")
        is_torch_internal = home.startswith("torch._C") or "'torch._C" in str(error)
        if is_ours or (is_torch_internal and rank.plan.has_gpus):
            return "a stand-in for the GPU lacks something that the program uses"
    statement = linecache.getline(frame.f_code.co_filename, line)
    is_statistic = re.search(r"_bytes|^'num_|\.all\.", str(error)) and "stat" in statement
    if isinstance(error, KeyError) and is_statistic and memory.gpus:
        return "a stand-in for the GPU lacks something that the program uses"
    from_torch = _CALLS_THROUGH.search(statement) or isinstance(error, SyntaxError)
    if is_our_frame(frame) and not from_torch:
        return "the rehearsal's own code failed"
    uses_driver = module.startswith(("torch.cuda", "torch.accelerator", "triton"))
    if uses_driver and not _is_deliberate(frame, error):
        return "it needs a real GPU or its driver"
    outside_user_code = itertools.takewhile(lambda each: not is_user_frame(each[0]), frames[::-1])
    if any(each.f_code.co_name == "<module>" for each, _ in outside_user_code):
        return "a library cannot be loaded here, and it may load in the job's environment"
    in_shape_inference = re.match(r"torch\._(meta_registrations|refs|decomp|prims)", module)
    if in_shape_inference and not (isinstance(error, RuntimeError) or _is_deliberate(frame, error)):
        return "torch could not find the shapes of an operator without running it"
    if re.match(r"torch\.(jit|onnx|export|_export|fx|_subclasses|_dynamo|_inductor)\b", module):
        return "it traces the model, which the stand-ins may prevent"
    if isinstance(error, TypeError) and _OUR_FUNCTION.match(str(error)):
        return "a stand-in for the GPU lacks something that the program uses"
    by_accident = isinstance(error, (TypeError, AttributeError, KeyError))
    if by_accident and not _is_deliberate(frame, error) and _GPU_INTERFACE.search(statement):
        return "a stand-in for the GPU lacks something that the program uses"
    if not rank.all_live and any(_needs_every_rank(each) for each, _ in frames):
        return "it needs the data of ranks that are not running"
    return None


def _needs_every_rank(frame: FrameType) -> bool:
    return bool(re.match(r"torch\.distributed\.(checkpoint|_shard|fsdp\._optim)", module_of(frame)))


def _is_deliberate(frame: FrameType, error: BaseException) -> bool:
    """Whether a `raise` or `assert` statement raised the exception."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is not None and dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _depends_on_values(error: BaseException, frames: _Frames) -> bool:
    if isinstance(error, (ArithmeticError, IndexError, StopIteration, UnboundLocalError, OSError)):
        return True
    if isinstance(error, SystemExit) or _TYPICAL_OF_SHORT_RUNS.search(str(error)):
        return True
    frame, line = frames[-1]
    if isinstance(error, NameError):  # It may be assigned in a part of a loop that never ran.
        source = "".join(linecache.getlines(frame.f_code.co_filename))
        return bool(re.search(rf"\b{error.name}\b[\w, ]*=[^=]", source))
    if isinstance(error, KeyError):
        return any(character.isdigit() for character in str(error))
    if isinstance(error, AssertionError):
        return is_user_frame(frame) or "testing" in module_of(frame)
    return is_user_frame(frame) and _is_deliberate(frame, error) and _is_conditional(frame, line)


def _is_conditional(frame: FrameType, line: int) -> bool:
    """Whether the statement at this line stands under a condition on something besides the rank."""
    lines = linecache.getlines(frame.f_code.co_filename)[:line]
    indent = len(lines[-1]) - len(lines[-1].lstrip()) + 1 if lines else 0
    for text in reversed(lines):
        statement, depth = text.strip(), len(text) - len(text.lstrip())
        if statement and depth < indent:
            indent = depth
            if statement.startswith("def "):
                break
            is_about_rank = re.fullmatch(r"if [\w.()]*rank[\w()]* *[=!]= *\d+:", statement)
            if re.match(r"(if|elif|else|except)\b|\):", statement) and not is_about_rank:
                return True
    return False
