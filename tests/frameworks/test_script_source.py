import pytest

from trainguard.api import ScriptSource

PARSER = 'p = argparse.ArgumentParser()\np.add_argument("--lr", "-l")\n'


def test_imports():
    text = (
        "import os, trl.cli as c\nif x:\n    from torch.nn import A\nfrom . import b\n# import no"
    )
    assert ScriptSource(text).imports == {"os", "trl", "torch", ""}


def test_flags_that_a_script_may_define():
    source = ScriptSource("add('--max-steps')\nclass A:\n\tblock_size: int = 1\n    rank:int")
    assert all(map(source.may_define_flag, ["max_steps", "block_size", "rank"]))
    assert not source.may_define_flag("steps")


def test_assigned_keys():
    text = "c['a'] = 1\nc[\"b\"] *= 2\nc.pop('d')\nif c['e'] == 1: pass"
    assert ScriptSource(text).assigned_keys == {"a", "b", "d"}


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (f"{PARSER}p.parse_args()", {"--lr", "-l"}),
        (f"\ufeff{PARSER}p.parse_args()".replace("\n", "\r\n"), {"--lr", "-l"}),
        (f"{PARSER}add_more(p)\np.parse_args()", None),
        (f"{PARSER}p.add_argument(name)\np.parse_args()", None),
        (f"{PARSER}p.parse_known_args()", None),
        (f"{PARSER}p.parse_args(", None),
    ],
)
def test_the_flags_are_listed_only_if_all_are_visible(text, flags):
    assert ScriptSource(text).argparse_flags == flags
