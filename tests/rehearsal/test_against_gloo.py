"""Real runs on two gloo ranks are the judge of generated programs."""

import os
import subprocess
import sys

import pytest

from tests.rehearsal import generated
from tests.rehearsal.support import describe, rehearse

pytestmark = pytest.mark.frameworks


def rehearsed(result):
    if result.incomplete:
        return "incomplete"
    kind = result.faults[0].kind if result.faults else "nothing"
    return "crash or hang" if kind in ("exception", "hang") else kind


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(10), id="ten"),
        pytest.param(
            range(10, 50), id="forty", marks=[pytest.mark.slow, pytest.mark.timeout(3600)]
        ),
    ],
)
def test_outcomes_agree_with_real_runs(seeds, tmp_path):
    folders = [tmp_path / str(seed) for seed in seeds]
    for seed, folder in zip(seeds, folders, strict=True):
        folder.mkdir()
        (folder / "train.py").write_text(generated.generate(seed))
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TRAINGUARD": "off",
    }
    command = [sys.executable, "-m", generated.__name__, *folders]
    real = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert len(set(real)) >= 3

    disagreements = []
    for seed, truth in zip(seeds, real, strict=True):
        result = rehearse(generated.generate(seed))
        if rehearsed(result) != truth:
            disagreements.append(f"seed {seed}, really {truth}: {describe(result)[:300]}")
    print({truth: real.count(truth) for truth in set(real)})
    assert not disagreements, "\n".join(disagreements)
