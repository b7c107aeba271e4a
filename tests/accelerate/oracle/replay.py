"""Puts launches to the real Accelerate and Trainer: replay.py CASES.json VERDICTS.json

The real launcher runs until it would start workers. The first worker then runs here, on torch's
fake process group, until its model is wrapped. Nothing connects anywhere.
"""

import contextlib
import importlib
import io
import json
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import accelerate
import torch
import torch.distributed as dist
import torch.distributed.run as torchrun
from accelerate.commands import launch
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.accelerate.programs.tiny_model import Net
from tests.support.fake_gpus import fake_gpus


class Replay:
    def __init__(self, case):
        self.case = case
        self.built = None

    def run(self):
        gpus = self.case["gpus"]
        torch.cuda.device_count = lambda: gpus
        torchrun.elastic_launch = lambda config, entrypoint: lambda *argv: self.rank(config, argv)
        launch.simple_launcher = self.alone
        program, *words = self.case["argv"]
        if program == "python":
            self.work(words, 1)
        elif program == "torchrun":
            torchrun.run(torchrun.parse_args(words))
        else:
            launch.launch_command(launch.launch_command_parser().parse_args(words[1:]))
        return self.built

    def alone(self, args):
        command, env = accelerate.utils.launch.prepare_simple_launcher_cmd_env(args)
        os.environ.update(env)
        self.work(command[1:], 1)

    def rank(self, config, argv):
        local, world = config.nproc_per_node, config.nproc_per_node * config.max_nodes
        assert local > 0, "torchrun's WorkerSpec refuses this"
        os.environ.update(
            RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(local)
        )
        dist.init_process_group("fake", rank=0, world_size=world, store=FakeStore())
        self.work(argv[1:], world)

    def work(self, argv, world):
        script, *words = argv
        if script != "train.py":
            raise FileNotFoundError(script)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        fake_gpus(
            len(visible.split(",")) if visible else self.case["gpus"], accelerate_backend="fake"
        )
        model = Net()
        accelerator = of_trainer(model, words) if words else accelerate.Accelerator()
        self.built = {"world": world}
        if accelerator.distributed_type == "FSDP":
            accelerator.prepare(model, torch.optim.SGD(model.parameters()))
            self.built |= describe(accelerator)


def of_trainer(model, words):
    transformers = sys.modules["transformers"]
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    (arguments,) = parser.parse_args_into_dataclasses(words)
    return transformers.Trainer(model, arguments, eval_dataset=[0]).accelerator


def describe(accelerator):
    plugin = accelerator.state.fsdp_plugin
    sizes = getattr(accelerator, "parallelism_config", None)
    built = {
        "version": getattr(plugin, "fsdp_version", 1),
        "state_dict_type": plugin.state_dict_type.name,
        "activation_checkpointing": bool(plugin.activation_checkpointing),
        "dp_shard_size": sizes.dp_shard_size if sizes else 1,
    }
    if built["version"] == 1:
        built["sharding_strategy"] = plugin.sharding_strategy.name.lstrip("_")
    if built["version"] == 2:
        built["reshard_after_forward"] = plugin.reshard_after_forward
    return built


def verdict(case, pristine):
    os.environ.clear()
    os.environ.update(pristine | case["env"])
    for name, text in case["files"].items():
        Path(name).write_text(text)
    try:
        return {"built": Replay(case).run()}
    except (Exception, SystemExit) as refusal:
        return {"refusal": f"{type(refusal).__name__}: {refusal}"[:300]}
    finally:
        sys.excepthook = sys.__excepthook__  # each process group wraps it again
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()
        _clear_sharding_prop_cache()  # it holds meshes whose groups are about to go
        if dist.is_initialized():
            dist.destroy_process_group()
        for name in case["files"]:
            os.remove(name)


def main():
    cases, verdicts = (Path(path).resolve() for path in sys.argv[1:])
    warnings.simplefilter("ignore")
    logging.disable()
    accelerate.utils.launch.is_port_in_use = lambda port: False
    for module in (launch, accelerate.utils.launch):
        module.get_torch_accelerator_backend = lambda **_: ("cuda", torch.cuda)
    # Only the launcher may believe in CUDA: a worker would go on to use it.
    believing = mock.patch("torch.cuda.is_available", lambda: True)
    launch._validate_launch_command = believing(launch._validate_launch_command)
    launch.is_bf16_available = lambda ignore_tpu: True
    launch.check_cuda_p2p_ib_support = lambda: True
    launches = json.loads(cases.read_text())
    if any("--output_dir" in case["argv"] for case in launches):
        importlib.import_module("transformers.trainer")  # a failure here is no verdict
    pristine = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        os.chdir(folder)
        answers = [verdict(case, pristine) for case in launches]
    verdicts.write_text(json.dumps(answers))


if __name__ == "__main__":
    main()
