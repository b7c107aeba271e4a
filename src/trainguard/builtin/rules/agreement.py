"""Reports the ranks whose versions, variables or settings differ from those of the others."""

from collections.abc import Iterator

from trainguard.engine.rule import rule
from trainguard.model.findings import Finding, warning
from trainguard.model.launch import Launch
from trainguard.topology.outliers import Difference, Variant, differences, name_ranks
from trainguard.util.wording import listed

_MOST_FACTS = 6


@rule("ranks-differ", "warning", needs="ranks")
def ranks_differ(launch: Launch) -> Iterator[Finding]:
    """Some ranks have a different version, setting or NCCL variable from the others.

    One such node can make the whole job hang or give its gradients the wrong weight, and the
    timeout does not say which node it was. Ranks with different roles, such as trainer and rollout
    ranks, are not compared. Neither are interface names and paths, which may differ between hosts.
    This warning never stops a job.
    """
    # "variants" holds a list of Variant, and "hosts" maps ranks to host names.
    section = launch.sections["ranks"]
    by_role: dict[str | None, list[Variant]] = {}
    for variant in section.value("variants"):
        by_role.setdefault(variant.facts.get("role"), []).append(variant)
    by_ranks: dict[tuple[int, ...], list[Difference]] = {}
    for variants in by_role.values():
        for difference in differences(variants):
            by_ranks.setdefault(difference.ranks, []).append(difference)
    for ranks, found in by_ranks.items():
        who = name_ranks(ranks, section.value("hosts", {}).get)
        clauses = [_clause(difference) for difference in found[:_MOST_FACTS]]
        if len(found) > _MOST_FACTS:
            clauses.append(f"{len(found) - _MOST_FACTS} more values differ")
        facts = listed(difference.fact for difference in found[:_MOST_FACTS])
        fix = f"Make {facts} the same on every rank."
        message = (
            f"Values differ for {who}: {'. '.join(clauses)}. "
            "The job may hang or compute wrong results."
        )
        yield warning(message, fix)._replace(ranks=ranks)


def _clause(difference: Difference) -> str:
    count = len(difference.usual_ranks)
    others = f"the other {count} have" if count > 1 else f"rank {difference.usual_ranks[0]} has"
    return f"{difference.fact} is {difference.value}; {others} {difference.usual_value}"
