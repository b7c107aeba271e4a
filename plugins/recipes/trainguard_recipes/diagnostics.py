"""Faults that are seen while a recipe and its command are read."""

from trainguard.api import diagnostic

UNKNOWN_KEY = diagnostic(
    "recipe-unknown-key",
    "error",
    """A recipe or a command has a key that the training tool does not know.

    The key may be misspelled, removed from the job's release, or added in a later one. This is an
    error where the tool stops, as `trl`, LLaMA-Factory and ms-swift do. It is a warning where the
    tool drops the key and trains without it, as axolotl and TRL's own scripts do.

    If the release or the script's own keys are not known, only a likely misspelling or a removed
    key is reported, as a warning. Other keys are listed as not checked.
    """,
    silenced_with="trainer-invalid-flag",
)

INVALID_VALUE = diagnostic(
    "recipe-invalid-value",
    "error",
    """A value in a recipe, or of a tool's flag, has the wrong type or is not one of the choices.

    YAML causes two common cases. A bare `no` is read as false, so write `save_strategy: "no"`.
    PyYAML reads `2e-5` as text, and some parsers do not convert it, so write `2.0e-5`.
    """,
    silenced_with="trainer-invalid-flag",
)

DUPLICATE_KEY = diagnostic(
    "recipe-duplicate-key",
    "error",
    """A recipe sets the same key twice.

    OmegaConf, which LLaMA-Factory uses from 0.9.4, refuses such a file. PyYAML keeps the last
    value, and the finding is then a note.
    """,
)

MISPLACED_ARGUMENT = diagnostic(
    "recipe-misplaced-argument",
    "error",
    """The command gives the recipe or an override in a form that the tool does not read.

    - TRL needs `--config FILE` as two words, and takes only one `accelerate_config`.
    - LLaMA-Factory needs the file first, followed by `key=value` words and no flags.
    - Scripts that use HfArgumentParser usually read a file only if it is their only argument.
    - ms-swift takes `--config FILE` from 3.10 to 4.0, and the file as first argument from 4.1.

    The `deepspeed` launcher puts `--local_rank` before the program's arguments, so the file is then
    no longer the first.
    """,
)

UNKNOWN_PRESET = diagnostic(
    "recipe-unknown-preset",
    "error",
    """A setting names neither a file nor one of the tool's presets.

    TRL has presets for `accelerate_config`, and ms-swift has presets for `deepspeed` and `fsdp`.
    """,
)

NODES_APART = diagnostic(
    "recipe-nodes-apart",
    "error",
    """A training tool starts torchrun in such a way that the nodes of a job never meet.

    Without `MASTER_PORT`, LLaMA-Factory picks a random port on each node. It reads the node's rank
    from `NODE_RANK`, and not from `RANK` as it did up to 0.9.0. With one GPU and no
    `FORCE_TORCHRUN`, it ignores `NNODES`. Without `--rdzv_id`, axolotl picks a random id on each
    node.
    """,
)
