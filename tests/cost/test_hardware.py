import sys
from types import SimpleNamespace

import pytest

from tests.cost.cases import run_json
from trainguard.cli.main import main
from trainguard.hardware import find_gpu, gpu_from_properties, probe_gpu, supports
from trainguard.hardware.catalogue import entries
from trainguard.model.files import InputError
from trainguard.model.settings import NotKnown


def probed(name, major, minor, **more):
    return gpu_from_properties(SimpleNamespace(name=name, major=major, minor=minor, **more))


def test_every_entry_is_found_by_its_own_name_and_has_a_source():
    for entry in entries():
        assert find_gpu(entry.gpu.name) == find_gpu(entry.gpu.name.lower()) == entry.gpu
        assert entry.source


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("h100", "NVIDIA H100 80GB HBM3"),
        (" H100-SXM5-80GB ", "NVIDIA H100 80GB HBM3"),
        ("h100_pcie", "NVIDIA H100 PCIe"),
        ("a100", "NVIDIA A100-SXM4-80GB"),
        ("A100 40 GB", "NVIDIA A100-SXM4-40GB"),
        ("A100-SXM4-40GB", "NVIDIA A100-SXM4-40GB"),
        ("a10", "NVIDIA A10"),
        ("h20", "NVIDIA H20"),
        ("b200", "NVIDIA B200"),
        ("GB200 NVL72", "NVIDIA GB200"),
        ("rtx4090", "NVIDIA GeForce RTX 4090"),
        ("l40", "NVIDIA L40"),
        ("l40s", "NVIDIA L40S"),
        ("a6000", "NVIDIA RTX A6000"),
        ("rtx6000 ada", "NVIDIA RTX 6000 Ada Generation"),
        ("mi300x", "AMD Instinct MI300X"),
    ],
)
def test_names_as_people_type_them(typed, meant):
    assert find_gpu(typed).name == meant


@pytest.mark.parametrize("name", ["h1000", "RTX A1000", "Quadro RTX 6000", "L400", "", "NVIDIA"])
def test_an_unlisted_name_is_refused_with_the_nearest(name):
    with pytest.raises(InputError, match="did you mean"):
        find_gpu(name)


def test_a_variant_keeps_its_family_but_not_a_guessed_memory():
    assert probed("NVIDIA B300 SXM6 AC", 10, 3).family == "B300"
    laptop = probed("NVIDIA GeForce RTX 4090 Laptop GPU", 8, 9)
    assert (laptop.family, laptop.memory_bytes) == ("RTX 4090", None)
    assert probed("NVIDIA B300 PCIe", 10, 3).link is None


def test_a_mig_slice_has_its_own_memory_and_no_link():
    gpu = probed("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 8, 0, total_memory=4864 << 20)
    assert (gpu.family, gpu.mig, gpu.link) == ("A100", "1g.5gb", None)
    assert gpu.memory_bytes == 4864 << 20
    assert find_gpu("NVIDIA H100 80GB HBM3 MIG 3g.40gb").memory_bytes is None


def test_an_unlisted_gpu_is_judged_on_the_probe():
    gpu = probed("NVIDIA Graphics Device", 10, 0, gcnArchName="NVIDIA Graphics Device")
    assert (gpu.vendor, gpu.family, gpu.link, gpu.memory_bytes) == ("nvidia", None, None, None)
    assert supports(gpu, "mxfp8")
    with pytest.raises(NotKnown):
        supports(probed("NVIDIA Z900", 14, 0), "mxfp8")


def test_rocm_is_never_hopper():
    assert probed("AMD Instinct MI300X", 9, 4).capability is None
    assert not supports(probed("AMD Instinct MI250X/MI250", 9, 0), "fp8")
    assert supports(probed("", 9, 5, gcnArchName="gfx950:sramecc+:xnack-"), "fp8")
    with pytest.raises(NotKnown):
        supports(probed("AMD Radeon Graphics", 11, 0), "bf16")


@pytest.mark.parametrize(
    ("feature", "last_without", "first_with"),
    [
        ("bf16", "t4", "a100"),
        ("tf32", "v100", "a100"),
        ("fp8", "a40", "l40s"),
        ("fp8-blockwise", "l40s", "h100"),
        ("mxfp8", "rtx 5090", "b300"),
        ("fp4", "h200", "b200"),
    ],
)
def test_formats(feature, last_without, first_with):
    assert supports(find_gpu(first_with), feature)
    assert not supports(find_gpu(last_without), feature)


def test_the_probe_waits_for_the_job_to_start_cuda(monkeypatch):
    cuda = SimpleNamespace(is_initialized=lambda: False)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    assert probe_gpu() is None
    cuda.is_initialized, cuda.current_device = lambda: True, lambda: 3
    cuda.get_device_properties = {3: SimpleNamespace(name="NVIDIA H20", major=9, minor=0)}.get
    assert probe_gpu().family == "H20"


def test_the_command_shows_memory_as_reported(capsys):
    assert run_json("gpu", "h200")["memory_bytes"] == 143771 * 2**20
    assert main(["gpu", "NVIDIA", "H200"]) == main(["gpu"]) == 0
    assert "143771 MiB (140.4 GiB)" in capsys.readouterr().out
    assert main(["gpu", "h2000"]) == 2
    assert "did you mean 'H200'" in capsys.readouterr().err
