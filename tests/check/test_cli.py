import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import trainguard
from trainguard.checking import inputs
from trainguard.model.files import InputError

GOOD = "torchrun --nproc_per_node 2 t.py\n"
BAD = "CUDA_VISIBLE_DEVICES=0 torchrun \\\n  --nproc_per_node 2 \\\n  t.py\n"
DOUBTFUL = "torchrun t.py --nproc_per_node 2\n"


@pytest.mark.parametrize(
    ("script", "options", "status"),
    [(GOOD, [], 0), (BAD, [], 1), (DOUBTFUL, [], 0), (DOUBTFUL, ["--strict"], 1), ("ls", [], 2)],
)
def test_exit_status(script, options, status, cli, write):
    assert cli("check", write("a.sh", script), *options).status == status


def test_text(cli, write):
    (finding,) = trainguard.check(write("a.sh", BAD)).findings
    assert cli("check", "a.sh", "--gpus-per-node", "8").out == (
        "a.sh:1: torchrun t.py: 1 node x 8 GPUs, 2 ranks\n\n"
        f"error[ranks-exceed-gpus]: {finding.message}\n"
        " --> a.sh:2\n"
        "  |\n"
        "2 |   --nproc_per_node 2 \\\n"
        "  |\n"
        f"  = fix: {finding.fix}\n\n"
        "Found 1 error in 1 launch.\n"
    )


def test_colour_is_for_terminals(cli, write, monkeypatch):
    plain = cli("check", write("a.sh", BAD)).out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    coloured = cli("check", "a.sh").out
    assert coloured != plain == re.sub("\x1b.*?m", "", coloured)
    monkeypatch.setenv("NO_COLOR", "1")
    assert cli("check", "a.sh").out == plain


def test_what_is_not_checked_names_the_option_once(cli, write):
    out = cli("check", write("a.sh", GOOD * 2)).out
    assert out.count("pass --gpus-per-node [ranks-exceed-gpus]") == 1
    assert out.endswith("not everything could be checked.\n")


def test_json(cli, write, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    out = cli("check", "--format=json", write("a.sh", BAD[:-1] + " --token $HF_TOKEN")).out
    report = json.loads(out)
    assert "hf_secret" not in out
    assert [list(each) for each in report["findings"]] == [
        ["rule", "severity", "message", "fix", "file", "line"]
    ]
    expected = {"launcher": "torchrun", "program": "t.py", "world_size": 2, "gpus_per_node": None}
    assert report["launches"][0].items() >= expected.items()


def test_a_token_in_the_source_line_is_hidden(cli, write):
    script = "HF_TOKEN=hf_a torchrun t.py --nproc_per_node 2 --api-key hf_b --max_tokens 5"
    out = cli("check", write("a.sh", script)).out
    assert "HF_TOKEN=*** torchrun t.py --nproc_per_node 2 --api-key *** --max_tokens 5" in out


def test_github_annotations_are_escaped(cli, write):
    script = write("a,b:c.sh", "torchrun --nnodes $'50%\\n::error::x' t.py")
    lines = cli("check", "--format=github", script).out.splitlines()
    assert lines[0].startswith("::error file=a%2Cb%3Ac.sh,line=1,title=trainguard (torchrun-")
    assert "--nnodes 50%25\\n::error::x is not" in lines[0]
    assert "%0Afix: " in lines[0]
    assert [line for line in lines[1:] if line.startswith("::error")] == []


def test_control_characters_and_stray_bytes_stay_text(cli, write):
    script = write("a\x1b.sh", b"torchrun --nnodes '\x1b[2J\xff\xe2\x80\xae' t.py # \x07\n")
    for style in ("text", "github", "json"):
        out = cli("check", "--format", style, script).out
        assert "nnodes" in out
        assert out.replace("\n", "").isprintable()


def test_a_huge_value_is_cut_short(cli, write):
    script = f"CUDA_VISIBLE_DEVICES={','.join(map(str, range(50_000)))},0 torchrun t.py"
    out = cli("check", write("a.sh", script)).out
    assert "49999,0 lists 0 twice" in out
    assert len(out) < 2000


def test_the_same_finding_from_a_loop_is_said_once(cli, write):
    out = cli("check", write("a.sh", f"for lr in 1 2 3; do\n{BAD[:-1]} --lr $lr\ndone")).out
    assert out.count("error[") == 1
    assert "2 ranks (3 times)" in out


def test_a_guard_is_mentioned_only_if_it_would_act(cli, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1] / "cases/accelerate/hybrid-two-of-eight-gpus")
    words = ("check", "launch.sh", "--gpus-per-node", "8")
    assert "guard: would repair this" in cli(*words).out
    monkeypatch.setenv("TRAINGUARD", "report")
    assert "guard:" not in cli(*words).out


def test_arguments_reach_the_script_and_a_command_needs_no_file(cli, write):
    script = write("a.sh", "torchrun --nproc_per_node $1 t.py")
    assert cli("check", script, "--gpus-per-node", "4", "--", "4").status == 0
    assert cli("check", script, "--gpus-per-node", "4", "--", "5").status == 1
    assert cli("check", "--", "torchrun", "--nnodes", "0", "t.py").status == 1
    assert cli("check", "--", "N=0; torchrun --nnodes $N t.py").status == 1


def test_files_may_follow_an_option(cli, write):
    assert cli("check", write("a.sh", GOOD), "--nodes", "1", write("b.sh", BAD)).status == 1


@pytest.mark.parametrize(
    ("text", "section"),
    [
        ('{"zero_optimization": {"stage": 2}}', "deepspeed"),
        ("distributed_type: MULTI_GPU\nnum_processes: 2\n", "accelerate"),
    ],
)
def test_a_file_is_known_by_its_content(text, section, write):
    (launch,) = trainguard.check(write("config.sh", text)).launches
    assert (launch.launcher, section in launch.sections) == (None, True)
    assert trainguard.check(write("script.json", GOOD)).launches[0].launcher == "torchrun"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("ls", "no launch found"),
        ("", "the file is empty"),
        ('```json\n{"train_batch_size": 8}\n```', "Markdown fence"),
        ("#!/bin/bash\r" + GOOD.replace("\n", "\r"), "bare carriage return"),
        (f"cat <<EOF > a.json\n1\nEOF \n{GOOD}", "blanks around EOF on line 3"),
        ('{"name": "a"}', "not a config that a plugin knows"),
        ("jobs:\n  - run: |\n      torchrun --nnodes 0 t.py\n", "not a config that a plugin knows"),
        ("torchrun\xa0t.py", "the space after torchrun is not a plain one"),
        ("import torch\n", "this is a Python program"),
    ],
)
def test_no_launch_is_never_clean(text, said, cli, write):
    ran = cli("check", write("a", text))
    assert ran.status == 2
    assert said in ran.out
    assert ran.out.endswith("No launch found, so no launch was checked.\n")


def test_one_bad_file_hides_no_other(cli, write):
    ran = cli("check", "--format=json", "gone.sh", write("b.bin", b"\0"), write("a.sh", BAD))
    report = json.loads(ran.out)
    assert (ran.status, len(report["findings"]), len(report["unusable"])) == (2, 1, 2)
    assert "gone.sh: No such file" in ran.err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "nothing to check"),
        (["/dev/null"], "not a regular file"),
        (["big.sh"], "larger than the limit of 1 MiB"),
        (["a.sh", "--nodes", "0"], "--nodes 0"),
        (["a.sh", "--gpu", "H1OO"], "H100"),
        (["a.sh", "--assume", "deepspeed=0.19"], "expected PACKAGE==VERSION"),
        (["a.sh", "--assume", "deepsped==0.19.3"], "did you mean 'deepspeed'"),
        (["a.sh", "--assume", "megatron==0.16.1"], "did you mean 'megatron-core'"),
    ],
)
def test_unusable_input_leaves_stdout_json(words, said, cli, write):
    write("a.sh", GOOD)
    write("big.sh", b"#" * (2**20 + 1))
    ran = cli("check", "--format", "json", *words)
    assert (ran.status, json.loads(ran.out)["findings"]) == (2, [])
    assert said in ran.err


def test_a_bug_on_one_file_hides_no_other(write, monkeypatch):
    monkeypatch.delenv("TRAINGUARD_DEBUG")
    real = inputs.load
    monkeypatch.setattr(inputs, "load", lambda path: real(path) if path == "a.sh" else 1 / 0)
    report = trainguard.check("b.sh", write("a.sh", BAD))
    assert len(report.findings) == 1
    assert "b.sh: trainguard failed on it with ZeroDivisionError" in report.unusable[0]


def test_a_missing_argument_names_its_remedy(cli, write):
    script = write("a.sh", "torchrun --nproc_per_node $1 t.py")
    assert "arguments after --" in cli("check", script, "--gpus-per-node", "4").out


def test_the_api_raises_if_nothing_can_be_read():
    with pytest.raises(InputError, match=r"gone\.sh"):
        trainguard.check("gone.sh")


def test_the_commit_hook_fails_on_faults_alone(cli, write):
    (hook,) = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
    words = hook["entry"].split()[1:]
    others = [write("a.sh", "ls"), write("b.json", "[1]"), write("c.sh", "if ("), write("d", b"\0")]
    assert cli(*words, *others) == (0, "", "")
    assert cli(*words, *others, write("job.sbatch", BAD)).status == 1
    assert re.search(hook["files"], "job.sbatch")


def test_nothing_is_run_or_written_and_no_framework_is_imported(write, here):
    write("a.sh", "touch made; echo $(touch made) > made\n" + GOOD)
    program = "import sys, trainguard; trainguard.check('a.sh'); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert not {"torch", "deepspeed", "accelerate", "yaml", "hjson"} & set(done.stdout.split())
    assert [path.name for path in here.iterdir()] == ["a.sh"]
