"""Whatever a config or a command line holds, the readers and rules end without a traceback."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.accelerate.launches import LAUNCH, RUN, TORCHRUN, check, fsdp
from trainguard.api import InputError
from trainguard_accelerate.fsdp_values import variable_of
from trainguard_accelerate.sections import ACCELERATE_RELEASES
from trainguard_transformers.sections import TRANSFORMERS_RELEASES

fuzz = settings(max_examples=120)

LAUNCHER, TRAINER = ACCELERATE_RELEASES.table, TRANSFORMERS_RELEASES.table
KEYS = [entry[4:] for entry in LAUNCHER.ever() if entry.startswith("key:")]
FLAGS = [entry for entry in LAUNCHER.ever() if entry.startswith("--") and entry != "--help"]
FSDP_KEYS = [flag[7:] for flag in FLAGS if flag.startswith("--fsdp_")]
SIZES = ["dp_shard", "dp_replicate", "tp", "cp", "sp"]
# The keys and flags that rules look at are drawn more often than the rest.
JUDGED_KEYS = [key for key in KEYS if key.startswith(("num_", "main_p", "mach", "gpu", "dist"))]
JUDGED_FIELDS = [
    field
    for field in TRAINER.ever()
    if any(part in field for part in ("fsdp", "steps", "strategy", "best", "16", "dataloader_"))
]

DATA = [None, True, False, -1, 0, 1, 2, 1.5, 1e999, 10**30, "", "x", "é", "2", "FSDP", "full_shard"]
DATA += ["SIZE_BASED_WRAP", "HYBRID_SHARD", "DEEPSPEED", "false", [], [1], ["A"], {}, {"a": 1}]
WORDS = ["''", "0", "1", "2", "-1", "0.5", "nan", "inf", "1e999", "x", "é", "true", "steps", "'{'"]
WORDS += [
    "$UNSET",
    "a$UNSET",
    "full_shard",
    "'auto_wrap offload'",
    "'{}'",
    "a.yaml",
    ".",
    "",
    "a b",
]

values, words = st.sampled_from(DATA), st.sampled_from(WORDS)
versions = st.fixed_dictionaries(
    {
        "accelerate": st.sampled_from([*LAUNCHER.releases, "9.0"]),
        "transformers": st.sampled_from([*TRAINER.releases, "4.30"]),
    }
)


def mappings(keys, contents, most=3):
    return st.dictionaries(st.sampled_from(keys), contents, max_size=most)


def flags(names, joint=" "):
    pairs = mappings(names, words, 4)
    return pairs.map(lambda pairs: " ".join(map(joint.join, pairs.items())))


def assert_judged(report):
    assert len(report.launches) == 1
    assert [each for each in report.not_checked if "failed" in each.reason] == []


@fuzz
@given(
    mappings([*KEYS, *JUDGED_KEYS * 4, "fp16", "1"], values.map(json.dumps)),
    mappings(FSDP_KEYS, values.map(json.dumps)),
    mappings(SIZES, values.map(json.dumps), 2),
    versions,
)
def test_a_config_with_values_of_any_type(top, nested, sizes, versions):
    yaml = fsdp(top=top, sizes=sizes or None, **nested)
    assert_judged(check(RUN, yaml, **versions))
    with contextlib.suppress(InputError):  # alone, it may no longer look like a config
        assert_judged(check(None, yaml, **versions))


@fuzz
@given(
    st.sampled_from([LAUNCH, "accelerate launch"]),
    flags([*FLAGS, *(f"--{key}" for key in JUDGED_KEYS * 8)]),
    flags([variable_of(key) for key in FSDP_KEYS], "="),
    versions,
)
def test_any_launcher_flags_and_variables(launcher, line, variables, versions):
    script = f"{launcher} {line} train.py"
    assert_judged(check(f"export {variables}\n{script}", fsdp(), **versions))


@fuzz
@given(
    st.sampled_from([TORCHRUN, RUN]),
    flags([*TRAINER.ever(), *JUDGED_FIELDS * 8]),
    mappings([*FSDP_KEYS, "xla", "cpu_offload", "backward_prefetch_policy"], values),
    versions,
)
def test_any_trainer_flags_and_fsdp_config(launcher, line, config, versions):
    stock = "--output_dir o --fsdp 'full_shard auto_wrap' --fsdp_config f.json"
    best = "--load_best_model_at_end --eval_strategy steps"
    files = {"f.json": json.dumps(config)}
    assert_judged(check(f"{launcher} {stock} {best} {line}", fsdp(), files=files, **versions))


@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
@fuzz
@given(st.data())
def test_a_damaged_file(name, data):
    text = (
        fsdp() if name == "a.yaml" else json.dumps({"distributed_type": "FSDP", "fsdp_config": {}})
    )
    start = data.draw(st.integers(0, len(text)))
    damage = data.draw(
        st.text("\ufeff\r\n\t :-?&*!|>'\"%@`#[]{},<=~é\x85\x7f\udce9a1.", max_size=6)
    )
    files = {name: text[:start] + damage + text[start + data.draw(st.integers(0, 8)) :]}
    with contextlib.suppress(InputError):  # a limit, with its own message
        assert_judged(check(RUN.replace("a.yaml", name), files=files))
