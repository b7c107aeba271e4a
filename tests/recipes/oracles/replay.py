"""Compare trainguard with recorded verdicts: python -m tests.recipes.oracles.replay [FOLDER]"""

import json
import shlex
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.recipes.oracles.jobs import COMMON_FILES, TOOLS
from tests.recipes.oracles.record import RECORDED, pins
from tests.support.checking import check_script, write_files
from trainguard_transformers.sections import MODEL_OPTIONS, TRAINER

# These faults show only later than the parser: on the GPUs, or when the Trainer is built.
_AFTER_PARSING = {
    "ranks-exceed-gpus",
    "trainer-sharding-conflict",
    "deepspeed-trainer-mismatch",
}


class Comparison(NamedTuple):
    accepted: int
    refused: int
    false_errors: list[str]
    misreadings: list[str]
    misses: list[str]


def recorded(tool, folder=RECORDED):
    header, *jobs = map(json.loads, Path(folder, f"{tool}.jsonl").read_text().splitlines())
    return header["keys"], jobs


def settings_of(launch):
    trainer, model = launch[TRAINER], launch[MODEL_OPTIONS]
    return {
        "ranks": launch.topology.world_size,
        "micro_batch": trainer.per_device_train_batch_size,
        "accumulation": trainer.gradient_accumulation_steps,
        "checkpointing": trainer.gradient_checkpointing,
        "bf16": trainer.bf16,
        "seq_len": model.seq_len,
        "lora": model.tuning.convert(lambda tuning: tuning == "lora"),
    }


def compare(tool, jobs):
    false_errors, misreadings, misses = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        write_files(folder, COMMON_FILES)
        for job in jobs:
            variables = [f"{name}={value}" for name, value in job["env"].items()]
            script = shlex.join([*variables, *job["words"]])
            options = {"folder": folder, "gpus_per_node": job["gpus"], "assume": pins(tool)}
            report = check_script(script, job["files"], **options)
            errors = [each for each in report.findings if each.severity == "error"]
            label = f"{script} on {job['gpus']} GPUs, with {job['files']['r.yaml']!r}"
            if "refusal" in job:
                misses += [] if errors else [f"{job['refusal']}\n    {label}"]
                continue
            false_errors += (
                f"{each.message}\n    {label}" for each in errors if each.rule not in _AFTER_PARSING
            )
            read = settings_of(report.launches[0])
            misreadings += (
                f"{key} is {real}, and not {read[key].raw}\n    {label}"
                for key, real in job["settings"].items()
                if read[key].known and read[key].raw != real
            )
    refused = sum("refusal" in job for job in jobs)
    return Comparison(len(jobs) - refused, refused, false_errors, misreadings, misses)


def main():
    for tool in TOOLS:
        result = compare(tool, recorded(tool, *sys.argv[1:])[1])
        for kind in ("false_errors", "misreadings", "misses"):
            for text in getattr(result, kind):
                print(f"{tool} {kind}: {text}")
        print(
            f"{tool}: {result.refused - len(result.misses)} of {result.refused} refusals caught; "
            f"{len(result.false_errors)} false errors and {len(result.misreadings)} misread "
            f"settings in {result.accepted} accepted launches"
        )


if __name__ == "__main__":
    main()
