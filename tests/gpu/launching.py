import json
import os

from tests.support.processes import environment, python


def on_gpus(**variables):
    """Return the tests' environment, with the GPUs visible."""
    return environment(CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES"), **variables)


def torchrun(ranks, *program, cwd=None, **variables):
    launcher = ("-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}")
    return python(*launcher, *program, env=on_gpus(**variables), cwd=cwd)


def last_json_line(done):
    assert done.returncode == 0, done.output
    return json.loads([line for line in done.stdout.splitlines() if line.startswith('{"')][-1])
