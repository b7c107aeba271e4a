"""No output shows a value that is neither a known setting's nor the subject of a finding."""

import json
import re
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainguard.api import is_secret_name
from trainguard.checking.excerpts import masked_line, masked_python_line
from trainguard.checking.masking import KnownSettings
from trainguard.util.redaction import Secrets

S = "Zq7SEKRETvalue91x"
BAD = "torchrun --nproc_per_node 16 train.py"
FORMATS = ("text", "json", "github")

SCRIPTS = [
    # A name or a form that gives it away.
    f"HF_TOKEN={S} {BAD}",
    f"{BAD} --hub_token 'two {S}' --api-key={S} -H 'Bearer {S}'",
    f"{BAD} --key ${{WANDB_API_KEY:-{S}}} hf_{S}{S}",
    f"wandb login --relogin {S}; {BAD}",
    f"PASSWORD={S}\ntorchrun --nnodes $PASSWORD t.py",
    f"DB_PASS={S}\ntorchrun --nnodes $DB_PASS t.py",
    "torchrun --nnodes $CALLERS_SECRET t.py",
    "source keys.env\ntorchrun --nnodes $AWS_SECRET_ACCESS_KEY t.py",
    f"source https://me:{S}@host/a\ntorchrun --rdzv_endpoint http://me:a/b@{S}@host/ t.py",
    f"{BAD} --deepspeed_config 'https://host/ds.json?sig={S}'",
    f"torchrun --hub_token \\\n  {S} --nproc_per_node 2 train.py",
    f"torchrun --rdzv_conf token={S},bad train.py",
    # Nothing gives it away.
    f"ANYTHING={S} {BAD}",
    f"ANYTHING='a {S}' OTHER=\"{S} b\" THIRD=a:{S}:b,{S}=c {BAD}",
    f"HOOK=https://chat.invalid/services/T0/B0/{S} {BAD}",
    f"{BAD} --mine {S} --other={S} -x{S} {S} {S}= {S}== a.b={S} # {S}",
    f'{BAD} --cfg "{{\\"mine\\": \\"{S}\\"}}" --more \'{{"a": ["{S}", "{S}:1"]}}\'',
    f"curl -u me:{S} host.invalid | login {S}; {BAD}",
    f'CMD="{BAD} --mine {S}"\n$CMD',
    f"X=${{MINE:-{S}}} Y=$(echo {S}) Z=`echo {S}` {BAD}",
    f"A=({S} --nproc_per_node 16); torchrun ${{A[@]:1}} train.py",
    f"torchrun --mine {S} --nproc_per_node 2 train.py",
    f"torchrun --nproc_per_node 16 MINE={S} train.py",
    f"MINE={S} accelerate launch --multi_gpu --num_processes 16 train.py --mine {S}",
    f"deepspeed --num_gpus 16 train.py --deepspeed --mine {S}",
    f"{BAD} --output_dir o --max_steps 1 --bf16 true my.thing={S}",
    f"llamafactory-cli train sft.yaml --mine={S}",
    # Text from a file.
    "torchrun --nproc_per_node 16 MINE=$(cat tok) train.py",
    "torchrun --nproc_per_node 2 --mine $(<tok) train.py",
    "torchrun --nnodes $(cat tok) train.py",
    "read X < tok; torchrun --rdzv_conf mine=$X,bad --nproc_per_node 2 train.py",
    f"source $(cat tok); {BAD} $(cat tok).yaml",
    "torchrun --rdzv_conf $(cut -d' ' -f2 pair),bad train.py",
    f"source ./crlf.env; {BAD}",
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_no_secret_is_printed(script, cli, write, monkeypatch):
    monkeypatch.setenv("CALLERS_SECRET", S)
    write("keys.env", f"export AWS_SECRET_ACCESS_KEY={S}")
    write("crlf.env", f"MINE={S}\r\n")
    write("sft.yaml", "stage: sft\n")
    write("tok", f"{S}\n")
    write("pair", f"me {S}\n")
    for style in FORMATS:
        ran = cli("check", "--gpus-per-node=8", "--format", style, write("a.sh", script))
        assert ran.status == 1
        assert "SEKRET" not in ran.out + ran.err


@pytest.mark.parametrize(
    "script",
    [
        "read X < word; torchrun $X train.py",
        "torchrun --mine $(<word) train.py",
        "torchrun --mine opensesame train.py",
        "accelerate launch --env A=opensesame --mine train.py",
        "deepspeed --launcher_args '-x A=opensesame' --num_gpus 16 train.py",
        f"""{BAD} --output_dir o --bf16 --deepspeed '{{"mine": "opensesame", "a":}}'""",
    ],
)
def test_a_password_that_is_an_ordinary_word_is_not_printed(script, cli, write):
    write("word", "opensesame\n")
    for style in FORMATS:
        ran = cli("check", "--gpus-per-node=8", "--format", style, write("a.sh", script))
        assert ran.status in (0, 1)
        assert "opensesame" not in ran.out + ran.err


def test_a_config_line_shows_only_known_settings(cli, write):
    config = {"train_batch_size": -1, "comet": {"api_key": S}, "mine": [S]}
    config["optimizer"] = {"type": "AdamW", "params": {"mine": S}}
    out = cli("check", write("ds.json", json.dumps(config))).out
    assert '"train_batch_size": -1' in out and '"type": "AdamW"' in out
    assert "SEKRET" not in out


@pytest.mark.parametrize("line", [f"mine: {S}", f"hub_token: *{S}", f"mine: *{S}", f"mine: !{S} x"])
def test_a_fault_in_a_yaml_key_does_not_show_its_value(line, cli, write):
    write("a.yaml", f"distributed_type: MULTI_GPU\n{line}\n")
    ran = cli("check", write("a.sh", "accelerate launch --config_file a.yaml t.py"))
    assert (ran.status, "SEKRET" in ran.out) == (1, False)


@pytest.mark.parametrize("line", ["N=$(nvidia-smi -L | wc -l)", "- --nnodes=$(WORLD_SIZE)"])
def test_commands_and_references_are_not_values(line):
    assert masked_line(line, KnownSettings([]), "") == line


def test_a_line_of_python_keeps_its_code():
    line = f"""out = self.lm(batch["input_ids"], '{S}', "a\\"{S}").loss  # {S}"""
    expected = """out = self.lm(batch["input_ids"], '***', "***").loss  # ***"""
    assert masked_python_line(line, "") == expected


def test_known_settings_and_the_subject_stay_readable(cli, write):
    line = "NCCL_DEBUG=INFO CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node 4 train.py"
    line += " --output_dir out/a --bf16 true --max_steps 5 --hub_token $HF_TOKEN"
    assert f"| {line}\n" in cli("check", write("a.sh", line)).out
    out = cli("check", write("a.sh", "MINE=abc torchrun --nnodes many t.py --name run1")).out
    assert "| MINE=*** torchrun --nnodes many t.py --name ***\n" in out


def test_a_number_or_a_known_setting_from_a_file_is_shown(cli, write):
    write("count", "1024\n")
    write("backend", "nccl\n")
    script = "torchrun --nproc_per_node $(cat count) t.py\ntorchrun --rdzv_backend $(<backend) t.py"
    out = cli("check", write("a.sh", script), "--gpus-per-node=8").out
    assert "--nproc_per_node 1024" in out
    assert "--rdzv_backend nccl" in out


@pytest.mark.parametrize(
    "before",
    [
        "# the secret nproc_per_node trick",
        "prepare --input_key nproc_per_node",
        "grep -q x notes.yaml",
    ],
)
def test_ordinary_words_do_not_garble_a_finding(before, judge, write):
    write("notes.yaml", "# This starts ranks on a node.\nnproc_per_node: 16\nranks: node\n")
    plain = judge(f"\n{BAD}", gpus_per_node=8).findings
    assert judge(f"{before}\n{BAD}", gpus_per_node=8).findings == plain != []


@pytest.mark.parametrize("value", ["bfloat16", "$PRECISION"])
def test_a_refused_value_of_a_known_setting_is_shown(value, judge, write):
    write("env.sh", "PRECISION=bfloat16\nOTHER=1\n")
    script = f"source env.sh\naccelerate launch --mixed_precision {value} t.py --mine bfloat16"
    assert "--mixed_precision bfloat16" in judge(script).findings[0].message


def test_one_files_values_do_not_garble_the_report_on_another(cli, write):
    write("a.sh", "source env.sh\ntorchrun t.py strategy=megatron")
    write("env.sh", "NAME=llama3_8b\nsource lib/tools.sh\n")
    write("b.sh", "torchrun t.py --plan llama3_8b/ppo_megatron.yaml")
    assert "***" not in cli("check", "a.sh", "b.sh").out


def test_any_number_of_secrets_is_remembered():
    values = [f"{S}{index}" for index in range(500)]
    secrets = Secrets([f"A_TOKEN={each}" for each in values])
    assert secrets.hide(" ".join(values)) == " ".join(["***"] * 500)


@given(st.text("abc123", min_size=4, max_size=300))
def test_a_secret_of_any_length_is_masked_whole(value):
    secrets = Secrets()
    secrets.add(value)
    assert secrets.hide(f"is {value}.") == "is ***."


@pytest.mark.parametrize("unit", ["a_token=", "key.", "://a:", "&a", "sshpass "])
def test_masking_a_huge_text_comes_to_an_end(unit):
    text = unit * 30_000
    assert S not in Secrets([text]).hide(f"{text} @ password={S}")


def test_a_forgotten_separator_prints_no_value(cli, capsys):
    with pytest.raises(SystemExit):
        cli("check", "torchrun", "t.py", f"--mine={S}", "--other", S)
    err = capsys.readouterr().err
    assert "--mine" in err and "go after --" in err
    assert "SEKRET" not in err


def test_estimate_masks_its_errors(cli, write):
    script = f"torchrun t.py --output_dir o --bf16 --model_name_or_path https://me:{S}@host/model"
    ran = cli("estimate", "memory", write("a.sh", script))
    assert ran.status == 2
    assert "host/model" in ran.err and "SEKRET" not in ran.err


SECRET_NAMES = """HF_TOKEN HF_TOKEN_WRITE SECRET_KEY_BASE DB_PASS MYSQL_PWD PGPASSWORD --hub-token
comet.api_key apikey accessToken db_password_file WANDB_API_KEY SLACK_WEBHOOK_URL GITHUB_PAT"""
ORDINARY_NAMES = """PWD PATH --tokenizer-type max_tokens pad_token eos_token_id --json-keys author
--moe-token-dispatcher-type --calculate-per-token-loss TOKEN_DISPATCHER num_key_value_heads"""


def test_the_definition_of_a_secret_name():
    assert [name for name in SECRET_NAMES.split() if not is_secret_name(name)] == []
    assert [name for name in ORDINARY_NAMES.split() if is_secret_name(name)] == []


_AROUND = st.text(string.punctuation + "  aB1", max_size=12)


@settings(max_examples=400)
@given(_AROUND, _AROUND)
def test_no_punctuation_around_an_unknown_value_reveals_it(before, after):
    line = f"{before}{S}{after}"
    if not re.search(rf"\$\W{{0,3}}\w*{S}|\$\(\(", line):  # then it is the name of a variable
        assert "SEKRET" not in masked_line(line, KnownSettings([]), "")
