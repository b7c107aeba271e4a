"""The framework releases that tests run, laid over the virtual environment through PYTHONPATH.

Run this module to install them ahead of the tests: those that it is given, or else all.
"""

import os
import sys

from tools.releases import unpacked

# The current Accelerate, transformers and DeepSpeed are those of the environment itself.
STACKS = {
    "current": [],
    "accelerate-old": [
        "accelerate==1.10.1",
        "transformers==4.57.6",
        "huggingface_hub==0.36.0",
        "tokenizers==0.22.1",
    ],
    "deepspeed-old": ["deepspeed==0.19.3"],
    "megatron-old": ["megatron-core==0.16.1", "megatron-bridge==0.3.1"],
    # The oldest wheel that holds Megatron-LM's argument parser.
    "megatron-lm-old": ["megatron-core==0.17.1"],
    "megatron-current": ["megatron-core==0.21.0", "megatron-bridge==0.8.0", "triton==3.9.0"],
    "trl": [
        "trl==1.21.0",
        "peft==0.22.0",
        "datasets==5.2.0",
        "pandas==3.1.2",
        "pyarrow==27.0.0",
        "dill==0.4.1",
        "multiprocess==0.70.19",
        "python-dateutil==4.0.0",
        "xxhash==4.1.0",
    ],
}
# What single tests add to those.
_OTHERS = ["deepspeed==0.19.7", "megatron-bridge==0.4.0", "six==1.17.0"]


def python_path(*names):
    """Each name is a stack, or a single `package==version`."""
    pins = [pin for name in names for pin in STACKS.get(name, [name])]
    return os.pathsep.join(str(unpacked(*pin.split("=="))) for pin in pins)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*STACKS, *_OTHERS]:
        print(f"Fetching the releases for {name}", flush=True)
        python_path(name)
