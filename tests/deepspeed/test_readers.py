import base64
import contextlib
import json

import pytest

from tests.deepspeed.launches import (
    ACCELERATE,
    NATIVE,
    TRAINER,
    accelerate_yaml,
    check,
    config_text,
)
from tests.support.checking import alarms
from tests.support.processes import python
from trainguard.api import ConfigFile, Document, InputError, Launch, Origin, Setting, load_config
from trainguard.engine.registry import load_registry
from trainguard.engine.run import apply_rules
from trainguard.model import versions
from trainguard_deepspeed.readers.loading import is_deepspeed_config
from trainguard_deepspeed.sections import DEEPSPEED, EmbeddedConfig
from trainguard_transformers import sections as transformers

WRONG_BATCH = {"train_batch_size": 24}
MISMATCH = ["error deepspeed-batch-mismatch"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_finding_points_at_its_line_in_hjson(end):
    lines = ["# {", "{", "fp16: {enabled: false}", "zero_optimization: {", "stage: 9", "}", "}"]
    (finding,) = [f for f in check(None, end.join(lines)).findings if f.severity == "error"]
    assert finding.origin == ("ds_config.json", 5)


def test_a_heredoc_is_judged_around_its_unknown_values():
    script = """cat > made.json <<EOF
{"train_batch_size": $BATCH, "train_micro_batch_size_per_gpu": 2,
 "zero_optimization": {"stage": ${STAGE}, "overlap": true}}
EOF
deepspeed train.py --deepspeed_config made.json"""
    report = check(script)
    assert alarms(report) == ["error deepspeed-unknown-key"]
    assert report.findings[-1].origin == ("job.sh", 4)
    assert "deepspeed-batch-mismatch" in [each.rule for each in report.not_checked]


def test_unknown_text_between_keys_is_no_syntax_error():
    script = 'echo "{$MORE \\"train_batch_size\\": 8}" > made.json\n' + TRAINER
    report = check(script.replace("ds_config", "made"))
    assert alarms(report) == []
    assert any("MORE" in each.reason for each in report.not_checked)


def test_base64_and_inline_configs():
    text = config_text(WRONG_BATCH)
    encoded = base64.urlsafe_b64encode(text.encode()).decode()
    inline = f"'{json.dumps(json.loads(config_text({}, auto=True)))}'"
    assert alarms(check(NATIVE.replace("ds_config.json", encoded))) == MISMATCH
    assert alarms(check(NATIVE.replace("ds_config.json", inline))) == ["error config-syntax"]
    assert alarms(check(TRAINER.replace("ds_config.json", inline))) == []


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ('{"zero_optimization": ' + "[" * 100_000, "32 levels"),
        ("{train_batch_size: 1\na: t" + "," * 100_000 + "\n}", "64 KiB"),
    ],
    ids=["deep", "long"],
)
def test_input_past_a_limit_is_refused(text, limit):
    with pytest.raises(InputError, match=limit):
        check(None, text)


@pytest.mark.parametrize(
    ("text", "ours"),
    [
        ('\ufeff/* c */ {"fp16": {"enabled": true}}', True),
        ("train_batch_size: 8\nfp16: {\nenabled: true\n}", True),
        ('#!/bin/bash\ncat <<E\n{"train_batch_size": 8}\nE', False),
        ("deepspeed:\n  train_batch_size: 8\n", False),
        ("train_batch_size: 8\nlearning_rate: 1e-4\n", False),
        ('{"distributed_type": "DEEPSPEED", "deepspeed_config": {"gradient_clipping": 1}}', False),
        ('{"name": "package"}', False),
    ],
)
def test_a_config_is_known_by_its_content(text, ours):
    assert is_deepspeed_config(text) is ours


def test_a_lone_config_is_judged_only_on_what_holds_for_every_consumer():
    changes = {"train_batch_size": 14, "gradient_clipping": "auto", "optimizer.type": "mine"}
    assert alarms(check(None, changes)) == ["warning deepspeed-optimizer-type"]


def test_without_deepspeed_only_what_holds_for_every_release_is_reported(monkeypatch):
    monkeypatch.setattr(versions, "installed_version", lambda package: None)
    report = check(NATIVE, {"amp.enabled": False, "zero.stge": 1}, version=None)
    assert alarms(report) == ["error deepspeed-unknown-key"]
    assert "deepspeed-removed-key" in [each.rule for each in report.not_checked]
    assert alarms(check("deepspeed -H hostfile --include a@b train.py", version=None)) == []


def test_on_an_untested_release_only_the_arithmetic_is_judged():
    assert alarms(check(NATIVE, {**WRONG_BATCH, "zero.new_key": 1}, version="0.99.0")) == MISMATCH


@pytest.mark.parametrize(
    "source",
    [
        'config["train_batch_size"] = size\ndeepspeed.initialize(config=config)',
        "deepspeed.initialize(args=args, mpu=mpu)",
    ],
)
def test_a_program_that_rewrites_the_config_or_splits_the_ranks_is_trusted(source):
    changes = {"train_batch_size": 8, "gradient_accumulation_steps": 1}
    assert alarms(check(NATIVE, changes)) == MISMATCH
    assert alarms(check(NATIVE, changes, {"train.py": source})) == []


def test_a_wrappers_own_name_for_a_config_is_no_missing_file():
    assert alarms(check(TRAINER.replace("ds_config.json", "zero3"), files={"train.py": ""})) == []


def test_the_autotuners_config_is_not_judged():
    script = NATIVE.replace("--num_gpus", "--autotuning run --num_gpus")
    assert alarms(check(script, {"train_batch_size": "auto", "zero.stage": [1, 2]})) == []


def test_a_secret_is_never_quoted():
    (finding,) = check(NATIVE, {"comet.api_key": 31337}).findings
    assert "comet.api_key" in finding.message and "31337" not in finding.message


def test_the_section_holds_the_effective_config():
    script = f"{TRAINER} --bf16 --per_device_train_batch_size 2 --gradient_accumulation_steps 4"
    changes = {"zero.stage": "3", "zero.max_live_parameters": 1e6, "zero.cpu_offload": True}
    (launch,) = check(script, changes).launches
    section = launch[DEEPSPEED]
    assert section.value("train_batch_size") == 64
    assert section.value("bf16.enabled") is True
    assert section.value("zero_optimization.stage") == 3
    assert section.value("zero_optimization.stage3_max_live_parameters") == 10**6
    assert section.value("zero_optimization.offload_optimizer.device") == "cpu"
    assert not section["zero_optimization.reduce_scatter"].given
    assert {"ZeRO-3", "global batch 64"} <= set(launch.summary)


def test_uneven_hosts_are_listed():
    (launch,) = check("deepspeed -H hostfile --exclude b:0,1 train.py").launches
    assert [len(node.ranks) for node in launch.topology.each_node()] == [8, 6]
    assert launch.topology.world_size.value == 14


@pytest.mark.parametrize("word", ["BATCH_SIZE", "${batch}"])
def test_a_template_on_its_own_is_not_judged_by_its_placeholders(word):
    template = config_text({"train_batch_size": 77, "zero.stge": 1}).replace("77", word)
    report = check(None, template)
    assert alarms(report) == ["error deepspeed-unknown-key"]
    assert any(f"{word} looks like a placeholder" in each.reason for each in report.not_checked)
    assert "error deepspeed-batch-invalid" in alarms(check(NATIVE, template))


@pytest.mark.parametrize(
    ("flags", "gpus"),
    [("--num_nodes 2", None), ("--include w:0", None), ("-H /job/hostfile --num_nodes 2", 8)],
)
def test_a_cluster_may_provide_the_default_hostfile(flags, gpus):
    report = check(NATIVE.replace("--num_gpus 8", flags), gpus_per_node=gpus)
    assert alarms(report) == []
    assert any("/job/hostfile is not here" in each.reason for each in report.not_checked)


def test_a_hostfile_written_for_an_unknown_number_of_nodes_gives_no_world_size():
    script = (
        'for h in $(cat /nowhere/nodes); do echo "$h slots=8"; done > made\ndeepspeed -H made a.py'
    )
    (launch,) = check(script).launches
    assert not launch.topology.world_size.known


def test_values_that_are_filled_to_agree_are_not_listed_as_unchecked():
    both = {"fp16.enabled": "auto", "bf16.enabled": "auto", "train_batch_size": "auto"}
    for script in (None, ACCELERATE):
        unchecked = {each.rule for each in check(script, both).not_checked}
        assert not unchecked & {"deepspeed-batch-mismatch", "deepspeed-fp16-and-bf16"}


def test_a_deepspeed_flag_of_the_programs_own_is_followed_for_any_consumer():
    files = {"train.py": "parser.add_argument('--deepspeed')"}
    assert alarms(check(TRAINER, {"bf16.enabled": True}, files)) == []
    assert alarms(check(TRAINER, {"zero.stge": 1}, files)) == ["error deepspeed-unknown-key"]
    report = check(TRAINER.replace("ds_config", "absent"), files=files)
    assert alarms(report) == []
    assert any("absent.json" in each.reason for each in report.not_checked)


@pytest.mark.parametrize(
    "script", [f"{TRAINER} --bf16", ACCELERATE.replace("train", "--mixed_precision bf16 train")]
)
def test_bf16_by_flag_on_an_old_gpu_is_said_once(script):
    assert len(alarms(check(script, {"bf16.enabled": "auto"}, gpu="v100"))) == 1


START = "import argparse, os\nparser = argparse.ArgumentParser()\n"
# Each script, and whether its refusal can be seen in its text.
SCRIPTS = [
    ("parser.add_argument('--lr')\nparser.parse_args()", True),
    ("parser.add_argument('--local-rank')\nparser.parse_args()", True),
    ("parser.parse_args()\nlocal_rank = os.environ.get('LOCAL_RANK')", True),
    ("parser.add_argument('--local_rank')\nparser.parse_args()", False),
    ("parser.add_argument('--local' + '_rank')\nparser.parse_args()", False),
    ("parser.add_argument('--local_ranks')\nparser.parse_args()", False),
    ("parser.parse_known_args()", False),
    ("parser.parse_args([])", False),
    ("parser.add_argument('--lr')", False),
    ("parser.add_argument_group().add_argument('--local' '_rank')\nparser.parse_args()", False),
    ("def add(p):\n    p.add_argument('--local' '_rank')\nadd(parser)\nparser.parse_args()", False),
]


@pytest.mark.parametrize(("script", "refuses"), SCRIPTS)
def test_a_parser_is_said_to_refuse_local_rank_only_if_it_does(script, refuses, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--local_rank=0"])
    with pytest.raises(SystemExit) if refuses else contextlib.nullcontext():
        exec(START + script, {})
    report = check("deepspeed train.py", files={"train.py": START + script})
    assert alarms(report) == (["error deepspeed-local-rank-refused"] if refuses else [])


@pytest.mark.parametrize("tail", ["print 'old'", "(" * 500, "x = '\\d'\nparser.parse_args([])"])
def test_a_script_that_does_not_parse_cleanly_is_passed_over(tail, recwarn):
    assert alarms(check("deepspeed train.py", files={"train.py": START + tail})) == []
    assert not recwarn


@pytest.mark.parametrize("arguments", ["", "--config unread.yaml --bf16 true", "--bf16 true $MORE"])
def test_an_unknown_trainer_argument_does_not_hide_the_launchers_config(arguments):
    script = "from trl import SFTConfig, SFTTrainer, TrlParser\nTrlParser(SFTConfig)\nTrainer"

    def with_stage(stage):
        files = {"train.py": script, "accelerate.yaml": accelerate_yaml(f"zero_stage: {stage}")}
        return check(f"{ACCELERATE} {arguments}", files={**files, "unread.yaml": "seed: 1"})

    assert alarms(with_stage(5)) == ["error deepspeed-invalid-value"]
    assert with_stage(3).launches[0][DEEPSPEED].stage.value == 3


RECIPE = "seed: 1\ndeepspeed:\n  train_batch_size: auto\n  zero_optimization:\n    stge: 2\n"


@pytest.mark.parametrize(("form", "line"), [("block", 5), ("preset", 2), ("dict", 2)])
def test_a_config_without_a_file_is_reported_at_the_users_line(form, line):
    recipe = load_config(Document(RECIPE, Origin("recipe.yaml", 1)), "yaml")
    data, origin = recipe.get("deepspeed"), recipe.origin("deepspeed")
    value = {
        "block": EmbeddedConfig("deepspeed", recipe, ("deepspeed",)),
        "preset": EmbeddedConfig("zero2", ConfigFile(data, origin, {})),
        "dict": data,
    }[form]
    registry = load_registry()
    launch = Launch(versions.Versions(registry.frameworks, {"deepspeed": "0.20.4"}))
    arguments = {"deepspeed": Setting("deepspeed", value, origin)}
    launch[transformers.TRAINER] = transformers.TrainerArguments(arguments)
    registry.hook.trainguard_resolve(launch=launch)
    ours = [rule for rule in registry.rules_for(launch) if rule.id.startswith("deepspeed-")]
    (finding,) = apply_rules(launch, ours)[0]
    assert (finding.rule, finding.origin) == ("deepspeed-unknown-key", ("recipe.yaml", line))


def test_a_filled_value_names_the_flag_that_it_comes_from():
    script = ACCELERATE.replace("train", "--zero_stage 2 --offload_param_device cpu train")
    config = {"zero.stage": "auto", "zero.offload_param.device": "auto"}
    (finding,) = [each for each in check(script, config).findings if each.severity == "warning"]
    assert "zero_optimization.stage=2 (from --zero_stage 2)" in finding.message


def test_a_launch_without_deepspeed_imports_none_of_its_rules():
    code = (
        "import sys, trainguard\n"
        "trainguard.check(args='torchrun train.py --output_dir out --bf16 true'.split())\n"
        "print(*sys.modules)"
    )
    modules = python("-c", code).stdout.split()
    assert "trainguard_deepspeed.hooks" in modules
    assert not {"trainguard_deepspeed.rules", "trainguard_deepspeed.config"} & set(modules)


@pytest.mark.parametrize("half_states", [False, True])
def test_bf16_optimizer_states_fit_where_fp32_states_do_not(half_states):
    model = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
    model |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    files = {"m8/config.json": json.dumps(model | {"vocab_size": 128256})}
    files["train.py"] = "HfArgumentParser(TrainingArguments)\nTrainer(model)"
    config = {"zero.stage": 3, "bf16.enabled": True}
    for key in ("bf16_master_weights_and_grads", "bf16_optimizer_states"):
        config[f"bf16.{key}"] = half_states
    script = TRAINER.replace("gpus 8", "gpus 2") + " --model_name_or_path m8 --bf16"
    report = check(script, config, files, gpu="L40S")
    assert ("gpu-memory" in [each.rule for each in report.findings]) is not half_states
