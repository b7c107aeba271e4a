import json

import pytest

import trainguard
from tests.runtime.programs import hybrid
from tests.support.cluster import changed, ranks_of, run_ranks
from tests.support.processes import ROOT, environment, free_port, run_together

pytestmark = pytest.mark.frameworks

FLAT = {"HYBRID_SHARD": "FULL_SHARD", "_HYBRID_SHARD_ZERO2": "SHARD_GRAD_OP"}
both_strategies = pytest.mark.parametrize("strategy", FLAT)


def assert_trains(results):
    for result in results:
        assert isinstance(result, dict), results
        assert result["loss_error"] < 1e-6
        assert result["drift"] == 0


def findings(lines):
    return [line for line in lines if not line.startswith("trainguard: waiting")]


def assert_repaired_once(job):
    assert_trains(job.results)
    [line] = findings(job.said)
    assert "[fsdp-hybrid-shard]: repaired" in line


@pytest.mark.parametrize("layout", ["2/8", "1/8", "2/8,2/8", "3/2", "2/3,2/3"])
def test_stock_torch_crashes(layout):
    job = run_ranks(hybrid.train, changed(ranks_of(layout), TRAINGUARD="off"))
    assert all(result.startswith("ValueError") for result in job.results)


@pytest.mark.parametrize("layout", ["2/1,2/1", "1/1,1/1,1/1,1/1"])
def test_stock_torch_trains_separate_models(layout):
    job = run_ranks(hybrid.train, changed(ranks_of(layout), TRAINGUARD="off"))
    assert job.results[1]["drift"] > 0.01


@pytest.mark.parametrize("layout", ["2/2,2/4", "3/3,1/1"])
def test_stock_torch_fails_where_ranks_see_different_counts(layout):
    ranks = changed(ranks_of(layout), TRAINGUARD="off")
    job = run_ranks(hybrid.train, ranks, "HYBRID_SHARD", None, None, 4, timeout=12)
    assert not any(isinstance(result, dict) for result in job.results)


@both_strategies
@pytest.mark.parametrize("layout", ["2/8", "3/2", "1/4,1/4,1/4", "3/3,1/1"])
def test_repair_goes_flat_and_resumes(layout, strategy, tmp_path):
    job = run_ranks(hybrid.train, changed(ranks_of(layout), SHORT_WAIT=60), strategy, str(tmp_path))
    assert_repaired_once(job)
    assert {result["strategy"] for result in job.results} == {FLAT[strategy]}


@both_strategies
@pytest.mark.parametrize("layout", ["2/8,2/8", "2/3,2/3", "2/2,2/4", "2/2,2/8"])
def test_repair_shards_within_nodes_and_resumes(layout, strategy, tmp_path):
    job = run_ranks(hybrid.train, changed(ranks_of(layout), SHORT_WAIT=60), strategy, str(tmp_path))
    assert_repaired_once(job)
    last = job.results[3]
    assert (last["strategy"], last["shard"], last["replicas"]) == (strategy, [2, 3], [1, 3])


@both_strategies
@pytest.mark.parametrize("layout", ["2/1", "2/1,2/1"])
def test_with_one_visible_gpu_gradients_are_averaged(layout, strategy, tmp_path):
    job = run_ranks(hybrid.train, ranks_of(layout), strategy, str(tmp_path))
    assert_repaired_once(job)
    assert {result["strategy"] for result in job.results} == {"NO_SHARD"}


def test_weights_that_should_be_synchronised_are_right_from_the_first_step():
    ranks = changed(changed(ranks_of("2/1"), SYNC=1), [1], SEED=5)
    assert_repaired_once(run_ranks(hybrid.train, ranks))


def test_ranks_with_different_seeds_end_with_one_model():
    job = run_ranks(hybrid.train, changed(ranks_of("2/1"), [1], SEED=5))
    assert [result["drift"] for result in job.results] == [0, 0]


def test_a_backward_pass_on_one_rank_alone_does_not_stop_the_job():
    job = run_ranks(hybrid.backward_on_rank_0_only, ranks_of("2/1"))
    assert job.results == ["done"] * 2
    assert "It is not repaired" in job.output


def test_a_single_rank_is_repaired():
    assert_repaired_once(run_ranks(hybrid.train, ranks_of("1/8")))


@pytest.mark.parametrize(
    ("launcher", "shard"), [("srun-cyclic", [1, 3]), ("local-size", [2, 3]), ("hosts", [2, 3])]
)
def test_nodes_are_told_apart_without_torchrun(launcher, shard, tmp_path):
    job = run_ranks(hybrid.train, ranks_of("2/8,2/8", launcher), "HYBRID_SHARD", str(tmp_path))
    assert_repaired_once(job)
    assert job.results[3]["shard"] == shard


@pytest.mark.parametrize("layout", ["2/4,2/4", "1/2,1/2,1/2,1/2", "3/4,1/4"])
def test_sharding_across_nodes_is_warned_of_and_left_alone(layout):
    stock = run_ranks(hybrid.train, changed(ranks_of(layout), TRAINGUARD="off"))
    job = run_ranks(hybrid.train, changed(ranks_of(layout), SHORT_WAIT=60))
    assert job.results == stock.results
    [line] = job.said
    assert line.startswith("trainguard: warning[fsdp-hybrid-shard]")
    assert "spans 2 nodes" in line


@pytest.mark.parametrize("layout", ["2/2,2/2", "2/2", "1/1"])
def test_a_fitting_job_is_silent(layout):
    job = run_ranks(hybrid.train, ranks_of(layout))
    assert_trains(job.results)
    assert job.said == []


@pytest.mark.parametrize("own", ["groups", "mesh"])
def test_the_users_groups_stay(own):
    job = run_ranks(hybrid.train, ranks_of("2/1,2/1"), "HYBRID_SHARD", None, own)
    assert_trains(job.results)
    assert job.results[0]["shard"] == [0, 1, 2, 3]
    assert job.said == []


def test_the_guard_does_nothing_where_torch_is_fixed():
    job = run_ranks(hybrid.train_on_a_fixed_torch, ranks_of("2/1,2/1"))
    assert_trains(job.results)
    assert job.said == []


@pytest.mark.parametrize(("torch", "judged"), [("2.16.1", True), ("2.17.0", False)])
def test_a_script_is_not_judged_for_an_unread_torch(torch, judged):
    script = ROOT / "tests/cases/accelerate/hybrid-two-of-eight-gpus/launch.sh"
    assume = {"torch": torch, "accelerate": "1.16.0"}
    report = trainguard.check(script, nodes=1, gpus_per_node=8, assume=assume)
    assert ("fsdp-hybrid-shard" in {each.rule for each in report.findings}) == judged
    assert ("fsdp-hybrid-shard" in {each.rule for each in report.not_checked}) != judged


@pytest.mark.parametrize(("later", "repairs"), [(2, 0), (1, 1)])
def test_gpus_hidden_after_the_group_starts_count(later, repairs):
    job = run_ranks(hybrid.train, changed(ranks_of("2/8,2/8"), LATER_GPUS=later))
    assert_trains(job.results)
    assert len(findings(job.said)) == repairs


def test_ranks_that_know_of_a_fault_wait_for_a_late_one_and_say_so():
    job = run_ranks(hybrid.train, changed(ranks_of("2/8,2/8"), [0], LATE_BY=8))
    assert_repaired_once(job)
    assert job.output.count("waiting for the other ranks") == 1


@pytest.mark.parametrize("mode", ["off", "report"])
def test_divergence_that_cannot_be_repaired_stops_the_job(mode):
    ranks = changed(changed(ranks_of("2/1,2/1"), REGISTRATION=3), [2, 3], TRAINGUARD=mode)
    job = run_ranks(hybrid.train, ranks)
    assert any(result.startswith("LaunchStopped: fsdp-hybrid-shard") for result in job.results[:2])
    assert not any(isinstance(result, dict) for result in job.results)
    assert "The launch is stopped" in job.output


@pytest.mark.parametrize(
    ("variables", "raised", "lines"),
    [
        ({"TRAINGUARD": "report"}, "ValueError", 1),
        ({"TRAINGUARD": "strict"}, "LaunchStopped", 1),
        ({"TRAINGUARD_DISABLE": "fsdp-hybrid-shard"}, "ValueError", 0),
        ({"TRAINGUARD_DISABLE": "accelerate"}, "ValueError", 0),
    ],
)
def test_modes_and_disabled_rules(variables, raised, lines):
    job = run_ranks(hybrid.train, changed(ranks_of("2/8"), **variables))
    assert all(result.startswith(raised) for result in job.results)
    assert len(job.said) == lines
    assert "frame #" not in job.output


def test_a_repair_is_logged_once(tmp_path):
    log = tmp_path / "actions.jsonl"
    run_ranks(hybrid.train, changed(ranks_of("2/8"), TRAINGUARD_LOG=log))
    [record] = map(json.loads, log.read_text().splitlines())
    assert (record["rule"], record["action"]) == ("fsdp-hybrid-shard", "repaired")
    assert record["repair"] == {"old": "HYBRID_SHARD", "new": "FULL_SHARD"}


def test_facts_of_an_earlier_attempt_are_not_used_after_a_two_agent_restart(tmp_path):
    command = [
        *("torchrun", "--nnodes=2", "--nproc-per-node=2", "--max-restarts=3"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"),
        *("--local-addr=127.0.0.1", hybrid.__file__),
    ]
    env = environment(PRETEND_GPUS=8, CRASH_MARKER=tmp_path / "crashed")
    agents = run_together([(command, env)] * 2, timeout=500)
    lines = [line for agent in agents for line in agent.stdout.splitlines()]
    results = [json.loads(line[7:]) for line in lines if line.startswith("RESULT ")]
    assert len(results) == 4, agents
    assert_trains(results)
    assert len(findings(line for agent in agents for line in agent.said)) == 1
