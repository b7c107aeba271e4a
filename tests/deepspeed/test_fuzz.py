"""Whatever a launch's files and flags hold, `check` gives findings or a clear refusal."""

import json
from collections import Counter

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.deepspeed.launches import ACCELERATE, NATIVE, TRAINER, launch
from tests.deepspeed.oracle.mutations import put
from trainguard.api import InputError
from trainguard_deepspeed.releases import RELEASES, keys_of_all_releases

quickly = settings(max_examples=300, suppress_health_check=list(HealthCheck))
releases = st.sampled_from(["0.16.0", "0.17.6", "0.19.3", "0.19.7", "0.20.4"])
ODD = [None, True, False, 0, 1, 2, 3, -1, 0.5, 1e400, 10**400, "", "auto", "2", "cpu", "nvme"]
ODD += ["\xe9", [], [0], [2, 4], [[1]], ["auto"], {}, {"enabled": True}]
# The rules read these the most.
BUSY = sorted(
    key
    for key in keys_of_all_releases()
    if "." not in key or key.startswith(("elasticity", "optimizer", "scheduler", "fp16", "bf16"))
)
BUSY += [f"scheduler.params.{key}" for key in ("warmup_num_steps", "total_num_steps")]
BUSY += ["optimizer.params.betas", "optimizer.params.lr", "zero_optimization.stage"]
STARTS = [
    {"train_batch_size": 16, "gradient_accumulation_steps": 1, "zero_optimization": {"stage": 3}},
    {"optimizer": {"type": "Adam"}, "scheduler": {"type": "WarmupDecayLR", "params": {}}},
    {"elasticity": {"enabled": True, "max_train_batch_size": 64, "micro_batch_sizes": [2]}},
]


def require_mostly_judged(launches):
    """No launch may crash `check`. It must judge nine in ten, and pass a tenth without an error."""
    outcomes = Counter()

    @quickly
    @given(launches)
    def judge(job):
        try:
            findings = job.check().findings
        except InputError:
            outcomes["refused"] += 1
            return
        assert all(each.message and each.fix for each in findings)
        outcomes["error" if any(each.severity == "error" for each in findings) else "passed"] += 1

    judge()
    assert outcomes["refused"] < outcomes.total() / 10 < outcomes["passed"], outcomes


def texts(*pieces):
    ends = ["\n", "\r\n", "\r", " ", "\t", "\ufeff", "\udce9", "\xe9", "#"]
    return st.lists(st.sampled_from([*pieces, *ends]), max_size=8).map("".join)


def changed_config(script, start, changes, release):
    config = json.loads(json.dumps(start))
    for path, value in json.loads(json.dumps(changes)).items():
        put(config, path, value)
    return launch(script, json.dumps(config), version=release)


def test_any_value_under_any_key():
    scripts = st.sampled_from([None, NATIVE, TRAINER, ACCELERATE])
    keys = st.sampled_from(BUSY) | st.sampled_from(sorted(keys_of_all_releases()))
    changes = st.dictionaries(keys, st.sampled_from(ODD), max_size=4)
    starts = st.sampled_from(STARTS)
    require_mostly_judged(st.builds(changed_config, scripts, starts, changes, releases))


FLAGS = [key for key in RELEASES.table.ever() if key.startswith("-")]
VALUES = ["", "0", "2", "-1", "99999999", "a", "a:", "a:0,1@b", "@", "localhost:-1", "''", "$X"]


def changed_launcher(flags, named, hostfile, environment, release):
    line = " ".join(word for pair in flags for word in pair)
    script = NATIVE.replace("--num_gpus 8", f"{named} {line}")
    files = {"hostfile": hostfile, ".deepspeed_env": environment}
    return launch(script, {"train_batch_size": 16}, files, version=release)


def test_any_flags_hostfile_and_environment_file():
    pairs = st.tuples(st.sampled_from(FLAGS), st.sampled_from([*VALUES, "slurm"]))
    launches = st.builds(
        changed_launcher,
        st.lists(pairs, max_size=3),
        st.sampled_from(["", "-H hostfile"]),
        texts("a slots=8\n", "b slots=0\n", "c slots=2\n", "d", "slots=", "9" * 30, "\u0663"),
        texts("A=1", "=", "export "),
        releases,
    )
    require_mostly_judged(launches)
