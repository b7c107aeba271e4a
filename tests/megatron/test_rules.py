"""Each rule fires once, names what it is about, and stays silent on a near miss."""

import pytest

from tests.megatron.scripts import alarms, found, megatron_job, spelt_out
from tests.support.rule_cases import RuleCase, each_case

FSDP2 = "--use-torch-fsdp2 --no-gradient-accumulation-fusion --untie-embeddings-and-output-weights"
FSDP = "--use-megatron-fsdp --ckpt-format fsdp_dtensor"
SHARED = "--moe-shared-expert-intermediate-size 64 --moe-shared-expert-overlap"
FUSED = "--cross-entropy-loss-fusion --cross-entropy-fusion-impl te"
PAD = "--moe-pad-expert-input-to-capacity"
FULL = "--recompute-granularity full"
OVERLAP = "--overlap-param-gather"
SHARDED, AWARE = "--use-distributed-optimizer", "--use-precision-aware-optimizer"
OFFLOAD, INSTANCES = "--optimizer-cpu-offload", "--num-distributed-optimizer-instances"
FP8, HIDDEN = "--fp8-format e4m3", "--overlap-moe-expert-parallel-comm"
EXPERTS = "MOE EP 2 --moe-token-dispatcher-type alltoall"
SELECTIVE, WHOLE = (
    "--recompute-activations",
    f"{FULL} --recompute-method block --recompute-num-layers 1",
)
SAMPLES = {"given": "--train-samples 9600 --global-batch-size 64", "without": "--train-iters 100"}
V17, MINE = {"release": "0.17.1"}, {"program": "mine.py"}
NO_ENV, OLDEST, NEWEST = {"env": ""}, {"release": "0.15.3"}, {"release": "0.21.0"}


def case(rule, flags, near_miss, severity="error", given="", **options):
    """The near miss is further flags, or other options. The finding must name all of `flags`."""
    fault = megatron_job(f"{given} {flags}", **options)
    if isinstance(near_miss, str):
        near = megatron_job(f"{given} {flags} {near_miss}", **options)
    else:
        near = megatron_job(f"{given} {flags}", **options | near_miss)
    names = [word.partition("=")[0] for word in spelt_out(flags).split() if word[:2] == "--"]
    return RuleCase(f"megatron-{rule}", severity, fault, near, " ".join(names))


TRACKED = {"files": {"saved/latest_checkpointed_iteration.txt": "500"}}
HF_MODEL = {"files": {"llama/model.safetensors": ""}}
CASES = [
    case("load-folder", "--load saved/iter_0000500", "--load saved", **TRACKED),
    case(
        "load-folder", "--load saved/release --exit-on-missing-checkpoint", {"files": {}}, **TRACKED
    ),
    case("load-folder", "--load llama", MINE, **HF_MODEL),
    case("load-folder", "--load llama", "--pretrained-checkpoint converted", **HF_MODEL),
    case("unknown-flag", "--local_rank=0", MINE),
    case("unknown-flag", "--sequence-paralel", {"release": None}),
    case("unknown-flag", "--use-distributed-optim", MINE),
    case("flag-not-in-release", "--moe-extended-tp", {"release": "0.16.1"}, release="0.17.0"),
    case("flag-not-in-release", "--use-legacy-models", V17, given="--ckpt-format torch"),
    case("flag-not-in-release", "--eval-global-batch-size 8", NEWEST, release="0.17.1"),
    case("flag-value", "--train-iters 1e3", "--train-iters 1000"),
    case("flag-value", "TP 0", "TP 1"),
    case("flag-value", "--ckpt-format zarr", OLDEST),
    case("flag-value", "--swiglu True", MINE),
    case("retired-flag", "--batch-size 4", {"program": "Megatron-DeepSpeed/pretrain_gpt.py"}),
    case("retired-flag", "--checkpoint-activations", {"release": None}),
    case("missing-flag", "--save out", "--save-interval 10"),
    case("missing-flag", "--save out", NEWEST),
    case("missing-flag", "", OLDEST, without="--eval-interval 50"),
    case("missing-flag", "", "--use-checkpoint-args", without="--hidden-size 2048"),
    case("world-size", "TP 4 PP 2 CP 2", {"nodes": 2}),
    case("expert-grid", "EP 4", "ETP 2", given="MOE TP 4 SP"),
    case("expert-grid", "PP 2 --use-tp-pp-dp-mapping EP 2", "EP 1", given="MOE"),
    case("sequence-split", "CP 2 --seq-length 1026", "--seq-length 1028"),
    case("sequence-split", "TP 4 CP 2 SP --seq-length 1028", "--seq-length 1032"),
    case("max-connections", "TP 2", {"gpu": "B200"}, **NO_ENV),
    case("max-connections", "CP 2", "CP 1", env="CUDA_DEVICE_MAX_CONNECTIONS=8"),
    case("max-connections", "", NO_ENV, given=f"{FSDP} TP 2"),
    case("tp-overlap", "--tp-comm-overlap SP", "TP 2"),
    case("tp-overlap", "--tp-comm-overlap TP 2", "SP"),
    case("batch-size", "--global-batch-size 12", "TP 2"),
    case("batch-size", "--global-batch-size 12 --decrease-batch-size-if-needed", OLDEST),
    case("interleaved-microbatches", "PP 4 CHUNK 3 --global-batch-size 4", "CHUNK 6"),
    case("interleaved-microbatches", "PP 4 CHUNKS 2 --global-batch-size 12", "CHUNKS 1"),
    case("layers-per-stage", "PP 4 --num-layers 23", "--account-for-loss-in-pipeline-split"),
    case("layers-per-stage", "PP 4 --num-layers 23", "--hybrid-layer-pattern M"),
    case("layers-per-stage", "PP 4 CHUNK 4", "CHUNK 6"),
    case("end-stages", "PP 4 FIRST 5 LAST 4", "LAST 5"),
    case("end-stages", "FIRST 5", "PP 2"),
    case("end-stages", "FIRST 5", "PP 2", "warning", **OLDEST),
    case("pipeline-conflict", "FIRST 6 CHUNK 6", {"program": "patch/a.py"}, given="PP 4"),
    case("virtual-stages", "CHUNK 12", "PP 2"),
    case("pipeline-layout", "PP 2 LAYOUT 'Et*12|t*11L'", "LAYOUT 'E(t)*12|t*12,L'"),
    case("heads-per-rank", "TP 8 --num-attention-heads 4", "TP 4"),
    case("query-groups", "--num-query-groups 4 TP 8", NEWEST, given="GQA 4", **OLDEST),
    case("query-groups", "--num-query-groups 6", "GQA 8", given="GQA 6"),
    case("query-groups-switch", "--num-query-groups 4", "GQA 4", "warning"),
    case("query-groups-switch", "--group-query-attention", "GQA 1", "warning"),
    case("head-size", "--hidden-size 2050", "--kv-channels 128"),
    case("ffn-per-rank", "TP 4 --ffn-hidden-size 1026", "MOE SP --moe-ffn-hidden-size 64"),
    case("ffn-per-rank", "ETP 4 --moe-ffn-hidden-size 66", "ETP 2", given="MOE"),
    case("position-embeddings", "--seq-length 8192", "--position-embedding-type rope", **NEWEST),
    case(
        "position-embeddings", "--seq-length 8192", NEWEST, given="--position-embedding-type rope"
    ),
    case("recompute", FULL, "--recompute-method block --recompute-num-layers 1"),
    case(
        "recompute",
        "--recompute-granularity selective --recompute-num-layers 1 --recompute-method block",
        FULL,
    ),
    case("experts-per-rank", "EP 8 --num-experts 60", "EP 4"),
    case("experts-per-rank", "EP 8", "MOE"),
    case("moe-sequence-parallel", "MOE TP 2", "SP"),
    case("moe-bias", "MOE TP 2", "ETP 1", given="SP", without="--disable-bias-linear"),
    case("moe-router", "--moe-router-topk 1", "--moe-router-pre-softmax", given="MOE"),
    case(
        "moe-router", "MOE --moe-router-num-groups 6 --moe-router-group-topk 2", "--num-experts 6"
    ),
    case("dispatcher-conflict", "--moe-enable-deepep", "FLEX", given="MOE EP 8"),
    case("dispatcher-conflict", "FLEX", "--moe-enable-deepep", given="MOE EP 8", **OLDEST),
    case("dispatcher-conflict", "FLEX EP 1", "EP 2", given="MOE"),
    case("dispatcher-conflict", "FLEX BACKEND hybridep", NEWEST, given="MOE", release="0.17.0"),
    case(
        "dispatcher-conflict",
        f"FLEX {PAD}",
        "BACKEND hybridep",
        given="MOE EP 8 --moe-expert-capacity-factor 1",
    ),
    case("dispatcher-conflict", "FLEX", NEWEST, given=f"MOE EP 8 {SHARED}", release="0.17.1"),
    case("flex-backend-ignored", "BACKEND deepep", "FLEX", "warning", given="MOE EP 8"),
    case("flex-unfit", "FLEX EP 8", {"gpu": "H20"}, given="MOE", gpu="L40S"),
    case("deepep-version", "FLEX", NEWEST, given="MOE EP 8", assume={"deep-ep": "2.1.0"}),
    case("precision-conflict", "--fp16", {"without": "--bf16"}),
    case("fp8-gpu", "--fp8-format hybrid", {"gpu": "L40S"}, gpu="A100"),
    case("fp8-gpu", "--fp8-format e4m3 --fp8-recipe blockwise", {"gpu": "H100"}, gpu="L40S"),
    case("fp8-gpu", "--fp8-format e4m3 --fp8-recipe mxfp8", {"gpu": "B200"}, gpu="RTX 5090"),
    case("fp8-gpu", "--fp4-format e2m1", {"gpu": "B200"}),
    case("bf16-gpu", "--bf16", {"gpu": "A100"}, "warning", gpu="V100"),
    case("grouped-gemm", "MOE", "--no-moe-grouped-gemm", gpu="V100", without="--bf16", **NEWEST),
    case("grouped-gemm", "--moe-grouped-gemm", NEWEST, given="MOE", without="--bf16", **OLDEST),
    case("expert-fp16", "--fp16 EP 2", NEWEST, given="MOE", without="--bf16", **OLDEST),
    case(
        "fp8-setting",
        "--fp8-param-gather",
        "--use-distributed-optimizer",
        given="--fp8-format e4m3",
    ),
    case("cross-entropy-fusion", FUSED, V17),
    case(
        "cross-entropy-fusion",
        FUSED,
        {"assume": {"transformer-engine": "2.19"}},
        assume={"transformer-engine": "2.18"},
        **NEWEST,
    ),
    case("param-gather-overlap", OVERLAP, "--use-distributed-optimizer --overlap-grad-reduce"),
    case("fsdp-conflict", "--use-megatron-fsdp", FSDP, **NO_ENV),
    case("fsdp-conflict", "--use-torch-fsdp2", FSDP2, **NO_ENV),
    case("fsdp-conflict", "PP 2", "PP 1", given=FSDP2, **NO_ENV),
    case("fsdp-conflict", "--bf16", "--grad-reduce-in-bf16", given=FSDP, **NO_ENV, **NEWEST),
    case("schedule-units", "--train-samples 800", {"without": "--train-iters 100"}),
    case("schedule-units", "--lr-warmup-fraction 0.1 --lr-warmup-iters 5", "--lr-warmup-iters 0"),
    case("min-lr", "--min-lr 1e-3", "--min-lr 3e-4"),
    case("data-sources", "--mock-data --data-path $DATA/corpus", "--data-path"),
    case("data-sources", "--train-data-path a --split 9,1,0", MINE),
    case("unknown-flag", "--seq-len 2048", MINE),
    case("retired-flag", "--warmup 0.01", {"program": "patch/a.py"}),
    case("tokenizer", "--tokenizer-type Llama2Tokenizer", "--tokenizer-model $MODEL"),
    case("tokenizer", "--tokenizer-type NullTokenizer", "--vocab-size 8"),
    case("tokenizer", "--tokenizer-type GPT2BPETokenizer", V17, **OLDEST),
    case("tokenizer", "--tokenizer-model t", "--vocab-file v --merge-file m", "warning"),
    case("lr-schedule", "--lr-warmup-iters 100 --train-iters 100", "--lr-decay-iters 101"),
    case("lr-schedule", "--lr-warmup-samples 9600", "--lr-warmup-samples 9599", **SAMPLES),
    case("lr-schedule", "--lr-warmup-iters 100", MINE),
    case("lr-schedule", "--lr-warmup-fraction 1", "--lr-warmup-fraction 0.9"),
    case("lr-schedule", "--lr-decay-iters 0", "--lr-decay-iters 1"),
    case("lr-schedule", "--train-iters 0", "--skip-train"),
    case("lr-schedule", "", "--lr 1", without="--lr 3e-4"),
    case(
        "lr-schedule",
        "--weight-decay-incr-style linear",
        "--start-weight-decay 0",
        given="--end-weight-decay 1",
    ),
    case("lr-schedule", "--lr-decay-style WSD", "--lr-wsd-decay-iters 10"),
    case(
        "batch-rampup", "--rampup-batch-size 16 32 96", "--global-batch-size 80", **SAMPLES, **V17
    ),
    case("batch-rampup", "--rampup-batch-size 16 12 96", "TP 2", **SAMPLES, **V17),
    case("batch-rampup", "--rampup-batch-size 16 16 96", V17, "warning", **SAMPLES),
    case("optimizer-conflict", OFFLOAD, AWARE, given=SHARDED),
    case("optimizer-conflict", "--exp-avg-dtype bf16", AWARE, given=SHARDED),
    case("optimizer-conflict", AWARE, NEWEST),
    case(
        "optimizer-conflict",
        f"{OFFLOAD} --fp8-param-gather",
        "--fp8-recipe delayed",
        given=f"{SHARDED} {AWARE} {FP8} --fp8-recipe blockwise",
    ),
    case("optimizer-conflict", f"--optimizer muon {SHARDED}", NEWEST, **V17),
    case("optimizer-instances", f"{INSTANCES} 3", f"{INSTANCES} 4"),
    case("optimizer-instances", f"{INSTANCES} 2", "EP 4", given="MOE EP 8"),
    case("expert-overlap", f"{HIDDEN} EP 1", "EP 2", given=EXPERTS),
    case("expert-overlap", f"{HIDDEN} PP 2", "CHUNKS 2 --global-batch-size 8", given=EXPERTS),
    case("expert-overlap", f"{HIDDEN} {FULL}", NEWEST, given=f"{EXPERTS} {WHOLE}"),
    case("expert-overlap", "--delay-wgrad-compute", HIDDEN, given=EXPERTS),
    case(
        "recompute-conflict",
        "--recompute-modules moe_act",
        "--moe-grouped-gemm",
        given=f"MOE {SELECTIVE}",
    ),
    case(
        "recompute-conflict",
        "--recompute-modules layernorm",
        "--fp8-recipe tensorwise",
        given=f"{FP8} {SELECTIVE}",
    ),
    case("recompute-conflict", "--distribute-saved-activations TP 1", "TP 2", given=WHOLE),
    case("context-parallel", "CP 2 --transformer-impl local", "CP 1"),
    case("context-parallel", "--hierarchical-context-parallel-sizes 2 2 CP 2", "CP 4"),
    case("feature-conflict", "--no-position-embedding", "--position-embedding-type rope"),
    case("feature-conflict", "--mtp-num-layers 1", V17, **OLDEST),
    case("feature-conflict", "--first-last-layers-bf16", "--fp8-recipe tensorwise", given=FP8),
    case("feature-conflict", "--moe-use-upcycling", "--save $OUT --save-interval 9"),
    case("feature-conflict", "--fused-residual-rmsnorm", "--normalization RMSNorm"),
    case("deterministic-mode", "--deterministic-mode", {"env": "NCCL_ALGO=Ring"}, **V17),
    case("moe-router", "--moe-router-enable-expert-bias", "--moe-router-score-function sigmoid"),
    case("moe-layer-pattern", "--moe-layer-freq '([0]*3+[1]*58)'", "--num-layers 61", given="MOE"),
]


@each_case(CASES)
def test_rule(case):
    assert case.verify().origin.line == 1


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        (
            "TP 3 --num-attention-heads 12 --hidden-size 768",
            "Run 6 ranks, or set TP to 2 or 4.",
        ),
        (
            "--global-batch-size 40 --micro-batch-size 2",
            "to 32 or 48, or --micro-batch-size to 1 or 5.",
        ),
        ("PP 4 --num-layers 26", "Set PP to 2, or add LAST 8."),
        ("TP 8 --num-attention-heads 12 --hidden-size 768", "Set TP to 4."),
        ("PP 4 FIRST 5 LAST 4", "Set LAST to 3 or 5."),
    ],
)
def test_a_fix_gives_the_nearest_values_that_work(flags, fix):
    (finding,) = found(flags).values()
    assert finding.fix.endswith(spelt_out(fix))


def test_a_fix_keeps_whole_nodes_and_sizes_that_divide_both_the_world_and_the_layers():
    findings = found("PP 3 --num-layers 32", nodes=8)
    assert findings["world-size"].fix == spelt_out("Run 48 or 72 ranks, or set PP to 2 or 4.")
    assert findings["layers-per-stage"].fix.startswith(spelt_out("Set PP to 2 or 4"))


@pytest.mark.parametrize("version", ["2.0.0", "2.1.0"])
def test_every_deepep_2_fails_to_import(version):
    assert alarms("MOE FLEX EP 8", assume={"deep-ep": version}) == {"deepep-version": "error"}


def test_a_custom_fp4_recipe_needs_only_fp8_hardware():
    fp4 = "--fp4-format e2m1"
    custom = f"{fp4} --fp4-recipe custom --fp4-quantizer-factory my.factory"
    assert alarms(fp4, **NEWEST) == {"fp8-gpu": "error"}
    assert alarms(custom, **NEWEST) == {}
    assert alarms(custom, gpu="A100", **NEWEST) == {"fp8-gpu": "error"}
