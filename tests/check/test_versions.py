"""Each launch is judged by the versions of its own Python environment."""

import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tests.check.environments import environment_files
from tests.support.checking import alarms, check_script
from trainguard.hookspecs import Framework
from trainguard.model.settings import NotKnown
from trainguard.model.versions import Versions, matches

# transformers 5 removed this flag.
LAUNCH = "torchrun t.py --output_dir o --bf16 true --warmup_ratio 0.1"
FILES = {
    "t.py": "from transformers import HfArgumentParser, Trainer, TrainingArguments\n",
    "empty/bin/activate": "",
    "fork/src/transformers/__init__.py": "",
    **environment_files("old", transformers="4.52.3", torch="2.7.0"),
    **environment_files("miniconda3/envs/older", transformers="4.50.0"),
    **environment_files("new", transformers="5.20.0"),
}


def transformers_of(report):
    return [launch.versions.text("transformers") for launch in report.launches]


@pytest.mark.parametrize(
    ("before", "version"),
    [
        ("source old/bin/activate\n", "4.52.3"),
        ("old/bin/", "4.52.3"),
        ("conda activate older\n", "4.50.0"),
        ("conda run -n older ", "4.50.0"),
        ("PYTHONPATH=old/lib/python3.12/site-packages ", "4.52.3"),
        ("source /absent/bin/activate\n", None),
        ("conda activate absent\n", None),
        ("srun --container-image=x.sqsh ", None),
        ("#!/bin/sh\n#SBATCH --environment=pytorch\nsrun ", None),
        ("#!/bin/sh\n#SBATCH --uenv=pytorch/v2\nsrun ", None),
        ("source empty/bin/activate\n", None),
        ("workon old\n", None),
        ("source new/bin/activate; deactivate\n", None),
        ("export PYTHONPATH=$PWD/fork/src:$PYTHONPATH\n", None),
        ("PYTHONPATH=/absent/transformers/src ", None),
        ("PYTHONPATH=$WORK/transformers-main/src ", None),
        ("source old/bin/activate\nPYTHONPATH=$PWD:/absent/lib ", "4.52.3"),
        ("apptainer exec x.sif ", None),
        ("pip install transformers==4.52.3\n", None),
    ],
)
def test_the_login_nodes_version_causes_no_error(before, version):
    report = check_script(before + LAUNCH, FILES)
    assert (transformers_of(report), alarms(report)) == ([version], [])
    if version is None:
        assert any(str(each.remedy).startswith("--assume") for each in report.not_checked)


def test_another_python_has_other_packages():
    script = LAUNCH.replace("torchrun", "python3.7 -m torch.distributed.run")
    report = check_script(script, FILES)
    assert (transformers_of(report), alarms(report)) == ([None], [])


def test_two_launches_of_one_script_have_their_own_versions():
    report = check_script(f"old/bin/{LAUNCH}\nnew/bin/{LAUNCH}", FILES)
    assert transformers_of(report) == ["4.52.3", "5.20.0"]
    assert [each.origin.line for each in report.findings] == [2]


@pytest.mark.parametrize(
    ("before", "options", "source"),
    [
        ("", {}, f"installed in trainguard's own environment, {sys.prefix}"),
        ("new/bin/", {}, "transformers 5.20.0, installed in new"),
        ("old/bin/", {"assume": ["transformers==5.21"]}, "transformers 5.21, given with --assume"),
    ],
)
def test_a_finding_says_where_its_version_came_from(before, options, source):
    (finding,) = check_script(before + LAUNCH, FILES, **options).findings
    assert source in finding.message
    assert "--assume" in finding.message


def test_a_finding_that_holds_for_every_version_names_none():
    (finding,) = check_script("torchrun --nnodes 0 t.py").findings
    assert "--assume" not in finding.message


def test_the_config_files_version_yields_to_an_environment_that_the_script_names():
    files = {**FILES, "trainguard.toml": 'assume = {transformers = "5.19.0"}'}
    report = check_script(f"old/bin/{LAUNCH}\napptainer exec x.sif {LAUNCH}", files)
    assert transformers_of(report) == ["4.52.3", "5.19.0"]
    assert "trainguard.toml" in report.findings[0].message


def test_the_callers_active_environment_is_the_jobs(tmp_path):
    report = check_script(LAUNCH, FILES, folder=tmp_path, env={"VIRTUAL_ENV": f"{tmp_path}/old"})
    assert transformers_of(report) == ["4.52.3"]
    assert report.launches[0].versions.installation.interpreter == f"{tmp_path}/old/bin/python"
    assert report.as_json()["launches"][0]["versions"]["torch"] == {
        "version": "2.7.0",
        "source": "installed in old",
    }


def test_a_venv_may_inherit_the_packages_of_its_base(tmp_path):
    config = f"home = {tmp_path}/old/bin\ninclude-system-site-packages = true\n"
    files = {**FILES, **environment_files("child"), "child/pyvenv.cfg": config}
    assert transformers_of(check_script(f"child/bin/{LAUNCH}", files, folder=tmp_path)) == [
        "4.52.3"
    ]


def test_an_upgrade_between_two_checks_is_seen(tmp_path):
    check_script(f"old/bin/{LAUNCH}", FILES, folder=tmp_path)
    os.rename(tmp_path / "old", tmp_path / "gone")
    os.rename(tmp_path / "new", tmp_path / "old")
    assert transformers_of(check_script(f"old/bin/{LAUNCH}", folder=tmp_path)) == ["5.20.0"]


_NUMBERS = st.lists(st.sampled_from("012"), min_size=2, max_size=3).map(".".join)
_CLAUSES = st.tuples(st.sampled_from(["<", "<=", "==", "!=", ">=", ">", "~="]), _NUMBERS)


@given(_NUMBERS, st.sampled_from(["", "rc1", ".post1", "+cpu"]), st.lists(_CLAUSES, max_size=2))
def test_the_quick_comparison_agrees_with_packaging(number, suffix, clauses):
    version, specifier = Version(number + suffix), ",".join(map("".join, clauses))
    assert matches(version, specifier) == (version in SpecifierSet(specifier))


def versions(text):
    return Versions([Framework("x", "0.1", "9")], {"x": text})


@pytest.mark.parametrize("text", ["2.5.0", "2.5", "2.5.0+cu130", "2.5.0+cpu", "2.5.0.post1"])
def test_these_are_releases(text):
    assert str(versions(text).of("x")).startswith("2.5")


@pytest.mark.parametrize(
    ("text", "specifier", "answer"),
    [
        ("2.5.0.dev0", ">=2.4", True),
        ("2.5.0.dev0", ">=2.5", None),
        ("2.5.0rc1", "<2.5.1", True),
        ("2.5.0a0+git1234abc", ">=2.5", None),
        ("2.0.0.dev0", ">=2", None),
        ("2.5.3+1a2b3c4", ">=2.5.2", True),
        ("2.5.3+1a2b3c4", ">=2.5.3", None),
        ("2.5.3+1a2b3c4", ">=2.5.4", None),
        ("2.5.3+1a2b3c4", "==2.5.3", None),
        ("2.5.3+unknown", ">=2.6", False),
    ],
)
def test_a_development_build_answers_only_what_both_neighbours_agree_on(text, specifier, answer):
    if answer is None:
        with pytest.raises(NotKnown, match="development build"):
            versions(text).match("x", specifier)
    else:
        assert versions(text).match("x", specifier) is answer


@pytest.mark.parametrize(("version", "errors"), [("5.15.0.dev0", 0), ("5.20.0.dev0", 1)])
def test_a_flag_is_refused_only_if_both_neighbours_lack_it(version, errors):
    report = check_script(LAUNCH, FILES, assume={"transformers": version})
    assert len(alarms(report)) == errors
