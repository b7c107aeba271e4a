"""The real DeepSpeed, asked to compile an op on a node that lacks a tool."""

import json

import pytest

from tests.support.processes import environment, python

PROGRAM = """
import json, os, sys, torch, torch.utils.cpp_extension as extensions
from deepspeed.ops.op_builder import builder
from trainguard.live import send_findings_to

class Toy:
    sources = include_paths = lambda self: []
    absolute_name = lambda self: "toy"
    is_compatible = lambda self, verbose=False: True

class CpuOp(Toy, builder.OpBuilder):
    sources = lambda self: [os.path.abspath("toy.cpp")]

class GpuOp(Toy, builder.CUDAOpBuilder):
    pass

def attempt(op, **variables):
    said, before = [], dict(os.environ)
    send_findings_to(lambda finding, action: said.append(f"{finding.rule} {finding.message}"))
    os.environ.update(variables)
    try:
        op.jit_load(verbose=False)
    except Exception as failure:
        said.append(type(failure).__name__)
    os.environ.clear()
    os.environ.update(before)
    return said

results = {
    "compiler": attempt(CpuOp("a"), CXX="/absent/g++"),
    "ninja": attempt(CpuOp("b"), CXX="/bin/false", PATH="/absent"),
    "other": attempt(CpuOp("c"), CXX="/bin/false"),
}
torch.version.cuda, extensions.CUDA_HOME = "12.8", None
results["toolkit"] = attempt(GpuOp("d"))
extensions.CUDA_HOME = os.path.abspath("cuda")
results["mismatch"] = attempt(GpuOp("e"))
print(json.dumps(results))
"""


@pytest.mark.frameworks
def test_the_missing_tool_is_named_and_deepspeed_still_raises(tmp_path):
    (tmp_path / "toy.cpp").touch()
    nvcc = tmp_path / "cuda/bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'\n")
    nvcc.chmod(0o755)
    done = python("-c", PROGRAM, cwd=tmp_path, env=environment(TORCH_EXTENSIONS_DIR=tmp_path))
    assert done.returncode == 0, done.output
    results = json.loads(done.stdout.splitlines()[-1])

    assert "its op a, and cannot: the C++ compiler /absent/g++" in results["compiler"][0]
    assert results["ninja"][0].split()[0] == "deepspeed-op-cannot-compile"
    assert "ninja was not found" in results["ninja"][0]
    assert "no CUDA toolkit" in results["toolkit"][0]
    assert "built for CUDA 12.8" in results["mismatch"][0]
    assert results["mismatch"][1] == "CUDAMismatchException"
    assert {case: len(said) for case, said in results.items() if len(said) != 2} == {"other": 1}
