"""The built package, away from this checkout."""

import json
import shutil
import subprocess
import sys
import venv

import pytest

from tests.support.processes import ROOT, environment, python, run


def pip(*arguments):
    done = python("-m", "pip", "--quiet", *arguments, env=environment(RES_OPTIONS=None))
    assert done.returncode == 0, done.output


BUILT_IN = [path.name for path in (ROOT / "plugins").iterdir()]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a clone holds."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("src", "plugins"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


def test_from_a_git_url_with_no_framework_and_away_again(repository, tmp_path):
    home = tmp_path / "venv"
    venv.create(home)
    before = {path for path in home.rglob("*") if path.is_file()}
    pip("wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, f"git+file://{repository}")
    [wheel] = tmp_path.glob("*.whl")
    pip("--python", home / "bin/python", "install", wheel)

    env = environment(PYTHONPATH=None, TRAINGUARD="report")
    done = run(home / "bin/trainguard", "status", "--format=json", env=env, cwd=tmp_path)
    status = json.loads(done.stdout)
    assert status["plugins"] == dict.fromkeys(BUILT_IN, "loaded")
    assert set(status["frameworks"].values()) == {"not installed"}
    assert (status["mode"], status["mode_source"]) == ("report", "TRAINGUARD")
    assert status["import_hook"]
    assert "attached" not in status["guards"].values()

    case = ROOT / "tests/cases/deepspeed/batch-triple-mismatch"
    arguments = json.loads((case / "case.json").read_text())["args"]
    assert run(home / "bin/trainguard", "check", *arguments, env=env, cwd=case).returncode == 1

    pip("--python", home / "bin/python", "uninstall", "--yes", "trainguard")
    left = {path for path in home.rglob("*") if path.is_file()} - before
    assert [path for path in left if "trainguard" in str(path.relative_to(home))] == []


@pytest.mark.frameworks
def test_the_site_plugin_adds_a_rule_and_a_guard(tmp_path):
    plugin = ROOT / "examples/site_plugin"
    pip("install", "--no-build-isolation", "--no-deps", "--target", tmp_path, plugin)
    env = environment(PYTHONPATH=tmp_path)
    assert "checkpoint takes" in run("trainguard", "explain", "site-short-timeout", env=env).stdout
    program = (
        "import datetime, torch, torch.distributed as dist\n"
        "timeout = datetime.timedelta(seconds=5)\n"
        "dist.init_process_group('gloo', None, timeout, 1, 0, dist.HashStore())\n"
        "print(dist.group.WORLD._get_backend(torch.device('cpu')).options._timeout)"
    )
    done = run(sys.executable, "-c", program, env=env)
    assert done.stdout == "0:10:00\n"
    [line] = done.said
    assert "[site-short-timeout]: repaired 0:00:05 -> 0:10:00" in line


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "stacks", [("megatron-current",), ("accelerate-old", "deepspeed-old", "megatron-old")]
)
def test_status_shows_that_every_patch_point_exists(stacks):
    done = run("trainguard", "status", "--format=json", env=environment(*stacks))
    guards = json.loads(done.stdout)["guards"]
    assert guards["fsdp-hybrid-shard"] == guards["deepspeed-initialize"] == "attached"
    assert (guards["deepspeed-elasticity"] == "attached") == ("deepspeed-old" in stacks)
    assert not [name for name, state in guards.items() if "cannot be patched" in state]
