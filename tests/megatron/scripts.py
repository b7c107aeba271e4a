"""Checks a small Megatron-LM launch script."""

from tests.support.checking import job

BASE = (
    "--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 4096"
    " --max-position-embeddings 4096 --micro-batch-size 1 --train-iters 100 --eval-interval 50"
    " --lr 3e-4 --bf16 --disable-bias-linear"
)
_SHORT = {
    "TP": "--tensor-model-parallel-size",
    "PP": "--pipeline-model-parallel-size",
    "CP": "--context-parallel-size",
    "EP": "--expert-model-parallel-size",
    "ETP": "--expert-tensor-parallel-size",
    "SP": "--sequence-parallel",
    "FIRST": "--decoder-first-pipeline-num-layers",
    "LAST": "--decoder-last-pipeline-num-layers",
    "CHUNK": "--num-layers-per-virtual-pipeline-stage",
    "CHUNKS": "--num-virtual-stages-per-pipeline-rank",
    "LAYOUT": "--pipeline-model-parallel-layout",
    "GQA": "--group-query-attention --num-query-groups",
    "MOE": "--num-experts 64",
    "FLEX": "--moe-token-dispatcher-type flex",
    "BACKEND": "--moe-flex-dispatcher-backend",
}


def spelt_out(flags):
    return " ".join(_SHORT.get(word, word) for word in flags.split())


def megatron_job(
    flags,
    *,
    release="0.19.2",
    gpu="H100",
    nodes=1,
    ranks=8,
    without="",
    env="CUDA_DEVICE_MAX_CONNECTIONS=1",
    program="pretrain_gpt.py",
    assume=(),
    files=None,
):
    launcher = f"torchrun --nnodes {nodes} --nproc-per-node {ranks} --rdzv-backend c10d"
    arguments = f"{BASE.replace(without, '')} {spelt_out(flags)}"
    versions = dict(assume) | ({"megatron-core": release} if release else {})
    script = f"{env} {launcher} --rdzv-endpoint head:1234 {program} {arguments}\n"
    # These models are chosen for their shape, and many of them would not fit.
    config = {"TRAINGUARD_DISABLE": "gpu-memory"}
    return job(script, files, gpu=gpu, assume=versions, env=config)


def report(flags, **options):
    return megatron_job(flags, **options).check()


def found(flags, **options):
    """Megatron's findings, as {rule without its prefix: finding}."""
    findings = [f for f in report(flags, **options).findings if f.rule.startswith("megatron-")]
    by_rule = {each.rule.removeprefix("megatron-"): each for each in findings}
    assert len(by_rule) == len(findings), findings
    return by_rule


def alarms(flags, **options):
    findings = found(flags, **options).items()
    return {rule: each.severity for rule, each in findings if each.severity != "note"}
