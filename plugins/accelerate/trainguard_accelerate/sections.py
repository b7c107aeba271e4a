"""What this plugin stores on a launch. Other plugins may import this module."""

from __future__ import annotations

from trainguard.api import Field, Section, Settings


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


ACCELERATE = Section[LauncherOptions]("accelerate")
# Only the flags that the user gave to the launcher, by `dest`.
ACCELERATE_FLAGS = Section[Settings]("accelerate.flags")
# The launcher's config file by dotted path, such as "deepspeed_config.zero_stage".
ACCELERATE_YAML = Section[Settings]("accelerate.yaml")
# These two are added in `trainguard_resolve`.
FSDP = Section[FsdpOptions]("fsdp")
PARALLELISM = Section[ParallelSizes]("parallelism")
