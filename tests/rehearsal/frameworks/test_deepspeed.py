"""DeepSpeed's own launcher, loop and checkpoints, on eight ranks of which two run."""

import pytest

from tests.rehearsal.frameworks.jobs import only_error, rehearse, require_pass, zero_config

pytestmark = pytest.mark.frameworks
LAUNCH = "deepspeed --num_gpus 8 zero.py ds.json"


@pytest.mark.parametrize(("stage", "offload"), [(1, False), (2, True), (3, True)])
def test_zero_trains_saves_and_loads_again(tmp_path, stage, offload):
    report = rehearse(tmp_path, LAUNCH, {"ds.json": zero_config(stage, offload)}, steps=2)
    require_pass(report, "save")
    assert report.steps == 2


def test_a_save_on_one_rank_hangs(tmp_path):
    script = f"{LAUNCH} --save-on-rank-zero"
    error = only_error(rehearse(tmp_path, script, {"ds.json": zero_config(2)}, steps=1))
    assert error.rule == "rehearse-hang" and error.origin.file == "zero.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "offload"), [("Lamb", False), ("Lion", False), ("Lion", True), ("Adagrad", True)]
)
def test_the_other_compiled_optimizers(tmp_path, optimizer, offload):
    settings = {"optimizer": {"type": optimizer}, "zero_allow_untested_optimizer": True}
    config = zero_config(2 if offload else 0, offload, **settings)
    require_pass(rehearse(tmp_path, LAUNCH, {"ds.json": config}, steps=2), "save")


@pytest.mark.slow
def test_offloading_to_nvme_is_incomplete(tmp_path):
    zero = {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)}}
    report = rehearse(tmp_path, LAUNCH, {"ds.json": zero_config(3, zero_optimization=zero)})
    assert report.outcome == "incomplete"
    assert "async_io" in report.rehearsals[0].result.incomplete.reason
