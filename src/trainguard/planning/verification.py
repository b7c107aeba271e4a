"""Reads a candidate's launch again, and accepts it only if it is the same job and it will run."""

from __future__ import annotations

from typing import Any, NamedTuple

from trainguard.checking.suppressions import Sources
from trainguard.cost.memory.fit import FITS, Fit, fit_of
from trainguard.cost.workload import Parallel, Workload
from trainguard.engine.config import UserConfig
from trainguard.engine.run import apply_rules
from trainguard.model.edits import Edit
from trainguard.model.files import InputError
from trainguard.model.findings import Finding
from trainguard.model.launch import Launch
from trainguard.model.settings import NotKnown
from trainguard.planning.candidates import Describe
from trainguard.reading.commands import PLUGINS
from trainguard.reading.edits import reread

# The planner judges memory itself, and this rule asks the planner for its fix.
_MEMORY_RULE = "gpu-memory"
# For each GPU, if the job states no limit. Large nodes have 2 TiB for eight GPUs.
_MOST_HOST_BYTES = 2**38


class Verified(NamedTuple):
    edits: tuple[Edit, ...]
    # What the plugins read from the edited launch.
    workload: Workload
    fit: Fit
    # The errors and warnings that the launch had before, and still has.
    faults: list[Finding]


def faults_of(launch: Launch) -> list[Finding]:
    """Return the errors and warnings that `check` gives for a launch, apart from GPU memory."""
    config, sources = UserConfig(), Sources()
    rules = [
        rule
        for rule in launch[PLUGINS].rules_for(launch)
        if rule.id not in (_MEMORY_RULE, *config.disabled)
        and config.rule_modes.get(rule.id) != "off"
    ]
    # A rule may be running, and its finding names the versions that it alone has asked for.
    consulted = set(launch.versions.consulted)
    findings, _ = apply_rules(launch, rules)
    launch.versions.consulted.clear()
    launch.versions.consulted.update(consulted)
    return [
        each
        for each in findings
        if each.severity != "note" and not sources.silence(each.rule, {each.origin, launch.origin})
    ]


class Verifier:
    def __init__(self, launch: Launch, present: Workload, describe: Describe, batch: int) -> None:
        self._launch, self._present, self._describe = launch, present, describe
        self._invariants = batch, _invariants(present)
        self.present_faults = self._unavoidable = faults_of(launch)
        # Why the layouts that were expected to fit have been turned down, each reason once.
        self.objections: dict[str, None] = {}

    def verify(self, edits: tuple[Edit, ...]) -> Verified | None:
        try:
            launch = reread(self._launch, edits) if edits else self._launch
            workload = self._describe(launch)
        except NotKnown as stop:
            return self._object(stop.unknown.reason)
        except InputError as error:
            return self._object(str(error))
        if (workload.global_batch, _invariants(workload)) != self._invariants:
            return self._object("the edit would also change the batch, the precision or the GPUs")
        # A doubt that the launch had before does not stop the comparison. The caller reports it.
        doubts = tuple(each for each in workload.doubts if each not in self._present.doubts)
        fit = fit_of(workload._replace(doubts=doubts), launch.gpu.value)
        if fit.verdict != FITS:
            reasons = (*doubts, *workload.omissions, "the edited launch needs more memory")
            return self._object(reasons[0])
        if launch.placement.memory_per_node is None and fit.memory.host_bytes > _MOST_HOST_BYTES:
            return self._object("offload would need more host memory than a node usually has")
        faults = faults_of(launch) if edits else self.present_faults
        known = {(each.rule, each.severity) for each in self._unavoidable}
        for fault in faults:
            if (fault.rule, fault.severity) not in known:
                return self._object(f"check would report {fault.rule}")
        if len(faults) > len(self._unavoidable):
            return self._object("check would report more faults")
        # Once one layout has removed a fault, no later one may keep it.
        self._unavoidable = faults
        return Verified(
            edits, workload, fit._replace(verdict=None) if workload.doubts else fit, faults
        )

    def _object(self, reason: str) -> Verified | None:
        self.objections[reason] = None
        return None


def _invariants(workload: Workload) -> tuple[Any, ...]:
    """Return what no layout may change, apart from the global batch."""
    return (
        workload.seq_len,
        (workload.parallel or Parallel()).world_size,
        workload.state and workload.state.compute_bytes,
        bool(workload.fp8),
        workload.lora,
        workload.quantization_bits,
    )
