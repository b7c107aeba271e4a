"""Rules that hold whatever the framework, one topic a module."""

from trainguard.engine.rule import Rule, rules_in


def all_rules() -> list[Rule]:
    from trainguard.builtin.rules import (
        agreement,
        environment,
        inputs,
        memory,
        program,
        rendezvous,
        shell,
        slurm,
        topology,
        torchrun,
    )
    from trainguard.doctor.rules import hosts, ranks

    return rules_in(
        agreement,
        ranks,
        hosts,
        environment,
        inputs,
        memory,
        program,
        rendezvous,
        shell,
        slurm,
        topology,
        torchrun,
    )
