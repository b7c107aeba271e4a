"""A rule's manual page, as `explain` and the rule reference both show it."""

from typing import Any

from trainguard.engine.rule import Rule


def summary_of(rule: Rule) -> str:
    return " ".join(rule.manual.partition("\n\n")[0].split())


def page_of(rule: Rule) -> str:
    """Return a rule's page in Markdown: its docstring, and then the properties that it declares."""
    facts = [f"Severity: {rule.severity}."]
    if rule.versions:
        ranges = (f"`{package}{specifier}`" for package, specifier in rule.versions.items())
        facts.append(f"Holds for {', '.join(ranges)}.")
    if rule.repairs:
        facts.append("A guard repairs it at launch, where a repair exists.")
    if rule.stops:
        facts.append("It stops a running job that would hang or compute wrong results.")
    if rule.evidence:
        facts.append(
            f"No run on a CPU shows its errors. They rest on: {rule.evidence.rstrip('.')}."
        )
    return "\n".join([rule.manual, "", *(f"- {fact}" for fact in facts)])


def facts_of(plugin: str, rule: Rule) -> dict[str, Any]:
    return {
        "rule": rule.id,
        "plugin": plugin,
        "severity": rule.severity,
        "summary": summary_of(rule),
        "versions": dict(rule.versions),
        "repairs": rule.repairs,
        "stops": rule.stops,
        "evidence": rule.evidence,
    }
