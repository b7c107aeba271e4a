"""Plugins that are installed beside the built-in ones, each checked in a fresh process."""

import json
import sys

import pytest

from tests.support.processes import environment, run
from trainguard.engine.registry import Registry

HEAD = "from trainguard.api import *\nfrom trainguard.hookspecs import hookimpl\n"
FAULTY = "torchrun --nproc_per_node 4 t.py"


@pytest.fixture
def check_with(write, here):
    def check_with(source, script=FAULTY):
        write("site/toy.py", HEAD + source)
        write("site/toy-1.0.dist-info/METADATA", "Name: toy\nVersion: 1.0\n")
        write("site/toy-1.0.dist-info/entry_points.txt", "[trainguard]\ntoy = toy\n")
        command = [sys.executable, "-m", "trainguard", "check", write("a.sh", script)]
        env = environment(
            PYTHONPATH=here / "site", TRAINGUARD_DEBUG=None, CUDA_VISIBLE_DEVICES=None
        )
        done = run(*command, "--gpus-per-node=2", "--format=json", env=env, cwd=here)
        report = json.loads(done.stdout)
        reasons = " ".join(each["reason"] for each in report["not_checked"])
        return [each["rule"] for each in report["findings"]], reasons

    return check_with


@pytest.mark.parametrize(
    ("kind", "body", "reported"),
    [
        ("wrapper", "return (yield)", False),
        ("wrapper", "yield", False),
        ("hookwrapper", "yield", False),
        ("wrapper", "1 / 0; yield", True),
        ("wrapper", "yield; 1 / 0", True),
    ],
)
def test_a_wrapper_hides_no_finding(kind, body, reported, check_with):
    hooks = ("rules()", "read_launcher(command, launch)", "resolve(launch)", "frameworks()")
    source = "".join(f"@hookimpl({kind}=True)\ndef trainguard_{h}:\n    {body}\n" for h in hooks)
    rules, reasons = check_with(source)
    assert rules == ["ranks-exceed-gpus"]
    assert ("the plugin toy" in reasons) == reported


def test_a_misspelt_hook_is_reported(check_with):
    rules, reasons = check_with("@hookimpl\ndef trainguard_rule():\n    return []\n")
    assert rules == ["ranks-exceed-gpus"]
    assert "trainguard_rule of the plugin toy" in reasons
    assert "did you mean 'trainguard_rules'" in reasons


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def trainguard_rules():\n    return []\n", "it lacks @hookimpl"),
        ("@hookimpl\ndef trainguard_rules():\n    return [print]\n", "print is not a Rule"),
        ("@hookimpl\ndef trainguard_frameworks():\n    return ['x']\n", "x is not a Framework"),
        ("raise SystemExit(0)\n", "it exits when it is imported"),
    ],
)
def test_a_plugins_mistake_is_reported_and_hides_no_finding(source, cause, check_with):
    rules, reasons = check_with(source)
    assert rules == ["ranks-exceed-gpus"]
    assert cause in reasons


def test_a_duplicate_id_is_reported_and_the_built_in_rule_stays(check_with):
    rules, reasons = check_with(
        "silent = rule('ranks-exceed-gpus', 'error')(lambda launch: ())\n"
        "@hookimpl\ndef trainguard_rules():\n    return [silent]\n"
    )
    assert rules == ["ranks-exceed-gpus"]
    assert "the rule ranks-exceed-gpus of the plugin toy was skipped" in reasons


def test_a_plugin_that_cannot_be_imported_is_reported(check_with):
    rules, reasons = check_with("import absent_module\n")
    assert rules == ["ranks-exceed-gpus"]
    assert "the plugin toy was skipped" in reasons


def test_what_any_plugin_reads_counts_as_read(check_with, write):
    for name in ("read", "peeked"):
        write(f"{name}.yaml", "a: 1")
    _, reasons = check_with(
        "@hookimpl\ndef trainguard_read_program(launch):\n"
        "    launch.program.files.read('read.yaml')\n"
        "    launch.program.files.text_at_hand('peeked.yaml')\n"
        "    launch.sections['toy'] = Settings.of({'a.stored': 1})\n"
        "    launch.mark_read(launch.program.words[-1])\n",
        "torchrun t.py read.yaml peeked.yaml a.stored=1 a.left=2 a.marked=3",
    )
    names = ("read.yaml", "peeked.yaml", "a.stored", "a.left", "a.marked")
    assert [name for name in names if name in reasons] == ["peeked.yaml", "a.left"]


def test_a_plugin_is_disabled_with_the_one_that_it_builds_on():
    registry = Registry({"accelerate"})
    assert "transformers" not in registry.plugins
    assert (registry.disabled_with["transformers"], registry.problems) == ("accelerate", [])
