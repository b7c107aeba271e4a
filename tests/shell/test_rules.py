"""Each fault that the shell reader reports, with the nearest script that does not have it."""

from tests.support.checking import job
from tests.support.rule_cases import RuleCase, each_case

CONTINUED = "torchrun t.py \\\n  --a 1 \\\n  --b 2\n"


def batch(directives, command="srun python t.py"):
    return f"#!/bin/bash\n#SBATCH --nodes=2\n{directives}\n{command}\n"


def case(rule, good, right, wrong, severity="error"):
    """The fault is the good script with `right` replaced by `wrong`."""
    return RuleCase(rule, severity, job(good.replace(right, wrong, 1)), job(good))


CASES = [
    case("shell-space-after-backslash", CONTINUED, "1 \\", "1 \\ "),
    case("shell-comment-in-continuation", CONTINUED, "  --a", "  # --a"),
    case("shell-missing-backslash", CONTINUED, "1 \\", "1"),
    case("shell-assignment-as-command", "C='env A=1 torchrun t.py'; $C", "env ", ""),
    case("shell-spaced-assignment", "N=2\ntorchrun --nproc_per_node $N t.py", "=", " = "),
    case("shell-lookalike-character", CONTINUED, "--a", "\u2013a"),
    case(
        "shell-variable-not-exported", "export NCCL_DEBUG=INFO\n" + CONTINUED, "export ", "", "note"
    ),
    case("shell-crlf", batch(""), "\n", "\r\n"),
    case("shell-byte-order-mark", batch(""), "#!", "\ufeff#!"),
    case("shell-syntax", CONTINUED + "if true; then :; fi\n", "fi", ""),
    case("slurm-no-interpreter", batch(""), "#!", "\n#!"),
    case(
        "slurm-directive-ignored",
        batch("#SBATCH --gpus=2"),
        "#SBATCH --g",
        ":\n#SBATCH --g",
        "warning",
    ),
    case("slurm-directive-variable", batch("#SBATCH --gpus=4"), "4", "$G"),
    case("slurm-directive-invalid", batch("#SBATCH -J a_b"), "a_b", "a b"),
    case("slurm-task-count", batch("#SBATCH -n 8 --ntasks-per-node=4"), "-n 8", "-n 16"),
    case("slurm-step-exceeds-job", batch("", "srun -N 2 python t.py"), "-N 2", "-N 4"),
]


@each_case(CASES)
def test_rule(case):
    case.verify()
