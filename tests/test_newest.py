import pytest

from tests.support.processes import ROOT, environment, python
from tools.newest import changed_settings, moved_patch_points


def test_a_renamed_parameter_and_a_missing_function_are_reported(tmp_path):
    sources = {
        "old": "def init_process_group(backend, store): ...",
        "new": "def init_process_group(backend, *, kv): ...",
        "emptied": "",
    }
    for name, text in sources.items():
        (tmp_path / name / "torch/distributed").mkdir(parents=True)
        (tmp_path / name / "torch/distributed/distributed_c10d.py").write_text(text)
    [gone] = moved_patch_points("torch", "3.0", tmp_path / "old", tmp_path / "emptied")
    [renamed] = moved_patch_points("torch", "3.0", tmp_path / "old", tmp_path / "new")
    assert renamed.endswith("init_process_group change: -store +kv")
    assert gone.endswith("init_process_group is gone")
    assert not list(moved_patch_points("torch", "3.0", tmp_path / "old", tmp_path / "old"))


def test_changed_settings():
    old = {"a": {"default": 1}, "b": {}, "same": {"type": "int"}}
    new = {"a": {"default": 2}, "c": {}, "same": {"type": "int"}}
    assert list(changed_settings(old, new)) == ["a: default 1 -> 2", "b is removed", "c is new"]


@pytest.mark.frameworks
def test_two_real_releases_are_compared():
    releases = "deepspeed==0.20.4", "deepspeed==0.19.3"
    done = python("-m", "tools.newest", *releases, cwd=ROOT, env=environment(RES_OPTIONS=None))
    assert done.returncode == 1, done.output
    assert "deepspeed 0.20.4: already checked" in done.stdout
    assert "\n  elasticity is new\n" in done.stdout
