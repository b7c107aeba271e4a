"""How a rule is declared."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from trainguard.model.findings import Finding, Severity
from trainguard.model.launch import Launch
from trainguard.model.sections import Section

if TYPE_CHECKING:
    from trainguard.frameworks.releases import Releases

RuleFunction = Callable[[Launch], Iterable[Finding]]
Need = str | Section[Any]


class Phase(NamedTuple):
    """A moment in a running job at which a guard applies rules, such as "the config is parsed"."""

    name: str


# For a rule about the job as a whole, which any guard may apply.
EVERY_PHASE = Phase("any guard applies rules")


@dataclass(eq=False, repr=False)
class Rule:
    """Made by `rule` or `diagnostic`, which describe the fields."""

    id: str
    # A diagnostic has none.
    judge: RuleFunction | None
    severity: Severity
    docstring: str
    needs: tuple[str, ...] = ()
    when: Callable[[Launch], bool] | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    per_release: Releases | None = None
    phases: Collection[Phase] = ()
    repairs: bool = False
    stops: bool = False
    evidence: str | None = None
    silenced_with: str | None = None

    @property
    def manual(self) -> str:
        """The rule's manual page in Markdown. Its first paragraph is the summary."""
        return inspect.cleandoc(self.docstring)

    def applies_in(self, phase: Phase) -> bool:
        """A diagnostic that names no phase applies wherever a reader reports it."""
        if phase in self.phases or EVERY_PHASE in self.phases:
            return True
        return self.judge is None and not self.phases

    def __repr__(self) -> str:
        return f"Rule({self.id!r})"


def rule(
    id: str,
    severity: Severity,
    *,
    needs: Need | tuple[Need, ...] = (),
    when: Callable[[Launch], bool] | None = None,
    versions: Mapping[str, str] | None = None,
    per_release: Releases | None = None,
    phases: Collection[Phase] = (),
    repairs: bool = False,
    stops: bool = False,
    evidence: str | None = None,
) -> Callable[[RuleFunction], Rule]:
    """Make a rule of a function that takes a launch and yields findings.

    The function must not change the launch. Its docstring is the rule's manual page.

    severity: the most serious severity that it yields.
    needs: the sections without which it does not apply.
    when: a further condition for it to apply.
    versions: the releases that it holds for, as {"deepspeed": ">=0.19.8"}.
    per_release: if the job's release of this package is not known exactly, the rule runs once for
        each possible release, and only the findings that all of them give are reported.
    phases: the moments in a running job at which guards apply it. `check` applies every rule.
    repairs: a guard applies its repairs.
    stops: a fatal finding with no repair stops a running job.
    evidence: what its errors are based on, if no run on a CPU can show them.
    """
    sections = needs if isinstance(needs, tuple) else (needs,)
    return lambda judge: Rule(
        id,
        judge,
        severity,
        judge.__doc__ or "",
        tuple(each if isinstance(each, str) else each.name for each in sections),
        when,
        versions or {},
        per_release,
        phases,
        repairs,
        stops,
        evidence,
    )


def diagnostic(
    id: str,
    severity: Severity,
    manual: str,
    *,
    phases: Collection[Phase] = (),
    evidence: str | None = None,
    silenced_with: str | None = None,
) -> Rule:
    """Declare a fault that only a reader can see. The reader passes it to `Launch.report`.

    silenced_with: the id of another plugin's rule for the same kind of fault. A user who has
        switched off or ignored that rule does not get this one from `check` either.
    """
    return Rule(
        id, None, severity, manual, phases=phases, evidence=evidence, silenced_with=silenced_with
    )


def rules_in(*modules: ModuleType) -> list[Rule]:
    """Return every rule in these modules. A package stands for all the modules in it."""
    found = [item for module in modules for item in _rules_of(module)]
    return list(dict.fromkeys(found))


@functools.cache
def _rules_of(module: ModuleType) -> list[Rule]:
    files = [name for folder in getattr(module, "__path__", ()) for name in os.listdir(folder)]
    names = sorted(name[:-3] for name in files if name.endswith(".py") and name[0] not in "._")
    members = [module, *(importlib.import_module(f"{module.__name__}.{name}") for name in names)]
    return [item for member in members for item in vars(member).values() if isinstance(item, Rule)]
