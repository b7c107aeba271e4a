"""Lightning's `fabric run`, which sets some variables and then calls torchrun."""

from __future__ import annotations

from trainguard.model.command import Command, Word
from trainguard.model.launch import Launch
from trainguard.model.settings import Setting, Settings

_DEFAULTS = {
    "devices": "1",
    "num_nodes": "1",
    "node_rank": "0",
    "main_address": "127.0.0.1",
    "main_port": "29400",
}
# The options that reach the workers as variables, and those that reach torchrun.
_VARIABLES = ("accelerator", "strategy", "precision", "devices", "num_nodes")
_TORCHRUN_NAMES = {
    "devices": "nproc_per_node",
    "num_nodes": "nnodes",
    "node_rank": "node_rank",
    "main_address": "master_addr",
    "main_port": "master_port",
}


def expand(command: Command, launch: Launch) -> Command | None:
    options = {key: Word(text, command.origin) for key, text in _DEFAULTS.items()}
    program: list[Word] = []
    # The options may stand anywhere, and all other words belong to the script.
    words = iter(command.words[2:])
    for word in words:
        name, equals, text = word.text.partition("=")
        key = name[2:].replace("-", "_")
        if word.text == "--":
            program += words
        elif name.startswith("--") and key in (*_VARIABLES, *_TORCHRUN_NAMES):
            options[key] = word._replace(text=text) if equals else next(words, word)
        else:
            program.append(word)
    if not (program and program[0].text.endswith(".py")):
        return None

    variables = {"LT_CLI_USED": Setting("LT_CLI_USED", "1", command.origin, given=False)}
    for key in _VARIABLES:
        if key in options:
            variables[f"LT_{key.upper()}"] = options[key].setting(f"--{key}")
    options["devices"] = options["devices"]._replace(text=_process_count(options))
    line = [Word("torchrun", command.origin)]
    for key, name in _TORCHRUN_NAMES.items():
        word = options[key]
        line.append(word._replace(text=f"--{name}={word.text}", spelling=f"--{key}"))
    launch.tool, env = "fabric run", command.env
    env = Settings(env.entries | variables, env.origin, env.gap, env.absent)
    return command._replace(words=(*line, *program), env=env)


def _process_count(options: dict[str, Word]) -> str:
    devices = options["devices"].text
    if devices == "auto" or options.get("strategy", Word("")).text == "dp":
        return "1"
    if "," in devices:
        return str(len([index for index in devices.split(",") if index.strip()]))
    return "gpu" if devices == "-1" else devices
