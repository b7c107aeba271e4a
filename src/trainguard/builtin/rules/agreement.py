"""What must be the same on every rank."""

from collections.abc import Iterator

from trainguard.engine.rule import rule
from trainguard.model.findings import Finding, warning
from trainguard.model.launch import Launch
from trainguard.topology.outliers import Difference, Variant, differences, name_ranks

_MOST_FACTS = 6


@rule("ranks-differ", "warning", needs="ranks")
def ranks_differ(launch: Launch) -> Iterator[Finding]:
    """Some ranks have another version, GPU, setting or NCCL variable than the rest.

    One odd node can hang a whole job, or weight its gradients wrongly, and the timeout names
    nobody. Ranks of different torchrun roles are not compared, nor is what rightly differs between
    hosts, such as interface names and paths. A running job is never stopped for this in the
    default mode.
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
            clauses.append(f"{len(found) - _MOST_FACTS} more differ")
        facts = ", ".join(difference.fact for difference in found[:_MOST_FACTS])
        fix = f"make {facts} the same on every rank"
        yield warning(f"{who}: {'. '.join(clauses)}", fix)._replace(ranks=ranks)


def _clause(difference: Difference) -> str:
    count = len(difference.usual_ranks)
    others = f"the other {count} have" if count > 1 else f"rank {difference.usual_ranks[0]} has"
    return f"{difference.fact} is {difference.value}; {others} {difference.usual_value}"
