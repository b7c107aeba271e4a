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
def test_a_misspelling_names_the_nearest_valid_name(tmp_path, env, text, meant):
    (tmp_path / "trainguard.toml").write_text(text)
    config = UserConfig(env)
    [problem] = [*config.problems, *config.misspelt_names()]
    assert f"did you mean {meant!r}?" in problem
    assert config.mode == "report"


@pytest.mark.parametrize("env", [{}, {"TRAINGUARD": "repair"}])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pyproject.toml", b"[tool.trainguard]\nmode = off\n"),
        ("pyproject.toml", b'[tool.trainguard]\nmode = "off"\n[tool.x]\na=1\na=2\n'),
        ("pyproject.toml", b'# J\xf6rg\n[tool.trainguard]\nmode = "off"\n'),
        ("pyproject.toml", '[tool.trainguard]\nmode = "off"\n'.encode("utf-16")),
        ("pyproject.toml", b'[trainguard]\nmode = "off"\n'),
        ("pyproject.toml", b'[tool.traingaurd]\nmode = "off"\n'),
        ("pyproject.toml", b'[tools.trainguard]\nmode = "off"\n'),
        ("pyproject.toml", b'[tool]\ntrainguard = "off"\n'),
        ("trainguard.toml", b'[trainguard]\nmode = "off"\n'),
        ("pyproject.toml", b'[Tool.trainguard]\nmode = "off"\n'),
        ("pyproject.toml", b'[project.trainguard]\ndisable = ["megatron"]\n'),
        ("pyproject.toml", b'[tool.trainguards]\nmode = "off"\n'),
        ("pyproject.toml", b'[tool.trainguard]\nfanout = 4\n[tool.trainguar]\nmode = "off"\n'),
        ("trainguard.toml", b'mode = "off"\n[tool.trainguard]\nfanout = 4\n'),
        ("trainguard.toml", b'[assume]\ntorch = "2.8"\nmode = "off"\n'),
        ("trainguard.toml", b"enabled = false\n"),
        ("trainguard.toml", b"disable = true\n"),
        ("trainguard.toml", b'mdoe = "off"\nrules.fsdp-hybrid-shard = "repair"\n'),
        pytest.param("trainguard.toml", b"#" * 2**21, id="too large"),
    ],
)
def test_a_file_that_is_not_understood_forbids_repairs(tmp_path, name, content, env):
    (tmp_path / name).write_bytes(content)
    config = UserConfig(env)
    [problem] = config.problems
    assert name in problem
    assert config.mode_of("fsdp-hybrid-shard") == "report"


@pytest.mark.parametrize(
    "name",
    [
        *("TRAINGUARD_OFF", "TRAINGUARD_ENABLE", "DISABLE_TRAINGUARD", "NO_TRAINGUARD"),
        *("TRAIN_GUARD", "TRAINGAURD", "trainguard", "TRAINGUARD_DISABLE"),
        *("TRAINGUARDS", "TRAINGUARD_REPAIR", "TRAINGUARD_REPORT", "TRAINGUARD_STRICT"),
    ],
)
def test_a_guessed_way_to_switch_off_forbids_repairs(name):
    config = UserConfig({name: "1"})
    [problem] = [*config.problems, *config.misspelt_names()]
    assert problem.startswith(name)
    assert config.mode == "report"


def test_other_variables_and_mistakes_leave_the_mode_alone(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies = ["trainguard"]\n')
    config = UserConfig({"TRAINGUARD_SITE": "a", "TRAINGUARD_PORT": "1", "TRAINGUARD_LOGS": "b"})
    assert (config.mode, len(config.problems)) == ("repair", 1)


def test_a_site_plugins_variables_and_tables_are_not_mistakes(tmp_path):
    tables = ["project.entry-points.trainguard", "tool.uv.sources.trainguard", "tool.trainguard-x"]
    (tmp_path / "pyproject.toml").write_text("".join(f'[{each}]\na = "b"\n' for each in tables))
    config = UserConfig({"TRAINGUARD_MODEL": "llama", "TRAINGUARD_NODE": "1"})
    assert (config.mode, config.problems) == ("repair", [])
    assert UserConfig({"TRAINGUARD_MDOE": "off"}).mode == "report"


def test_a_link_to_a_missing_file_forbids_repairs(tmp_path):
    (tmp_path / "trainguard.toml").symlink_to(tmp_path / "not-mounted.toml")
    config = UserConfig({})
    assert (config.mode, len(config.problems)) == ("report", 1)


def test_a_project_adds_only_its_hardware_and_versions_to_the_sites_file(tmp_path):
    site = tmp_path / "site.toml"
    site.write_text('gpu = "A100"\ngpus_per_node = 8\nassume = {torch = "2.8", trl = "1.0"}\n')
    project = 'mode = "off"\nlog = "x"\ngpu = "H100"\nassume = ["torch==2.9"]\n'
    (tmp_path / "trainguard.toml").write_text(project)
    config = UserConfig({"TRAINGUARD_CONFIG": str(site)})
    assert (config.mode, config.log, config.problems) == ("repair", None, [])
    assert (config.gpu, config.gpus_per_node) == ("H100", 8)
    assert config.assume == {"torch": "2.9", "trl": "1.0"}
    assert config.source_of["gpu"].endswith("trainguard.toml: gpu")


@pytest.mark.parametrize("line", ["gpu = 8", "gpus_per_node = true", "assume.torch = 2.10"])
def test_a_value_of_the_wrong_type_is_named(tmp_path, line):
    (tmp_path / "trainguard.toml").write_text(line)
    config = UserConfig({})
    assert "expected" in config.problems[0]
    assert (config.gpu, config.gpus_per_node, config.assume) == (None, None, {})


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
