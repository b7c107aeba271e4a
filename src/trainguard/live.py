"""What a plugin needs in order to write guards."""

from trainguard.runtime.activation import retire
from trainguard.runtime.calls import Call, LaunchStopped, contained
from trainguard.runtime.live_launch import launch_of_command, live_launch, own_command
from trainguard.runtime.policy import enforce, may_repair
from trainguard.runtime.ranks.agreement import (
    agreed_hosts,
    agreed_nodes,
    agreed_values,
    must_agree,
    unanimous,
)
from trainguard.runtime.session import plugin_state, send_findings_to

__all__ = [
    "Call",
    "LaunchStopped",
    "agreed_hosts",
    "agreed_nodes",
    "agreed_values",
    "contained",
    "enforce",
    "launch_of_command",
    "live_launch",
    "may_repair",
    "must_agree",
    "own_command",
    "plugin_state",
    "retire",
    "send_findings_to",
    "unanimous",
]
