"""Megatron-LM's trainer, with and without the stand-in for Transformer Engine."""

import pytest

from tests.rehearsal.frameworks.jobs import (
    MEGATRON_SMALL,
    only_error,
    rehearse_megatron,
    require_pass,
)

pytestmark = pytest.mark.frameworks
LOCAL = (
    "--transformer-impl local --no-gradient-accumulation-fusion --no-persist-layer-norm"
    " --no-masked-softmax-fusion --no-rope-fusion"
)
SPLIT = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
INTERLEAVED = "--pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 1"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
EXPERTS = (
    "--num-experts 8 --expert-model-parallel-size 4 --moe-grouped-gemm"
    " --moe-token-dispatcher-type alltoall --moe-aux-loss-coeff 0.01"
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (4, f"{SPLIT} --sequence-parallel"),
        (8, f"{EXPERTS} --moe-permute-fusion --moe-router-fusion --normalization RMSNorm"),
        slow(8, f"{LOCAL} {SPLIT}"),
        slow(8, "--overlap-grad-reduce --overlap-param-gather --use-precision-aware-optimizer"),
        slow(8, f"--fp8-format hybrid {RECOMPUTE}"),
        slow(8, "--context-parallel-size 2 --cross-entropy-loss-fusion"),
        slow(8, f"--num-layers 8 {INTERLEAVED}"),
        slow(16, f"{EXPERTS} {SPLIT} --sequence-parallel"),
    ],
)
def test_it_trains_evaluates_and_saves(tmp_path, ranks, flags):
    report = rehearse_megatron(tmp_path, ranks, f"{MEGATRON_SMALL} {flags}", steps=2)
    require_pass(report, "evaluation", "save")
    assert report.steps == 2


def test_megatrons_own_validation_of_the_config_runs(tmp_path):
    flags = f"{MEGATRON_SMALL} --recompute-granularity full"
    error = only_error(rehearse_megatron(tmp_path, 1, flags))
    assert error.rule == "rehearse-exception" and "recompute_method" in error.message


@pytest.mark.slow
def test_a_part_of_transformer_engine_without_a_stand_in_is_named(tmp_path):
    flags = f"{MEGATRON_SMALL} --fp8-format hybrid --fp8-param-gather"
    report = rehearse_megatron(tmp_path, 1, flags)
    assert report.outcome == "incomplete"
    assert "Transformer Engine" in report.rehearsals[0].result.incomplete.reason
