"""What cannot be known spreads, and hides no more than it must."""

import pytest

from tests.support.scripts import launch, launches, line, read
from trainguard.model.holes import has_hole
from trainguard.model.settings import NotKnown, Unknown


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("script", "arguments"),
    [
        ("torchrun $X ${Y:-d} $1 ${2:-e} $@ ${Z:-}", "${X} d ${1} e"),
        ('if [ -z "$X" ]; then X=8; fi; torchrun $X', "8"),
        ('[ "x$X" = x ] && X=8; torchrun $X', "8"),
        ("X=$1; torchrun ${X:-8} ${Y:+--y}", "8"),
        ("A+=' --a'; torchrun $A", "--a"),
        ('if [ -z "$X" ]; then echo usage; exit 1; fi; torchrun $X', "${X}"),
        ("usage() { exit 1; }; [ $# -lt 1 ] && usage; T=2; torchrun $1 $T", "${1} 2"),
        ("X=${X:?needed}; [ -f data.bin ] || exit 1; torchrun $X", "${X}"),
        ("T=1; while [ $# -gt 0 ]; do T=$1; shift; done; torchrun $T", "1"),
        ("A=$1; shift; f() { torchrun $A $1; }; f $@", "${1} ${2}"),
        ("f() { torchrun a $1; }; f", "a"),
        ('f() { [ -z "$X" ] && return 1; torchrun $X; }; f', "${X}"),
        ("probe || exit 1; torchrun a", "a"),
        ("if probe; then T=2; else T=2; fi; torchrun $T", "2"),
        ("if probe; then T=2; else T=4; exit 1; fi; torchrun $T", "2"),
        ("if probe; then T=2; else T=4; fi; torchrun $T", "<the value of T after line 1>"),
        (
            "A='--a 1'; probe && A+=' --b'; torchrun $A --c",
            "--a 1 <the value of A after line 1> --c",
        ),
        ('A=(--a 1); probe && A+=(--b); torchrun "${A[@]}"', "--a 1 <the value of A after line 1>"),
        ("probe && T=2 && torchrun $T", "2"),
        ("f() { T=1; probe && return; T=2; }\nf; torchrun $T", "<the value of T after line 1>"),
        ("f() { probe && return; exit 1; }; f; torchrun a", "a"),
        (
            "for i in 1 2; do T=$i; probe && break; done; torchrun $T",
            "<the value of T after line 1>",
        ),
        ("while true; do torchrun a && break; sleep 9; done", "a"),
        ("D=<path to data>\ntorchrun $D <size>", "<path to data at line 1> <size at line 2>"),
        ("P=$X/models/7b.json; torchrun ${P##*/} $(dirname $P)", "7b.json ${X}/models"),
        ("N=$X; torchrun $((0 && N)) $(echo N=$N | sed s/N/M/g)", "0 M=${X}"),
    ],
)
def test_arguments(script, arguments):
    assert line(launch(script)) == arguments


@pytest.mark.parametrize(
    "script",
    [
        "T=$((X * 2))",
        "T=$((1 / 0))",
        "T=${#X}",
        "T=${X%.*}",
        "L=($X); T=${#L[@]}",
        "L=($X b); T=${L[1]}",
        "T=0; for n in $(probe); do T=$((T + 1)); done",
        "T=0; probe | while read n; do :; done; while probe; do T=$((T + 1)); done",
        "read -p 'name? ' N; read -p 'size? ' T",
        "T=$(probe | wc -l)",
        "T=$(wc -l < absent)",
        "T=$(if probe; then echo 1; else echo 2; fi)",
        "T=1; [ $X = big ] && T=2",
        "T=1; case $1 in big) T=2;; esac",
        "source site.env; T=${T:-1}",
        "T=$(nvidia-smi -L | wc -l)",
        'M=; while getopts m: o; do M=$OPTARG; done; [ -z "$M" ] && exit 1; T=$M',
    ],
)
def test_unknown_results(script):
    assert has_hole(launch(f"{script}\ntorchrun $T").words[1].text)


def test_an_unknown_result_is_explained_by_its_cause():
    assert Unknown.within(launch("torchrun $((NODES * 8))").words[1].text).remedy == (
        "export NODES before checking"
    )


def test_distinct_results_are_distinct_holes():
    words = launch("A=$(date); torchrun $A $A $(date) $((X + 1)) $((X + 2))").words[1:]
    assert len({word.text for word in words}) == 4


def test_both_branches_keep_their_launches():
    script = "case $1 in a) T=1; torchrun $T;; b) T=2; torchrun $T;; *) exit 1;; esac"
    assert [line(each) for each in launches(script)] == ["1", "2"]
    assert [line(each) for each in launches(script, args=["b"])] == ["2"]


def test_a_launcher_chosen_by_an_unknown_condition():
    script = "if probe; then L='torchrun --n 2'; else L=python; fi; $L train.py"
    assert [each.words[0].text for each in read(script).commands] == ["probe", "torchrun", "python"]


@pytest.mark.parametrize("wrapper", ["$PREFIX", "/site/profile -o x", "python submit.py --"])
def test_a_launch_behind_an_unknown_wrapper_has_no_placement(wrapper):
    command = launch(f"#SBATCH -N 2\n{wrapper} torchrun train.py")
    assert not command.placement.batch
    assert not command.placement.nodes.known


def test_an_exit_before_any_launch_is_reported():
    (unread,) = read("T=3\n((T % 2)) && exit 1\ntorchrun").unread
    assert unread.reason == "job.sh:2: the script exits here, before any launch"


@pytest.mark.parametrize(
    "count",
    [
        "$(nvidia-smi -L | wc -l)",
        "$(nvidia-smi --query-gpu=name --format=csv,noheader | wc -l)",
        "$(python3 -c 'import torch; print(torch.cuda.device_count())')",
        "$(python -c 'print(8 // 2)')",
        "$(echo '9 / 2' | bc)",
    ],
)
def test_counts(count):
    assert line(launch(f"torchrun {count}", gpus=4)) == "4"


def test_only_torch_heeds_visible_devices():
    counts = "$(nvidia-smi -L | wc -l) $(python -c 'import torch;print(torch.cuda.device_count())')"
    assert line(launch(f"export CUDA_VISIBLE_DEVICES=2,3; torchrun {counts}", gpus=8)) == "8 2"


@pytest.mark.parametrize(
    ("setup", "gap"),
    [
        ("export A=1; mkdir -p out; pip list", False),
        ('source venv/bin/activate; eval "$(conda shell.bash hook)"; conda activate x', False),
        ("module purge; module load cuda/12.4 gcc", False),
        ("if [ -f site.env ]; then source site.env; fi", False),
        ("module load site-nccl", True),
        ("source site.env", True),
        ("source /nowhere/.bashrc", True),
        ("export $(probe)", True),
        ('eval "$(probe)"', True),
    ],
)
def test_gap_in_the_environment(setup, gap):
    assert bool(launch(f"{setup}\ntorchrun").env.gap) == gap


def test_the_callers_environment_is_seen():
    command = launch("B=2; torchrun ${A:-0}", env={"A": "1"})
    assert (line(command), command.env.value("A"), command.env.get("B")) == ("1", "1", None)


def test_words_point_at_the_line_where_they_were_written():
    script = 'A="--a 1 \\\n  --b 2"\nL=(\n  --c\n)\nC="torchrun $A"\nbash -c "$C ${L[*]} \\\n --d"'
    lines = {word.text: word.origin.line for word in launch(script).words}
    assert lines == {"torchrun": 6, "--a": 1, "1": 1, "--b": 2, "2": 2, "--c": 4, "--d": 8}


def test_a_written_config_points_at_its_source(tmp_path):
    (tmp_path / "in.json").write_text('{\n"a": A,\n"b": ${B}\n}\n')
    script = (
        'N=4\ncat > a.json <<EOF\n{\n"n": $N\n}\nEOF\nsed s/A/$N/ in.json | B=5 envsubst > b.json'
    )
    files = launch(f"{script}\ntorchrun").files
    assert files.read("a.json") == ('{\n"n": 4\n}\n', ("job.sh", 3))
    assert files.read("b.json") == ('{\n"a": 4,\n"b": 5\n}\n', ("in.json", 1))


@pytest.mark.parametrize(
    "before",
    [
        "python make.py --out ds.json",
        "jq .a=1 base.json > ds.json",
        "yq -i .a=1 ds.json",
        "python - <<EOF\nopen('ds.json', 'w')\nEOF",
        "sed -i y/a/b/ ds.json",
        "probe && echo '{}' > ds.json",
        "cp /elsewhere/ds.json ds.json",
    ],
)
def test_a_config_that_may_have_changed_is_unknown(before, tmp_path):
    (tmp_path / "ds.json").write_text("{ }")
    with pytest.raises(NotKnown):
        launch(f"{before}\ntorchrun").files.read("ds.json")


def test_a_file_is_made_afresh_after_rm(tmp_path):
    (tmp_path / "hosts").write_text("stale\n")
    assert launch("rm -f hosts; echo a >> hosts; torchrun").files.read("hosts").text == "a\n"
    assert (tmp_path / "hosts").read_text() == "stale\n"


def test_a_submission_tool_may_rewrite_the_launchers_options():
    command = launch("python submit.py -- torchrun --nnodes 2 t.py --a '$LATER' --b 1")
    assert (
        line(command)
        == "<the list of launcher options> t.py --a <a value of the submitted job> --b 1"
    )


def test_an_absent_file_is_certain_only_if_nothing_may_make_it(tmp_path):
    (tmp_path / "ds.json").write_text("{}")
    files = launches("mkdir out; torchrun --config ds.json; torchrun")[1].files
    assert (files.read("ds.json").text, files.doubt) == ("{}", None)
    for before in ("python prepare.py", "cd absent", "source absent.sh"):
        assert launch(f"{before}; torchrun").files.doubt


@pytest.mark.parametrize(
    ("count", "expected"),
    [
        ("nvidia-smi -L | grep -c '^GPU'", "4"),
        ("nvidia-smi -L | grep UUID | wc -l", "4"),
        ("nvidia-smi -L | grep -c H100", "<the output of grep>"),
        ("if command -v nvidia-smi >/dev/null; then nvidia-smi -L | wc -l; else echo 1; fi", "4"),
    ],
)
def test_gpus_are_counted_where_their_names_do_not_matter(count, expected):
    assert line(launch(f"torchrun $({count})", gpus=4)) == expected


@pytest.mark.parametrize("pattern", [r"^\s*use_vllm:\s*true", r"use_vllm *: *(true|yes)"])
@pytest.mark.parametrize(("value", "ranks"), [("true", "7"), ("false", "8")])
def test_grep_passes_over_a_long_line_that_cannot_match(pattern, value, ranks, tmp_path):
    (tmp_path / "r.yaml").write_text(f"chat_template: {'x' * 50_000}\nuse_vllm: {value}\n")
    script = f"N=8; if grep -qE '{pattern}' {tmp_path}/r.yaml; then N=7; fi; torchrun $N"
    assert line(launch(script)) == ranks


def test_an_unknown_value_is_described_without_an_invented_name():
    word = launch("torchrun $(date | awk -f x)").words[1]
    assert word.setting("x").unknown.reason == "the output of awk is not known before the job runs"


def test_a_program_from_which_is_followed():
    assert launch("$(which srun) -N2 $(which torchrun) t.py").placement.nodes.value == 2


def test_an_unknown_node_count_names_the_option_that_gives_it():
    command = launch("#!/bin/bash\n#SBATCH --gres=gpu:8\ntorchrun --nnodes $SLURM_NNODES train.py")
    assert command.words[2].setting("--nnodes").unknown.remedy == "--nodes"
