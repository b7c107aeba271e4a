"""These tests need a GPU, and no packages but torch, transformers, accelerate and pytest."""

import shutil

import pytest


@pytest.fixture(scope="session")
def torch():
    if not (shutil.which("nvidia-smi") or shutil.which("rocm-smi")):
        pytest.skip("needs a GPU")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, and a build of torch for it")
    torch.cuda.init()
    return torch


@pytest.fixture(scope="session")
def gpus(torch):
    return torch.cuda.device_count()
