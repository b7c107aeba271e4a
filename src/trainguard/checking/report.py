"""What a check found."""

from __future__ import annotations

from typing import Any, NamedTuple

from trainguard.checking.masking import program_of
from trainguard.checking.suppressions import Sources
from trainguard.model.findings import Finding, NotChecked
from trainguard.model.holes import shown
from trainguard.model.launch import Launch
from trainguard.model.settings import Setting
from trainguard.util.redaction import Secrets
from trainguard.util.wording import counted


class Report(NamedTuple):
    findings: list[Finding]
    # `rule` is empty if it was a reader that could not continue.
    not_checked: list[NotChecked]
    launches: list[Launch]
    # Why each input that could not be read was refused.
    unusable: list[str]
    # Mistakes in the toggles and in ignore comments.
    problems: list[str]
    # The rules whose repairs a guard makes, under the present toggles.
    guarded: frozenset[str]
    # The tokens and passwords that were seen. They are already masked in the texts above.
    secrets: Secrets = Secrets()
    # The lines of the files that the findings refer to.
    sources: Sources | None = None

    def exit_status(self, strict: bool = False) -> int:
        failing = ("error", "warning") if strict else ("error",)
        if self.unusable:
            return 2
        if any(finding.severity in failing for finding in self.findings):
            return 1
        return 0 if self.launches else 2

    def as_json(self) -> dict[str, Any]:
        launches = {(each.origin, summary(each)): each for each in self.launches}
        return {
            "findings": [finding.as_json() for finding in self.findings],
            "not_checked": [
                {"rule": rule or None, "reason": reason, "remedy": remedy, **origin._asdict()}
                for rule, reason, remedy, origin in self.not_checked
            ],
            "launches": [_launch_json(launch, self.secrets) for launch in launches.values()],
            "unusable": self.unusable,
        }


def summary(launch: Launch) -> str:
    """Describe a launch in one line: "2 nodes x 8 H100, 16 ranks, ZeRO-3, global batch 512"."""
    topology, gpu = launch.topology, _known(launch.gpu)
    nodes, gpus = _known(topology.nodes), _known(topology.gpus_per_node)
    machines = [counted(nodes, "node")] if nodes else []
    model = gpu and (gpu.family or gpu.name)
    if nodes and gpus:
        machines.append(f"{gpus} {model}" if model else counted(gpus, "GPU"))
    phrases = [" x ".join(machines), "" if nodes and gpus else model]
    if ranks := _known(topology.world_size):
        phrases.append(counted(ranks, "rank"))
    elif ranks := _known(topology.ranks_per_node):
        phrases.append(f"{counted(ranks, 'rank')} per node")
    elif launch.launcher:
        phrases.append("ranks not known")
    return shown(", ".join(filter(None, [*phrases, *launch.summary])))


def _known(setting: Setting[Any]) -> Any:
    return setting.raw if setting.known else None


def _launch_json(launch: Launch, secrets: Secrets) -> dict[str, Any]:
    """The environment and the program's arguments are left out, since they may hold tokens."""
    topology, gpu, program = launch.topology, _known(launch.gpu), program_of(launch)
    return {
        **launch.origin._asdict(),
        "launcher": launch.launcher and secrets.hide(shown(launch.launcher)),
        "tool": launch.tool and secrets.hide(shown(launch.tool)),
        "program": program and secrets.hide(program),
        "summary": secrets.hide(summary(launch)),
        "nodes": _known(topology.nodes),
        "ranks_per_node": _known(topology.ranks_per_node),
        "world_size": _known(topology.world_size),
        "gpus_per_node": _known(topology.gpus_per_node),
        "gpu": gpu and gpu.name,
        "sections": launch.frameworks,
        "versions": {
            package: {"version": version, "source": secrets.hide(launch.versions.source(package))}
            for package in launch.versions.packages
            if (version := launch.versions.text(package))
        },
    }
