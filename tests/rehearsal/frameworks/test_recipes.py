"""The commands of TRL and LLaMA-Factory, with an 8B model of which only the config is on disk."""

import json

import pytest

from tests.rehearsal.frameworks import jobs
from tests.support.stacks import python_path

pytestmark = [pytest.mark.frameworks, pytest.mark.slow, pytest.mark.timeout(1800)]

SLURM = "#SBATCH --nodes=8\n#SBATCH --gpus-per-node=8\n"
FSDP = """\
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 8
num_processes: 64
main_process_ip: head
main_process_port: 29500
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_state_dict_type: SHARDED_STATE_DICT
"""
TRL_RECIPE = """\
model_name_or_path: model
dataset_name: data
output_dir: out
dtype: bfloat16
bf16: true
per_device_train_batch_size: 1
report_to: none
"""
LLAMA_FACTORY_RECIPE = """\
model_name_or_path: model
stage: sft
do_train: true
finetuning_type: lora
deepspeed: ds.json
dataset: rows
dataset_dir: .
template: default
output_dir: out
bf16: true
per_device_train_batch_size: 1
preprocessing_num_workers: 2
report_to: none
"""
LLAMA_FACTORY_STACK = """
llamafactory==0.9.5 transformers==5.6.0 accelerate==1.11.0 datasets==4.0.0 peft==0.18.1 trl==0.24.0
tokenizers==0.22.2 huggingface_hub==1.33.0 kernels==0.12.3 httpx==0.29.0 httpcore==1.0.9
fsspec==2025.3.0 dill==0.3.8 multiprocess==0.70.16 omegaconf==2.4.0 fire==0.7.1 termcolor==3.4.0
pillow==13.0.0 pandas==3.1.2 pyarrow==27.0.0 python-dateutil==4.0.0 xxhash==4.1.0
"""


def files():
    vocabulary = {word: number for number, word in enumerate(["<unk>", "</s>", "yes", "no"])}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    texts = (" ".join("yes" if bit == "1" else "no" for bit in f"{n:0200b}") for n in range(512))
    rows = ({"text": text, "instruction": text, "input": "", "output": text} for text in texts)
    model = {**jobs.LLAMA_8B, "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    return {
        "model/config.json": json.dumps(model),
        "model/tokenizer.json": json.dumps(tokenizer),
        "model/tokenizer_config.json": json.dumps(settings),
        "data/train.jsonl": "\n".join(map(json.dumps, rows)),
    }


def test_trl(tmp_path, build):
    script = (
        f"{SLURM}srun bash -c 'trl sft --config sft.yaml --accelerate_config fsdp.yaml"
        " --machine_rank $SLURM_NODEID'"
    )
    given = files() | {"sft.yaml": TRL_RECIPE, "fsdp.yaml": FSDP}
    report = jobs.rehearse(tmp_path, script, given, {"PYTHONPATH": python_path("trl")}, **build)
    jobs.require_pass(report, "save")
    assert report.rehearsals[0].job.world_size == 64


def test_llama_factory(tmp_path, build):
    script = (
        f"{SLURM}export FORCE_TORCHRUN=1 NNODES=8 MASTER_ADDR=head MASTER_PORT=29500\n"
        "srun bash -c 'NODE_RANK=$SLURM_NODEID llamafactory-cli train sft.yaml'"
    )
    given = files() | {
        "sft.yaml": LLAMA_FACTORY_RECIPE,
        "ds.json": jobs.zero_config(3),
        # LLaMA-Factory imports it, but uses it only for audio.
        "torchaudio.py": "",
        "dataset_info.json": json.dumps({"rows": {"file_name": "data/train.jsonl"}}),
    }
    env = {"PYTHONPATH": python_path(*LLAMA_FACTORY_STACK.split())}
    report = jobs.rehearse(tmp_path, script, given, env, **build)
    jobs.require_pass(report, "save")
    assert report.rehearsals[0].job.world_size == 64
