"""Puts launches to the real DeepSpeed, Trainer and Accelerate: python -m ... FOLDER...

Each folder holds a `launch.json`, and gets a `verdict.json`. The launcher runs with its
subprocesses mocked. Rank 0 then trains one step of a tiny model in a fake process group of the
planned size. Only the device is faked, and the kernels of the compiled optimizers.
"""

import contextlib
import gc
import importlib
import inspect
import json
import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import deepspeed
import hjson
import torch
from accelerate import Accelerator, DistributedType
from accelerate.commands import launch as accelerate_launch
from accelerate.utils import DummyOptim, DummyScheduler
from deepspeed.launcher import multinode_runner, runner
from deepspeed.ops import adagrad, adam, lamb, lion
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import HfArgumentParser, Trainer, TrainingArguments

ROWS = [{"rows": torch.ones(8)}] * 4096
COMPILED = (
    adam.FusedAdam,
    adam.DeepSpeedCPUAdam,
    adagrad.DeepSpeedCPUAdagrad,
    lamb.FusedLamb,
    lion.FusedLion,
    lion.DeepSpeedCPULion,
)


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.config = SimpleNamespace(hidden_size=8)

    def forward(self, rows):
        return {"loss": super().forward(rows.to(self.weight.dtype)).float().mean()}


def replace_kernel(optimizer):
    """It keeps its real signature, and its step still needs numbers."""
    signature = inspect.signature(optimizer.__init__)

    def construct(self, *args, **kwargs):
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        _, parameters, *_ = bound.arguments.values()
        torch.optim.Optimizer.__init__(self, parameters, dict(list(bound.arguments.items())[2:]))
        self.ds_opt_adam, self.opt_id = mock.MagicMock(), 0

    def step(self, *args, **kwargs):
        for group in self.param_groups:
            _ = group["lr"] + group["weight_decay"] + group.get("eps", 0)
            _ = sum(group.get("betas", ()))

    optimizer.__init__, optimizer.step, optimizer.__del__ = construct, step, lambda self: None


def prepare():
    logging.disable(logging.CRITICAL)
    for optimizer in COMPILED:
        replace_kernel(optimizer)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    device = deepspeed.get_accelerator()
    device.is_fp16_supported = device.is_bf16_supported = lambda: True
    for patch in (
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True),
        mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False),
        # With no GPU, Accelerate finds no backend and counts one process.
        mock.patch(
            "accelerate.PartialState._prepare_backend", return_value=("gloo", DistributedType.NO)
        ),
        mock.patch.object(runner, "signal"),
        mock.patch.object(runner, "DEEPSPEED_ENVIRONMENT_PATHS", ["."]),
    ):
        patch.start()
    for backend in multinode_runner.MultiNodeRunner.__subclasses__():
        backend.backend_exists = lambda self: True


def plan(words, gpus):
    """The GPUs that the launcher picks on each host."""
    with (
        mock.patch.object(runner, "subprocess") as processes,
        mock.patch.object(runner, "encode_world_info", wraps=runner.encode_world_info) as encode,
        mock.patch.object(deepspeed.get_accelerator(), "device_count", return_value=gpus),
    ):
        processes.CalledProcessError = ChildProcessError
        processes.check_output.return_value = b"127.0.0.1"
        processes.Popen.return_value.returncode = 0
        runner.main(words)
    slots = encode.call_args.args[0]
    if not slots or any(slot >= gpus for each in slots.values() for slot in each):
        raise RuntimeError("a rank has no device")
    return slots


def join(world):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(world))
    torch.distributed.init_process_group("fake", rank=0, world_size=world, store=FakeStore())


def train_with_deepspeed(path):
    model = Model()
    needs_one = "optimizer" not in hjson.loads(Path(path).read_text())
    own = adam.DeepSpeedCPUAdam(model.parameters()) if needs_one else None
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=own, model_parameters=model.parameters(), config=path
    )
    engine.set_gradient_accumulation_boundary(True)
    engine.backward(engine(torch.ones(1, 8))["loss"])
    engine.step()


def train_with_trainer(words):
    (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(words)
    trainer = Trainer(model=Model(), args=arguments, train_dataset=ROWS)
    trainer.train()


def train_with_accelerator():
    accelerator, model = Accelerator(), Model()
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    optimizer = (DummyOptim if "optimizer" in config else torch.optim.AdamW)(model.parameters())
    extra = [DummyScheduler(optimizer, 80, 8)] if "scheduler" in config else []
    loader = torch.utils.data.DataLoader(ROWS, 2)
    engine, _, loader, *_ = accelerator.prepare(model, optimizer, loader, *extra)
    accelerator.backward(engine(**next(iter(loader)))["loss"])


def run_program(world, words):
    join(world)
    deepspeed.init_distributed()
    if words[:1] == ["--deepspeed_config"]:
        train_with_deepspeed(words[1])
    elif words:
        train_with_trainer(words)
    else:
        train_with_accelerator()


def run(launch, verdict):
    launcher, *words = launch["words"] or [None]
    program = words[words.index("train.py") + 1 :] if words else []
    if launcher is None:
        deepspeed.DeepSpeedConfig("ds.json")
    elif launcher == "deepspeed":
        verdict["world"] = sum(map(len, plan(words, launch["gpus"]).values()))
        if program:
            run_program(verdict["world"], program)
    else:

        def start(arguments):
            verdict["world"] = int(arguments.nproc_per_node)
            run_program(verdict["world"], program)

        with mock.patch.object(accelerate_launch, "_run_torchrun", start):
            accelerate_launch.launch_command(PARSER.parse_args(words[1:]))


def judge(launch):
    verdict = {"refusal": None}
    try:
        with mock.patch.dict(os.environ, launch["env"]):
            run(launch, verdict)
    except (Exception, SystemExit) as refusal:
        verdict["refusal"] = " ".join(f"{type(refusal).__name__}: {refusal}".split())[:300]
    Path("verdict.json").write_text(json.dumps(verdict))


def import_as_well(modules):
    """What one fork imported on first use, so that the next does not pay for it again."""
    for name in modules:
        if name not in sys.modules:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    gc.freeze()  # DeepSpeed collects garbage several times per engine


if __name__ == "__main__":
    PARSER = accelerate_launch.launch_command_parser()
    prepare()
    for folder in sys.argv[1:]:
        os.chdir(folder)
        each = json.loads(Path("launch.json").read_text())
        if not each["words"] or (each["words"][0], each["words"][-1]) == ("deepspeed", "train.py"):
            judge(each)  # no process group is made, so nothing is left behind
        elif child := os.fork():
            os.waitpid(child, 0)
            import_as_well(Path("modules").read_text().split())
        else:
            try:
                judge(each)
                Path("modules").write_text(" ".join(sys.modules))
            finally:
                os._exit(0)
