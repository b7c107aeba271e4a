import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainguard.engine.config import MODES, UserConfig


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")


def test_defaults():
    config = UserConfig({})
    assert (config.mode, config.fanout, config.problems) == ("repair", 8, [])


@pytest.mark.parametrize(
    ("name", "head"), [("trainguard.toml", ""), ("pyproject.toml", "tool.trainguard.")]
)
@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_file_in_a_parent_directory(tmp_path, name, head, saved):
    lines = ['mode = "Strict"', 'disable = ["megatron"]', 'rules.fsdp-hybrid-shard = "report"']
    text = "# größe\n" + "".join(f"{head}{line}\n" for line in lines)
    (tmp_path / name).write_bytes(saved(text).encode())
    config = UserConfig({})
    assert (config.mode, config.disabled, config.problems) == ("strict", {"megatron"}, [])
    assert config.mode_of("fsdp-hybrid-shard") == "report"
    assert name in config.mode_source


def test_variables_override_the_named_file_and_add_to_its_list(tmp_path):
    (tmp_path / "site.toml").write_text('mode = "strict"\ndisable = ["megatron"]\nfanout = 4\n')
    config = UserConfig(
        {
            "TRAINGUARD_CONFIG": str(tmp_path / "site.toml"),
            "TRAINGUARD": " REPORT",
            "TRAINGUARD_DISABLE": "ranks-differ, deepspeed,",
        }
    )
    assert (config.mode, config.mode_source, config.fanout) == ("report", "TRAINGUARD", 4)
    assert config.disabled == {"megatron", "ranks-differ", "deepspeed"}
    assert config.mode_of("ranks-differ") == "off"
    assert list(config.misspelt_names()) == []


@pytest.mark.parametrize(
    ("env", "text", "meant"),
    [
        ({"TRAINGUARD": "repiar"}, "", "repair"),
        ({"TRAINGUARD": "0"}, "", "off"),
        ({"TRAINGUARD_DISABLED": "megatron"}, "", "TRAINGUARD_DISABLE"),
        ({"TRAINGUARD_MODE": "off"}, "", "TRAINGUARD"),
        ({"TRAINGUARD_DISABLE": "deepsped"}, "", "deepspeed"),
        ({}, 'mdoe = "off"', "mode"),
        ({}, '[rules]\nranks-diffr = "off"', "ranks-differ"),
        ({}, '[rules]\nranks-differ = "stirct"', "strict"),
    ],
)
def test_a_misspelling_names_the_nearest_toggle(tmp_path, env, text, meant):
    (tmp_path / "trainguard.toml").write_text(text)
    config = UserConfig(env)
    [problem] = [*config.problems, *config.misspelt_names()]
    assert f"did you mean {meant!r}?" in problem


def test_a_file_that_does_not_parse_is_named_and_nothing_is_repaired(tmp_path):
    (tmp_path / "trainguard.toml").write_text("\nmode = off\n")
    config = UserConfig({})
    [problem] = config.problems
    assert "trainguard.toml" in problem
    assert "line 2" in problem
    assert config.mode == "report"


def test_a_named_file_must_exist():
    [problem] = UserConfig({"TRAINGUARD_CONFIG": "absent.toml"}).problems
    assert problem.startswith("absent.toml: No such file")


def test_someone_elses_broken_pyproject_is_passed_over(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[project")
    assert UserConfig({}).problems == []


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize(("folder_mode", "mode"), [(0o1777, "repair"), (0o775, "strict")])
def test_a_strangers_file_in_a_folder_open_to_all_is_passed_over(tmp_path, folder_mode, mode):
    (tmp_path / "trainguard.toml").write_text('mode = "strict"')
    os.chown(tmp_path / "trainguard.toml", 12345, -1)
    tmp_path.chmod(folder_mode)
    assert UserConfig({}).mode == mode


@given(st.dictionaries(st.sampled_from(["TRAINGUARD", "TRAINGUARD_FANOUT"]), st.text()))
def test_no_value_raises(env):
    config = UserConfig(env)
    assert config.mode in MODES
    assert config.fanout != 1
