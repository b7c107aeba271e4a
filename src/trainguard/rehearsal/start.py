"""Starts the supervisor in the job's own interpreter: `python start.py JOB_FILE`.

That interpreter may not have trainguard installed, so our packages are loaded by their paths.
Their parent folder stays off `sys.path`, because it may hold another environment's libraries.
"""

import importlib.util
import json
import os
import sys

ENVIRONMENT = {
    # Guards would wait for ranks that are not running.
    "TRAINGUARD": "off",
    # Compilers need true tensors. The program runs eagerly, which computes the same thing.
    "PYTORCH_JIT": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "TORCH_DISTRIBUTED_DEBUG": "OFF",
    # A library with a pool of threads does not survive a fork.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # There is no network, and a library that is not told so would retry for minutes.
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "DO_NOT_TRACK": "1",
    "PYTHONUNBUFFERED": "1",
}


def _load_package(name: str, path: str) -> None:
    for loaded in [module for module in sys.modules if module.partition(".")[0] == name]:
        del sys.modules[loaded]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def main(job_file: str, *flags: str) -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != here]
    with open(job_file, encoding="utf-8") as file:
        text = file.read()
    fields = json.loads(text)
    if "--restarted" not in flags:
        # PYTHONPATH and LD_LIBRARY_PATH take effect only when an interpreter starts.
        command = [sys.executable, os.path.abspath(__file__), os.path.abspath(job_file)]
        if os.path.isdir(fields["directory"]):
            os.chdir(fields["directory"])
        environment = {**os.environ, **fields["environment"], **ENVIRONMENT}
        os.execve(sys.executable, [*command, "--restarted"], environment)
    _load_package("trainguard", os.path.join(os.path.dirname(here), "__init__.py"))
    for name, path in fields["packages"].items():
        _load_package(name, path)

    from trainguard.rehearsal.job import Job
    from trainguard.rehearsal.supervisor.main import supervise

    supervise(Job.from_json(text))


if __name__ == "__main__":
    main(*sys.argv[1:])
