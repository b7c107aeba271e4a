"""Trainer settings that a release does not have, or whose values it refuses."""

from __future__ import annotations

import re
from collections.abc import Iterator

from trainguard.api import (
    Finding,
    FlagProblem,
    Launch,
    NotKnown,
    Origin,
    Release,
    Unknown,
    Word,
    dest_of,
    error,
    has_hole,
    listed,
    looks_like_flag,
    rule,
    source_of,
    warning,
)
from trainguard_transformers.readers.fsdp import OPTIONS
from trainguard_transformers.readers.trainer import CONFIG_SUFFIXES, TRAINER_INPUT
from trainguard_transformers.releases import RELEASES, trainer_flags
from trainguard_transformers.sections import RECIPE, TRAINER

# What replaces a field that was removed. {0} is the dashes of a flag, or nothing in a recipe.
_REPLACEMENTS = {
    "evaluation_strategy": "{0}eval_strategy",
    "warmup_ratio": "{0}warmup_steps (a fraction below 1 is a ratio)",
    "no_cuda": "{0}use_cpu",
    "adafactor": "{0}optim with the value adafactor",
    "group_by_length": "{0}train_sampling_strategy with the value group_by_length",
    "per_gpu_train_batch_size": "{0}per_device_train_batch_size",
    "per_gpu_eval_batch_size": "{0}per_device_eval_batch_size",
    "fsdp_min_num_params": "min_num_params in {0}fsdp_config",
    "fsdp_transformer_layer_cls_to_wrap": "transformer_layer_cls_to_wrap in {0}fsdp_config",
}
_ACCEPTS_EXTRA_WORDS = r"return_remaining_strings|parse_known_args|fail_with_unknown_args"


@rule("trainer-invalid-flag", "error", needs=TRAINER_INPUT, when=lambda launch: not launch.live)
def invalid_flag(launch: Launch) -> Iterator[Finding]:
    """This release of the Trainer does not have a setting, or does not accept its value.

    HfArgumentParser fails on a flag that nothing defines, such as `--evaluation_strategy` since
    transformers 4.51. It also fails on a word that is left over, for example from a value that has
    spaces and no quotes. The same settings are checked in a recipe.

    A script may define or redefine any flag. So this is an error only if the script shows no flags
    of its own, and otherwise a warning. A flag that no release has had is assumed to be the
    script's.
    """
    problems, _, standard = launch[TRAINER_INPUT]
    release, source = RELEASES.of(launch), source_of(launch)

    def finding(message: str, fix: str, at: Origin) -> Finding:
        if standard:
            return error(f"{message} The job fails when it reads its settings.", fix, at)
        return warning(f"{message} The job fails, unless the script allows for this.", fix, at)

    problems = [each for each in problems if standard or not source.may_define_flag(each[0])]
    for _, problem in problems:
        if problem.kind == "malformed":
            message = f"In the Trainer's parser, {problem.name} {problem.cause}."
            yield finding(message, f"Correct {problem.name} and its value.", problem.origin)
        # Scripts often extend a list of choices, such as the optimizers.
        elif problem.refused and (standard or not problem.refused[1].choices):
            yield finding(*trainer_flags(release).explain(problem), problem.origin)
    missing = {field: each for field, each in problems if each.kind in ("removed", "too-new")}
    if RECIPE not in launch and launch.program:
        if source.mentions(_ACCEPTS_EXTRA_WORDS):
            return
        for flag, extra in _leftovers(launch.program.words[1:], release):
            message = f"{flag.text} takes one word, so {extra.text!r} is left over."
            fix = "Put quotes around a value that has spaces, or remove the word."
            yield finding(message, fix, extra.origin)
        # argparse reads such a flag as an abbreviation of a longer one.
        fields = trainer_flags(release).names
        missing = {
            field: problem
            for field, problem in missing.items()
            if not any(other.startswith(field) for other in fields)
        }
    if missing:
        yield finding(*_explain_missing(release, missing), next(iter(missing.values())).origin)
    if not release.version and RECIPE not in launch:
        _require_in_every_release(launch, release)


def _require_in_every_release(launch: Launch, release: Release) -> None:
    """Raise NotKnown if only some of the releases that the job may run have one of its flags."""
    oldest, newest = (RELEASES.exactly(release.candidates[end]).entries for end in (0, -1))
    for field, setting in launch[TRAINER].entries.items():
        flag = f"--{field}"
        if setting.given and flag in release.entries and not (flag in oldest and flag in newest):
            reason, remedy = release.not_exact
            raise NotKnown(Unknown(f"{setting.name} may not be accepted: {reason}", remedy))


def _leftovers(words: tuple[Word, ...], release: Release) -> Iterator[tuple[Word, Word]]:
    """Yield each flag that takes one value but is followed by two, with the second value."""
    for flag, value, extra in zip(words, words[1:], words[2:], strict=False):
        field = dest_of(flag.text)
        facts = release.entries.get(f"--{field}")
        single = facts.get("nargs") != "+" if facts else field == "model_name_or_path"
        if not (single and flag.text.startswith("--")) or "=" in flag.text or field[:3] == "no_":
            continue
        if any(looks_like_flag(each.text) or has_hole(each.text) for each in (value, extra)):
            continue
        # Scripts take config files and overrides by position, and other rules explain the rest.
        expected = extra.text.endswith((*CONFIG_SUFFIXES, ".py")) or "=" in extra.text
        if re.match(r"\w", extra.text) and not expected and extra.text not in OPTIONS:
            yield flag, extra


def _explain_missing(release: Release, missing: dict[str, FlagProblem]) -> tuple[str, str]:
    """All of them get one message, because the cause is one: they belong to another release."""
    dated, edits, to_remove = [], [], []
    removed, added = [], []
    for field, problem in missing.items():
        if version := release.removed_in(f"--{field}"):
            removed.append(version)
            dated.append(f"{problem.name} (removed in {version})")
        elif version := release.added_in(f"--{field}"):
            added.append(version)
            dated.append(f"{problem.name} (new in {version})")
        if field in _REPLACEMENTS:
            dashes = "--" if problem.name.startswith("-") else ""
            edits.append(f"replace {problem.name} with {_REPLACEMENTS[field].format(dashes)}")
        else:
            to_remove.append(problem.name)
    if to_remove:
        edits.append(f"remove {listed(to_remove)}")
    fix, age = "; ".join(edits), RELEASES.table.releases.index
    if not added:
        fix += f". Or install transformers<{min(removed, key=age)}"
    elif not removed:
        fix += f". Or install transformers>={max(added, key=age)}"
    return f"The Trainer of {release} has no {listed(dated)}.", f"{fix[0].upper()}{fix[1:]}."
