"""Which programs are Megatron's, and what is said of those that are only partly known."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

import trainguard
from tests.megatron.scripts import BASE, alarms, found, report
from trainguard_megatron import hooks
from trainguard_megatron.hooks import CORE
from trainguard_megatron.releases import FORK, MEGATRON_CORE, flags_of

LEGACY = "--use-legacy-models --ckpt-format torch"


def test_the_table_covers_the_declared_releases_and_knows_their_defaults():
    assert (MEGATRON_CORE.table.releases[0], MEGATRON_CORE.table.releases[-1]) == (
        CORE.oldest,
        CORE.newest,
    )
    dispatchers = [
        flags_of(release).defaults["moe_token_dispatcher_type"]
        for release in (
            MEGATRON_CORE.exactly(Version("0.20.1")),
            MEGATRON_CORE.newest,
            MEGATRON_CORE.unknown(FORK),
        )
    ]
    assert [each.known and each.value for each in dispatchers] == ["allgather", "alltoall", False]


def test_the_summary_gives_the_layout():
    (launch,) = report("TP 2 PP 2 --global-batch-size 64").launches
    assert {"Megatron TP 2 PP 2 DP 2", "global batch 64"} <= set(launch.summary)


def test_another_trainer_that_shares_some_names_is_not_read(tmp_path):
    script = tmp_path / "run.sh"
    script.write_text(
        "torchrun t.py --num-layers 3 --hidden-size 8 --seq-length 4 --micro-batch-size 0"
    )
    assert "megatron" not in trainguard.check(script, env={}).launches[0].sections


def test_a_flag_of_the_scripts_own_is_a_note_and_faults_are_still_found():
    several = report("--a --b --c --d PP 4 --num-layers 22").findings
    assert [each.rule for each in several if each.severity != "note"] == [
        "megatron-layers-per-stage"
    ]
    findings = found("--my-feature on PP 4 --num-layers 22")
    assert findings["unknown-flag"].severity == "note"
    assert findings["layers-per-stage"].severity == "error"


@pytest.mark.parametrize(
    "marks",
    [
        "--deepspeed --zero-stage 1",
        "--pp-partition-method type:x",
        "--one 1 --two 2 --num-layer-list 3",
        "--a --b --c --d --e --f --g",
        "--data-impl mmap",
    ],
)
def test_a_fork_is_judged_only_on_what_holds_everywhere(marks):
    its_own = f"{marks} --checkpoint-activations PP 4 --num-layers 22 --tokenizer-type Other"
    assert found(its_own) == {}
    assert alarms(f"{its_own} --global-batch-size 5") == {"batch-size": "error"}


def test_a_fork_with_parallelism_of_its_own_has_an_unknown_data_parallel_size():
    assert found("--ds-sequence-parallel-size 4 --global-batch-size 2") == {}


@pytest.mark.parametrize("release", [None, "0.22.0"])
def test_without_a_tested_release_only_what_holds_for_all_is_said(release):
    assert alarms("TP 8 GQA 4 --use-legacy-models", release=release) == {}
    assert alarms("TP 8 --num-attention-heads 4", release=release) == {"heads-per-rank": "error"}
    remedies = {each.remedy for each in report("", release=release).not_checked}
    assert "--assume megatron-core==VERSION" in remedies


def test_a_checkout_beside_the_script_overrides_the_installed_release(tmp_path):
    info = tmp_path / "megatron/core/package_info.py"
    info.parent.mkdir(parents=True)
    program = tmp_path / "pretrain_gpt.py"
    info.write_text("MAJOR = 0\nMINOR = 16\n")
    assert alarms(LEGACY, program=program) == {}
    info.write_text("MAJOR = 0\nMINOR = 19\n")
    assert alarms(LEGACY, program=program) == {"flag-not-in-release": "error"}


@pytest.mark.parametrize("marker", ["core/package_info.py", "arguments.py"])
def test_a_checkout_on_the_python_path_overrides_it_too(tmp_path, marker):
    assert alarms(LEGACY, env=f"PYTHONPATH={tmp_path}")
    (tmp_path / "megatron/core").mkdir(parents=True)
    (tmp_path / "megatron" / marker).write_text("MAJOR = 0\nMINOR = 16\n")
    assert alarms(LEGACY, env=f"PYTHONPATH=/nowhere:{tmp_path}") == {}


@pytest.mark.parametrize(
    ("source", "rules"),
    [
        ("from megatron.training import pretrain", {"flag-not-in-release", "layers-per-stage"}),
        ("import megatron.training\npretrain(extra_args_provider=mine)", {"layers-per-stage"}),
        ("import megatron.training\nfrom megatron_patch import data", set()),
        ("from megatron import get_args\nfrom megatron.training import pretrain", set()),
    ],
)
def test_the_scripts_text_tells_stock_from_extended_and_forked(tmp_path, source, rules):
    program = tmp_path / "pretrain_gpt.py"
    program.write_text(source)
    assert set(alarms("--data-impl mmap PP 4 --num-layers 22", program=program)) == rules


@pytest.mark.parametrize("release", ["0.20.0+d98e8a6", "0.20.1rc0"])
def test_a_development_build_is_judged_on_what_both_neighbours_refuse(release):
    assert alarms("--output-logit-dtype fp32", release=release) == {}
    assert alarms("--use-legacy-models", release=release) == {"flag-not-in-release": "error"}


@pytest.mark.parametrize("checkout", ["MAJOR = 0\nMINOR = 20\nPATCH = 0", "MAJOR = 0\nMINOR = 99"])
def test_more_model_parallel_ranks_than_gpus_fail_in_a_newer_checkout(checkout):
    files = {"megatron/core/package_info.py": checkout}
    assert alarms("TP 8 PP 2", release="0.16.1", files=files) == {"world-size": "error"}


def test_every_setting_that_the_plugin_names_exists():
    known = set(flags_of(MEGATRON_CORE.unknown(FORK)).names)
    known |= {"launch", "script", "release", "trains", "since", "value_if_set", "if_enabled"}
    # Only a config, a fork or the validated arguments have these.
    known |= {"variable_seq_lengths", "use_custom_fsdp", "virtual_pipeline_model_parallel_size"}
    pattern = r"""\bargs\.(?:(?:value_if_set|if_enabled)\("(\w+)"|(\w+))"""
    sources = (path.read_text() for path in Path(hooks.__file__).parent.rglob("*.py"))
    named = {"".join(each) for source in sources for each in re.findall(pattern, source)}
    assert len(named) > 100
    assert named - known == set()


@pytest.mark.parametrize(
    ("paths", "rules"),
    [
        ("--data-path $DATA", {"layers-per-stage"}),
        ("--train-data-path 0.3 $WEB 0.7 $CODE", {"layers-per-stage"}),
        ("--data-path corpus $MORE", set()),
        ("--data-path $DATA $MORE", set()),
    ],
)
def test_an_unknown_data_path_hides_no_flags(paths, rules):
    assert set(alarms(f"PP 4 --num-layers 23 {paths}")) == rules


def test_unknown_words_may_hold_the_flag_that_mends_a_fault():
    assert alarms("MOE TP 2 PP 4 --num-layers 23 $MORE") == {}


def test_a_typo_is_read_as_it_was_meant():
    assert alarms("MOE TP 2 --sequence_parallel") == {"unknown-flag": "error"}


def test_another_script_may_mean_something_else_by_a_near_miss():
    assert alarms("--seq-len 8192", program="mine.py") == {}


@pytest.mark.parametrize(("option", "errors"), [("", 1), ("--no_local_rank", 0)])
def test_the_deepspeed_launcher_adds_a_flag_that_megatron_lacks(tmp_path, option, errors):
    script = tmp_path / "run.sh"
    script.write_text(f"deepspeed --num_gpus 2 {option} pretrain_gpt.py {BASE}\n")
    findings = trainguard.check(script, assume={"megatron-core": "0.19.2"}, env={}).findings
    assert sum("--local_rank" in f.message for f in findings if f.severity == "error") == errors


def test_a_huge_layout_is_refused_quickly():
    skipped = report("PP 2 LAYOUT 'Et*999999999999|L'").not_checked
    assert any("over 100000 entries" in each.reason for each in skipped)


def test_a_plain_python_program_may_start_its_own_ranks(tmp_path):
    script = tmp_path / "run.sh"
    script.write_text(f"python train_with_ray.py {BASE} --pipeline-model-parallel-size 4\n")
    findings = trainguard.check(script, nodes=1, env={}).findings
    assert [each for each in findings if each.severity == "error"] == []


_NUMBERS = [
    name for name, facts in MEGATRON_CORE.table.at(Version("0.19.2")).items() if "type" in facts
]
_SHAPING = [name for name in _NUMBERS if any(map(name.count, ("size", "num-", "length", "topk")))]


@given(
    st.dictionaries(
        st.sampled_from(_SHAPING), st.sampled_from(["-1", "0", "3", "x", "$N"]), max_size=20
    )
)
def test_no_value_breaks_a_rule(values):
    flags = " ".join(f"{name} {value}" for name, value in values.items())
    skipped = report(f"MOE FLEX EP 8 PP 2 {flags}", nodes=2).not_checked
    assert [each for each in skipped if "failed" in each.reason] == []
