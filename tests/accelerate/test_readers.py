import json

import pytest

import trainguard
from tests.accelerate.launches import (
    LAUNCH,
    RUN,
    TORCHRUN,
    TRAINER,
    check,
    config,
    fsdp,
    nodes,
    section,
)
from tests.support.checking import alarms
from trainguard.api import InputError
from trainguard.model import versions
from trainguard_accelerate import hooks as accelerate_hooks
from trainguard_transformers import hooks as transformers_hooks

PLUGINS = accelerate_hooks, transformers_hooks


@pytest.mark.parametrize(
    "launcher",
    [
        "accelerate launch",
        "/env/bin/accelerate-launch",
        "python -u -m accelerate.commands.launch",
        "python -m accelerate.commands.accelerate_cli launch",
    ],
)
def test_every_spelling_of_the_launcher_is_read(launcher):
    (launch,) = check(f"{launcher} --num-processes=4 train.py --lr 1").launches
    assert launch.topology.world_size.value == 4
    assert [word.text for word in launch.program.words] == ["train.py", "--lr", "1"]


def test_other_commands_of_accelerate_are_no_launch():
    assert check("accelerate config default\naccelerate launch --help").launches == []


def test_a_flag_beats_the_file_which_beats_the_default():
    report = check(f"{LAUNCH} --num_processes 4 train.py", fsdp(top={"mixed_precision": "bf16"}))
    merged = report.launches[0].sections["accelerate"]
    keys = ("num_processes", "mixed_precision", "fsdp_sharding_strategy")
    assert [(str(merged[key]), merged[key].given) for key in keys] == [
        ("--num_processes 4", True),
        ("mixed_precision=bf16", True),
        ("fsdp_sharding_strategy=FULL_SHARD", False),
    ]


@pytest.mark.parametrize(
    ("export", "folder"),
    [("", ".cache/huggingface"), ("HF_HOME=hf", "hf"), ("XDG_CACHE_HOME=xdg", "xdg/huggingface")],
)
def test_the_default_config_applies(export, folder):
    files = {f"{folder}/accelerate/default_config.yaml": config(num_processes=2)}
    report = check(f"{export} accelerate launch train.py", files=files)
    assert section(report, "accelerate")["num_processes"] == 2


def test_without_a_config_every_visible_gpu_gets_a_rank():
    (launch,) = check("CUDA_VISIBLE_DEVICES=1,2,3 accelerate launch train.py").launches
    assert launch.topology.world_size.value == 3


def test_the_launcher_and_torchrun_have_different_defaults():
    assert section(check(RUN, fsdp()), "fsdp")["use_orig_params"] is True
    assert (
        section(check(f"ACCELERATE_USE_FSDP=true {TORCHRUN}"), "fsdp")["use_orig_params"] is False
    )


@pytest.mark.parametrize(("count", "world"), [(1, 8), (2, 16)])
def test_for_one_machine_torchrun_takes_the_node_count_from_its_variable(count, world):
    report = check(f"PET_NNODES={count} {RUN}", config())
    assert (report.launches[0].topology.world_size.value, alarms(report)) == (world, [])


def test_deepspeed_takes_its_nodes_from_the_hostfile():
    yaml = config("DEEPSPEED", deepspeed_config={"deepspeed_hostfile": "hosts"}, **nodes())
    (launch,) = check(RUN, yaml, files={"hosts": "# all\na slots=8\nb slots=8\n"}).launches
    assert (launch.topology.world_size.value, launch.topology.rendezvous) == (16, None)


@pytest.mark.parametrize(
    "script",
    [f"{LAUNCH} $EXTRA train.py", "accelerate launch --config_file $CONFIG --use_fsdp train.py"],
)
def test_unknown_flags_or_files_leave_the_settings_unchecked(script):
    report = check(script, fsdp(version=2, reshard_after_forward="FULL_SHARD"))
    assert alarms(report) == []
    assert report.not_checked


def test_a_heredoc_config_keeps_its_holes_and_lines():
    yaml = fsdp(top={"num_processes": "$RANKS"}, state_dict_type="FULL")
    report = check(f"cat > made.yaml <<EOF\n{yaml}EOF\n{RUN.replace('a.yaml', 'made.yaml')}")
    assert [(each.rule, each.origin) for each in report.findings] == [
        ("fsdp-invalid-value", ("job.sh", 7))
    ]
    assert not report.launches[0].topology.world_size.known


@pytest.mark.parametrize(
    "text", ["\ufeff" + fsdp(), fsdp().replace("\n", "\r\n"), "# é\n" + fsdp()]
)
def test_files_as_editors_save_them(text):
    for report in (check(RUN, text), check(None, text)):
        assert alarms(report) == []
        assert section(report, "fsdp")["auto_wrap_policy"] == "TRANSFORMER_BASED_WRAP"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (fsdp().replace("  fsdp", "\tfsdp"), 4),
        (config() + "# caf\udce9\n", 3),
        (config(main_process_ip="!!python/name:os.system"), 3),
        ("", 1),
    ],
)
def test_what_the_loader_refuses_is_a_syntax_error(text, line):
    (finding,) = check(RUN, text).findings
    assert (finding.rule, finding.origin) == ("config-syntax", ("a.yaml", line))


def test_a_json_config_is_strict():
    text = json.dumps({"distributed_type": "MULTI_GPU", "num_processes": 2})
    script = RUN.replace("a.yaml", "a.json")
    assert section(check(script, files={"a.json": text}), "accelerate")["num_processes"] == 2
    for refused in ("\ufeff" + text, text.replace("2}", '2, "tpu_name": "caf\udce9"}')):
        assert alarms(check(script, files={"a.json": refused})) == ["error config-syntax"]


BOMB = "k0: &k0 [x, x]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BOMB, "aliases"),
        ("a: &a [*a]\n", "aliases"),
        ("a: " + "[" * 5000, "nested"),
        ("#" * 140_000, "128 KiB"),
    ],
    ids=["bomb", "cycle", "deep", "large"],
)
def test_input_past_a_limit_is_refused(text, cause):
    with pytest.raises(InputError, match=f"a.yaml: .*{cause}"):
        check(None, "compute_environment: LOCAL_MACHINE\n" + text)


def test_anchors_and_merge_keys_work():
    yaml = config("FSDP") + "fsdp_config:\n  <<: &base {fsdp_version: 2}\n"
    assert section(check(RUN, yaml), "fsdp")["version"] == 2


def test_a_lone_config_is_an_error_only_where_no_flag_can_help():
    assert alarms(check(None, config(num_gpus=8))) == ["error accelerate-unknown-key"]
    bare_no = config(mixed_precision="no")
    assert alarms(check(None, bare_no)) == ["warning accelerate-invalid-value"]
    stale = fsdp(version=2, sizes={"dp_shard": 32}, top={"num_machines": 3})
    assert alarms(check(None, stale)) == []


def test_without_accelerate_only_what_holds_for_all_releases_is_said(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "installed_version", lambda package: None)
    path = tmp_path / "a.yaml"
    path.write_text(config(ipex_config="{}", parallelism_config="{}", num_gpus=8))
    assert [each.origin.line for each in trainguard.check(path, env={}).findings] == [5]


def test_an_untested_release_may_have_new_keys_and_flags():
    report = check(f"{LAUNCH} --new 1 train.py", config("NEW", new=1), accelerate="9.0")
    assert alarms(report) == []


def test_a_huge_count_of_machines_is_not_expanded():
    yaml = fsdp(sharding_strategy="HYBRID_SHARD", top=nodes(29_500_000, 59_000_000))
    reasons = {each.rule: each.reason for each in check(RUN, yaml).not_checked}
    assert "limit" in reasons["fsdp-hybrid-shard"]


def test_rules_are_offered_only_to_launches_that_they_can_apply_to():
    def offered(script):
        (launch,) = check(script, fsdp()).launches
        return {rule.id for plugin in PLUGINS for rule in plugin.trainguard_rules(launch)}

    assert offered(TORCHRUN) == set()
    assert {"accelerate-invalid-flag", "fsdp-conflict"} <= offered(RUN)
    assert "trainer-conflict" in offered(f"{TRAINER} --bf16") - offered(RUN)
