"""The rules inside real Megatron ranks."""

import pytest

from tests.support.fake_gpus import A100, GB200, H100, L40S

pytestmark = pytest.mark.frameworks

TP, EP = {"tensor_model_parallel_size": 2}, {"expert_model_parallel_size": 2}
FLEX = {"moe_token_dispatcher_type": "flex"}
FLAGS = (
    "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 8 --micro-batch-size 1"
    " --max-position-embeddings 8 --train-iters 3 --lr 1e-3 --bf16 --disable-bias-linear"
    " --no-gradient-accumulation-fusion --no-persist-layer-norm --transformer-impl local"
)
MOE_FLAGS = "--num-experts 4 --expert-model-parallel-size 2 --no-moe-grouped-gemm"


def rules(job):
    return [line.partition("[")[2].partition("]")[0] for line in job.said if "[" in line]


def from_flags(run, flags, layout="2/8", gpu=H100, **options):
    return run("start_from_flags", layout, argv=f"{FLAGS} {flags}".split(), gpu=gpu, **options)


@pytest.mark.parametrize("sizes", [TP, EP])
def test_a_healthy_job_has_the_same_losses_and_no_output(either, sizes):
    unguarded = either("train", "2/8", "off", sizes=sizes, gpu=H100)
    guarded = either("train", "2/8", sizes=sizes, gpu=H100)
    first, _, last = guarded.results[0]
    assert last < first
    assert guarded.results == unguarded.results
    assert guarded.said == []


@pytest.mark.parametrize("config_first", [False, True])
def test_an_l40s_falls_back_to_alltoall_and_computes_the_same(either, config_first):
    options = {"sizes": EP, "gpu": L40S, "config_first": config_first}
    assert "DeepEP" in either("train", "2/8", "off", **options, **FLEX).results[0]
    job = either("train", "2/8", **options, **FLEX, moe_enable_deepep=True)
    plain = either("train", "2/8", "off", **options, moe_token_dispatcher_type="alltoall")
    assert job.results == plain.results
    assert len(job.results[0]) == 3
    assert rules(job) == ["megatron-flex-unfit"]
    assert "NVIDIA L40S" in job.said[0]


@pytest.mark.parametrize(
    ("gpu", "layout", "dispatcher", "says"),
    [
        (H100, "2/8", "Flex", None),
        (GB200, "2/4", "Flex", None),
        (GB200, "1/4,1/4", "AlltoAll", "must share a host"),
        (A100, "1/8,1/8", "AlltoAll", "spans hosts"),
        (A100, "2/8", "Flex", "DISABLE_SM90_FEATURES"),
    ],
)
def test_deepep_is_judged_on_the_real_hosts(old, gpu, layout, dispatcher, says):
    job = old("dispatcher_built", layout, gpu=gpu)
    assert job.results == [f"MoE{dispatcher}TokenDispatcher"] * 2
    assert [says in line and gpu[0] in line for line in job.said] == [True] * bool(says)


HYBRID_EP = {"moe_flex_dispatcher_backend": "hybridep"}
DOMAIN = {"NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN": 2}
# verl gives every worker these values, whatever its host holds.
VERL = {"GROUP_RANK": "", "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}


@pytest.mark.parametrize(
    ("gpu", "layout", "env", "settings"),
    [
        (H100, "2/1", VERL, {}),
        (H100, "2/1", VERL | DOMAIN, HYBRID_EP),
        (H100, "1/1,1/1", {"PRETEND_HOST": "two-launchers"}, {}),
        (("NVIDIA Graphics Device", 10, 0), "1/4,1/4", DOMAIN, HYBRID_EP),
        (("NVIDIA GB200 NVL", 10, 0), "1/4,1/4", DOMAIN, HYBRID_EP),
    ],
)
def test_the_dispatcher_stays_unless_a_limit_is_certainly_broken(old, gpu, layout, env, settings):
    job = old("dispatcher_built", layout, env=env, gpu=gpu, **settings)
    assert (job.results, job.said) == (["MoEFlexTokenDispatcher"] * 2, [])


def test_hybridep_on_ampere_falls_back(either):
    job = either("dispatcher_built", "2/8", gpu=A100, moe_flex_dispatcher_backend="hybridep")
    assert job.results == ["MoEAlltoAllTokenDispatcher"] * 2
    assert ["HybridEP" in line and A100[0] in line for line in job.said] == [True]


def test_no_rank_falls_back_unless_all_can(old):
    job = old("dispatcher_built", "2/8", unguarded=[1], gpu=L40S)
    assert job.results == ["MoEFlexTokenDispatcher"] * 2
    assert job.said[-1].startswith("trainguard: error[megatron-flex-unfit]")


def test_report_only_prints_and_strict_stops(old):
    job = old("dispatcher_built", "2/8", "report", gpu=L40S)
    assert job.results == ["MoEFlexTokenDispatcher"] * 2
    assert rules(job) == ["megatron-flex-unfit"]
    job = old("dispatcher_built", "2/8", "strict", gpu=L40S)
    assert job.results[0].startswith("LaunchStopped: megatron-flex-unfit")


def test_a_config_built_in_python_gets_every_finding_in_its_own_words(either):
    job = either("configure", "2/8", **TP, num_attention_heads=7, ffn_hidden_size=33)
    assert job.results[0].startswith("ValueError")
    assert rules(job) == ["megatron-heads-per-rank", "megatron-ffn-per-rank"]
    assert "num_attention_heads=7 is not a multiple of tensor_model_parallel_size=2" in job.said[0]


def test_a_converter_may_describe_more_ranks_than_it_has(either):
    job = either("configure", tensor_model_parallel_size=4)
    assert (job.results, job.said) == (["made"], [])


def test_groups_that_cannot_form_are_explained(old):
    job = old("form_groups", "2/8", **TP, **EP)
    assert job.results[0].startswith("RuntimeError")
    assert rules(job) == ["megatron-expert-grid"]


def test_healthy_flags_are_silent_and_no_guard_runs_in_a_step(current):
    job = from_flags(current, MOE_FLAGS)
    assert (job.results, job.said) == ([[["alltoall"], []]] * 2, [])


def test_faults_in_flags_come_together_before_megatron_raises_its_first(current):
    job = from_flags(current, "--global-batch-size 3 --num-query-groups 2 --min-lr 1")
    assert job.results[0].startswith("AssertionError")
    assert rules(job) == ["megatron-batch-size", "megatron-query-groups-switch", "megatron-min-lr"]
    assert "--global-batch-size 3" in job.said[0]


def test_a_silent_fault_in_flags_is_said_once_before_the_model(current):
    job = from_flags(current, "--num-query-groups 2")
    assert rules(job) == ["megatron-query-groups-switch"]
    assert job.output.index("trainguard:") < job.output.index("building the model")


def test_a_fault_that_megatron_finds_after_the_model_is_said_before_it(current):
    job = from_flags(current, "--lr-warmup-iters 3")
    assert rules(job) == ["megatron-lr-schedule"]
    assert job.output.index("trainguard:") < job.output.index("building the model")


def test_an_unfit_dispatcher_in_flags_is_repaired_once_in_every_config(current):
    job = from_flags(current, f"{MOE_FLAGS} --moe-token-dispatcher-type flex", gpu=L40S)
    assert job.results == [[["alltoall"], []]] * 2
    assert rules(job) == ["megatron-flex-unfit"]
    assert "--expert-model-parallel-size 2" in job.said[0]


def test_ranks_with_other_flags_are_named(current):
    job = from_flags(current, "", extra=["--seed", "7"])
    assert rules(job) == ["ranks-differ"]
    assert "--seed" in job.output


@pytest.mark.parametrize(
    ("model", "global_batch_size", "found"),
    [
        ({}, 4, []),
        ({}, 3, ["megatron-batch-size"]),
        ({**TP, "num_attention_heads": 1}, 4, ["megatron-heads-per-rank"]),
        ({"tensor_model_parallel_size": 4}, 4, ["megatron-world-size"]),
    ],
)
def test_a_bridge_recipe_is_checked_as_it_is_validated(old, model, global_batch_size, found):
    train = {"micro_batch_size": 1, "global_batch_size": global_batch_size}
    job = old("validate_recipe", "2/8", model=model, train=train)
    assert rules(job) == found, job.output
    assert (job.results[0] == "valid") == (not model)


def test_a_bridge_recipe_on_a_gpu_that_bridge_wrongly_passes_falls_back_before_the_model(old):
    model, train = (
        {"num_moe_experts": 8, **EP, **FLEX},
        {"micro_batch_size": 1, "global_batch_size": 2},
    )
    unguarded = old("validate_recipe", "2/8", "off", model=model, train=train, gpu=L40S)
    assert unguarded.results == ["flex"] * 2
    job = old("validate_recipe", "2/8", model=model, train=train, gpu=L40S)
    assert (job.results, rules(job)) == (["alltoall"] * 2, ["megatron-flex-unfit"])
