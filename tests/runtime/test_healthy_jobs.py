"""Healthy but unusual jobs. Each must look the same with trainguard as without it."""

import re
from typing import NamedTuple

import pytest

from tests.runtime.programs import unusual
from tests.support.cluster import changed, ranks_of, run_ranks
from tests.support.processes import free_port

pytestmark = pytest.mark.frameworks


class Case(NamedTuple):
    job: str
    layout: str = "2/2"
    mode: str = "repair"
    # The ranks that have no trainguard.
    unguarded: tuple = ()
    # Variables for the last rank only.
    last_rank: dict | None = None
    # Whether a repair could be needed, for which a rank may wait up to two seconds.
    may_wait: bool = False


CASES = [
    Case("evaluates_its_own_weights_on_uneven_data", "2/1", may_wait=True),
    Case("evaluates_its_own_weights_on_uneven_data", "2/1", unguarded=(1,), may_wait=True),
    Case("evaluates_its_own_weights_on_uneven_data", "2/1", "strict"),
    Case("evaluates_with_synchronised_weights", "2/1", "strict"),
    Case("takes_gradients_of_the_input_only", "2/1", may_wait=True),
    Case("computes_saliency_on_uneven_data", "2/1", may_wait=True),
    Case("exchanges_gradients_in_its_own_hook", "2/1", may_wait=True),
    Case("trains_with_hybrid_sharding", "2/2,2/4", may_wait=True),
    Case("trains_with_hybrid_sharding", "2/2,2/2", unguarded=(0, 1), may_wait=True),
    Case("trains_with_hybrid_sharding", "2/2,2/2", "report", unguarded=(2, 3)),
    Case("wraps_on_one_rank_before_the_other_has_started", may_wait=True),
    Case("wraps_on_one_rank_before_the_other_has_started", mode="report"),
    Case("joins_a_second_group_with_a_new_worker", "3/2", may_wait=True),
    Case("frees_its_port_at_destroy", may_wait=True),
    Case("goes_on_after_rank_0_and_its_store_have_gone"),
    Case("removes_its_file_store"),
    Case("counts_the_keys_of_its_own_store"),
    Case("forks_a_child_that_builds_settings"),
    Case("builds_a_spare_accelerator_on_rank_0"),
    Case("trains_a_separate_model_on_each_rank"),
    Case("has_trainer_and_rollout_ranks", "3/3"),
    Case(
        "has_trainer_and_rollout_ranks",
        "3/3",
        last_rank={"NCCL_CUMEM_ENABLE": 0, "NCCL_PROTO": "LL"},
    ),
    Case("inspects_and_pickles_guarded_functions", "1/1"),
    Case("filters_warnings_by_module", "1/1"),
    Case("runs_in_a_deleted_directory_without_stderr", "1/1"),
]


def run(case, mode, folder):
    folder.mkdir()
    ranks = changed(ranks_of(case.layout), TRAINGUARD=mode, PORT_1=free_port(), PORT_2=free_port())
    ranks = changed(ranks, case.unguarded, TRAINGUARD="off")
    ranks = changed(ranks, [len(ranks) - 1], **case.last_rank or {})
    job = run_ranks(unusual.observe, ranks, case.job, str(folder))
    assert all(isinstance(result, list) for result in job.results), job
    seen, waits = zip(*job.results, strict=True)
    output = re.sub(r"\[?\b[WIE]\d{3,4} [\d:.]+( \d+)?", "", job.output)  # Times and process ids.
    return (seen, output, sorted(path.name for path in folder.rglob("*"))), max(waits)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.job}-{case.mode}")
def test_trainguard_changes_nothing(case, tmp_path):
    without, _ = run(case, "off", tmp_path / "off")
    guarded, waited = run(case, case.mode, tmp_path / "on")
    assert guarded == without
    assert waited <= (2 if case.may_wait else 0)
