"""`trainguard estimate memory`, the rule `gpu-memory`, and the costs in FSDP's findings."""

import json

import pytest

import trainguard
from tests.cost.cases import LLAMA_8B, LLAMA_70B, Case, arguments, estimate, run_json, write_model
from tests.support.processes import python
from trainguard.cli.main import main

BILLIONS_8, BILLIONS_70 = 8_030_261_248, 70_553_706_496
MIXTRAL = {**LLAMA_8B, "model_type": "mixtral"}
TRAINER = "train.py --output_dir out --save_strategy no --bf16 --per_device_train_batch_size 1"
PLAIN_SCRIPT = """import os
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments
Trainer(AutoModelForCausalLM.from_pretrained(name), arguments).train()
"""
MEGATRON_70B = (
    "pretrain_gpt.py --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --swiglu"
    " --num-attention-heads 64 --group-query-attention --num-query-groups 8 --vocab-size 128256"
    " --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights --bf16"
    " --position-embedding-type rope --seq-length 8192 --max-position-embeddings 8192"
    " --micro-batch-size 1 --global-batch-size 512 --train-iters 10 --lr 1e-4"
)
SPLIT = "--tensor-model-parallel-size 8 --sequence-parallel --use-distributed-optimizer"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name, settings in (("8b", LLAMA_8B), ("70b", LLAMA_70B)):
        (tmp_path / name).mkdir()
        write_model(tmp_path / name, settings)
    return tmp_path


def torchrun(program, nodes=1):
    meet = "--rdzv-backend c10d --rdzv-endpoint head:1234"
    return f"torchrun --nnodes {nodes} --nproc-per-node 8 {meet} {program}".split()


def memory(program, *options, nodes=1):
    return run_json("estimate", "memory", *options, "--", *torchrun(program, nodes))


def verdicts(program, nodes=1, gpu="h100"):
    report = trainguard.check(args=torchrun(program, nodes), gpu=gpu)
    return [each.severity for each in report.findings if each.rule == "gpu-memory"]


@pytest.mark.parametrize(("recompute", "tracked_mib"), [(False, 43737), (True, 19656)])
def test_llama_8b_as_torchs_tracker_measured_it(recompute, tracked_mib, folder):
    record = estimate(Case(LLAMA_8B, 8, 4096, recompute=recompute), folder)
    assert record["parameter_count"] == BILLIONS_8
    assert record["tensor_bytes"] == sum(record["peak_bytes"].values())
    assert record["tensor_bytes"] / 2**20 == pytest.approx(tracked_mib, rel=0.005)


def test_a_lone_deepspeed_config_with_offload(folder):
    def resident(**zero):
        settings = {"train_batch_size": 32, "bf16": {"enabled": True}, "zero_optimization": zero}
        (folder / "ds.json").write_text(json.dumps(settings))
        options = "--model", "8b", "--nodes", 2, "--gpus-per-node", 8
        record = run_json("estimate", "memory", "ds.json", *options)
        assert record["micro_batch"] == 2
        return sum(record["resident_bytes"].values()) / BILLIONS_8

    host = {"device": "cpu"}
    assert resident(stage=2) == pytest.approx(2 + 14 / 16)
    assert resident(stage=2, offload_optimizer=host) == pytest.approx(2)
    assert resident(stage=3, offload_optimizer=host) == pytest.approx(2 / 16)
    assert resident(stage=3, offload_optimizer=host, offload_param=host) == 0


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ("", 4),
        ("--gpus-per-node 8", 4),
        ("--gpus-per-node 2", 2),
        ("--nodes 3 --gpus-per-node 8", 24),
    ],
)
def test_the_ranks_of_a_lone_accelerate_config(options, ranks, folder):
    (folder / "job.yaml").write_text(
        "distributed_type: FSDP\nnum_processes: 4\nfsdp_config:\n  fsdp_version: 2\n"
    )
    record = run_json("estimate", "memory", "job.yaml", "--model", "8b", *options.split())
    assert record["layout"] == f"FSDP2 sharded over {ranks} GPUs"


def test_lora_trains_only_its_adapters():
    flags = "--model_name_or_path 8b --use_peft --lora_r 8 --dtype bfloat16"
    resident = memory(f"{TRAINER} {flags}")["resident_bytes"]
    adapters = 32 * 8 * ((4096 + 4096) + (4096 + 1024))
    assert resident["parameters"] == pytest.approx(2 * BILLIONS_8, rel=0.001)
    assert resident["gradients"] == 4 * adapters


def test_flags_give_the_model_and_the_batch_and_options_override_them():
    program = f"{TRAINER} --model_name_or_path 8b --block_size 512 --per_device_train_batch_size 3"
    record = memory(program)
    assert (record["seq_len"], record["micro_batch"], record["model"]) == (512, 3, "8b")
    record = memory(program, "--model", "70b", "--seq-len", 64, "--micro-batch", 2)
    assert (record["seq_len"], record["micro_batch"]) == (64, 2)
    assert record["parameter_count"] == BILLIONS_70


def test_a_cached_model_is_found(folder):
    cached = folder / "hub" / "models--org--name"
    (cached / "snapshots" / "abc").mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("abc")
    write_model(cached / "snapshots" / "abc", LLAMA_8B)
    assert memory(f"{TRAINER} --model_name_or_path org/name")["parameter_count"] == BILLIONS_8


def test_how_megatrons_layouts_move_the_activations():
    def activations(flags):
        record = memory(f"{MEGATRON_70B} {SPLIT} {flags}", nodes=16)
        return record["peak_bytes"]["activations"]

    whole = activations("")
    assert activations("--context-parallel-size 2") == pytest.approx(whole / 2, rel=0.01)
    # Under 1F1B the first stage holds a quarter of the layers for four micro-batches.
    assert activations("--pipeline-model-parallel-size 4") == pytest.approx(whole, rel=0.03)
    full = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    assert activations(full) < whole / 8


def test_the_text_has_bars_assumptions_and_evidence(capsys):
    program = torchrun(f"{TRAINER} --model_name_or_path 8b")
    assert main(["estimate", "memory", "--gpu", "h100", "--", *program]) == 0
    text = capsys.readouterr().out
    for words in ("optimizer", "####", "does not fit", "adamw_torch_fused", "Evidence: "):
        assert words in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "mamba"}', "'mamba' is not modelled"),
        ('{"model_type": "llama"}', "hidden_size is missing"),
        (json.dumps({**LLAMA_8B, "num_hidden_layers": 10**8}), "from 1 to 10000"),
        (json.dumps({**LLAMA_8B, "hidden_size": "4096"}), "expected a whole number"),
        (json.dumps({**LLAMA_8B, "vocab_size": 10**400}), "expected a whole number"),
        ('{"vocab_size": ' + "9" * 5000 + "}", "config.json: "),
        (json.dumps({**LLAMA_8B, "hidden_size": float("nan")}), "hidden_size is nan"),
        (json.dumps({**MIXTRAL, "num_experts_per_tok": 9}), "from 1 to 8"),
        (json.dumps({**MIXTRAL, "mlp_only_layers": [[]]}), "expected a list of layers"),
        ('{"text_config": {"model_type": "llama"}}', "text_config: hidden_size is missing"),
        ("", "not valid JSON"),
        ("[]", "not a Hugging Face model config"),
        ("{\n,}", "config.json:2: not valid JSON"),
        ("[" * 10**5, "nested"),
    ],
    ids=range(14),
)
def test_a_bad_config_is_explained_and_raises_no_alarm(text, message, folder, capsys):
    (folder / "8b" / "config.json").write_text(text, encoding="utf-8")
    program = f"{TRAINER} --model_name_or_path 8b"
    assert main(["estimate", "memory", "--", *torchrun(program)]) == 2
    assert message in capsys.readouterr().err
    assert verdicts(program) == []


def test_a_config_that_was_saved_on_windows(folder):
    text = "\ufeff" + json.dumps(LLAMA_8B, indent=2).replace("\n", "\r\n")
    (folder / "8b" / "config.json").write_bytes(text.encode())
    assert memory(TRAINER, "--model", "8b/config.json")["parameter_count"] == BILLIONS_8


def test_megatron_builds_a_given_model_with_its_own_layers():
    own, given = (memory(f"{MEGATRON_70B} {SPLIT}", *more) for more in ((), ("--model", "70b")))
    assert given["tensor_bytes"] == pytest.approx(own["tensor_bytes"], rel=0.001)


def test_zero_3_steps_one_sub_group_at_a_time(folder):
    zero = {"stage": 3, "sub_group_size": 10**8}
    settings = {"train_batch_size": 8, "bf16": {"enabled": True}, "zero_optimization": zero}
    (folder / "ds.json").write_text(json.dumps(settings))
    options = "--model", "70b", "--gpus-per-node", 8, "--seq-len", 16
    record = run_json("estimate", "memory", "ds.json", *options)
    assert record["tensor_bytes"] < 1.1 * sum(record["resident_bytes"].values())


@pytest.mark.parametrize(("release", "tracked"), [("1.10.1", False), ("1.16.0", True)])
def test_only_the_tracked_releases_of_accelerate_claim_the_tracker(release, tracked, folder):
    command, what, *rest = arguments(Case(LLAMA_8B, 8, 64), folder)
    record = run_json(command, what, "--assume", f"accelerate=={release}", *rest)
    assert ("tracker" in record["evidence"]) == tracked


def test_wrapping_by_size_does_not_claim_the_tracker(folder):
    (folder / "job.yaml").write_text(
        "distributed_type: FSDP\nnum_processes: 4\nfsdp_config:\n  fsdp_version: 2\n"
        "  fsdp_auto_wrap_policy: SIZE_BASED_WRAP\n  fsdp_min_num_params: 1000\n"
    )
    assert "tracker" not in run_json("estimate", "memory", "job.yaml", "--model", "8b")["evidence"]


def test_a_deepspeed_launch_with_no_config_is_not_taken_for_ddp(capsys):
    assert (
        main(
            ["estimate", "memory", "--model", "8b", "--gpus-per-node=8", "--", "deepspeed", "t.py"]
        )
        == 2
    )
    assert "its settings are not known" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["--model", "8b"], ["8b/config.json"]])
def test_a_model_alone_is_no_launch(words, capsys):
    assert main(["estimate", "memory", *words]) == 2
    assert "a launcher's config" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "names no model (--model)"),
        (["--model", "org/absent"], "HF_HUB_OFFLINE forbids"),
        (["--model", "8b", "--seq-len", "0"], "at least 1"),
        (["--model", "8b", "--nodes", "0"], "from 1"),
        (["--model", "8b", "--gpu", "h1000"], "did you mean"),
    ],
)
def test_impossible_options(options, message, capsys):
    assert main(["estimate", "memory", *options, "--", *torchrun(TRAINER)]) == 2
    assert message in capsys.readouterr().err


def test_the_rule_on_megatron():
    assert verdicts(f"{MEGATRON_70B} {SPLIT}") == ["error"]
    assert verdicts(f"{MEGATRON_70B} {SPLIT}", nodes=4) == ["warning"]  # by its activations
    assert verdicts(f"{MEGATRON_70B} {SPLIT} --pipeline-model-parallel-size 4", 16, "h200") == []
    assert verdicts(f"{MEGATRON_70B} {SPLIT}".replace("pretrain_gpt", "finetune")) == ["warning"]
    assert "error" not in verdicts(f"{MEGATRON_70B} {SPLIT} $MORE --optimizer sgd")


@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [
        (PLAIN_SCRIPT, "70b", "error"),
        (None, "70b --finetuning_type full", "error"),
        (None, "70b", "warning"),
        (PLAIN_SCRIPT + "model.requires_grad_(False)", "70b", "note"),
        (PLAIN_SCRIPT + "from utils import prepare", "70b", "warning"),
        (None, "70b --peft_type lora", "note"),
        (None, "70b --use_peft false --run_name no-lora", "warning"),
        (PLAIN_SCRIPT + "import peft", "70b --use_peft", "warning"),
        (PLAIN_SCRIPT, "70b --use_peft", "warning"),
        (PLAIN_SCRIPT, "70b --optim galore_adamw", "warning"),
        (PLAIN_SCRIPT, "70b --optim paged_adamw_32bit", "warning"),
        (PLAIN_SCRIPT + "TrainingArguments(optim='sgd')", "70b", "warning"),
        (PLAIN_SCRIPT + "if args.do_train: pass", "70b --do_train", "error"),
        (PLAIN_SCRIPT, "8b", "warning"),  # loaded in 16 bits, its state would fit
    ],
    ids=range(14),
)
def test_an_error_needs_proof_that_everything_trains(script, flags, expected, folder):
    if script:
        (folder / "train.py").write_text(script)
    assert verdicts(f"{TRAINER} --model_name_or_path {flags}") == [expected]


def test_the_rule_is_silent_without_a_gpu_or_a_model():
    assert verdicts(f"{MEGATRON_70B} {SPLIT}", gpu=None) == []
    assert verdicts(f"{TRAINER} --model_name_or_path org/absent") == verdicts(TRAINER) == []


def test_the_rule_is_silent_where_the_estimate_is_doubtful(folder):
    assert verdicts("convert.py --model_name_or_path 70b") == []
    assert verdicts("chatbot.py --model_name_or_path 70b --lr 1e-5") == []
    assert verdicts("train_chat.py --model_name_or_path 70b --lr 1e-5") == ["warning"]
    assert verdicts(f"{TRAINER} --model_name_or_path 70b --finetuning_type full --do_predict") == []
    assert verdicts(f"{TRAINER} --model_name_or_path 70b --use_peft --load_in_4bit") == []
    assert verdicts(f"{TRAINER} --model_name_or_path 70b --use_lora --use_qlora") == []
    assert verdicts("train.py --model_name_or_path 70b --lr 1 --strategy deepspeed_stage_3") == []
    assert verdicts(f"{MEGATRON_70B} {SPLIT} --skip-train") == []
    (folder / "train.py").write_text(PLAIN_SCRIPT + "if args.do_train: pass")
    assert verdicts(f"{TRAINER} --model_name_or_path 70b") == []
    (folder / "train.py").write_text(PLAIN_SCRIPT + "TrainingArguments(fsdp='full_shard')")
    assert verdicts(f"{TRAINER} --model_name_or_path 70b") == []


def test_a_check_without_a_model_loads_no_estimator():
    code = f"import sys, trainguard; trainguard.check(args={torchrun(TRAINER)}, gpu='h100');"
    modules = python("-c", code + "print(*sys.modules)").stdout.split()
    assert "trainguard.builtin.rules.memory" in modules
    assert not {"trainguard.cost.memory.step", "trainguard.cost.collectives.estimate"} & set(
        modules
    )


def hybrid_message(flags, gpu):
    launcher = (
        "accelerate launch --use_fsdp --fsdp_sharding_strategy HYBRID_SHARD --mixed_precision bf16"
        " --num_machines 2 --num_processes 8 --machine_rank 0 --main_process_ip head"
    )
    report = trainguard.check(args=f"{launcher} train.py {flags}".split(), gpus_per_node=8, gpu=gpu)
    return next(each.message for each in report.findings if each.rule == "fsdp-hybrid-shard")


def test_hybrid_findings_quote_what_each_layout_costs():
    ratios = hybrid_message("", "h100")
    assert "as now keeps 1/8 of the state on a GPU and sends 2.6 times" in ratios
    assert "per node keeps 1/4 of the state on a GPU and sends 1 times" in ratios
    sizes = hybrid_message("--model_name_or_path 8b", None)
    assert "per node keeps 29.9 GiB of state on a GPU and sends 15.0 GiB" in sizes
    assert " ms per step" in hybrid_message("--model_name_or_path 8b", "h100")


def test_other_fsdp_findings_quote_their_costs():
    launcher = (
        "accelerate launch --use_fsdp --fsdp_version 2 --fsdp_sharding_strategy HYBRID_SHARD"
        " --fsdp_reshard_after_forward true --mixed_precision bf16 --num_machines 2"
        " --num_processes 16 --machine_rank 0 --main_process_ip head"
    )
    report = trainguard.check(args=f"{launcher} train.py --model_name_or_path 8b".split())
    said = {each.rule: each.message for each in report.findings}
    assert "over all ranks keeps 7.5 GiB of state on a GPU" in said["fsdp-strategy-ignored"]
    assert (
        "15.0 GiB of weights on every GPU, where a layer has 416.0" in said["fsdp-no-wrap-policy"]
    )
