"""What this plugin stores on a launch. Other plugins may import this module.

It also offers what a plugin needs for a library that runs on Accelerate, such as the Trainer.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from trainguard.api import Edit, Field, Launch, NotKnown, Section, Setting, Settings
from trainguard_accelerate import fsdp_values as fsdp_values
from trainguard_accelerate.diagnostics import FSDP_INVALID_VALUE as FSDP_INVALID_VALUE
from trainguard_accelerate.phases import TRAINING_ARGUMENTS_SET as TRAINING_ARGUMENTS_SET
from trainguard_accelerate.releases import RELEASES

# The entries are the launcher's flags, and "key:NAME" for each top-level key of its config file.
ACCELERATE_RELEASES = RELEASES


class LauncherOptions(Settings):
    """The options of `accelerate launch` by argparse's `dest`, from flags, file and defaults.

    The keys of the file's blocks are here too, without the name of their block. Nothing converts
    a value from the file, so it may have any type unless a field below says otherwise.
    """

    num_processes = Field[int | None]()
    num_machines = Field[int]()
    machine_rank = Field[int | None]()
    main_process_ip = Field[str | None]()
    main_process_port = Field[int | None]()
    rdzv_backend = Field[str]()
    gpu_ids = Field[str | None]()
    mixed_precision = Field[str]()
    use_deepspeed = Field[bool]()
    use_fsdp = Field[bool]()
    use_megatron_lm = Field[bool]()
    deepspeed_config_file = Field[str | None]()
    deepspeed_hostfile = Field[str | None]()
    deepspeed_multinode_launcher = Field[str | None]()


class FsdpOptions(Settings):
    """The fields of FullyShardedDataParallelPlugin, and the sizes of the ParallelismConfig."""

    version = Field[int]()
    # The name of a ShardingStrategy. It is None under FSDP2.
    sharding_strategy = Field[str | None]()
    # A boolean under FSDP2. FSDP1 does not read it, so there it stays as it was written.
    reshard_after_forward = Field[bool | str | None]()
    state_dict_type = Field[str]()
    auto_wrap_policy = Field[str]()
    transformer_cls_names_to_wrap = Field[str | list[str] | None]()
    min_num_params = Field[int]()
    cpu_offload = Field[bool]()
    activation_checkpointing = Field[bool]()
    cpu_ram_efficient_loading = Field[bool]()


class ParallelSizes(Settings):
    """The sizes of a ParallelismConfig."""

    dp_replicate_size = Field[int](default=1)
    dp_shard_size = Field[int](default=1)
    cp_size = Field[int](default=1)
    sp_size = Field[int](default=1)
    tp_size = Field[int](default=1)


class CallerArguments(NamedTuple):
    """What a library such as the Trainer passes to Accelerate, over the launcher's values."""

    # The fields of the FSDP plugin that the library sets, or None if it does not turn FSDP on.
    fsdp: Settings | None = None
    # The library's setting that turns FSDP on, as the user spells it.
    fsdp_switch: str = ""
    # The fields that it changes on the finished plugin, whatever turned FSDP on.
    fsdp_changes: Mapping[str, Setting[Any]] = {}
    # Whether it may give the plugin a wrap policy later, as the Trainer does for PEFT models.
    may_add_wrap_policy: bool = False
    # Whether it fails because the job has no process group.
    lacks_process_group: bool = False
    deepspeed: bool = False
    # "bf16" or "fp16", with the setting that asks for it.
    precision: tuple[str, Setting[Any]] | None = None


ACCELERATE = Section[LauncherOptions]("accelerate")
# Only the flags that the user gave to the launcher, by `dest`.
ACCELERATE_FLAGS = Section[Settings]("accelerate.flags")
# The launcher's config file by dotted path, such as "deepspeed_config.zero_stage".
ACCELERATE_YAML = Section[Settings]("accelerate.yaml")
# These two are added in `trainguard_resolve`.
FSDP = Section[FsdpOptions]("fsdp")
PARALLELISM = Section[ParallelSizes]("parallelism")
CALLER_ARGUMENTS = Section[CallerArguments]("accelerate.caller")
# It is present in a worker that is creating its Accelerator, so no plugin can be added any more.
CREATES_ACCELERATOR = Section[bool]("accelerate.accelerator")


def caller_arguments(launch: Launch) -> CallerArguments:
    return launch.get(CALLER_ARGUMENTS) or CallerArguments()


def launcher_edits(launch: Launch, block: str, options: Mapping[str, Any]) -> list[Edit]:
    """Return the edits that set options of the launcher, each in the place where the user has it.

    A new option goes into `block` of the config file. Without a file it becomes a flag.
    """
    config, flags = launch.get(ACCELERATE_YAML), launch[ACCELERATE_FLAGS]
    edits = []
    for option, value in options.items():
        present = launch[ACCELERATE].setting(option)
        if present.given and str(present.raw).lower() == str(value).lower():
            continue
        if option in flags or config is None:
            name = flags[option].name if option in flags else f"--{option}"
            edits.append(
                Edit("launcher", name, str(value).lower() if type(value) is bool else value)
            )
        else:
            written = (path for path, setting in config.entries.items() if setting is present)
            edits.append(Edit("key", next(written, f"{block}.{option}"), value, config.origin))
    return edits


def switched_on(launch: Launch, variable: str) -> bool:
    """Return whether a variable such as ACCELERATE_USE_FSDP is certainly on in the workers.

    Accelerator accepts only the word true, and before 1.10 only in lower case.
    """
    raw = launch.env.setting(variable).raw
    if raw == "true" or not isinstance(raw, str) or raw.lower() != "true":
        return raw == "true"
    try:
        return launch.versions.match("accelerate", ">=1.10")
    except NotKnown:
        return False


def uses_deepspeed(launch: Launch) -> bool:
    """Return whether Accelerate runs DeepSpeed. It does so even if FSDP is also asked for."""
    return caller_arguments(launch).deepspeed or switched_on(launch, "ACCELERATE_USE_DEEPSPEED")


def enforce_caller_arguments(launch: Launch) -> None:
    """In a worker, add FSDP and PARALLELISM, and apply the rules that they and the caller need."""
    from trainguard_accelerate.guards import workers

    workers.enforce_caller_arguments(launch)
