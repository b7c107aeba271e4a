"""What a script says about its Python environment, its resources and the files that it reads."""

import sys

import pytest

import trainguard
from tests.support.scripts import launch, read


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for prefix in ("old", ".venv", "miniconda3/envs/llm"):
        (tmp_path / prefix / "bin").mkdir(parents=True)
        (tmp_path / prefix / "bin/python").touch()


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("torchrun t.py", "own"),
        (f"source {sys.prefix}/bin/activate; torchrun t.py", "own"),
        ("module load cuda/12.4; export PATH=/opt/cuda-0/bin:$PATH; torchrun t.py", "own"),
        ("export PATH=$PATH:$PWD/old/bin; torchrun t.py", "own"),
        ("(source old/bin/activate); torchrun t.py", "own"),
        ("source old/bin/activate; srun bash -c 'torchrun t.py'", "old"),
        ("export PATH=$PWD/old/bin:$PATH; torchrun t.py", "old"),
        ("old/bin/python t.py", "old"),
        ("uv run torchrun t.py", ".venv"),
        ("conda activate llm; torchrun t.py", "miniconda3/envs/llm"),
        ("source ~/miniconda3/bin/activate llm; torchrun t.py", "miniconda3/envs/llm"),
        ("conda run -n llm torchrun t.py", "miniconda3/envs/llm"),
        ("conda activate absent; torchrun t.py", "unknown"),
        ("source /absent/etc/profile.d/conda.sh; conda activate llm; torchrun t.py", "unknown"),
        ("source /absent/bin/activate; torchrun t.py", "unknown"),
        ("source /absent/setup.sh; torchrun t.py", "unknown"),
        ("export PATH=/absent/env/bin:$PATH; torchrun t.py", "unknown"),
        ("module load pytorch; torchrun t.py", "unknown"),
        ("pip install deepspeed==0.16.9; torchrun t.py", "unknown"),
        ("uv run --with deepspeed==0.16.9 torchrun t.py", "unknown"),
        ("srun --container-image x torchrun t.py", "unknown"),
        ("apptainer exec x.sif old/bin/python t.py", "unknown"),
        ("if curl x; then source old/bin/activate; fi; torchrun t.py", "unknown"),
    ],
)
def test_python_environment(script, expected, tmp_path):
    python = read(script, env={"HOME": str(tmp_path), "PATH": "/usr/bin"}).commands[-1].python
    seen = "unknown" if python.unknown else python.prefix or "own"
    assert seen.removeprefix(f"{tmp_path}/") == expected


def test_text_from_files_is_marked(tmp_path):
    (tmp_path / "token").write_text("abc\n")
    (tmp_path / "env.sh").write_text("X=def\n")
    command = launch("echo mine > own; . env.sh; torchrun t.py $(cat own) $(<token) $X")
    assert set(command.file_texts) == {"abc\n", "X=def\n"}


@pytest.mark.parametrize(
    ("directive", "gibibytes"),
    [("--mem=64G", 64), ("--mem 2048", 2), ("--mem-per-gpu=8G", 32), ("--mem-per-cpu=1G -c 6", 6)],
)
def test_host_memory_survives_srun(directive, gibibytes):
    script = f"#!/bin/bash\n#SBATCH -N2 --gres=gpu:4 {directive}\nsrun torchrun t.py"
    assert launch(script).placement.memory_per_node == gibibytes * 2**30


def test_folders_made_by_the_script(tmp_path):
    assert launch("mkdir -p out/a; torchrun t.py").files.folders == {f"{tmp_path}/out/a"}


@pytest.mark.parametrize(
    ("directive", "option", "family"),
    [
        ("--gres=gpu:h100:8", None, "H100"),
        ("--gpus=a100_40gb:8", None, "A100"),
        ("--gres=gpu:h100:8", "B200", "B200"),
        ("--gres=gpu:volta:8", None, None),
        ("--gres=gpu:8", None, None),
    ],
)
def test_gpu_model(directive, option, family, tmp_path):
    (tmp_path / "job.sh").write_text(f"#!/bin/bash\n#SBATCH -N1 {directive}\ntorchrun t.py")
    (found,) = trainguard.check("job.sh", gpu=option, env={}).launches
    assert getattr(found.gpu.raw, "family", None) == family
