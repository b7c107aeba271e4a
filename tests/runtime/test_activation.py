"""The import hook and the patches, on a toy plugin and in fresh interpreters."""

import sysconfig
import textwrap

import pytest

from tests.support.processes import ROOT, environment, python

PLUGIN = """
from trainguard.hookspecs import Guard, hookimpl

def double(call):
    call.set("size", call.get("size") * 2)

def broken(call):
    call.set("size", 0)
    raise KeyError("oops")

@hookimpl
def trainguard_guards():
    return [
        Guard("toy-double", "toy.inner:build", before=double),
        Guard("toy-method", "toy.inner:Engine.make", before=double),
        Guard("toy-broken", "toy.inner:fragile", before=broken),
        Guard("toy-moved", "toy.moved:gone", before=double),
    ]
"""
INNER = """
def build(size=1):
    return size

def fragile(size):
    return size

class Engine:
    @classmethod
    def make(cls, size):
        return size
"""


@pytest.fixture
def script(tmp_path):
    """Runs code beside a framework `toy`. An empty `transformers` wakes trainguard cheaply."""
    for name, text in {
        "toy_plugin.py": PLUGIN,
        "toy_plugin-1.dist-info/METADATA": "Name: toy-plugin\nVersion: 1\n",
        "toy_plugin-1.dist-info/entry_points.txt": "[trainguard]\ntoy = toy_plugin\n",
        "toy/__init__.py": "import transformers\nfrom toy.inner import Engine, build, fragile\n",
        "toy/inner.py": INNER,
        "toy/moved.py": "",
        "transformers.py": "",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(code, *options, **variables):
        (tmp_path / "main.py").write_text(textwrap.dedent(code))
        return python(*options, "main.py", cwd=tmp_path, env=environment(**variables))

    return run


def test_start_up_loads_only_the_hook(script):
    done = script("""
        import importlib.util, sys
        importlib.util.find_spec("torch")
        print(sorted(name for name in sys.modules if name.startswith(("trainguard", "pluggy"))))
    """)
    assert done.output == "['trainguard', 'trainguard._boot']\n"


def test_guards_attach_by_every_name_and_leave_the_module_as_it_was(script):
    done = script("""
        import inspect, pickle, toy
        print(toy.build(), toy.inner.build(size=2), toy.Engine.make(3))
        print(type(toy.inner.__loader__).__name__, inspect.signature(toy.build))
        print(pickle.loads(pickle.dumps(toy.build)) is toy.build)
    """)
    assert done.output == "2 4 6\nSourceFileLoader (size=1)\nTrue\n"


@pytest.mark.parametrize("variables", [{"TRAINGUARD": "off"}, {"TRAINGUARD_DISABLE": "toy"}])
def test_switched_off(script, variables):
    assert script("import toy; print(toy.build())", **variables).output == "1\n"


def test_off_in_a_config_file(script, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.trainguard]\nmode = "off"\n')
    assert script("import toy; print(toy.build())").output == "1\n"


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_child_processes_are_guarded(script, method):
    done = script(f"""
        import multiprocessing
        def child():
            import toy
            print(toy.build())
        if __name__ == "__main__":
            process = multiprocessing.get_context({method!r}).Process(target=child)
            process.start()
            process.join()
    """)
    assert done.output == "2\n"


def test_activate_works_late_and_twice_and_can_be_undone(script):
    path = [ROOT / "src", *ROOT.glob("plugins/*"), sysconfig.get_path("purelib")]
    done = script(
        """
        from toy import build as renamed
        import toy, trainguard
        print(renamed())
        trainguard.activate()
        trainguard.activate()
        kept = [toy.build]
        print(renamed(), toy.build())
        trainguard.deactivate()
        print(renamed(), toy.build(), kept[0](), toy.Engine.make(1))
        """,
        "-S",
        PYTHONPATH=":".join(map(str, path)),
    )
    assert done.output == "1\n2 2\n1 1 1 1\n"


def test_a_function_can_be_pickled_after_its_guard_is_retired(script):
    done = script("""
        import pickle, toy
        from trainguard.live import retire
        kept = [toy.build]
        retire("toy-double")
        print(pickle.loads(pickle.dumps(kept[0])) is toy.build, toy.build())
    """)
    assert done.output == "True 1\n"


def test_a_warning_at_import_is_attributed_to_the_importer(script, tmp_path):
    (tmp_path / "transformers.py").write_text("import warnings; warnings.warn('old', stacklevel=2)")
    assert "main.py:1: UserWarning: old" in script("import transformers").stderr


@pytest.mark.parametrize(
    "stub",
    [
        "sys.modules['deepspeed'] = mock.MagicMock()",
        "sys.modules['deepspeed'] = types.ModuleType('deepspeed')",
        "sys.modules['deepspeed'] = None",
        "open('deepspeed.py', 'w').close(); import deepspeed",
    ],
)
def test_a_stub_in_place_of_a_framework_is_left_alone(script, stub):
    imports = "import sys, types; from unittest import mock"
    assert script(f"{imports}\n{stub}\nimport toy; print(toy.build())").output == "2\n"


def test_deactivate_resets_the_state_of_plugins_and_the_sink(script):
    done = script("""
        import os, trainguard
        from trainguard.live import plugin_state, send_findings_to
        from trainguard.runtime import reporter, session
        plugin_state(list).append(1)
        send_findings_to(print)
        reporter.mark_printed("some-rule")
        print(plugin_state(list))
        trainguard.deactivate()
        print(plugin_state(list), session.current().sink, os.environ.get("TRAINGUARD_SAID"))
    """)
    assert done.output == "[1]\n[] None None\n"


def test_a_failing_guard_costs_one_line_and_changes_nothing(script):
    done = script("import toy; print(toy.fragile(5), toy.fragile(6))", TRAINGUARD_DEBUG=None)
    assert done.stdout == "5 6\n"
    assert done.stderr == "trainguard: skipped the guard toy-broken: KeyError: 'oops'\n"


def test_a_moved_patch_point_costs_one_line(script):
    done = script("import toy.moved; print(toy.build())", TRAINGUARD_DEBUG=None)
    assert done.stdout == "2\n"
    assert len(done.stderr.splitlines()) == 1
    assert "toy-moved" in done.stderr


def test_the_other_ranks_do_not_repeat_it(script):
    done = script("import toy.moved; print(toy.build())", TRAINGUARD_DEBUG=None, RANK=1)
    assert done.output == "2\n"


def test_a_broken_plugin_does_not_stop_the_others(script, tmp_path):
    points = tmp_path / "toy_plugin-1.dist-info/entry_points.txt"
    points.write_text("[trainguard]\nabsent = no_such_module\ntoy = toy_plugin\n")
    done = script("import toy; print(toy.build())", TRAINGUARD_DEBUG=None)
    assert done.stdout == "2\n"
    assert len(done.said) == 1


def test_a_missing_dependency_costs_one_line(script, tmp_path):
    (tmp_path / "pluggy.py").write_text("raise ImportError('no pluggy')")
    done = script("import toy; print(toy.build())", TRAINGUARD_DEBUG=None)
    assert (done.stdout, done.stderr) == ("1\n", "trainguard: not active: ImportError: no pluggy\n")


@pytest.mark.parametrize("position", [0, 1])
def test_another_post_import_hook_still_fires(script, position):
    done = script(f"""
        import sys, wrapt
        wrapt.register_post_import_hook(lambda module: print("wrapt"), "toy.inner")
        sys.meta_path.insert({position}, sys.meta_path.pop(0))
        import toy
        print(toy.build())
    """)
    assert done.output == "wrapt\n2\n"


def test_under_coverage(script):
    assert script("import toy; print(toy.build())", "-m", "coverage", "run").output == "2\n"


def test_a_misspelt_name_is_printed_once_for_a_process_and_its_children(script):
    done = script(
        """
        import subprocess, sys, toy
        subprocess.run([sys.executable, "-c", "import toy"])
        """,
        TRAINGUARD_DISABLE="fsdp-hybird-shard",
    )
    [line] = done.said
    assert "did you mean 'fsdp-hybrid-shard'?" in line


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "first",
    ["from accelerate import Accelerator", "import deepspeed", "import torch.distributed.fsdp"],
)
def test_any_import_order(first):
    done = python(
        "-c",
        f"{first}\n"
        "import torch, torch.distributed.fsdp\n"
        "from trainguard.runtime import session\npatches = session.current().patches\n"
        "print(sorted({'join-ranks', 'fsdp-hybrid-shard'} & {guard.name for guard in patches}))\n"
        "dist = torch.distributed\n"
        "print(dist.init_process_group is dist.distributed_c10d.init_process_group)",
    )
    assert done.stdout.splitlines()[-2:] == ["['fsdp-hybrid-shard', 'join-ranks']", "True"]
    assert done.said == []
