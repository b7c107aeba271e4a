"""The probe and the catalogue, against the real device."""

import subprocess

import pytest

from trainguard.hardware import find_gpu, probe_gpu, supports

pytestmark = pytest.mark.gpu


def test_the_probe_agrees_with_torch(torch):
    gpu = probe_gpu()
    assert gpu.name == torch.cuda.get_device_name()
    assert gpu.memory_bytes == torch.cuda.get_device_properties(0).total_memory
    if torch.version.hip:
        assert (gpu.vendor, gpu.capability) == ("amd", None)
    else:
        assert gpu.capability == torch.cuda.get_device_capability()
        assert supports(gpu, "bf16") == torch.cuda.is_bf16_supported(including_emulation=False)


def test_the_catalogue_agrees_with_the_device(torch):
    gpu = probe_gpu()
    if gpu.family is None or find_gpu(gpu.name).memory_bytes is None:
        pytest.skip(f"the catalogue has no memory for the {gpu}")
    listed = find_gpu(gpu.name)
    assert listed.capability == gpu.capability
    assert listed.capacity_bytes == pytest.approx(gpu.memory_bytes, rel=0.03)
    if gpu.vendor == "nvidia":
        query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        reported = int(subprocess.check_output(query).split()[0]) * 2**20
        assert listed.memory_bytes == pytest.approx(reported, rel=0.01)
