"""The flags of ms-swift's training commands and its presets, read from the source."""

import json

from tools.tables.recipe_fields import (
    DATA,
    argument_group,
    class_file,
    finder,
    transformers_requirement,
)

TABLE = DATA / "ms-swift.json"

# Each command, the command that it extends, and the names that its class has had.
_COMMANDS = (
    ("sft", None, ("SftArguments", "TrainArguments")),
    ("pt", "sft", ("PretrainArguments",)),
    ("rlhf", "sft", ("RLHFArguments",)),
    ("megatron-sft", None, ("MegatronSftArguments", "MegatronTrainArguments")),
    ("megatron-pt", "megatron-sft", ("MegatronPretrainArguments",)),
    ("megatron-rlhf", "megatron-sft", ("MegatronRLHFArguments",)),
)


def extract(root, version):
    package, classes = root / "swift", finder(root)
    entries = transformers_requirement(root)
    for command, extends, names in _COMMANDS:
        if place := class_file(package, *names):
            entries |= argument_group(classes, command, place, extends=extends, known=entries)
        elif command.endswith("pt") and extends in entries:  # it once had no class of its own
            entries[command] = {"extends": extends}
    for path in sorted([*package.rglob("zero*.json"), *package.rglob("fsdp2.json")]):
        config = json.loads(path.read_bytes())
        settings = {key: value for key, value in config.items() if not key.startswith("_")}
        entries[f"preset {path.stem}"] = {"config": settings}
    return entries
