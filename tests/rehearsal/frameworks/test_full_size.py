"""An 8B model on 64 ranks. With `-s`, each test prints its figures."""

import json

import pytest

from tests.rehearsal.frameworks import jobs

pytestmark = [pytest.mark.frameworks, pytest.mark.slow, pytest.mark.timeout(1800)]
TRAINER = (
    "finetune.py --output_dir out --bf16 --per_device_train_batch_size 1 --report_to none"
    " --per_device_eval_batch_size 1 --eval_strategy steps --eval_steps 100"
)
FILES = {"model/config.json": json.dumps(jobs.LLAMA_8B)}


@pytest.mark.parametrize(("stage", "offload"), [(1, False), (2, True), (3, False), (3, True)])
def test_zero(tmp_path, build, stage, offload):
    script = (
        f"{jobs.torchrun(64)} {TRAINER} --gradient_checkpointing --deepspeed ds.json model 4096"
    )
    files = FILES | {"ds.json": jobs.zero_config(stage, offload)}
    report = jobs.rehearse(tmp_path, script, files, **build)
    jobs.require_pass(report, "evaluation", "save")
    weights = 8.03e9 * 2
    assert (report.tensor_bytes < weights) == (stage == 3)
    assert not offload or report.host_bytes > 8.03e9 * 12 / 8


@pytest.mark.parametrize(
    "flags",
    [
        "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --sequence-parallel",
        "--num-experts 8 --moe-ffn-hidden-size 2048 --expert-model-parallel-size 8"
        " --moe-grouped-gemm --moe-token-dispatcher-type alltoall",
    ],
    ids=["tensor-and-pipeline", "experts"],
)
def test_megatron(tmp_path, build, flags):
    flags = f"{jobs.MEGATRON_8B} --normalization RMSNorm {flags}"
    report = jobs.rehearse_megatron(tmp_path, 64, flags, **build)
    jobs.require_pass(report, "evaluation", "save")
    assert report.tensor_bytes > 8e9 * 6 / 4
