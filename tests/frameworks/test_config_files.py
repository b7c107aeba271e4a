"""The loaders against the libraries that the frameworks use."""

import json

import hjson
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from trainguard.api import (
    ConfigSyntaxError,
    Document,
    InputError,
    NotKnown,
    Origin,
    hole,
    load_config,
    load_yaml_documents,
)

WRITERS = {
    "yaml": yaml.safe_dump,
    "json": lambda data: json.dumps(data, indent=1),
    "hjson": hjson.dumps,
}
PARSERS = {"yaml": yaml.safe_load, "json": json.loads, "hjson": hjson.loads}

keys = st.text("abc_", min_size=1, max_size=4)
scalars = st.none() | st.booleans() | st.integers(-9, 9) | st.text("ab:#{[/ é", max_size=5)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)
blocks = st.dictionaries(keys, values, min_size=1, max_size=4)
damage = st.text("\t\n :-?&*!|>'\"#[]{},/\\<é1.", max_size=4)


def load(text, grammar, first_line=1):
    return load_config(Document(text, Origin("c", first_line)), grammar)


def key_paths(value, path=()):
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, inner in items:
        if isinstance(key, str):
            yield (*path, key)
        yield from key_paths(inner, (*path, key))


@pytest.mark.parametrize("grammar", ["yaml", "json"])
@settings(max_examples=100)
@given(blocks, st.sampled_from(["\n", "\r\n"]))
def test_each_key_is_on_the_line_that_is_given_for_it(grammar, data, line_end):
    text = WRITERS[grammar](data)
    config = load(text.replace("\n", line_end), grammar, first_line=10)
    assert (config.data, list(config.duplicates)) == (data, [])
    for path in key_paths(data):
        line = text.split("\n")[config.origins[path].line - 10]
        assert line.lstrip(' -"').startswith((f"{path[-1]}:", f'{path[-1]}":'))


@pytest.mark.parametrize("grammar", PARSERS)
@settings(max_examples=150)
@given(blocks, damage, st.integers(0, 200), st.integers(0, 3))
def test_a_damaged_file_is_read_as_by_the_real_parser(grammar, data, inserted, place, removed):
    text = WRITERS[grammar](data)
    place %= len(text)
    text = text[:place] + inserted + text[place + removed :]
    try:
        expected = PARSERS[grammar](text)
    except Exception:
        expected = None
    if isinstance(expected, dict):
        assert load(text, grammar).data == expected
    else:
        with pytest.raises(ConfigSyntaxError):
            load(text, grammar)


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ("yaml", "a:\n  b: 1\n  b: 2"),
        ("json", '{"a": {\n"b": 1,\n"b": 2}}'),
        ("hjson", "a: {\nb: 1\nb: 2\n}"),
    ],
)
def test_of_two_equal_keys_the_last_counts(grammar, text):
    config = load(text, grammar)
    assert list(config.duplicates) == [("a", "b")]
    setting = config.settings()["a.b"]
    assert (setting.name, setting.value, setting.origin.line) == ("b", 2, 3)


def test_a_merged_key_has_the_line_of_its_anchor():
    config = load("base: &base\n  a: 1\n  b: 1\nrun:\n  b: 2\n  <<: *base", "yaml")
    assert config.get("run") == {"a": 1, "b": 2}
    assert [config.origin("run", key).line for key in "ab"] == [2, 5]


def test_an_embedded_script_keeps_its_first_line():
    _, second = load_yaml_documents(
        Document("a: 1\n---\nsteps:\n- run: |\n    ls\n", Origin("c", 1))
    )
    assert second.document("steps", 0, "run") == Document("ls\n", Origin("c", 5))


def test_hjson_says_why_it_is_not_strict_json():
    config = load('{\n"a": 1, // why\n}', "hjson")
    assert (config.data, config.not_json.origin.line) == ({"a": 1}, 2)
    with pytest.raises(ConfigSyntaxError, match="byte-order mark"):
        load('\ufeff{"a": 1}', "json")


def test_text_that_only_the_job_knows_is_no_syntax_error():
    assert not load(f'{{"a": {hole("A")}}}', "json").settings()["a"].known
    for grammar, text in [("json", f'{{"a": 1 {hole("MORE")}}}'), ("yaml", f"{hole('KEY')}: 1")]:
        with pytest.raises(NotKnown):
            load(text, grammar)


@pytest.mark.parametrize(
    ("grammar", "text", "cause"),
    [
        ("yaml", "a: &a [*a]", "aliases"),
        ("yaml", "a: " + "[" * 99, "nested"),
        ("json", '{"a": ' + "[" * 9999, "nested"),
        ("yaml", "#" * 140_000, "128 KiB"),
        ("hjson", "#" * 70_000, "64 KiB"),
    ],
    ids=lambda value: value[:9],
)
def test_input_past_a_limit_is_refused(grammar, text, cause):
    with pytest.raises(InputError, match=f"^the inline config.*{cause}"):
        load_config(Document(text, Origin()), grammar)
