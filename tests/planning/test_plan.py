"""Each layout is applied to the user's files, and then judged by `check` and `estimate`."""

import json

import pytest

import trainguard
from tests.planning import jobs
from tests.planning.jobs import answer, run
from tests.support.checking import alarms, write_files
from trainguard.api import reread
from trainguard.checking.api import read_launches
from trainguard.cost.collect import describe
from trainguard.planning.fix import smallest_fix

SOURCES = {
    "train.py": "from transformers import HfArgumentParser, Trainer\n",
    "pretrain_gpt.py": "",
}
ACCELERATE = "compute_environment: LOCAL_MACHINE\nmixed_precision: bf16\nnum_processes: 8\n"
FSDP = "distributed_type: FSDP\nfsdp_config:\n  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP\n"
WITH_CONFIG = f"accelerate launch --config_file a.yaml train.py {jobs.TRAINER_FLAGS}\n"
ZERO_1 = {
    "bf16": {"enabled": "auto"},
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {"stage": 1},
}
BATCH = "per_device_train_batch_size: 8\ngradient_accumulation_steps: 2\nbf16: true\n"
TRL = f"model_name_or_path: model\ndataset_name: data\nmax_length: 2048\noutput_dir: out\n{BATCH}"
LLAMA_FACTORY = (
    "model_name_or_path: model\nstage: sft\ndo_train: true\nfinetuning_type: full\ndataset: d\n"
    f"template: llama3\ncutoff_len: 2048\noutput_dir: out\n{BATCH}"
)
AXOLOTL = (
    "base_model: model\ndatasets:\n  - path: d\n    type: alpaca\nsequence_len: 2048\nbf16: true\n"
    "micro_batch_size: 8\ngradient_accumulation_steps: 2\nlearning_rate: 0.00001\n"
)
LAUNCHES = {
    "megatron": {"job.sh": jobs.megatron(1, "")},
    "megatron without a global batch": {"job.sh": jobs.megatron(2, "", batch=None)},
    "megatron 70B": {
        "job.sh": jobs.megatron(
            8,
            "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 5"
            " --recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
            jobs.MEGATRON_70B,
        )
    },
    "megatron with experts": {
        "job.sh": jobs.megatron(8, "--num-experts 8 --moe-token-dispatcher-type alltoall")
    },
    "torchrun with DDP": {"job.sh": f"{jobs.torchrun(2)} train.py {jobs.TRAINER_FLAGS}\n"},
    "accelerate with flags": {
        "job.sh": "accelerate launch --multi_gpu --num_processes 8 --mixed_precision bf16 "
        "--gradient_accumulation_steps 2 "
        f"train.py {jobs.TRAINER_FLAGS}\n"
    },
    "DDP": {"job.sh": WITH_CONFIG, "a.yaml": f"{ACCELERATE}distributed_type: MULTI_GPU\n"},
    "FSDP1": {"job.sh": WITH_CONFIG, "a.yaml": ACCELERATE + FSDP},
    "FSDP1 with a loop of the user's own": {
        "job.sh": "accelerate launch --config_file a.yaml loop.py --model_name_or_path model "
        "--max_seq_length 2048 --per_device_train_batch_size 8 --gradient_accumulation_steps 2\n",
        "a.yaml": ACCELERATE + FSDP,
        "loop.py": "from accelerate import Accelerator\n",
    },
    "FSDP2 on two nodes": {
        "job.sh": f"{jobs.slurm(2)}srun bash -c 'accelerate launch --machine_rank $SLURM_NODEID "
        f"--main_process_ip head --config_file a.yaml train.py {jobs.TRAINER_FLAGS}'\n",
        "a.yaml": ACCELERATE.replace("8", "16\nnum_machines: 2\nmain_process_port: 29500")
        + f"{FSDP}  fsdp_version: 2\n",
    },
    "ZeRO in JSON": {
        "job.sh": f"deepspeed --num_gpus 8 train.py --deepspeed z.json {jobs.TRAINER_FLAGS}\n",
        "z.json": json.dumps(ZERO_1, indent=2),
    },
    "ZeRO in Accelerate's config": {
        "job.sh": WITH_CONFIG,
        "a.yaml": f"{ACCELERATE}distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 1\n"
        "  gradient_accumulation_steps: 2\n",
    },
    "TRL": {"job.sh": "trl sft --config r.yaml\n", "r.yaml": TRL},
    "TRL's preset": {
        "job.sh": "trl sft --config r.yaml --accelerate_config multi_gpu\n",
        "r.yaml": TRL,
    },
    "LLaMA-Factory": {
        "job.sh": "llamafactory-cli train r.yaml gradient_accumulation_steps=4\n",
        "r.yaml": LLAMA_FACTORY,
    },
    "a recipe alone": {"r.yaml": LLAMA_FACTORY},
    "a recipe alone with ZeRO": {
        "r.yaml": f"{LLAMA_FACTORY}deepspeed: z.json\n",
        "z.json": json.dumps(ZERO_1),
    },
    "ms-swift": {
        "job.sh": "NPROC_PER_NODE=8 swift sft --model model --dataset d --tuner_type full \\\n"
        "  --max_length 2048 --per_device_train_batch_size 8 --torch_dtype bfloat16 \\\n"
        "  --gradient_accumulation_steps 2 --deepspeed zero1\n"
    },
    "axolotl": {"job.sh": "axolotl train r.yaml\n", "r.yaml": AXOLOTL},
}


def set_up(folder, files, model=jobs.LLAMA_8B):
    """Write the files, and return the arguments that name the launch."""
    write_files(folder, {**files, **SOURCES, "model/config.json": model})
    versions = ("megatron-core==0.17.0", "axolotl==0.21.0", "trl==1.21.0", "ms-swift==4.6.0")
    assumed = [word for each in versions for word in ("--assume", each)]
    nodes = [] if "job.sh" in files else ["--nodes", "1"]
    return [next(iter(files)), "--gpus-per-node", "8", *nodes, *assumed]


@pytest.mark.parametrize("name", LAUNCHES)
def test_the_fastest_and_the_safer_layout_hold_after_the_diff_is_applied(folder, name):
    launch = set_up(folder, LAUNCHES[name])
    found = answer("plan", *launch)
    layouts = found["layouts"]
    assert layouts and found["present"]["verdict"] != "fits", found
    assert layouts == sorted(layouts, key=lambda each: each["step_seconds"])
    assert found["safer"]["tensor_bytes"] < layouts[0]["tensor_bytes"]
    for layout in (layouts[0], found["safer"]):
        set_up(folder, LAUNCHES[name])
        row = str(layouts.index(layout) + 1)
        jobs.apply(run("plan", *launch, "--layout", row, "--format", "diff")[1])
        findings = answer("check", *launch)["findings"]
        assert not [each for each in findings if each["severity"] != "note"]
        memory, time = answer("estimate", "memory", *launch), answer("estimate", "time", *launch)
        assert (memory["verdict"], memory["tensor_bytes"]) == ("fits", layout["tensor_bytes"])
        assert time["step_seconds"] == pytest.approx(layout["step_seconds"])
        assert time["global_batch"] == found["global_batch"]


@pytest.mark.parametrize(
    ("nodes", "batch", "flags"),
    [
        (3, 192, "--tensor-model-parallel-size 4 --pipeline-model-parallel-size 4"),
        (1, 64, "--pipeline-model-parallel-size 16 --num-layers-per-virtual-pipeline-stage 1"),
        (1, 64, "--context-parallel-size 3"),
        (4, 200, "--use-distributed-optimizer"),
        (4, 16, "--use-distributed-optimizer"),
        (1, 64, "--tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer"),
    ],
)
def test_a_layout_that_megatron_refuses_is_repaired_with_its_batch(folder, nodes, batch, flags):
    launch = set_up(folder, {"job.sh": jobs.megatron(nodes, flags, batch=batch)})
    assert run("check", *launch)[0] == 1
    assert answer("estimate", "time", *launch)["warnings"]
    found = answer("plan", *launch)
    assert found["global_batch"] == batch and len(found["layouts"]) > 2
    jobs.apply(found["diff"])
    assert run("check", *launch, "--strict")[0] == 0
    assert answer("estimate", "time", *launch)["global_batch"] == batch
    # The faulty launch must not have hidden a faster layout.
    assert answer("plan", *launch)["layouts"][0]["changes"] == {}


def test_layouts_are_not_confirmed_while_another_error_remains(folder):
    launch = set_up(folder, {"job.sh": jobs.megatron(1, "--fp16")})
    found = answer("plan", *launch)
    assert not found["layouts"] and found["unconfirmed_layouts"] and found["diff"]
    status, text = run("plan", *launch)
    assert status == 1 and "not confirmed, because the error megatron-" in text


@pytest.mark.parametrize("transformers", ["4.55.2", "5.10.0"])
def test_a_recipe_alone_with_fsdp_is_planned(folder, transformers):
    recipe = f"{LLAMA_FACTORY}fsdp: full_shard auto_wrap\n"
    launch = [*set_up(folder, {"r.yaml": recipe}), "--assume", f"transformers=={transformers}"]
    jobs.apply(answer("plan", *launch)["diff"])
    assert answer("estimate", "memory", *launch)["verdict"] == "fits"


def test_values_that_may_be_secret_are_masked_in_the_text_and_are_never_context(folder):
    flags = f"{jobs.TRAINER_FLAGS} --db hunterpass"
    script = f"LOGIN=swordfish\ntorchrun --nproc_per_node 8 train.py {flags}\n"
    launch = set_up(folder, {"job.sh": script})
    text, diff = run("plan", *launch)[1], run("plan", *launch, "--format", "diff")[1]
    assert "hunterpass" not in text and "--format diff" in text and "swordfish" not in text + diff
    jobs.apply(diff)
    assert run("check", *launch)[0] == 0


def test_a_70b_recipe_that_does_not_fit_passes_check_after_the_printed_diff(folder):
    script = f"{jobs.slurm(8)}srun bash -c 'trl sft --config r.yaml --machine_rank $SLURM_NODEID'\n"
    config = ACCELERATE.replace("8", "64\nnum_machines: 8\nmain_process_ip: head")
    config += "main_process_port: 29500\ndistributed_type: MULTI_GPU\n"
    files = {"job.sh": script, "r.yaml": f"{TRL}accelerate_config: a.yaml\n", "a.yaml": config}
    launch = set_up(folder, files, jobs.LLAMA_70B)
    assert "gpu-memory" in run("check", *launch)[1]
    status, text = run("plan", *launch)
    assert status == 0 and (folder / "a.yaml").read_text() == config
    jobs.apply(text)
    assert run("check", *launch, "--strict")[0] == 0


def test_changes_are_spelt_as_the_user_spells_them(folder):
    found = answer("plan", *set_up(folder, LAUNCHES["megatron 70B"]))
    changes = found["layouts"][0]["changes"]
    assert changes["--tensor-model-parallel-size"] > 1
    assert changes["--sequence-parallel"] is True and changes["--recompute-method"] is None
    assert changes["CUDA_DEVICE_MAX_CONNECTIONS"] == 1


@pytest.mark.parametrize(
    ("layers", "flag"),
    [(126, "--account-for-loss-in-pipeline-split"), (125, "--decoder-last-pipeline-num-layers")],
)
def test_layers_that_do_not_divide_evenly_are_placed_on_1024_gpus(folder, layers, flag):
    model = f"--num-layers {layers} --hidden-size 16384 --ffn-hidden-size 53248"
    script = jobs.megatron(128, "", f"{model} --num-attention-heads 128", batch=2048)
    launch = set_up(folder, {"job.sh": script})
    found = answer("plan", *launch)
    assert flag in found["layouts"][0]["changes"]
    jobs.apply(found["diff"])
    assert run("check", *launch, "--strict")[0] == 0


def test_a_layout_that_is_already_the_best_is_offered_without_changes(folder):
    launch = set_up(folder, LAUNCHES["megatron"])
    jobs.apply(run("plan", *launch, "--format", "diff")[1])
    found = answer("plan", *launch)
    assert found["layouts"][0]["changes"] == {} and found["diff"] == ""


def test_if_nothing_fits_it_names_the_fewest_nodes_that_would(folder):
    def plan_on(nodes):
        model = jobs.MEGATRON_70B.replace("80", "240")
        return answer("plan", *set_up(folder, {"job.sh": jobs.megatron(nodes, "", model)}))

    found = plan_on(1)
    assert not found["layouts"] and run("plan", "job.sh")[0] == 1
    larger = plan_on(found["nodes_needed"])
    assert larger["layouts"] and not larger["layouts"][0]["host_bytes"]
    assert plan_on(found["nodes_needed"] - 1)["nodes_needed"] == found["nodes_needed"]


def test_offload_is_the_last_resort_and_respects_the_jobs_host_memory(folder):
    files = LAUNCHES["ZeRO in JSON"]
    found = answer("plan", *set_up(folder, files, jobs.LLAMA_70B))
    assert found["layouts"][0]["changes"]["zero_optimization.offload_optimizer.device"] == "cpu"
    assert found["nodes_needed"] > 1
    limited = f"{jobs.slurm(1)}#SBATCH --mem=256G\n{files['job.sh']}"
    found = answer("plan", *set_up(folder, files | {"job.sh": limited}, jobs.LLAMA_70B))
    assert not found["layouts"] and found["nodes_needed"] > 1
    status, text = run("plan", *set_up(folder, files, jobs.llama(126, 16384, 53248, 128)))
    assert status == 1 and "It would fit on" in text


def test_an_optimizer_that_needs_whole_matrices_is_not_sharded(folder):
    script = f"{jobs.torchrun(1)} train.py {jobs.TRAINER_FLAGS} --optim adafactor\n"
    found = answer("plan", *set_up(folder, {"job.sh": script}))
    assert {each["layout"] for each in found["layouts"]} == {"DDP over 8 GPUs"}
    assert "adafactor" in found["remarks"][0]


def test_the_batch_stays_as_it_is_where_two_files_disagree_about_it(folder):
    files = LAUNCHES["ZeRO in Accelerate's config"]
    files = files | {"a.yaml": files["a.yaml"].replace("steps: 2", "steps: 1")}
    layouts = answer("plan", *set_up(folder, files))["unconfirmed_layouts"]
    assert {each["micro_batch"] for each in layouts} == {8}


def test_a_layout_is_not_confirmed_if_a_setting_was_not_read(folder):
    script = f"{jobs.torchrun(1)} train.py {jobs.TRAINER_FLAGS} --config more.yaml\n"
    launch = set_up(folder, {"job.sh": script, "more.yaml": "layers: 4\n"})
    found = answer("plan", *launch)
    assert not found["layouts"] and found["not_checked"] and run("plan", *launch)[0] == 1


def test_nothing_is_offered_for_a_method_whose_memory_is_not_counted(folder):
    launch = set_up(folder, {"job.sh": "trl dpo --config r.yaml\n", "r.yaml": TRL})
    status, text = run("plan", *launch)
    assert status == 1 and "No layout can be offered" in text and "dpo" in text


def test_a_command_line_gets_its_changes_in_words(folder, capsys):
    set_up(folder, {"job.sh": ""})
    command = ["torchrun", "--nproc_per_node", "8", "train.py", *jobs.TRAINER_FLAGS.split()]
    assert jobs.main(["plan", "--gpu", "H100", "--", *command]) == 0
    assert "by hand:\n  set --fsdp " in capsys.readouterr().out
    assert jobs.main(["plan", "--gpu", "H100", "--format", "diff", "--", *command]) == 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--layout", "99"], "rows 1 to"),
        (["--fabric", "ip"], "no fabric"),
        (["--seq-len", "0"], "0"),
    ],
)
def test_a_bad_option_is_named(folder, capsys, options, expected):
    assert run("plan", *set_up(folder, LAUNCHES["megatron"]), *options)[0] == 2
    assert expected in capsys.readouterr().err


def test_the_fix_of_a_memory_finding_is_the_smallest_edit(folder):
    set_up(folder, LAUNCHES["megatron"])
    options = {"gpu": "H100", "assume": {"megatron-core": "0.17.0"}}
    [launch] = read_launches("job.sh", **options)
    assert "gpu-memory" in " ".join(alarms(trainguard.check("job.sh", **options)))
    sentence, edits = smallest_fix(launch, describe(launch))
    assert len(edits) == 1 and edits[0].name in sentence
    assert describe(reread(launch, edits)).global_batch == 256
