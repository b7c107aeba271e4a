"""Training tools with a command of their own: launches whose settings are not read."""

from __future__ import annotations

from trainguard.builtin.torchrun import read_arguments, topology_of
from trainguard.launchers.python_command import Invocation, invocation
from trainguard.model.command import Command
from trainguard.model.launch import Launch
from trainguard.model.settings import Setting, Settings, Unknown

# Each tool's subcommands that train. A tool with none always does.
_TRAINING_COMMANDS = {
    "swift": ("sft", "pt", "rlhf", "dpo"),
    "megatron": ("sft", "pt", "rlhf"),
    "llamafactory-cli": ("train",),
    "lmf": ("train",),
    "axolotl": ("train",),
    "trl": ("sft", "dpo", "grpo", "kto", "reward", "rloo"),
    "tune": ("run",),
    "ray": ("job submit", "submit"),
    "xtuner": ("train",),
    "litgpt": ("pretrain", "finetune", "finetune_lora", "finetune_full", "finetune_adapter"),
    "oumi": ("train", "distributed"),
    "ilab": ("model train",),
    "nemo": ("llm pretrain", "llm finetune"),
    "colossalai": ("run",),
    "fabric": ("run",),
    "lightning": ("run model",),
    "torchx": ("run",),
    "composer": (),
    "horovodrun": (),
    "ft_launcher": (),
    "fairseq-train": (),
    "fairseq-hydra-train": (),
}
# ms-swift and LLaMA-Factory hand these to torchrun as flags of the same names.
_VARIABLES = ("NPROC_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")


def read_frontend(command: Command, launch: Launch) -> bool | None:
    found = invocation(command.words)
    if found is None or found.name not in _TRAINING_COMMANDS:
        return None
    said = " ".join(word.text for word in found.arguments[:2]) + " "
    subcommands = _TRAINING_COMMANDS[found.name]
    subcommand = next((each for each in subcommands if said.startswith(each + " ")), None)
    if subcommands and subcommand is None:
        return None
    launch.launcher = f"{found.name} {subcommand}" if subcommand else found.name
    launch.unread.append(Unknown(f"trainguard does not read the settings of {launch.launcher}"))
    _read_topology(found, command, launch)
    return True


def _read_topology(found: Invocation, command: Command, launch: Launch) -> None:
    env = command.env
    options = Settings({name.lower(): env[name] for name in _VARIABLES if name in env}, gap=env.gap)
    if found.name == "tune":
        # torchtune borrows torchrun's parser, and runs it if any of its flags is given.
        if any(word.text.startswith("-") for word in found.arguments[1:2]):
            read_arguments(found.arguments[1:], command, launch)
    elif found.name == "swift":
        if "nproc_per_node" in options or "nnodes" in options:
            launch.topology = topology_of(options, command)
    elif found.name in ("llamafactory-cli", "lmf"):
        # Without FORCE_TORCHRUN it depends on the GPUs, and RDZV_ID selects an elastic launch.
        forced = "FORCE_TORCHRUN" in env and str(env["FORCE_TORCHRUN"].raw).lower() in ("1", "true")
        if forced and "RDZV_ID" not in env and "USE_RAY" not in env:
            if "nproc_per_node" not in options:
                options["nproc_per_node"] = Setting("NPROC_PER_NODE", "gpu", given=False)
            launch.topology = topology_of(options, command)
