"""What would take too long is refused with its cause, or is unknown."""

import re

import pytest

from tests.support.scripts import launch, read
from trainguard.model.files import InputError
from trainguard.model.holes import has_hole
from trainguard.shell import limits


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("while true; do :; done", "job.sh:1: this loop goes on past the limit of 10,000 rounds"),
        ("for a in {1..999}; do for b in {1..999}; do :; done; done", "100,000 steps"),
        ("f() { f; }; f", "f calls itself"),
        ("echo 'source ./a' > a; source ./a", "./a calls itself"),
        ("A='eval $A'; eval $A", "eval calls itself"),
        ("A=x; while [ 2 ]; do A=$A$A; done", "longer than the limit of 1,048,576 characters"),
        ("L=(x); while [ 2 ]; do L+=(${L[@]}); done", "longer than the limit of 10,000 words"),
        ("echo {1..99999999999}", "longer than the limit of 10,000 words"),
        ("echo " + "{a,b}" * 30, "longer than the limit of 10,000 words"),
        ("for i in {1..3000}; do probe $i; done", "limit of 2,000 commands"),
        ("\n" * 60000, "limit of 50,000 lines"),
        ("$(" * 5000, "nests deeper than the limit of 40 levels"),
        ("{ " * 5000, "nests deeper than the limit of 40 levels"),
        ("${A:-" * 5000, "nests deeper than the limit of 40 levels"),
        ("nohup " * 5000, "nests too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_refused(script, message, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", 60)
    with pytest.raises(InputError, match=re.escape(message)):
        read(script)


def test_time_is_limited(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0)
    with pytest.raises(InputError, match="limit of 0 s"):
        read("for i in {1..999}; do :; done")


@pytest.mark.parametrize(
    "value",
    [
        "$(echo $A | sed -E 's/(a*)*b//')",
        "$(echo $A | grep 'a*a*a*a*a*a*a*a*a*[b]')",
        "${A##*a*a*a*a*a*a*a*a*b}",
        "$(seq 10000 65535 | sort | head -n 1)",
        "$(B=B; echo $((B)))",
        "$(python -c 'print(9**9**9)')",
    ],
)
def test_what_would_take_too_long_is_unknown(value):
    assert has_hole(launch(f"A={'a' * 200}; torchrun {value}").words[1].text)


def test_an_endless_loop_around_a_launch_is_read_once():
    reading = read("while true; do torchrun t.py; done")
    assert len(reading.commands) == 1
    assert "never ends" in reading.unread[0].reason
