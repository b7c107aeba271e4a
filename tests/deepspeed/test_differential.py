import itertools
import json

import pytest

from tests.deepspeed.differential import DeepSpeedDifferential
from tests.deepspeed.oracle.generator import Launch

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("release", DeepSpeedDifferential.releases)
def test_check_agrees_with_deepspeed(release):
    # In a sample this small, one miss costs a whole percent.
    DeepSpeedDifferential().compare(release, range(200)).require_agreement(least_caught=0.97)


def accumulating(model, gradients):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
        "bf16": {"enabled": model == "bf16"},
        "data_types": {"grad_accum_dtype": gradients},
    }
    files = {"ds.json": json.dumps(config), "train.py": "deepspeed.initialize(args, model)"}
    words = ["deepspeed", "--num_gpus", "1", "train.py", "--deepspeed_config", "ds.json"]
    return Launch(words, files, {})


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.17.5", "0.18.4", "0.18.5"])
def test_each_release_accepts_its_own_accumulation_types(release):
    pairs = itertools.product(("bf16", "fp32"), repeat=2)
    launches = {pair: accumulating(*pair) for pair in pairs}
    result = DeepSpeedDifferential().compare_launches(release, launches)
    assert result.agrees(least_caught=1), result.details()
    assert result.refused == (1 if release == "0.18.4" else 2)
