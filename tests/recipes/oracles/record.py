"""Record what the real tools say about generated launches, for test_recorded.py to replay.

    python -m tests.recipes.oracles.record [TOOL...] [--environments FOLDER]

Each tool gets an environment of its own, which shares this one's torch and DeepSpeed.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from tests.recipes.oracles.jobs import COMMON_FILES, TOOLS, generate

RECORDED = Path(__file__).parents[1] / "recorded"

# The tool, transformers and Accelerate come first. The rest is what the parser needs to import.
REQUIREMENTS = {
    "trl": "trl==1.21.0 transformers==5.27.1 accelerate==1.16.0 datasets peft",
    "llamafactory": "llamafactory==0.9.5 transformers==5.6.0 accelerate==1.11.0 datasets==4.0.0 "
    "peft==0.18.1 trl==0.24.0 omegaconf fire pillow kernels<0.13 matplotlib",
    "ms-swift": "ms-swift==4.6.0 transformers==5.19.0 accelerate==1.16.0 datasets<4.8.5 peft<0.21 "
    "trl<1 modelscope json-repair dacite addict pillow binpacking aiohttp importlib-metadata",
    "axolotl": "axolotl==0.19.0 transformers==5.16.1 accelerate==1.13.0 datasets==4.8.4 "
    "peft==0.20.0 trl==1.9.0 addict fire colorama python-dotenv posthog art nvidia-ml-py pillow "
    "kernels<0.17 wandb numba",
}
_OFFLINE = {
    "TRAINGUARD": "off",
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "USE_HF": "1",
    "AXOLOTL_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
}


def pins(tool):
    return REQUIREMENTS[tool].split()[:3]


def python_with(tool, environments):
    folder = environments / tool
    python = folder / "bin/python"
    if not folder.exists():
        venv.create(folder, symlinks=True)
        packages = next(folder.glob("lib/*/site-packages"))
        (packages / "base.pth").write_text(sysconfig.get_path("purelib"))
        own, *others = REQUIREMENTS[tool].split()
        install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*install, *others], check=True)
        subprocess.run([*install, "--no-deps", own], check=True)
    return python


def ask(tool, jobs, environments):
    """Return the real parser's keys by command, and its verdict on each job."""
    complete = [{**job, "files": COMMON_FILES | job["files"]} for job in jobs]
    judge = [python_with(tool, environments), "-P", Path(__file__).with_name("judge.py"), tool]
    with tempfile.TemporaryDirectory() as folder:
        questions, answers = Path(folder, "jobs.json"), Path(folder, "verdicts.json")
        questions.write_text(json.dumps(complete))
        env = {"PATH": os.environ["PATH"], "HOME": folder, **_OFFLINE}
        subprocess.run([*judge, questions, answers], check=True, env=env, cwd=folder)
        return json.loads(answers.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", default=TOOLS)
    parser.add_argument("--environments", type=Path, default=Path(sys.prefix, "oracles"))
    parser.add_argument("--output", type=Path, default=RECORDED)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    for tool in options.tools:
        seeds = range(options.first_seed, options.first_seed + options.count)
        jobs = [generate(tool, seed) for seed in seeds]
        answers = ask(tool, jobs, options.environments.absolute())
        lines = [{"keys": answers["keys"]}]
        lines += [job | verdict for job, verdict in zip(jobs, answers["verdicts"], strict=True)]
        text = "".join(f"{json.dumps(line)}\n" for line in lines)
        (options.output / f"{tool}.jsonl").write_text(text)
        refused = sum("refusal" in line for line in lines)
        print(f"{tool}: {len(jobs)} launches, of which it refuses {refused}")


if __name__ == "__main__":
    main()
