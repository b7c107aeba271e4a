"""Puts generated launches both to `check` and to the real framework, and compares the verdicts.

An area subclasses `Differential`. Its test calls `compare(release, seeds).require_agreement()`,
and its module ends with `sys.exit(TheSubclass().main())`.
"""

import argparse
import os
from dataclasses import dataclass, field

LEAST_CAUGHT = 0.98


@dataclass
class Comparison:
    """Each list holds one description for each launch on which the two disagree."""

    accepted: int = 0
    refused: int = 0
    false_alarms: list = field(default_factory=list)
    # Accepted launches for which trainguard read other settings than the framework used.
    misread: list = field(default_factory=list)
    missed: list = field(default_factory=list)

    @property
    def caught(self):
        return 1 - len(self.missed) / max(self.refused, 1)

    def agrees(self, least_caught=LEAST_CAUGHT):
        return not (self.false_alarms or self.misread) and self.caught >= least_caught

    def require_agreement(self, least_caught=LEAST_CAUGHT):
        """Also require that the framework accepted a quarter, and refused a quarter."""
        balanced = min(self.accepted, self.refused) > (self.accepted + self.refused) / 4
        assert balanced, f"the launches are not near the boundary: {self}"
        assert self.agrees(least_caught), self.details()

    def details(self):
        kinds = {"false alarm": self.false_alarms, "misread": self.misread, "missed": self.missed}
        lines = [f"{kind}: {each}" for kind, found in kinds.items() for each in found]
        return "\n".join([*lines, str(self)])

    def __str__(self):
        return (
            f"{self.accepted} accepted: {len(self.false_alarms)} false alarms,"
            f" {len(self.misread)} misread; {self.refused} refused:"
            f" {len(self.missed)} missed, {self.caught:.2%} caught"
        )


class Differential:
    # The releases or stacks that the command line compares by default.
    releases = ()
    # The ids of the rules whose errors the oracle can neither confirm nor deny. They count neither
    # as false alarms nor as catches. Give the reason beside each.
    exempt_rules = frozenset()
    # Other ways to generate launches, as {name: the least share of refusals to catch}.
    modes = {"default": LEAST_CAUGHT}  # noqa: RUF012

    def generate(self, release, seed, mode):
        """Return the launch for one seed, in any form that the other methods understand."""
        raise NotImplementedError

    def ask_framework(self, release, launches):
        """Return a dict for each launch. Its "refusal" is the framework's error, if it gave one."""
        raise NotImplementedError

    def job(self, release, launch):
        """Return the launch as a `tests.support.checking.Job`."""
        raise NotImplementedError

    def misread(self, launch, verdict, report):
        """For an accepted launch, return what trainguard read differently, if anything."""

    def compare(self, release, seeds, mode="default"):
        launches = {seed: self.generate(release, seed, mode) for seed in seeds}
        return self.compare_launches(release, launches)

    def compare_launches(self, release, launches):
        """`launches` maps a seed, or any other label, to a launch."""
        verdicts = self.ask_framework(release, list(launches.values()))
        result = Comparison()
        for (label, launch), verdict in zip(launches.items(), verdicts, strict=True):
            job = self.job(release, launch)
            report = job.check()
            errors = [
                f"{each.rule}: {each.message}"
                for each in report.findings
                if each.severity == "error" and each.rule not in self.exempt_rules
            ]
            if refusal := verdict.get("refusal"):
                result.refused += 1
                if not errors:
                    result.missed.append(f"{label}: {refusal}\n    {job}")
                continue
            result.accepted += 1
            if errors:
                result.false_alarms.append(f"{label}: {errors}\n    {job}")
            elif difference := self.misread(launch, verdict, report):
                result.misread.append(f"{label}: {difference}\n    {job}")
        return result

    def main(self):
        parser = argparse.ArgumentParser(description=self.__doc__)
        parser.add_argument("--count", type=int, default=10_000, help="launches over all releases")
        parser.add_argument("--seed", type=int, default=0, help="the first of consecutive seeds")
        parser.add_argument("--releases", nargs="+", default=self.releases)
        parser.add_argument("--mode", choices=self.modes, default="default")
        options = parser.parse_args()
        os.environ["TRAINGUARD_DEBUG"] = "1"
        share, agreed = options.count // len(options.releases), True
        for index, release in enumerate(options.releases):
            first = options.seed + index * share
            result = self.compare(release, range(first, first + share), options.mode)
            print(f"== {release}\n{result.details()}", flush=True)
            agreed &= result.agrees(self.modes[options.mode])
        return 0 if agreed else 1
