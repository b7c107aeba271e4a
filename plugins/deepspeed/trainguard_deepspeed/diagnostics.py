"""Faults that the readers find while they follow the launcher or parse a config."""

from trainguard.api import diagnostic

LAUNCHER_FLAG = diagnostic(
    "deepspeed-launcher-flag",
    "error",
    """The `deepspeed` launcher gets a flag that it does not have, or a value that it cannot read.

    The launcher exits before it starts any rank. It accepts a prefix such as `--num_gpu`, but not
    `--num-gpus`. DeepSpeed 0.19.8 removed `--elastic_training`.
    """,
)

HOSTFILE_MISSING = diagnostic(
    "deepspeed-hostfile-missing",
    "error",
    """The hostfile does not exist, or a job with several nodes has no hostfile.

    The launcher logs one line and trains on the local node only. With `--num_nodes` above 1, it
    raises a `ValueError`. It does not read Slurm's node list.

    Some clusters provide the default hostfile, `/job/hostfile`. If a script names that path and
    the file is not here, the launch is not checked. If a script relies on the default, this is
    only a note, unless `--nodes`, `--gpus-per-node` or `#SBATCH` lines describe the nodes.
    """,
)

HOSTFILE_INVALID = diagnostic(
    "deepspeed-hostfile-invalid",
    "error",
    """The hostfile has a line without `slots=N`, lists a host twice, or lists no host.

    The file must be UTF-8 without a byte-order mark. CRLF, tabs and `#` comments are allowed.
    """,
)

RESOURCE_CONFLICT = diagnostic(
    "deepspeed-resource-conflict",
    "error",
    """`--include` or `--exclude` is combined with the other one, `--num_gpus` or `--num_nodes`.

    The launcher raises a `ValueError`. It turns `CUDA_VISIBLE_DEVICES` into an `--include` list,
    so that variable conflicts even with `--num_nodes 1`.
    """,
)

RESOURCE_FILTER = diagnostic(
    "deepspeed-resource-filter",
    "error",
    """`--include`, `--exclude` or `CUDA_VISIBLE_DEVICES` names a host or GPU that does not exist.

    Write the filter as `host:0,2@other`, without ranges or UUIDs. Without a hostfile, the only
    host is `localhost`. Since 0.19.7, the launcher compares included GPUs with the host's slots.
    """,
)

MISSING_GPU = diagnostic(
    "deepspeed-missing-gpu",
    "error",
    """The launcher starts a rank on a GPU number that the node does not have.""",
    evidence="the launcher's plan, and CUDA's numbering",
)

INCLUDE_BARE_HOST = diagnostic(
    "deepspeed-include-bare-host",
    "error",
    """Before 0.19.7, a host that `--include` names without GPU numbers gets no GPU.

    `a@b:0,2` silently leaves out `a`, and `a@b` raises an `IndexError`. List the GPUs, or upgrade.
    """,
)

TOO_FEW_HOSTS = diagnostic(
    "deepspeed-too-few-hosts",
    "warning",
    """The hostfile has fewer hosts than the job asks for, so the job silently runs on fewer.

    A job asks for hosts with `--num_nodes`, or with the `#SBATCH` lines of a script that does
    nothing else with its nodes.
    """,
)

VISIBLE_DEVICES_IGNORED = diagnostic(
    "deepspeed-visible-devices-ignored",
    "warning",
    """The launcher overrides `CUDA_VISIBLE_DEVICES`, so the job runs on other GPUs.

    The launcher uses the variable only if there is no hostfile, `--num_gpus`, `--include` or
    `--exclude`. Nothing is reported if the variable lists all the GPUs that the launcher chooses.
    """,
)

LAUNCHER_BACKEND = diagnostic(
    "deepspeed-launcher-backend",
    "error",
    """The multi-node backend is unknown, or it does not support the chosen hosts and GPUs.

    The MPI backends do not accept `--include`, `--exclude`, `--num_gpus` or `--num_nodes`.
    `--no_ssh` needs a `--node_rank` that is less than the number of hosts.
    """,
)

HOSTS_NEVER_MEET = diagnostic(
    "deepspeed-hosts-never-meet",
    "error",
    """The ranks that the launcher starts on several hosts cannot connect to each other.

    Rank 0 listens on the first host of the hostfile, so `--master_addr` must not be `localhost` or
    a later host. One launcher starts the whole job, so `srun` may start one on each node only with
    `--no_ssh`. Without `--no_ssh`, the launcher ignores `--node_rank`.
    """,
    evidence="the command that the launcher builds",
)

HJSON_ONLY = diagnostic(
    "deepspeed-hjson-only",
    "note",
    """A config is valid Hjson but not JSON, so the Trainer and Accelerate cannot read it.""",
)
