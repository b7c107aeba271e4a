"""What each tool starts, and which settings it arrives at."""

import pytest
import yaml

from tests.recipes.launches import SWIFT_FLAGS, TRL_PROGRAM, axolotl, llamafactory, swift, trl
from tests.support.checking import alarms, check_script
from trainguard.api import Origin
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_transformers.sections import MODEL_OPTIONS, TRAINER

LMF = "llamafactory-cli train r.yaml"
HOME_CONFIG = {
    ".cache/huggingface/accelerate/default_config.yaml": "compute_environment: LOCAL_MACHINE\n"
    "distributed_type: MULTI_GPU\nnum_processes: 2\n"
}


def only(job):
    [launch] = job.check().launches
    return launch


def reasons(report):
    return " ".join(each.reason for each in report.not_checked)


@pytest.mark.parametrize(
    ("job", "launcher", "ranks", "program"),
    [
        (trl(), "torchrun", 8, "trl.scripts.sft --config r.yaml"),
        (trl(gpus_per_node=1), "python", 1, "trl.scripts.sft --config r.yaml"),
        (trl(files=HOME_CONFIG), "accelerate launch", 2, "trl.scripts.sft --config r.yaml"),
        (trl(assume=["trl==1.0.0"]), "accelerate launch", 8, "trl.scripts.sft --config r.yaml"),
        (
            trl("env: {CUDA_VISIBLE_DEVICES: '0,1'}"),
            "torchrun",
            2,
            "trl.scripts.sft --config r.yaml",
        ),
        (trl("", "trl dpo --nproc_per_node 4 --beta 1"), "torchrun", 4, "trl.scripts.dpo --beta 1"),
        (llamafactory(), "torchrun", 8, "llamafactory.launcher r.yaml"),
        (llamafactory("", f"PET_NNODES=4 {LMF}"), "torchrun", 8, "llamafactory.launcher r.yaml"),
        (
            llamafactory("", f"NNODES=2 RDZV_ID=a {LMF}"),
            "torchrun",
            16,
            "llamafactory.launcher r.yaml",
        ),
        (llamafactory(gpus_per_node=1), "python", 1, "llamafactory.launcher r.yaml"),
        (swift("", "swift pt --model m"), "python", 1, "swift.cli.pt --model m"),
        (
            swift("ENV: {NPROC_PER_NODE: 2}", "swift sft r.yaml --seed 1"),
            "torchrun",
            2,
            "swift.cli.sft --model org/m --dataset d --tuner_type lora --seed 1",
        ),
        (
            swift("", "NNODES=2 megatron sft --lr 1"),
            "torchrun",
            2,
            "swift.cli._megatron.sft --lr 1",
        ),
        (
            axolotl("", "axolotl train r.yaml --fp16 --num-epochs 2 -- --num_processes 4"),
            "accelerate launch",
            4,
            "axolotl.cli.train r.yaml --fp16=True --num_epochs=2",
        ),
        (
            axolotl("", "axolotl train r.yaml --launcher python"),
            "python",
            1,
            "axolotl.cli.train r.yaml",
        ),
        (axolotl("", None, nodes=2), None, 16, "axolotl.cli.train r.yaml"),
        (trl("", "tune run --nproc_per_node 4 full --config c"), "torchrun", 4, "full --config c"),
    ],
    ids=lambda value: str(getattr(value, "script", "")),
)
def test_what_a_tool_starts(job, launcher, ranks, program):
    launch = only(job)
    assert (launch.launcher, launch.topology.world_size.raw) == (launcher, ranks)
    assert " ".join(word.text for word in launch.program.words) == program


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (trl(), ("full", 16, 1024, "float32", True, 8)),
        (
            trl("use_peft: true\ngradient_checkpointing: false"),
            ("lora", 16, 1024, "float32", False, 8),
        ),
        (llamafactory("bf16: true"), ("lora", 8, 2048, "bfloat16", True, 8)),
        (llamafactory("finetuning_type: full"), ("full", 8, 2048, "float32", True, 8)),
        (swift("max_length: 512"), ("lora", 8, 512, "auto", True, 1)),
        (axolotl(), ("full", None, 512, "bfloat16", False, 1)),
    ],
)
def test_the_defaults_that_decide_memory(job, expected):
    launch = only(job)
    model, trainer = launch[MODEL_OPTIONS], launch[TRAINER]
    read = (model.tuning, model.lora_rank, model.seq_len, model.dtype)
    read += (trainer.gradient_checkpointing, trainer.per_device_train_batch_size)
    assert tuple(each.raw for each in read) == expected


def test_settings_keep_the_name_and_the_line_that_the_user_wrote():
    launch = only(axolotl("micro_batch_size: 2", "axolotl train r.yaml \\\n --sequence-len 64"))
    batch, length = launch[TRAINER].per_device_train_batch_size, launch[MODEL_OPTIONS].seq_len
    assert (batch.name, batch.origin) == ("micro_batch_size", Origin("r.yaml", 4))
    assert (length.name, length.raw, length.origin) == ("--sequence-len", 64, Origin("job.sh", 2))
    default = launch[TRAINER].gradient_checkpointing
    assert (default.name, default.origin.file, default.given) == (
        "gradient_checkpointing",
        "r.yaml",
        False,
    )


@pytest.mark.parametrize(
    ("release", "command", "length"),
    [("4.6.0", "r.yaml --max_length 2", 2), ("3.12.6", "--config r.yaml --max_length 2", 1)],
)
def test_swift_changed_whether_the_file_or_the_flag_wins(release, command, length):
    job = swift("max_length: 1", f"swift sft {command}", assume=[f"ms-swift=={release}"])
    assert only(job)[MODEL_OPTIONS].seq_len.raw == length


@pytest.mark.parametrize(
    "job",
    [
        swift("deepspeed: zero3"),
        swift("deepspeed: {zero_optimization: {stage: 3}, train_batch_size: auto}"),
        axolotl("deepspeed: {zero_optimization: {stage: 3}, train_batch_size: auto}"),
        trl("accelerate_config: zero3"),
        llamafactory("deepspeed: z3.json", None),
    ],
)
def test_presets_and_blocks_reach_deepspeed(job):
    assert only(job)[DEEPSPEED].stage.raw == 3


PACKAGE = {
    "scripts/sft.py": "from trl import ModelConfig, TrlParser\nfrom mine import SFTConfig\n"
    "TrlParser((SFTConfig, ModelConfig)).parse_args_and_config()\n",
    "src/mine/__init__.py": "from .configs import SFTConfig\n",
    "src/mine/configs.py": "import trl\nclass SFTConfig(trl.SFTConfig):\n"
    "    dataset_name: str = ''\n    max_length: int = 77\n",
}
IN_PACKAGE = "torchrun scripts/sft.py --config r.yaml"


def test_a_scripts_own_dataclasses_are_followed_through_its_package():
    assert only(trl("", IN_PACKAGE, PACKAGE))[MODEL_OPTIONS].seq_len.raw == 77
    assert alarms(trl("", IN_PACKAGE, PACKAGE).check()) == []
    assert alarms(trl("other: 1", IN_PACKAGE, PACKAGE).check()) == ["error recipe-unknown-key"]


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (trl("other: 1", IN_PACKAGE, {"scripts/sft.py": PACKAGE["scripts/sft.py"]}), "SFTConfig"),
        (trl("other: 1", "torchrun elsewhere.py --config r.yaml"), "elsewhere.py"),
        (trl("other: 1", None), "other"),
        (trl("", "torchrun t.py --config $RECIPE", {"t.py": TRL_PROGRAM}), "RECIPE"),
        (llamafactory("other: 1", assume=["llamafactory==0.9.6.dev0"]), "other"),
        (llamafactory("other: 1", f"USE_V1=1 {LMF}"), "llamafactory-cli train"),
        (llamafactory("eval_strategy: steps", f"{LMF} $MORE"), "MORE"),
        (llamafactory("deepspeed: far/away.json", None), "away.json"),
        (swift("", f"swift sft {SWIFT_FLAGS} --train_type lora", assume=[]), "ms-swift"),
        (swift("", f"NNODES=$N swift sft {SWIFT_FLAGS} --deepspeed zero2"), "N"),
        (swift("other: 1", "megatron rlhf --use_ray true --config r.yaml"), "megatron rlhf"),
        (axolotl("", "axolotl train r.yaml --sweep s.yaml"), "axolotl train"),
        (axolotl("", "axolotl train https://example.org/r.yaml"), "local"),
        (axolotl("", "ray job submit -- python t.py"), "ray job submit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_known_is_listed_and_not_reported(job, reason):
    report = job.check()
    assert alarms(report) == []
    assert reason in reasons(report)


def test_a_lone_recipe_is_not_judged_by_a_guessed_number_of_ranks():
    seven = "per_device_train_batch_size: 1\nnum_generations: 7"
    assert alarms(trl(seven, None).check()) == []
    assert alarms(trl(seven, None, nodes=1).check()) == ["error trl-generations-indivisible"]


def test_a_tool_in_a_job_spec_is_judged_by_the_variables_that_the_operator_sets():
    def replicas(command):
        container = {"name": "pytorch", "command": ["bash", "-c", command]}
        container["resources"] = {"limits": {"nvidia.com/gpu": 8}}
        return {"replicas": 1, "template": {"spec": {"containers": [container]}}}

    def rules(variables):
        pods = replicas(f"{variables} NNODES=2 llamafactory-cli train r.yaml")
        spec = {"pytorchReplicaSpecs": {"Master": pods, "Worker": pods}}
        job = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "spec": spec}
        files = {"job.yaml": yaml.safe_dump({**job, "metadata": {"name": "a"}})}
        return alarms(check_script(None, files, assume=["llamafactory==0.9.5"]))

    assert "error node-rank-repeated" in rules("")
    assert "error node-rank-repeated" not in rules("NODE_RANK=$RANK")


def test_a_lone_template_is_not_judged_by_its_placeholders():
    assert alarms(llamafactory("learning_rate: ${LR}", None).check()) == []
    assert alarms(llamafactory("learning_rate: ${LR}").check()) == ["error recipe-invalid-value"]


def test_the_installed_transformers_does_not_judge_a_tool_from_elsewhere():
    assert alarms(trl("warmup_ratio: 0.1", assume=["trl==0.24.0"]).check()) == []
    removed = llamafactory("evaluation_strategy: 'no'", assume=["llamafactory==0.9.5"])
    assert alarms(removed.check()) == ["error recipe-unknown-key"]


@pytest.mark.parametrize(
    "text",
    [
        "model_name_or_path: m\ntemplate: qwen\nfinetuning_type: lora\nexport_dir: out\n",
        "base_model: m\nmerge_method: ties\n",
        '{"hparams": {"model_name_or_path": "m", "output_dir": "o", "learning_rate": 1}}',
        "cat > r.yaml <<EOF\nbase_model: m\ndatasets: []\nsequence_len: 1\nEOF\n",
    ],
)
def test_other_files_are_not_taken_for_recipes(text):
    assert check_script(None, {"file": text}).launches == []


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: f"# a comment\n---\n{text}",
        lambda text: "".join(f"  {line}\n" for line in text.splitlines()),
    ],
)
def test_a_recipe_reads_the_same_however_it_is_saved(resave):
    job = axolotl("adapter: qlora\n", None)
    job.files["r.yaml"] = resave(job.files["r.yaml"])
    assert alarms(job.check()) == ["error axolotl-quantization"]
