"""What every launcher's reader shares."""

from trainguard.launchers.devices import build_topology, visible_gpus
from trainguard.launchers.python_command import launcher_arguments

__all__ = ["build_topology", "launcher_arguments", "visible_gpus"]
