import pytest

from tests.support.checking import alarms, check_script

IGNORE = "# trainguard: ignore[ranks-exceed-gpus]"
SET = "export CUDA_VISIBLE_DEVICES=0"
LAUNCH = "torchrun \\\n  --nproc_per_node 2 \\\n  t.py"


@pytest.mark.parametrize(
    ("lines", "left"),
    [
        ([SET, LAUNCH, LAUNCH], 2),
        ([SET, f"{LAUNCH}  {IGNORE}", LAUNCH], 1),
        ([SET, IGNORE, "# The GPU is shared on purpose.", LAUNCH, LAUNCH], 1),
        ([SET, "A=(", IGNORE, "--nproc_per_node 2", ")", 'torchrun "${A[@]}" t.py', LAUNCH], 1),
        ([SET, "A='--nproc_per_node 2'", IGNORE, "torchrun $A t.py", LAUNCH], 1),
        ([SET, "A='torchrun --nproc_per_node 2 t.py'", IGNORE, "$A", LAUNCH], 1),
        ([SET, "A='torchrun --nproc_per_node 2 t.py'", IGNORE, 'srun bash -c "$A"', LAUNCH], 1),
        (["#!/bin/bash", IGNORE, SET, LAUNCH, LAUNCH], 0),
        ([SET, IGNORE, "", LAUNCH, LAUNCH], 0),
        ([SET, LAUNCH, LAUNCH, "#trainguard: ignore[nodes-unused, RANKS-exceed-gpus]"], 0),
        ([SET, IGNORE, "ls", LAUNCH], 1),
        ([SET, "# trainguard: ignore[nodes-unused]", LAUNCH], 1),
    ],
)
def test_what_a_comment_covers(lines, left, judge):
    assert len(judge("\n".join(lines)).findings) == left


def test_a_comment_above_the_command_covers_its_json_config(judge, write):
    write(
        "ds.json",
        '{"gradient_clipping": 1, "train_batch_size": 8, "zero_optimization": {"stage": 4}}',
    )
    command = "torchrun t.py --deepspeed_config ds.json"
    (finding,) = judge(command).findings
    assert finding.origin.file == "ds.json"
    assert judge(f"ls\n# trainguard: ignore[{finding.rule}]\n{command}").findings == []


@pytest.mark.parametrize(
    ("comment", "said"),
    [("ignore[ranks-exceed-gpu]", "did you mean 'ranks-exceed-gpus'"), ("ignore", "name a rule")],
)
def test_a_comment_that_names_no_rule_is_reported(comment, said, cli, write):
    ran = cli("check", write("a.sh", f"# trainguard: {comment}\n{SET}\n{LAUNCH}"))
    assert ran.status == 1
    assert "a.sh:1: " in ran.err
    assert said in ran.err


@pytest.mark.parametrize(
    ("env", "toml", "left"),
    [
        ({"TRAINGUARD": "off"}, "", 1),
        ({"TRAINGUARD_DISABLE": "ranks-exceed-gpus"}, "", 0),
        ({}, '[rules]\nranks-exceed-gpus = "off"', 0),
        ({}, 'mode = "off"\n[rules]\nranks-exceed-gpus = "report"', 1),
    ],
)
def test_toggles(env, toml, left, judge, write):
    write("trainguard.toml", toml)
    assert len(judge(f"{SET}\n{LAUNCH}", env=env).findings) == left


def test_a_disabled_plugin_reads_nothing(judge):
    assert judge("deepspeed t.py", env={"TRAINGUARD_DISABLE": "deepspeed"}).launches == []


def test_a_mistaken_toggle_is_printed(cli, write, monkeypatch):
    monkeypatch.setenv("TRAINGUARD_DISABLE", "ranks-exced-gpus")
    assert "did you mean 'ranks-exceed-gpus'" in cli("check", write("a.sh", LAUNCH)).err


@pytest.mark.parametrize(
    ("comment", "config", "left"),
    [
        ("", "", ["error recipe-unknown-key"]),
        ("", 'disable = ["megatron"]', ["error recipe-unknown-key"]),
        ("# trainguard: ignore[trainer-invalid-flag]", "", []),
        ("", 'disable = ["trainer-invalid-flag"]', []),
        ("", 'disable = ["accelerate"]', []),
    ],
)
def test_silencing_the_trainers_flags_also_covers_a_tools_flags(comment, config, left):
    script = f"torchrun -m trl.scripts.sft --model_name_or_path m --warmup_ratio 0.1 {comment}"
    versions = {"trl": "1.21.0", "transformers": "5.27.1"}
    assert alarms(check_script(script, {"trainguard.toml": config}, assume=versions)) == left
