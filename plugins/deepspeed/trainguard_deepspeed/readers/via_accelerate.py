"""The `deepspeed` launcher that `accelerate launch` calls for a job on several machines."""

from __future__ import annotations

from trainguard.api import Launch, Setting, Settings
from trainguard_accelerate.sections import ACCELERATE
from trainguard_deepspeed.diagnostics import HOSTFILE_MISSING, VISIBLE_DEVICES_IGNORED
from trainguard_deepspeed.readers.resources import select


def read_multi_node_launch(launch: Launch) -> None:
    flags = _launcher_flags(launch[ACCELERATE]) if ACCELERATE in launch else None
    if flags is None or launch.program is None:
        return
    selection = select(launch.program, launch, flags)
    for rule, finding in selection.found if selection.has_hostfile else ():
        # The Accelerate plugin reports a missing hostfile, and it counts the ranks.
        if rule not in (HOSTFILE_MISSING, VISIBLE_DEVICES_IGNORED):
            fix = f"{finding.fix} Accelerate runs this job through the deepspeed launcher."
            launch.report(rule, finding._replace(fix=fix))


def _launcher_flags(options: Settings) -> Settings | None:
    """Build the flags as Accelerate's `prepare_deepspeed_cmd_env` does."""
    machines, processes = options.setting("num_machines"), options.setting("num_processes")
    backend = options.setting("deepspeed_multinode_launcher")
    hostfile = options.setting("deepspeed_hostfile")
    if not (isinstance(machines.raw, int) and isinstance(processes.raw, int) and machines.raw > 1):
        return None
    if not (backend.known and backend.raw != "standard" and isinstance(hostfile.raw, str)):
        return None
    flags = Settings({"hostfile": hostfile}, hostfile.origin)
    if backend.raw == "nossh":
        flags["no_ssh"], flags["node_rank"] = backend, options.setting("machine_rank").convert(int)
    elif backend.raw is not None:
        flags["launcher"] = backend.convert(str)
    if (address := options.setting("main_process_ip")).raw:
        flags["master_addr"] = address.convert(str)
    for key, way in (("exclude", "exclusion"), ("include", "inclusion")):
        if (chosen := options.setting(f"deepspeed_{way}_filter")).raw is not None:
            flags[key] = chosen.convert(str)
            return flags
    flags["num_gpus"] = Setting("--num_gpus", processes.raw // machines.raw, processes.origin)
    return flags
