"""Working recipes of each tool, to which a test adds one change."""

import json

from tests.recipes.oracles.jobs import COMMON_FILES
from tests.recipes.oracles.record import pins
from tests.support.checking import job

TRL = "model_name_or_path: org/m\ndataset_name: org/d\noutput_dir: out\n"
LLAMAFACTORY = "model_name_or_path: org/m\nstage: sft\ntemplate: qwen\ndo_train: true\ndataset: d\n"
AXOLOTL = "base_model: org/m\ndatasets: [{path: d}]\nlearning_rate: 2e-5\n"
SWIFT = "model: org/m\ndataset: d\ntuner_type: lora\n"
SWIFT_FLAGS = "--model org/m --dataset d"

TRL_PROGRAM = """
from trl import ModelConfig, ScriptArguments, SFTConfig, TrlParser
TrlParser((ScriptArguments, SFTConfig, ModelConfig)).parse_args_and_config()
"""
HF_PROGRAM = """
import sys
from transformers import HfArgumentParser, TrainingArguments
parser = HfArgumentParser(TrainingArguments)
if len(sys.argv) == 2:
    parser.parse_yaml_file(sys.argv[1])
"""
LLAMAFACTORY_PROGRAM = "from llamafactory.train.tuner import run_exp\nrun_exp()\n"
FIXED_BATCH = json.dumps(
    {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": 1},
        "bf16": {"enabled": "auto"},
    }
)


def _launch(tool, base, command):
    def make(change="", script=command, files=None, **options):
        """With script=None, the recipe is checked alone."""
        everything = {"r.yaml": base + change, **COMMON_FILES, **(files or {})}
        return job(script, everything, **{"gpus_per_node": 8, "assume": pins(tool), **options})

    return make


trl = _launch("trl", TRL, "trl sft --config r.yaml")
llamafactory = _launch("llamafactory", LLAMAFACTORY, "llamafactory-cli train r.yaml")
axolotl = _launch("axolotl", AXOLOTL, "axolotl train r.yaml")
swift = _launch("ms-swift", SWIFT, "NPROC_PER_NODE=8 swift sft r.yaml")
