"""Megatron-Bridge's released GPU gate, before and after its fix."""

import pytest

from tests.megatron.ranks import megatron
from tests.support.fake_gpus import A100, B200_VARIANT, B300, FUTURE, GB200, H100, P100, V100
from tests.support.processes import ROOT, environment, python

pytestmark = pytest.mark.frameworks

FLEX, ALLTOALL = ["flex", "deepep", False], ["alltoall", "deepep", False]
SHARED = {"moe_shared_expert_intermediate_size": 16, "moe_shared_expert_overlap": True}


def test_the_example_fails_unguarded_and_passes_guarded():
    example = ROOT / "examples/faults/bridge_deepep.py"
    unguarded = python(example, env=environment("megatron-old", TRAINGUARD="off"))
    assert "the dispatcher is alltoall" in unguarded.stdout
    assert "ValueError: DeepEP is supported for" in unguarded.stderr
    guarded = python(example, env=environment("megatron-old"))
    assert guarded.returncode == 0, guarded.output
    assert "the dispatcher is flex" in guarded.stdout
    assert len(guarded.said) == 1


def test_the_gate_is_guarded_when_it_is_the_first_import():
    program = (
        "import importlib.util as u, sys\n"
        "sys.modules['megatron.bridge'] = u.module_from_spec(u.find_spec('megatron.bridge'))\n"
        "from megatron.bridge.training.flex_dispatcher_backend import *\n"
        "print(hasattr(apply_flex_dispatcher_backend, '__wrapped__'))"
    )
    assert python("-c", program, env=environment("megatron-old")).stdout.endswith("True\n")


@pytest.mark.parametrize("gpu", [B300, B200_VARIANT])
def test_a_variant_is_accepted_by_its_prefix(old, gpu):
    assert old("apply", gpu=gpu, mode="off").results == [ALLTOALL]
    job = old("apply", gpu=gpu)
    assert job.results == [FLEX]
    assert [gpu[0] in line for line in job.said] == [True]
    assert "[megatron-bridge-gpu-name]" in job.said[0]
    assert "Skipping" not in job.output

    assert old("validate", gpu=gpu, mode="off").results[0].startswith("ValueError")
    job = old("validate", gpu=gpu)
    assert job.results == ["accepted"]
    assert [gpu[0] in line for line in job.said] == [True]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"importable": False}, "cannot import DeepEP"),
        ({"fp16": True}, "fp16=True"),
        ({"expert_model_parallel_size": 40, "num_moe_experts": 80}, "group of 40"),
        ({"expert_model_parallel_size": 24, "num_moe_experts": 48}, "group of 24"),
        ({"hidden_size": 8192}, "hidden_size=8192"),
        ({"moe_pad_expert_input_to_capacity": True, "moe_expert_capacity_factor": 1}, "capacity"),
    ],
)
def test_apply_does_not_switch_a_job_that_deepep_may_not_run(old, options, why):
    job = old("apply", gpu=B300, **options)
    assert job.results == [ALLTOALL]
    assert [why in line and B300[0] in line for line in job.said] == [True]


@pytest.mark.parametrize(
    ("later", "then"),
    [
        ({"fp16": True}, "validate"),
        ({"expert_model_parallel_size": 40}, "finalize"),
        ({"moe_shared_expert_overlap": True}, "finalize"),
        ({"moe_pad_expert_input_to_capacity": True, "moe_expert_capacity_factor": 1}, "finalize"),
    ],
)
def test_the_switch_is_undone_when_later_settings_rule_it_out(old, later, then):
    job = old("apply", gpu=B300, later=later, then=then, **SHARED)
    assert job.results == [["alltoall", "deepep", True]]
    assert "flex (deepep) -> alltoall" in job.said[1]
    assert B300[0] in job.said[1]


@pytest.mark.parametrize(
    ("layout", "unguarded", "dispatcher"),
    [
        ("2/8", (), "MoEFlexTokenDispatcher"),
        ("1/8", (), "MoEAlltoAllTokenDispatcher"),
        ("1/8,1/8", (), "MoEAlltoAllTokenDispatcher"),
        ("2/8", (1,), "MoEAlltoAllTokenDispatcher"),
    ],
    ids=["fit", "a group of one", "across hosts", "one rank lacks trainguard"],
)
def test_the_switch_lasts_only_if_the_real_job_is_fit(old, layout, unguarded, dispatcher):
    job = old("dispatcher_built", layout, unguarded=unguarded, gpu=B300, switched=True)
    assert set(job.results) == {dispatcher}


@pytest.mark.parametrize("lacking", [0, 1])
def test_no_rank_keeps_the_switch_if_one_lacks_deepep(old, lacking):
    job = old("dispatcher_built", "2/8", gpu=B300, switched=True, lacking=lacking)
    assert job.results == ["MoEAlltoAllTokenDispatcher"] * 2
    assert "some rank has not switched" in job.output


@pytest.mark.parametrize("gpu", [P100, V100, FUTURE])
@pytest.mark.parametrize("backend", ["deepep", "hybridep"])
def test_a_rightful_refusal_stands_and_names_the_gpu(old, gpu, backend):
    job = old("apply", gpu=gpu, backend=backend)
    assert job.results == [ALLTOALL]
    (warning,) = [line for line in job.output.splitlines() if "Skipping" in line]
    assert warning.count(gpu[0]) == 1
    (refusal,) = old("validate", gpu=gpu, backend=backend).results
    assert refusal.startswith("ValueError")
    assert gpu[0] in refusal


def test_a_rightful_refusal_is_reported_under_its_rule(old):
    (said,) = old("validate", gpu=V100, mode="report").said
    assert "[megatron-bridge-gpu-refused]" in said


def test_deepep_on_gb200_is_refused_with_a_pointer_to_hybridep(either):
    (refusal,) = either("validate", gpu=GB200).results
    assert refusal.startswith("ValueError")
    assert "On the NVIDIA GB200 use HybridEP" in refusal


@pytest.mark.parametrize("gpu", [A100, H100, GB200, B300])
def test_hybridep_keeps_majors_8_to_10(old, gpu):
    job = old("apply", gpu=gpu, backend="hybridep")
    assert (job.results, job.output) == ([["flex", "hybridep", False]], "")


def test_a_fixed_bridge_is_left_alone(current):
    job = current("apply", gpu=B300, importable=False)
    assert (job.results, job.said) == ([FLEX], [])


def test_the_first_fixed_bridge_is_left_alone_and_its_hybridep_refusal_names_the_gpu():
    with megatron("megatron-core==0.16.1", "megatron-bridge==0.4.0") as fixed:
        job = fixed("apply", gpu=B300, importable=False)
        assert (job.results, job.output) == ([FLEX], "")
        assert V100[0] in fixed("validate", gpu=V100, backend="hybridep").results[0]


@pytest.mark.parametrize(
    ("mode", "raised"), [("report", "ValueError"), ("strict", "LaunchStopped")]
)
def test_report_and_strict_repair_nothing(old, mode, raised):
    job = old("apply", gpu=B300, mode=mode)
    assert (job.results, len(job.said)) == ([ALLTOALL], 1)
    (refusal,) = old("validate", gpu=B300, mode=mode).results
    assert refusal.startswith(raised)
    assert B300[0] in refusal
