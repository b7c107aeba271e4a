"""The peaks and the step time of `estimate` and `rehearse`, against real training steps."""

import json
import shutil
from pathlib import Path

import pytest

from tests.gpu.launching import last_json_line, on_gpus, torchrun
from tests.support.processes import python

pytestmark = pytest.mark.gpu

# The shape of TinyLlama, with 1.1 billion parameters.
MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
    "use_cache": False,
}
PROGRAM = (
    "finetune.py --model_name_or_path model --max_length 2048 --output_dir out --bf16 true"
    " --max_steps 12 --save_strategy no --report_to none --ddp_find_unused_parameters false"
)
JOBS = {
    "plain": "--per_device_train_batch_size 2",
    "recomputed": "--per_device_train_batch_size 8 --gradient_checkpointing true",
}


def write_job(folder, name):
    """Return the program and its arguments."""
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(MODEL))
    shutil.copy(Path(__file__).parent / "programs/finetune.py", folder)
    return f"{PROGRAM} {JOBS[name]}".split()


def predict(folder, program, gpu, *command):
    launch = ("torchrun", "--nproc-per-node=1", *program)
    words = (*command, "--gpu", gpu, "--format=json", "--", *launch)
    done = python("-m", "trainguard", *words, env=on_gpus(), cwd=folder)
    assert done.returncode == 0, done.output
    return json.loads(done.stdout)


@pytest.fixture(scope="module", params=JOBS)
def job(request, torch, tmp_path_factory):
    """Return a function that compares one figure of one command with the real run."""
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs bf16")
    folder, gpu = tmp_path_factory.mktemp(request.param), torch.cuda.get_device_name()
    program = write_job(folder, request.param)
    real = last_json_line(torchrun(1, *program, cwd=folder))
    print(f"{request.param} on the {gpu}: {real}")

    def error_of(figure, *command):
        predicted = predict(folder, program, gpu, *command)[figure]
        error = predicted / real[figure] - 1
        print(
            f"{' '.join(command)}: {figure} {predicted:.4g}, real {real[figure]:.4g}, {error:+.1%}"
        )
        return abs(error)

    return error_of


def test_the_estimate_is_near_the_allocators_peak(job):
    assert job("tensor_bytes", "estimate", "memory") < 0.1


def test_the_rehearsal_is_near_the_allocators_peak(job):
    # The allocator also counts the workspaces of cuBLAS and of the attention kernels.
    assert job("tensor_bytes", "rehearse", "--unconfined") < 0.05


def test_the_step_time_is_of_the_right_size(job):
    # This checks the estimate, and the wide margin allows for a busy machine.
    assert job("step_seconds", "estimate", "time") < 0.5
