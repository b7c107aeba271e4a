"""Writes docs/rules.md from the rules' docstrings: python -m tools.rule_reference"""

from pathlib import Path

from trainguard.engine.registry import load_registry
from trainguard.engine.rule_docs import page_of, summary_of

PAGE = Path(__file__).parents[1] / "docs" / "rules.md"
PLUGINS = {
    "core": "Any framework",
    "accelerate": "Accelerate, FSDP and the Trainer",
    "deepspeed": "DeepSpeed",
    "megatron": "Megatron",
}
HEAD = """\
# Rules

<!-- Generated from the rules' docstrings by `python -m tools.rule_reference`. -->

`trainguard rules` lists these, and `trainguard explain RULE` prints one.
[check.md](check.md#silencing-a-rule) says how to silence one.

An **error** crashes, hangs or computes wrong results. A **warning** runs, but not as asked.
A **note** is advice. Each rule is listed under the gravest that it reports.
"""


def _row(rule, *cells):
    escaped = (cell.replace("|", "\\|") for cell in cells)
    return f"| [`{rule.id}`](#{rule.id}) | {' | '.join(escaped)} |"


def reference():
    registry = load_registry()
    owned = [(registry.plugin_of(rule), rule) for _, rule in sorted(registry.rules.items())]
    groups = {
        title: [rule for plugin, rule in owned if plugin == name] for name, title in PLUGINS.items()
    }
    rules = [rule for group in groups.values() for rule in group]
    lines = [HEAD]
    for title, group in groups.items():
        lines += [f"## {title}", "", "| Rule | Severity | Fault |", "|---|---|---|"]
        lines += [*(_row(rule, rule.severity, summary_of(rule)) for rule in group), ""]
    lines += ["## Errors that no run on a CPU shows", ""]
    lines += ["These take GPUs or several hosts to reproduce, and have not been run there.", ""]
    lines += ["| Rule | Rests on |", "|---|---|"]
    lines += [_row(rule, rule.evidence) for rule in rules if rule.evidence]
    lines += ["", "## Each rule", ""]
    for rule in rules:
        lines += [f"### {rule.id}", "", page_of(rule), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
