"""Checks and repairs distributed training launches.

This module is imported at every interpreter start, so it imports nothing itself.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from trainguard.checking.api import check
    from trainguard.rehearsal.api import rehearse
    from trainguard.runtime.activation import activate, deactivate
    from trainguard.runtime.calls import LaunchStopped

__version__ = "0.2.0"
__all__ = ["LaunchStopped", "activate", "check", "deactivate", "rehearse"]

_HOMES = {
    "LaunchStopped": "trainguard.runtime.calls",
    "activate": "trainguard.runtime.activation",
    "check": "trainguard.checking.api",
    "deactivate": "trainguard.runtime.activation",
    "rehearse": "trainguard.rehearsal.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainguard' has no attribute {name!r}")
    return getattr(__import__(_HOMES[name], fromlist=[name]), name)
