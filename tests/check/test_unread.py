"""A plain "Found no faults" means that everything that decides the launch was read."""

import json

import pytest

from trainguard.checking.api import read_launches
from trainguard.checking.unread import unread_arguments

LAUNCH = "torchrun --nproc_per_node 2 t.py"
PLAIN = "Found no faults in 1 launch.\n"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("mine.yaml", "mine.yaml"),
        ("--config absent.yaml", "absent.yaml"),
        ("--job.config_file=llama.toml", "llama.toml"),
        ("--plan mine.yml", "mine.yml"),
        ("--model_config small.json", "small.json"),
        ("--config-name small", "small"),
        ("--recipe llama3_70b", "llama3_70b"),
        ("configs/small.py", "configs/small.py"),
        ("@flags.txt", "flags.txt"),
        ("--verbose model.tensor_size=3 +seed=1", "model.tensor_size and seed"),
        ("--training.steps 5", "--training.steps"),
        ("$EXTRA", "EXTRA"),
    ],
)
def test_what_no_plugin_read_is_named(arguments, named, cli, write):
    words = ("check", write("a.sh", f"{LAUNCH} {arguments}"), "--gpus-per-node=2")
    ran = cli(*words)
    assert ran.status == 0
    assert ran.out.endswith("not everything could be checked.\n")
    assert named in str(json.loads(cli(*words, "--format=json").out)["not_checked"])
    (launch,) = read_launches("a.sh")
    assert {*launch.unread} >= {*unread_arguments(launch)} != set()


@pytest.mark.parametrize(
    "arguments",
    [
        "--lr 0.1 --steps=5 -0.5",
        "--data_path a.json --vocab-file vocab.json --train_file b.json --dataset mix.yaml",
        "--optim_args rank=4 --name $RUN",
        "--deepspeed_config ds.json",
        "--deepspeed_config=./sub/../ds.json",
    ],
)
def test_data_and_what_a_plugin_read_are_not_named(arguments, cli, write):
    write("ds.json", '{"train_batch_size": 2, "gradient_clipping": 1}')
    out = cli("check", write("a.sh", f"{LAUNCH} {arguments}"), "--gpus-per-node=2").out
    assert out.endswith(PLAIN), out


def test_memory_is_named_if_a_gpu_is_given_and_nothing_was_estimated(judge, write):
    script = f"{LAUNCH} --output_dir o --bf16 true --model_name_or_path m"

    def reasons(script, **options):
        report = judge(script, gpus_per_node=2, **options)
        return [each.reason for each in report.not_checked if each.rule == "gpu-memory"]

    assert reasons(script) == []
    assert "GPU memory was not estimated: m: no config.json" in reasons(script, gpu="H100")[0]
    shape = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 99, "model_type": "llama"}
    write("m/config.json", json.dumps({**shape, "num_hidden_layers": 2, "num_attention_heads": 2}))
    assert reasons(script, gpu="H100") == []
    assert reasons(f"{script} --plan mine.yaml", gpu="H100") != []
