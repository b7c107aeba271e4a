"""DeepSpeed's settings, read from each release's source.

An entry is a config key by dotted path, a launcher flag, or one of "removed:KEY", "optimizer:TYPE",
"class:OPTIMIZER" and "scheduler:TYPE". A config may also name torch's optimizers and schedulers;
those come from the torch that is installed.
"""

import ast
import functools
import inspect
from pathlib import Path
from typing import Any

from tools.releases import source
from tools.tables.deepspeed_keys import KeyFinder
from tools.tables.deepspeed_source import Definition, Module, keywords, load, method

TABLE = Path(__file__).parents[2] / "plugins/deepspeed/trainguard_deepspeed/data/deepspeed.json"
unpack = source

Entries = dict[str, dict[str, Any]]
OPTIMIZER_CLASSES = {
    "FusedAdam": "ops.adam",
    "DeepSpeedCPUAdam": "ops.adam",
    "DeepSpeedCPUAdagrad": "ops.adagrad",
    "FusedLamb": "ops.lamb",
    "FusedLion": "ops.lion",
    "DeepSpeedCPULion": "ops.lion",
    "OnebitAdam": "runtime.fp16.onebit.adam",
    "OnebitLamb": "runtime.fp16.onebit.lamb",
    "ZeroOneAdam": "runtime.fp16.onebit.zoadam",
}
REMOVAL_LISTS = {
    "_REMOVED_TOP_LEVEL_CONFIG_KEYS": "",
    "_REMOVED_ZERO_CONFIG_KEYS": "zero_optimization.",
}


def extract(root: Path, version: str) -> Entries:
    config = load(root, "deepspeed.runtime.config")
    return {
        **_config_keys(root),
        **_removed_keys(config),
        **_torch_classes(),
        **_optimizers(root, config),
        **_schedulers(load(root, "deepspeed.runtime.lr_schedules")),
        **_flags(load(root, "deepspeed.launcher.runner")),
    }


def _config_keys(root: Path) -> Entries:
    finder = KeyFinder()
    config = load(root, "deepspeed.runtime.config").find("DeepSpeedConfig")
    finder.run(config, method(config.node, "__init__"), {"config": (), "self._param_dict": ()})
    initialize = load(root, "deepspeed").find("initialize")
    finder.run(initialize, initialize.node, {"config": ()})
    if elastic := load(root, "deepspeed.elasticity.config"):
        block = elastic.find("ElasticityConfig")
        finder.run(block, method(block.node, "__init__"), {"param_dict": ("elasticity",)})
    # Deep inside lax blocks the keys are free-form, so a list of them would be incomplete.
    return {
        key: facts
        for key, facts in finder.keys.items()
        if key.count(".") < 2 or finder.keys[key.rpartition(".")[0]].get("strict")
    }


def _removed_keys(config: Module) -> Entries:
    return {
        f"removed:{prefix}{config.constant(key)}": {}
        for name, prefix in REMOVAL_LISTS.items()
        if (found := config.find(name))
        for key in found.node.keys
    }


def _parameters(definition: Definition) -> dict[str, Any]:
    arguments = method(definition.node, "__init__").args
    names = [each.arg for each in arguments.args[2:]]  # after self and what is optimized
    return {"params": names, "required": names[: len(names) - len(arguments.defaults)]}


def _optimizers(root: Path, config: Module) -> Entries:
    types = config.constant(ast.Name("DEEPSPEED_OPTIMIZERS"))
    entries: Entries = {f"optimizer:{name}": {} for name in types}
    for name, place in OPTIMIZER_CLASSES.items():
        if module := load(root, f"deepspeed.{place}"):
            entries[f"class:{name}"] = _parameters(module.find(name))
    return entries


def _schedulers(module: Module) -> Entries:
    names = module.constant(ast.Name("VALID_LR_SCHEDULES"))
    return {f"scheduler:{name}": _parameters(module.find(name)) for name in names}


@functools.cache
def _torch_classes() -> Entries:
    from torch import optim

    entries: Entries = {}
    for kind, module, base in (
        ("class:torch.optim.", optim, optim.Optimizer),
        ("scheduler:", optim.lr_scheduler, optim.lr_scheduler.LRScheduler),
    ):
        for name, item in vars(module).items():
            if inspect.isclass(item) and issubclass(item, base) and base.__name__ not in name:
                parameters = list(inspect.signature(item).parameters.values())[1:]
                entries[kind + name] = {
                    "params": [each.name for each in parameters],
                    "required": [each.name for each in parameters if each.default is each.empty],
                }
    return entries


def _flags(runner: Module) -> Entries:
    entries: Entries = {"--help": {"dest": "help", "nargs": 0}}  # argparse adds this one
    for call in ast.walk(runner.find("parse_args").node):
        if not (isinstance(call, ast.Call) and ast.unparse(call.func) == "parser.add_argument"):
            continue
        spellings = [name for name in map(runner.constant, call.args) if name.startswith("-")]
        options = keywords(call)
        facts: dict[str, Any] = {"nargs": 0 if "action" in options else 1}
        if "type" in options:
            facts["type"] = ast.unparse(options["type"])
        if "choices" in options:
            facts["choices"] = runner.constant(options["choices"])
        for spelling in spellings:
            dest = next(name for name in spellings if name.startswith("--"))[2:]
            entries[spelling] = {"dest": dest, **facts}
    return entries
