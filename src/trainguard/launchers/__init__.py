"""The code that the readers of all launchers share."""

from trainguard.launchers.addresses import is_loopback, is_own_host
from trainguard.launchers.devices import build_topology, visible_gpus
from trainguard.launchers.python_command import invocation, launcher_arguments
from trainguard.launchers.torchrun_flags import TORCHRUN_FLAGS

__all__ = [
    "TORCHRUN_FLAGS",
    "build_topology",
    "invocation",
    "is_loopback",
    "is_own_host",
    "launcher_arguments",
    "visible_gpus",
]
