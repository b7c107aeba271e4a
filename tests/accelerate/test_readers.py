import json

import pytest

import trainguard
from tests.accelerate.launches import LAUNCH, RUN, TORCHRUN, alarms, config, fsdp, nodes
from trainguard.api import InputError
from trainguard.model import versions


def section(report, name):
    (launch,) = report.launches
    return {key: each.raw for key, each in launch.sections[name].entries.items()}


@pytest.mark.parametrize(
    "launcher",
    [
        "accelerate launch",
        "/env/bin/accelerate-launch",
        "python -u -m accelerate.commands.launch",
        "python -m accelerate.commands.accelerate_cli launch",
    ],
)
def test_every_spelling_of_the_launcher_is_read(check, launcher):
    (launch,) = check(f"{launcher} --num-processes=4 train.py --lr 1").launches
    assert launch.topology.world_size.value == 4
    assert [word.text for word in launch.program.words] == ["train.py", "--lr", "1"]


def test_other_commands_of_accelerate_are_no_launch(check):
    assert check("accelerate config default\naccelerate launch --help").launches == []


def test_a_flag_beats_the_file_which_beats_the_default(check):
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
def test_the_default_config_applies(check, export, folder):
    files = {f"{folder}/accelerate/default_config.yaml": config(num_processes=2)}
    report = check(f"{export} accelerate launch train.py", files=files)
    assert section(report, "accelerate")["num_processes"] == 2


def test_without_a_config_every_visible_gpu_gets_a_rank(check):
    (launch,) = check("CUDA_VISIBLE_DEVICES=1,2,3 accelerate launch train.py").launches
    assert launch.topology.world_size.value == 3


def test_the_launcher_and_torchrun_have_different_defaults(check):
    assert section(check(RUN, fsdp()), "fsdp")["use_orig_params"] is True
    assert (
        section(check(f"ACCELERATE_USE_FSDP=true {TORCHRUN}"), "fsdp")["use_orig_params"] is False
    )


def test_deepspeed_takes_its_nodes_from_the_hostfile(check):
    yaml = config("DEEPSPEED", deepspeed_config={"deepspeed_hostfile": "hosts"}, **nodes())
    (launch,) = check(RUN, yaml, files={"hosts": "# all\na slots=8\nb slots=8\n"}).launches
    assert (launch.topology.world_size.value, launch.topology.rendezvous) == (16, None)


@pytest.mark.parametrize(
    "script",
    [f"{LAUNCH} $EXTRA train.py", "accelerate launch --config_file $CONFIG --use_fsdp train.py"],
)
def test_unknown_flags_or_files_leave_the_settings_unchecked(check, script):
    report = check(script, fsdp(version=2, reshard_after_forward="FULL_SHARD"))
    assert alarms(report) == []
    assert report.not_checked


def test_a_heredoc_config_keeps_its_holes_and_lines(check):
    yaml = fsdp(top={"num_processes": "$RANKS"}, state_dict_type="FULL")
    report = check(f"cat > made.yaml <<EOF\n{yaml}EOF\n{RUN.replace('a.yaml', 'made.yaml')}")
    assert [(each.rule, each.origin) for each in report.findings] == [
        ("fsdp-invalid-value", ("job.sh", 7))
    ]
    assert not report.launches[0].topology.world_size.known


@pytest.mark.parametrize(
    "text", ["\ufeff" + fsdp(), fsdp().replace("\n", "\r\n"), "# é\n" + fsdp()]
)
def test_files_as_editors_save_them(check, text):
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
def test_what_the_loader_refuses_is_a_syntax_error(check, text, line):
    (finding,) = check(RUN, text).findings
    assert (finding.rule, finding.origin) == ("config-syntax", ("a.yaml", line))


def test_a_json_config_is_strict(check):
    text = json.dumps({"distributed_type": "MULTI_GPU", "num_processes": 2})
    script = RUN.replace("a.yaml", "a.json")
    assert section(check(script, files={"a.json": text}), "accelerate")["num_processes"] == 2
    for refused in ("\ufeff" + text, text.replace("2}", '2, "tpu_name": "caf\udce9"}')):
        assert alarms(check(script, files={"a.json": refused})) == [("config-syntax", "error")]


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
def test_input_past_a_limit_is_refused(check, text, cause):
    with pytest.raises(InputError, match=f"a.yaml: .*{cause}"):
        check(None, "compute_environment: LOCAL_MACHINE\n" + text)


def test_anchors_and_merge_keys_work(check):
    yaml = config("FSDP") + "fsdp_config:\n  <<: &base {fsdp_version: 2}\n"
    assert section(check(RUN, yaml), "fsdp")["version"] == 2


def test_a_lone_config_is_an_error_only_where_no_flag_can_help(check):
    assert alarms(check(None, config(num_gpus=8))) == [("accelerate-unknown-key", "error")]
    bare_no = config(mixed_precision="no")
    assert alarms(check(None, bare_no)) == [("accelerate-invalid-value", "warning")]
    stale = fsdp(version=2, sizes={"dp_shard": 32}, top={"num_machines": 3})
    assert alarms(check(None, stale)) == []


def test_without_accelerate_only_what_holds_for_all_releases_is_said(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "installed_version", lambda package: None)
    path = tmp_path / "a.yaml"
    path.write_text(config(ipex_config="{}", parallelism_config="{}", num_gpus=8))
    assert [each.origin.line for each in trainguard.check(path, env={}).findings] == [5]


def test_an_untested_release_may_have_new_keys_and_flags(check):
    report = check(f"{LAUNCH} --new 1 train.py", config("NEW", new=1), accelerate="9.0")
    assert alarms(report) == []


@pytest.mark.parametrize(
    ("flags", "source", "is_trainer"),
    [
        ("--deepspeed ds.json", "", True),
        ("--model m --save_strategy no", "", True),
        ("--output_dir o --bf16", "", True),
        ("--model m --seed 1", "HfArgumentParser((Model, TrainingArguments))", True),
        ("--model m --output_dir o --learning_rate 1", "", False),
        ("--deepspeed --output_dir o", "", False),
        ("--deepspeed_config ds.json --output_dir o --bf16", "", False),
        ("--output_dir o --bf16", 'parser.add_argument("--output_dir")', False),
    ],
)
def test_a_trainer_program_is_recognised_conservatively(check, flags, source, is_trainer):
    (launch,) = check(f"{TORCHRUN} {flags}", files={"train.py": source}).launches
    assert ("trainer" in launch.sections) == is_trainer


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("--gradient_accumulation_step 4", 4),
        ("--gradient_accumulation=4", 4),
        ("--gradient_acc 4", None),
        ("--gradient_penalty 4", 1),
        ("--bf16 $MORE", None),
        ("--bf16=$HALF", 1),
    ],
)
def test_a_flag_may_be_abbreviated_or_hidden(check, flags, steps):
    (launch,) = check(f"{TORCHRUN} --output_dir o --save_strategy no {flags}").launches
    setting = launch.sections["trainer"]["gradient_accumulation_steps"]
    assert (setting.value if setting.known else None) == steps


@pytest.mark.parametrize(("more", "known"), [("", False), ("--output_dir o", True)])
def test_deepspeed_alone_does_not_prove_the_trainers_defaults(check, more, known):
    (launch,) = check(f"{TORCHRUN} --deepspeed ds.json {more}").launches
    assert launch.sections["trainer"]["learning_rate"].known == known


def test_trainer_flags_are_typed(check):
    flags = "--output_dir o --bf16 --fp16 no --max-grad-norm 0.5 --no_remove_unused_columns"
    trainer = section(check(f"{TORCHRUN} {flags}"), "trainer")
    keys = ("bf16", "fp16", "max_grad_norm", "remove_unused_columns", "learning_rate")
    assert [trainer[key] for key in keys] == [True, False, 0.5, False, 5e-5]


@pytest.mark.parametrize("program", ["trl/scripts/sft.py", "train.py --config recipe.yaml"])
def test_defaults_are_unknown_where_a_script_has_its_own(check, program):
    (launch,) = check(f"torchrun --nproc_per_node 8 {program} --save_strategy no").launches
    assert not launch.sections["trainer"]["bf16"].known
