"""The command line of `accelerate launch`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from trainguard.api import (
    Finding,
    FlagProblem,
    Launch,
    NotKnown,
    Release,
    Word,
    boolean,
    dest_of,
    error,
    listed,
    nearest_name,
    rule,
    source_of,
    warning,
)
from trainguard_accelerate.messages import mode_choice, refusal
from trainguard_accelerate.readers.launcher import INVOCATION
from trainguard_accelerate.readers.recognition import is_accelerate_config
from trainguard_accelerate.releases import RELEASES, launcher_flags
from trainguard_accelerate.sections import (
    ACCELERATE,
    ACCELERATE_FLAGS,
    ACCELERATE_YAML,
)

_FROM_TORCHRUN = {
    "nproc_per_node": "num_processes",
    "nnodes": "num_machines",
    "node_rank": "machine_rank",
    "master_addr": "main_process_ip",
    "master_port": "main_process_port",
    "num_gpus": "num_processes",
}
# Training scripts have their own --mixed_precision or --config_file, but rarely these.
_LAUNCHER_ONLY = (
    "num_processes",
    "num_machines",
    "machine_rank",
    "main_process_ip",
    "main_process_port",
    "multi_gpu",
    "rdzv_backend",
    "same_network",
    "use_parallelism_config",
    "fsdp_sharding_strategy",
    "fsdp_auto_wrap_policy",
    "fsdp_reshard_after_forward",
)


@rule("accelerate-invalid-flag", "error", needs=ACCELERATE_FLAGS)
def invalid_flag(launch: Launch) -> Iterator[Finding]:
    """`accelerate launch` does not have a flag, or does not accept its value.

    The launcher exits before it starts a worker. A switch such as `--same_network` takes no value,
    so the launcher runs a `false` after it as the training script. The same happens to a `python`
    before the script.
    """
    line, release = launch[INVOCATION].line, RELEASES.of(launch)
    for switch, value in launch[INVOCATION].valued_switches:
        yield error(
            f"{switch.text} takes no value, so the launcher runs {value.text!r} as the training"
            " script.",
            f"Remove {value.text!r}."
            if boolean().parse(value.text)
            else f"Remove {switch.text} {value.text}.",
            value.origin,
        )
    script = line.rest[0] if len(line.rest) > 1 else Word("")
    as_file = not any(key in line.settings for key in ("no_python", "module"))
    if as_file and not line.settings.gap and re.fullmatch(r"python[\d.]*|torchrun", script.text):
        message = f"The launcher starts Python itself, so it runs {script.text!r} as the script."
        yield error(message, f"Remove {script.text!r}.", script.origin)
    for problem in sorted(line.problems, key=lambda each: each.is_missing_flag):
        message, fix = _explain(release, problem)
        yield error(f"{message} The launcher exits with an error.", fix, problem.origin)


def _explain(release: Release, problem: FlagProblem) -> tuple[str, str]:
    if problem.is_missing_flag:
        release.require_tested()
    table, dest = launcher_flags(release), dest_of(problem.name)
    if problem.kind != "unknown":
        return table.explain(problem)
    message = f"accelerate launch has no flag {problem.name}."
    meant = _FROM_TORCHRUN.get(dest) or nearest_name(dest, table.names, cutoff=0.8)
    if meant == "num_processes":
        return message, "Write --num_processes, with the total for all nodes."
    if meant:
        return message, f"Write --{meant}."
    return message, "Remove it, or move it after the script if it belongs to the script."


@rule("accelerate-flag-conflict", "error", needs=ACCELERATE_FLAGS)
def flag_conflict(launch: Launch) -> Iterator[Finding]:
    """`accelerate launch` does not accept a combination of flags.

    Only one flag may choose the distributed mode. `--multi_gpu` needs at least two processes and
    two GPU ids. `--use_parallelism_config` needs `--use_fsdp` on the command line, even if the
    config file selects FSDP.
    """
    flags, merged = launch[ACCELERATE_FLAGS], launch[ACCELERATE]
    exclusive = ("cpu", "multi_gpu", "tpu", "use_deepspeed", "use_fsdp", "use_tp")
    for group in (exclusive, ("module", "no_python")):
        if len(given := [flags[key] for key in group if key in flags]) > 1:
            message = f"{listed(given)} cannot be combined, so the launcher raises ValueError."
            yield error(message, "Keep only one of them.", given[-1])
    processes = flags.entries.get("num_processes")
    if "multi_gpu" in flags and processes and processes.value < 2:
        message = (
            f"{flags['multi_gpu']} needs at least 2 processes, but the job has {processes},"
            " so the launcher raises ValueError."
        )
        yield error(message, f"Remove {flags['multi_gpu']} for a single process.", processes)
    if "use_parallelism_config" in flags and not flags.get("use_fsdp"):
        flag = flags["use_parallelism_config"]
        yield error(
            f"{flag} needs --use_fsdp on the command line, whatever the config file says, so the"
            " launcher raises ValueError.",
            f"Add --use_fsdp, or remove {flag} and put parallelism_config in the config file.",
            flag,
        )
    ids = merged.gpu_ids
    if ACCELERATE_YAML in launch and merged["multi_gpu"].is_known_true():
        single = ids.value not in (None, "all") and "," not in str(ids.value)
        if single and merged.num_machines.value <= 1:
            mode = merged["multi_gpu"].holding("MULTI_GPU")
            message = (
                f"{mode_choice(mode)} needs at least two GPU ids, but the job has {ids}, so the"
                " launcher raises ValueError."
            )
            fix = "List two or more GPUs, or set distributed_type: 'NO' for a single GPU."
            yield refusal(launch, message, fix, ids)


@rule("accelerate-flag-after-script", "warning", needs=ACCELERATE_FLAGS)
def flag_after_script(launch: Launch) -> Iterator[Finding]:
    """A launcher flag comes after the training script, so the launcher never sees it.

    The launcher passes everything after the script to the script. A flag is not reported if it is
    also given before the script, if the script defines it, or if scripts often have a flag of that
    name.
    """
    flags = launch[ACCELERATE_FLAGS]
    words = launch[INVOCATION].line.rest[1:]
    known = launcher_flags(RELEASES.of(launch)).names
    lost = [
        (word, after)
        for word, after in zip(words, (*words[1:], Word("")), strict=False)
        if word.text.startswith("--")
        and (name := dest_of(word.text)) in known
        and name not in flags
        and not source_of(launch).may_define_flag(name)
    ]
    if any(_is_meant_for_launcher(launch, word, after) for word, after in lost):
        if flags.gap:
            raise NotKnown(flags.gap)
        names = listed(dict.fromkeys(word.flag_name for word, _ in lost))
        yield warning(
            f"accelerate launch does not see {names}, because it passes everything after the"
            " script to the script.",
            "Move the launcher's flags before the script.",
            lost[0][0].origin,
        )


def _is_meant_for_launcher(launch: Launch, word: Word, after: Word) -> bool:
    name = dest_of(word.text)
    if name == "config_file" and launch.program:
        path = word.text.partition("=")[2] or after.text
        return is_accelerate_config(launch.program.files.text_at_hand(path) or "")
    if name == "use_fsdp":
        return launch[INVOCATION].mode.raw in ("NO", "MULTI_GPU")
    return name in _LAUNCHER_ONLY


@rule("accelerate-flag-overridden", "warning", needs=ACCELERATE_YAML)
def flag_overridden(launch: Launch) -> Iterator[Finding]:
    """Before Accelerate 1.5, a key inside a block of the config file has priority over a flag.

    `--fsdp_sharding_strategy` or `--zero_stage` then has no effect if `fsdp_config` or
    `deepspeed_config` has the same key.
    """
    merged = launch[ACCELERATE]
    for key, flag in launch[ACCELERATE_FLAGS].entries.items():
        winner = merged[key]
        if winner.name != flag.name and str(winner.value).lower() != str(flag.value).lower():
            yield warning(
                f"{flag} has no effect. Before accelerate 1.5, {winner} in the config file has"
                " priority over a flag.",
                f"Change or remove {winner.name} in the file, or install accelerate>=1.5.",
                flag,
            )
