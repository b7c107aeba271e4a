"""The three verdicts, the cases that get none, and the ways in which people save memory."""

import json
import random

import pytest

import trainguard
from tests.cost.cases import LLAMA_8B, LLAMA_70B, config, run_json, write_model
from tests.cost.test_memory import BILLIONS_8, MEGATRON_70B, SPLIT, TRAINER, memory, torchrun
from trainguard.checking.api import read_launches
from trainguard.cost import Parallel, Sharding
from trainguard.cost.collect import describe
from trainguard.cost.memory import layers
from trainguard.cost.memory.estimate import estimate_memory

EIGHT_B = f"{TRAINER} --model_name_or_path 8b --max_length 4096"
SHARDED = f"{EIGHT_B} --fsdp full_shard --fsdp_config fsdp.json --gradient_checkpointing"
GIB = 2**30


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name, settings in (("8b", LLAMA_8B), ("70b", LLAMA_70B)):
        (tmp_path / name).mkdir()
        write_model(tmp_path / name, {**settings, "dtype": "bfloat16"})
    settings = {"version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    (tmp_path / "fsdp.json").write_text(json.dumps(settings))
    return tmp_path


def in_check(program, nodes=1):
    """Return the severities of the memory findings, and why memory was not checked."""
    report = trainguard.check(args=torchrun(program, nodes), gpu="h100")
    severities = [each.severity for each in report.findings if each.rule == "gpu-memory"]
    return severities, [each.reason for each in report.not_checked if each.rule == "gpu-memory"]


@pytest.mark.parametrize(
    ("batch", "verdict", "fits", "severities"),
    [(2, "fits", True, []), (8, "tight", True, []), (12, "does not fit", False, ["warning"])],
)
def test_the_three_verdicts(batch, verdict, fits, severities):
    program = f"{SHARDED} --per_device_train_batch_size {batch}"
    record = memory(program, "--gpu", "h100")
    assert (record["verdict"], record["fits"]) == (verdict, fits)
    assert record["total_bytes"] == record["tensor_bytes"] + sum(record["overhead_bytes"].values())
    assert in_check(program) == (severities, [])


def test_tensors_that_leave_no_room_for_the_context_do_not_fit():
    def record(length):
        return memory(SHARDED, "--gpu", "h100", "--seq-len", length)

    small, large = record(16384), record(32768)
    per_token = (large["tensor_bytes"] - small["tensor_bytes"]) / 16384
    room = large["capacity_bytes"] - large["tensor_bytes"] - GIB // 2
    edge = record(32768 + int(room / per_token))
    assert edge["tensor_bytes"] < edge["capacity_bytes"] and edge["fits"] is False


@pytest.mark.parametrize(
    ("program", "nodes", "reason"),
    [
        (f"{SHARDED} --plan big.yaml", 1, "big.yaml was not read"),
        (f"{SHARDED} model.layers=400", 1, "model.layers"),
        (f"{SHARDED} --do_predict", 1, "does not seem to train"),
        (f"{SHARDED} --finetuning_type freeze", 1, "only a part"),
        (f"{MEGATRON_70B} {SPLIT} --pipeline-model-parallel-size 3", 12, "the layers cannot"),
        (f"{MEGATRON_70B} {SPLIT} --num-attention-heads 60", 16, "attention heads cannot"),
        (f"{MEGATRON_70B} {SPLIT} --global-batch-size 100", 16, "samples of a batch cannot"),
    ],
    ids=range(7),
)
def test_no_verdict_on_what_was_not_read_or_cannot_run(program, nodes, reason):
    record = memory(program, "--gpu", "h100", nodes=nodes)
    assert record["fits"] is record["verdict"] is None
    assert reason in " ".join(record["not_checked"])
    severities, not_checked = in_check(program, nodes)
    assert not severities and "GPU memory was not estimated" in not_checked[0]


def test_a_length_that_only_the_job_knows_needs_the_option(folder):
    command = " ".join(torchrun(SHARDED))
    (folder / "job.sh").write_text(f'{command} --max_length "$(python longest.py)"\n')
    words = "estimate", "memory", "job.sh", "--gpu", "h100"
    assert run_json(*words)["fits"] is None
    assert run_json(*words, "--seq-len", 1024)["fits"] is True


def test_the_trainers_defaults_apply_only_to_the_trainer():
    def per_parameter(program, *options):
        record = memory(program, "--seq-len", 16, *options)
        return record["tensor_bytes"] / BILLIONS_8

    present = "--assume", "transformers==5.0.0", "--assume", "torch==2.8.0"
    # Weights, gradients, DDP's buckets and two moments, and a temporary unless AdamW is fused.
    assert per_parameter(EIGHT_B, *present) == pytest.approx(5 * 2, rel=0.02)
    assert per_parameter(EIGHT_B, "--assume", "transformers==4.50.0") == pytest.approx(6 * 4)
    assert per_parameter("train.py --model_name_or_path 8b --lr 1", *present) == pytest.approx(24)


def test_a_fused_loss_removes_the_logits():
    program = f"{SHARDED} --per_device_train_batch_size 4"
    plain, liger = memory(program), memory(f"{program} --use_liger_kernel")
    assert plain["peak_bytes"]["logits"] > 20 * GIB > 20 * liger["peak_bytes"]["logits"]
    assert liger["tensor_bytes"] < plain["tensor_bytes"] - 15 * GIB


@pytest.mark.parametrize(("bits", "gib"), [(4, 5.4), (8, 8.5)])
def test_quantized_weights_under_lora(bits, gib):
    """The embedding and the head stay in 16 bits."""
    record = memory(f"{EIGHT_B} --use_peft --load_in_{bits}bit", "--gpu", "h100")
    assert record["resident_bytes"]["parameters"] / GIB == pytest.approx(gib, rel=0.02)
    assert record["verdict"] == "fits"


def test_an_8_bit_optimizer_has_a_byte_for_each_moment():
    resident = memory(f"{EIGHT_B} --optim adamw_bnb_8bit")["resident_bytes"]
    assert resident["optimizer"] == 2 * BILLIONS_8


def test_a_job_that_depends_on_paging_is_tight():
    program = f"{EIGHT_B} --gradient_checkpointing --per_device_train_batch_size 3 --optim"
    assert memory(f"{program} adamw_torch_fused", "--gpu", "h100")["verdict"] == "does not fit"
    assert memory(f"{program} paged_adamw_32bit", "--gpu", "h100")["verdict"] == "tight"


def test_megatrons_attention_and_fp8():
    def record(flags):
        return memory(f"{MEGATRON_70B} {SPLIT} {flags}", nodes=16)["peak_bytes"]

    flash, unfused = record(""), record("--attention-backend unfused")
    scores = 80 * (64 // 8) * 8192**2
    # The probabilities, and the mask and the result of their dropout.
    assert unfused["activations"] - flash["activations"] == pytest.approx(5 * scores, rel=0.03)
    selective = record("--attention-backend unfused --recompute-activations")
    assert selective["activations"] < flash["activations"] + 3 * 5 * scores / 80
    fp8 = record("--fp8-format hybrid")
    assert (
        fp8["activations"] < flash["activations"] and fp8["buffers"] > flash["buffers"] + 15 * GIB
    )


@pytest.mark.parametrize(("packing", "severity"), [("true", "warning"), ("false", "note")])
def test_a_recipe_that_does_not_pack_may_have_short_samples(packing, severity):
    command = "swift sft --model 8b --dataset d --max_length 4096 --per_device_train_batch_size 12"
    report = trainguard.check(
        args=[*command.split(), "--packing", packing], gpu="h100", gpus_per_node=1
    )
    assert [each.severity for each in report.findings if each.rule == "gpu-memory"] == [severity]


def test_another_layout_equals_the_launch_that_asks_for_it():
    def workload(flags):
        return describe(read_launches(args=torchrun(f"{MEGATRON_70B} {flags}", 16))[0])

    changed = workload("").with_layout(
        parallel=Parallel(8, 4, expert_tensor=8, sequence=True, data=4),
        sharding=Sharding(1, 4),
        accumulation=128,
    )
    written = workload(f"{SPLIT} --pipeline-model-parallel-size 4")
    assert changed.state == written.state and changed.global_batch == written.global_batch
    # Only the padding of the vocabulary differs.
    sizes = [estimate_memory(each).tensor_bytes for each in (changed, written)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.001)


@pytest.mark.parametrize("seed", range(12))
def test_skipping_the_middle_layers_does_not_change_the_peak(seed, folder, monkeypatch):
    pick = random.Random(seed).choice
    write_model(folder / "8b", config("llama", 1024, 4096, 12, 8, 8, pick([512, 64000])))
    flags = f"--max_length {pick([16, 4096])} --gradient_accumulation_steps {pick([1, 3])}"
    flags += pick(["", " --gradient_checkpointing"])
    flags += pick(["", " --fsdp 'full_shard auto_wrap'", " --fsdp 'shard_grad_op auto_wrap'"])
    (folder / "job.sh").write_text(" ".join(torchrun(f"{EIGHT_B} {flags}")))
    workload = describe(read_launches("job.sh")[0])
    quick = estimate_memory(workload).tensor_bytes
    monkeypatch.setattr(layers, "_AT_EACH_END", 100)
    assert quick == pytest.approx(estimate_memory(workload).tensor_bytes, rel=1e-6)


def test_no_verdict_if_the_launcher_may_choose_another_sharding(folder):
    program = "train.py --model_name_or_path 70b --output_dir o --bf16 --max_length 512"
    script = f"accelerate launch --config_file $(pick) --num_processes 8 --num_machines 1 {program}"
    (folder / "job.sh").write_text(script)
    report = trainguard.check("job.sh", gpu="h100", gpus_per_node=8)
    assert not [each for each in report.findings if each.rule == "gpu-memory"]
    recipe = (
        "model_name_or_path: 70b\noutput_dir: o\ndataset_name: d\nmax_length: 512\npacking: true"
    )
    (folder / "sft.yaml").write_text(recipe)
    record = run_json("estimate", "memory", "sft.yaml", "--gpu", "h100", "--gpus-per-node", 8)
    assert record["fits"] is None and "without its launcher" in " ".join(record["not_checked"])


def test_zero_2_copies_the_weights_while_it_starts_only_if_there_is_room(folder):
    settings = {
        "train_batch_size": 64,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 2},
    }
    (folder / "ds.json").write_text(json.dumps(settings))
    words = "estimate", "memory", "ds.json", "--model", "8b", "--nodes", 8, "--gpus-per-node", 8
    large, small = (run_json(*words, "--seq-len", 64, "--gpu", gpu) for gpu in ("h100", "a10"))
    assert (large["peak_at"], large["tensor_bytes"]) == ("setup", 4 * BILLIONS_8)
    assert small["peak_at"] != "setup" and small["fits"]


def test_the_fix_is_an_edit_that_fits():
    program = torchrun(f"{SHARDED} --per_device_train_batch_size 12")
    (finding,) = trainguard.check(args=program, gpu="h100").findings
    assert "--per_device_train_batch_size 4" in finding.fix and finding.edits
    edited = f"{SHARDED} --per_device_train_batch_size 4 --gradient_accumulation_steps 3"
    assert memory(edited, "--gpu", "h100")["verdict"] == "fits"


def test_syncing_each_batch_keeps_no_whole_gradients():
    program = f"{SHARDED} --gradient_accumulation_steps 4"
    config = '{"gradient_accumulation_kwargs":{"sync_each_batch":true}}'
    synced = memory(f"{program} --accelerator_config {config}")["tensor_bytes"]
    assert memory(program)["tensor_bytes"] > synced + 10 * GIB


@pytest.mark.parametrize(("batch", "verdict"), [(1, "fits"), (4, None), (128, "does not fit")])
def test_a_verdict_must_hold_with_and_without_a_saving_that_is_unknown(batch, verdict, folder):
    flags = f'--per_device_train_batch_size {batch} --gradient_checkpointing "$(cat /absent)"'
    (folder / "job.sh").write_text(f"{' '.join(torchrun(SHARDED))} {flags}\n")
    assert run_json("estimate", "memory", "job.sh", "--gpu", "h100")["verdict"] == verdict
