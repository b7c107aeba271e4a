"""What a plugin needs in order to write guards."""

from trainguard.runtime.activation import retire
from trainguard.runtime.calls import Call, LaunchStopped
from trainguard.runtime.live_launch import launch_of_command, live_launch, own_command
from trainguard.runtime.policy import enforce
from trainguard.runtime.ranks.exchange import agreed_nodes, must_agree, unanimous
from trainguard.runtime.session import plugin_state, send_findings_to

__all__ = [
    "Call",
    "LaunchStopped",
    "agreed_nodes",
    "enforce",
    "launch_of_command",
    "live_launch",
    "must_agree",
    "own_command",
    "plugin_state",
    "retire",
    "send_findings_to",
    "unanimous",
]
