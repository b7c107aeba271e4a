"""The Trainer's rules on settings that another plugin read from a recipe."""

import json
import os
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.accelerate.launches import CURRENT, TORCHRUN, check
from tests.support.processes import environment, python
from trainguard.api import Document, Origin, Unknown, load_config
from trainguard.engine.registry import load_registry
from trainguard.engine.run import apply_rules
from trainguard.reading.commands import complete
from trainguard_transformers.sections import RECIPE, ModelOptions, Recipe

EXAMPLE = Path(__file__).parents[2] / "examples" / "recipe_plugin"
OLD = {"transformers": "4.57.6"}


def judge(text, *, alone=False, gap=None, **options):
    """Return the findings and what was not checked, for a recipe with the Trainer's own names."""
    (launch,) = check(TORCHRUN, **options).launches
    if alone:
        launch.launcher = launch.program = None
    fields = load_config(Document(text, Origin("r.yaml", 1)), "yaml").settings()
    fields.gap = gap
    launch[RECIPE] = Recipe("a tool", fields, ModelOptions())
    registry = load_registry()
    complete(registry, launch)
    return apply_rules(launch, registry.rules_for(launch))


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize(
    ("text", "options", "rule", "line", "words"),
    [
        ("fp16: true\nbf16: true", {}, "trainer-conflict", 2, "fp16: false"),
        ("dataloader_prefetch_factor: 2", {}, "trainer-conflict", 1, "dataloader_num_workers: 2"),
        ("load_best_model_at_end: true", {}, "trainer-intervals", 1, "eval_strategy: steps"),
        ("seed: 1\nwarmup_ratio: 0.1", {}, "trainer-invalid-flag", 2, "with warmup_steps"),
        ("save_strategy: no", {}, "trainer-invalid-flag", 1, "save_strategy: 'no'"),
        ("learning_rate: fast", {}, "trainer-invalid-flag", 1, "must be a number"),
        ("tf32: true", {"gpu": "V100"}, "trainer-tf32-unsupported", 1, "Remove tf32"),
        ("fsdp: [hybrid_shard, auto_wrap]", {}, "trainer-fsdp-option", 1, "fsdp: full_shard"),
        ("fsdp: offload", OLD, "trainer-fsdp-option", 1, 'fsdp: "full_shard offload"'),
        (
            "fsdp: full_shard auto_wrap\nfsdp_config:\n  min_num_params: many",
            OLD,
            "trainer-fsdp-config",
            3,
            "fsdp_config.min_num_params",
        ),
    ],
)
def test_a_finding_has_the_spelling_and_line_of_the_recipe(text, options, rule, line, words, alone):
    findings, _ = judge(text, alone=alone, **options)
    finding = next(each for each in findings if each.rule == rule)
    assert finding.origin == ("r.yaml", line)
    assert words in f"{finding.message} {finding.fix}"
    assert [each for each in findings if re.search("--(?!assume)", each.message + each.fix)] == []


@pytest.mark.parametrize(
    ("text", "rule", "fix"),
    [
        ("fsdp: full_shard", "fsdp-no-wrap-policy", "Add auto_wrap to the options of fsdp."),
        ("fsdp_config: {min_num_params: 9}", "trainer-fsdp-ignored", "Add fsdp: full_shard."),
    ],
)
def test_a_fix_names_no_flag(text, rule, fix):
    findings, _ = judge(text, **OLD)
    assert [(each.rule, each.fix) for each in findings] == [(rule, fix)]


def test_a_healthy_recipe_draws_nothing():
    text = "bf16: true\nlearning_rate: 2e-5\noptim: the_tools_own\neval_steps: null\npacking: true"
    assert judge(text)[0] == []


def test_with_a_gap_no_default_is_assumed():
    findings, not_checked = judge("load_best_model_at_end: true", gap=Unknown("it has an include"))
    assert findings == []
    assert "trainer-intervals" in [each.rule for each in not_checked]


FIELDS = "fsdp fsdp_config bf16 eval_steps save_steps logging_steps eval_strategy save_strategy"
VALUES = [
    None,
    True,
    False,
    0,
    2,
    0.5,
    "",
    "x",
    "steps",
    "full_shard",
    [],
    [1],
    {},
    {"version": []},
]


@settings(max_examples=100)
@given(
    st.dictionaries(st.sampled_from(FIELDS.split()), st.sampled_from(VALUES), max_size=4),
    st.sampled_from(["4.57.6", "5.4.0", "5.27.1"]),
)
def test_values_of_any_type_break_no_rule(fields, version):
    base = {"load_best_model_at_end": True, "eval_strategy": "steps", "fsdp": "full_shard"}
    _, not_checked = judge(json.dumps(base | fields), transformers=version)
    assert [each for each in not_checked if "failed" in each.reason] == []


def test_the_example_plugin(tmp_path):
    installed = tmp_path / "trainguard_toy_recipe-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: trainguard-toy-recipe\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text("[trainguard]\ntoy = trainguard_toy_recipe\n")
    env = environment()
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(EXAMPLE)])
    options = ["--format", "json", "--assume", f"transformers=={CURRENT['transformers']}"]
    command = ["torchrun", "--nproc_per_node", "8", "toytrain.py", "recipe.yaml"]
    done = python("-m", "trainguard", "check", *options, "--", *command, env=env, cwd=EXAMPLE)
    (finding,) = json.loads(done.stdout)["findings"]
    assert [finding[key] for key in ("rule", "file", "line")] == [
        "trainer-intervals",
        "recipe.yaml",
        5,
    ]
    assert "evaluate_each=epoch (the default) and save_each=steps" in finding["message"]
    assert finding["fix"] == "Write evaluate_each: steps."
