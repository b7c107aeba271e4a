"""Runs in a tool's own environment, and asks its real command line and parser about each job.

    python judge.py TOOL JOBS.json VERDICTS.json

No launcher and no training starts. The spawn is intercepted, and the GPUs and ranks are faked.
The tool is imported once, and each job runs in a fork.
"""

import contextlib
import dataclasses
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers.training_args
from accelerate.commands import launch
from torch.distributed import run as torchrun
from transformers.training_args import ParallelMode, TrainingArguments


@dataclasses.dataclass
class Machine:
    gpus: int = 1
    ranks: int = 1
    distributed: bool = False

    def enter_rank(self, ranks, distributed):
        self.ranks, self.distributed = ranks, distributed
        if distributed:
            os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))


machine = Machine()
_MODULES = ("axolotl.cli.", "trl.scripts.")


class Spawned(BaseException):
    """The tool's command has reached the point where it starts `argv`."""

    def __init__(self, argv):
        self.argv = list(map(str, argv))


def fake_devices():
    def spawn(argv, *_, **__):
        raise Spawned(argv)

    def parallel_mode(_):
        if machine.distributed:
            return ParallelMode.DISTRIBUTED
        return ParallelMode.NOT_DISTRIBUTED if machine.gpus > 1 else ParallelMode.NOT_PARALLEL

    subprocess.run = spawn
    os.execvpe = lambda _, argv, __: spawn(argv)
    torchrun.main = lambda argv: spawn(["torchrun", *argv])
    torch.cuda.device_count = torch.accelerator.device_count = lambda: machine.gpus
    for name in ("is_torch_bf16_gpu_available", "is_torch_tf32_available"):
        setattr(transformers.training_args, name, lambda: True)
    TrainingArguments._setup_devices = property(lambda _: torch.device("cpu"))
    TrainingArguments.world_size = property(lambda _: machine.ranks)
    TrainingArguments.parallel_mode = property(parallel_mode)
    TrainingArguments.distributed_state = None


def run_launcher(argv):
    """Parse a launcher's line with its real parser, and return the arguments of each rank."""
    if argv[1:3] == ["-m", "torch.distributed.run"]:
        argv = ["torchrun", *argv[3:]]
    if argv[0] == "torchrun":
        args = torchrun.parse_args(argv[1:])
        ranks = int(args.nproc_per_node) * int(args.nnodes.split(":")[0])
    elif argv[0] == "accelerate":
        args = launch.launch_command_parser().parse_args(argv[2:])
        torch.cuda.is_available, available = (lambda: True), torch.cuda.is_available
        args = launch._validate_launch_command(args)[0]
        torch.cuda.is_available, ranks = available, args.num_processes
    else:
        machine.enter_rank(1, distributed=False)
        return argv[2:]
    if not (args.training_script.endswith(".py") or args.training_script.startswith(_MODULES)):
        raise FileNotFoundError(f"the launcher takes {args.training_script} for the program")
    machine.enter_rank(ranks, distributed=True)
    return args.training_script_args


def rank_arguments(words, cli):
    """Return the arguments of a rank, or None if the tool trains in the command's own process."""
    if words[0] == "torchrun":
        return run_launcher(words)
    sys.argv = words
    try:
        cli()
    except Spawned as spawned:
        return run_launcher(spawned.argv)
    return None


def fields(*classes):
    return sorted({each.name for cls in classes for each in dataclasses.fields(cls) if each.init})


class Trl:
    def __init__(self):
        from trl.cli import accelerate_launcher
        from trl.cli.main import main

        def launch_script(script_name, launch_args, training_script_args):
            raise Spawned(
                ["accelerate", "launch", *launch_args, script_name, *training_script_args]
            )

        accelerate_launcher.launch_training_script = launch_script
        self.cli = main
        names = ("sft", "dpo", "grpo", "kto", "rloo", "reward")
        self.scripts = {name: importlib.import_module(f"trl.scripts.{name}") for name in names}
        self.keys = {
            name: fields(*script.make_parser().dataclass_types)
            for name, script in self.scripts.items()
        }

    def settings(self, words):
        method = next(name for word in words for name in self.scripts if name in word.split("."))
        arguments = rank_arguments(words, self.cli)
        parser = self.scripts[method].make_parser()
        _, args, model, _ = parser.parse_args_and_config(arguments, fail_with_unknown_args=False)
        renamed = args.activation_checkpointing
        return {
            "micro_batch": args.per_device_train_batch_size,
            "accumulation": args.gradient_accumulation_steps,
            "checkpointing": bool(args.gradient_checkpointing if renamed is None else renamed),
            "bf16": args.bf16,
            "seq_len": getattr(args, "max_length", None),
            "lora": model.use_peft,
        }


class LlamaFactory:
    def __init__(self):
        from llamafactory import launcher
        from llamafactory.extras import misc
        from llamafactory.hparams import parser

        misc.get_device_count = lambda: machine.gpus
        parser.is_torch_bf16_gpu_available = lambda: True
        parser.get_current_device = lambda: torch.device("cpu")
        parser._check_extra_dependencies = lambda *_: None
        # The real module needs torchaudio. All that matters here is that it calls the parser.
        sys.modules["llamafactory.train.tuner"] = tuner = type(sys)("tuner")
        tuner.run_exp = lambda: None
        self.cli, self.parser = launcher.launch, parser
        self.keys = {"train": fields(*parser._TRAIN_ARGS)}

    def settings(self, words):
        if (arguments := rank_arguments(words, self.cli)) is not None:
            sys.argv = ["train.py", *arguments]
        model, data, args, tuning, _ = self.parser.get_train_args()
        torch.optim.AdamW([torch.zeros(1)], lr=args.learning_rate)
        return {
            "micro_batch": args.per_device_train_batch_size,
            "accumulation": args.gradient_accumulation_steps,
            "checkpointing": args.gradient_checkpointing
            or not model.disable_gradient_checkpointing,
            "bf16": args.bf16,
            "seq_len": data.cutoff_len + bool(data.packing),
            "lora": tuning.finetuning_type == "lora",
        }


class Swift:
    def __init__(self):
        import swift.utils
        from swift import arguments
        from swift.cli.main import cli_main

        swift.utils.get_device_count = arguments.sft_args.get_device_count = lambda: machine.gpus
        arguments.BaseArguments._init_device = lambda _: None
        self.cli, self.parse = cli_main, swift.utils.parse_args
        self.classes = {
            "sft": arguments.SftArguments,
            "pt": arguments.PretrainArguments,
            "rlhf": arguments.RLHFArguments,
        }
        self.keys = {name: fields(cls) for name, cls in self.classes.items()}

    def settings(self, words):
        args, left = self.parse(self.classes[words[1]], rank_arguments(words, self.cli))
        if left and not args.ignore_args_error:  # as swift/pipelines/base.py does
            raise ValueError(f"remaining_argv: {left}")
        return {
            "micro_batch": args.per_device_train_batch_size,
            "accumulation": args.training_args.gradient_accumulation_steps,
            "checkpointing": args.gradient_checkpointing,
            "bf16": args.bf16,
            "seq_len": args.max_length,
            "lora": args.tuner_type == "lora",
        }


class Axolotl:
    class Validated(BaseException):
        pass

    def __init__(self):
        import fire
        from axolotl.cli import config, main, train
        from axolotl.utils.schemas.config import AxolotlInputConfig

        def stop(cfg):
            raise self.Validated(cfg)

        capabilities = {"bf16": True, "fp8": True, "tf32": True, "compute_capability": "sm_90"}
        config.gpu_capabilities = lambda: (
            {**capabilities, "n_gpu": machine.ranks},
            {"torch_version": "2.13.0"},
        )
        config.prepare_debug_log = stop
        self.cli, self.train = main.main, lambda argv: fire.Fire(train.do_cli, argv)
        known = AxolotlInputConfig.model_fields
        self.keys = {"train": sorted({*known, *(f.alias for f in known.values() if f.alias)})}

    def settings(self, words):
        from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

        try:
            self.train(rank_arguments(words, self.cli))
        except self.Validated as validated:
            [cfg] = validated.args
        if isinstance(cfg.deepspeed, str):  # the next step after validation
            HfTrainerDeepSpeedConfig(cfg.deepspeed)
        return {
            "micro_batch": cfg.micro_batch_size,
            "accumulation": cfg.gradient_accumulation_steps,
            "checkpointing": bool(cfg.gradient_checkpointing),
            "seq_len": cfg.sequence_len,
            "lora": cfg.adapter in ("lora", "qlora"),
        }


def judge(tool, job):
    for name, text in job["files"].items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    os.environ.update(job["env"])
    machine.gpus = job["gpus"]
    try:
        return {"settings": {**tool.settings(job["words"]), "ranks": machine.ranks}}
    except (Exception, SystemExit) as refusal:
        sys.stderr.flush()
        printed = Path("output").read_text().strip().splitlines()[-1:]
        cause = " ".join(printed if isinstance(refusal, SystemExit) else str(refusal).split())
        return {"refusal": f"{type(refusal).__name__}: {cause}".replace(os.getcwd(), ".")[:200]}


def judge_in_fork(tool, job):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if (child := os.fork()) == 0:
            try:
                output = os.open("output", os.O_WRONLY | os.O_CREAT)
                os.dup2(output, 1)
                os.dup2(output, 2)
                Path("verdict").write_text(json.dumps(judge(tool, job)))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return json.loads(Path("verdict").read_text())


def main():
    name, jobs, output = sys.argv[1:]
    tool = {"trl": Trl, "llamafactory": LlamaFactory, "ms-swift": Swift, "axolotl": Axolotl}[name]()
    importlib.import_module("deepspeed")  # once, and before processes can no longer be started
    torch.optim.AdamW([torch.zeros(1)])
    fake_devices()
    verdicts = [judge_in_fork(tool, job) for job in json.loads(Path(jobs).read_text())]
    Path(output).write_text(json.dumps({"keys": tool.keys, "verdicts": verdicts}))


if __name__ == "__main__":
    main()
