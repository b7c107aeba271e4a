import os
from types import SimpleNamespace

import pytest

from tests.runtime.programs import agreement
from tests.support.cluster import changed, ranks_of, run_ranks
from tests.support.processes import free_port
from tests.support.relay import store_traffic
from trainguard.runtime import rank_info, session

pytestmark = pytest.mark.frameworks


def sums(job):
    return [total for result in job.results for total in result]


def test_ranks_that_agree_say_nothing():
    ranks = changed(ranks_of("2/2,2/2"), [2, 3], NCCL_SOCKET_IFNAME="eth1", HF_TOKEN="hf_secret")
    job = run_ranks(agreement.compare, ranks)
    assert sums(job) == [4] * 4
    assert job.output == ""


@pytest.mark.parametrize("odd", range(4))
@pytest.mark.parametrize("late", [0, 3])
def test_the_odd_rank_is_named_whoever_posts_first(odd, late):
    ranks = changed(changed(ranks_of("2/2,2/2"), [odd], BATCH=2), [late], LATE_BY=0.3)
    job = run_ranks(agreement.compare, ranks)
    assert sums(job) == [4] * 4
    assert job.said == [
        f"trainguard: warning[ranks-differ]: Values differ for rank {odd} on node-{odd // 2}: "
        "micro_batch is 2; the other 3 have 4. The job may hang or compute wrong results."
    ]


def test_a_node_with_another_nccl_setting_is_named():
    job = run_ranks(agreement.compare, changed(ranks_of("2/2,2/2,2/2"), [2, 3], NCCL_ALGO="Tree"))
    [line] = job.said
    assert "ranks 2-3 on node-1: NCCL_ALGO is Tree; the other 4 have unset" in line


def test_roles_may_differ():
    ranks = changed(ranks_of("2/2,2/2"), [2, 3], ROLE_NAME="critic", BATCH=1, NCCL_ALGO="Tree")
    assert run_ranks(agreement.compare, ranks).output == ""


@pytest.mark.parametrize("form", ["node-{}", "node-{}:"])
def test_a_role_that_labels_the_log_hides_nothing(form):
    ranks = [{**env, "ROLE_NAME": form.format(env["GROUP_RANK"])} for env in ranks_of("2/2,1/1")]
    [line] = run_ranks(agreement.compare, changed(ranks, [2], NCCL_ALGO="Tree")).said
    assert "rank 2 on node-1: NCCL_ALGO is Tree" in line


@pytest.mark.parametrize(
    ("votes", "outcome"), [("yyy", [True] * 3), ("yny", [False] * 3), ("y-y", [False, None, False])]
)
def test_a_vote_needs_every_rank(votes, outcome):
    assert run_ranks(agreement.vote, ranks_of("3/3"), votes).results == outcome


@pytest.mark.parametrize("unguarded", [[0, 1], [2, 3]])
def test_a_node_without_trainguard_costs_nothing(unguarded):
    job = run_ranks(agreement.compare, changed(ranks_of("2/2,2/2"), unguarded, TRAINGUARD="off"))
    assert sums(job) == [4] * 4
    assert job.output == ""


def test_each_group_is_compared_afresh():
    ranks = changed(changed(ranks_of("3/3"), PORT_1=free_port()), [2], BATCH_1=8)
    job = run_ranks(agreement.compare, ranks, 2)
    assert sums(job) == [3] * 6
    [line] = job.said
    assert "rank 2 on node-0: micro_batch is 8" in line


def test_each_group_is_compared_afresh_in_a_store_that_outlives_it():
    job, _ = store_traffic(agreement.compare_two_groups_in_one_store, ranks_of("3/3"))
    assert job.results == ["done"] * 3
    [line] = job.said
    assert "rank 2 on node-0: micro_batch is 8" in line


def test_the_nccl_version_is_that_of_the_loaded_library(monkeypatch):
    loaded = SimpleNamespace(get_runtime_nccl_version=lambda: (2, 32, 7))
    monkeypatch.setattr(agreement.dist, "ProcessGroupNCCL", loaded, raising=False)
    assert rank_info.facts_to_compare()["NCCL"] == "2.32.7"


def test_a_switch_that_is_off_equals_one_that_is_not_set(monkeypatch):
    def fact_with(**variables):
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(session.current(), "environment_at_start", variables)
        return rank_info.facts_to_compare()["NCCL_IB_DISABLE"]

    assert fact_with() == fact_with(NCCL_IB_DISABLE="0") != fact_with(NCCL_IB_DISABLE="1")


def test_a_group_that_ends_at_once_is_quiet():
    job = run_ranks(agreement.start_and_end, ranks_of("4/4"))
    assert (job.results, job.output) == (["done"] * 4, "")


def test_an_accelerator_with_other_settings_is_named():
    ranks = changed(changed(ranks_of("3/3"), STEPS=4), [1], STEPS=2)
    job = run_ranks(agreement.accelerate_job, ranks)
    assert job.results == ["done"] * 3
    [line] = job.said
    assert "rank 1 on node-0: gradient_accumulation_steps is 2; the other 2 have 4" in line


def test_a_trainer_with_other_settings_is_named(tmp_path):
    job = run_ranks(agreement.trainer_job, ranks_of("2/2"), str(tmp_path))
    assert job.results == ["done"] * 2
    [line] = job.said
    assert "rank 1 on node-0: learning_rate is 0.2; rank 0 has 0.1" in line


def test_no_secret_reaches_the_store():
    ranks = changed(changed(ranks_of("3/3"), HF_TOKEN="hf_secret"), [2], NCCL_ALGO="Tree", BATCH=1)
    job, traffic = store_traffic(agreement.compare, ranks)
    assert len(job.said) == 2
    posted = b"".join(traffic)
    assert b"NCCL_ALGO" in posted
    assert b"hf_secret" not in posted
    assert b"api_key" not in posted
