"""The builds of torch that the full-size tests run on.

To use the CUDA build, set TRAINGUARD_TEST_CUDA_PYTHON to the interpreter of a virtual environment
that has it. The other packages are taken from the environment that runs the tests.
"""

import os
import sysconfig
from pathlib import Path

import pytest


@pytest.fixture(params=["cpu", "cuda"])
def build(request):
    """Return the options of a rehearsal that uses this build of torch."""
    if request.param == "cpu":
        return {"timeout": 1500}
    if not (python := os.environ.get("TRAINGUARD_TEST_CUDA_PYTHON")):
        pytest.skip("TRAINGUARD_TEST_CUDA_PYTHON is not set")
    (packages,) = Path(python).parents[1].glob("lib/python*/site-packages")
    (packages / "tests.pth").write_text(sysconfig.get_path("purelib"))
    return {"timeout": 1500, "python": python}
