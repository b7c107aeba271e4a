"""The smallest edit that makes a job fit, for the fix of a finding about memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trainguard.cost.collect import describe
from trainguard.cost.collectives.network import Network
from trainguard.cost.memory.fit import FITS, fit_of
from trainguard.cost.time.step import step_time
from trainguard.cost.units import show_bytes
from trainguard.cost.workload import Workload
from trainguard.model.edits import Edit
from trainguard.model.launch import Launch
from trainguard.model.settings import NOWHERE, NotKnown
from trainguard.planning.candidates import Candidate, Space, Split
from trainguard.planning.verification import Verified, Verifier
from trainguard.util.wording import listed

# `check` must stay quick, so only the splits with the fewest edits are looked at.
_MOST_SPLITS, _MOST_VERIFICATIONS = 60, 6


def smallest_fix(launch: Launch, workload: Workload) -> tuple[str, tuple[Edit, ...]] | None:
    """Return the fix and its edits, or None if no layout is known to fit with a margin.

    Among equally few edits, the fastest layout wins. Offload comes after every other layout.
    """
    if launch.live or not workload.seq_len or workload.omissions or not launch.gpu.known:
        return None

    def described(edited: Launch) -> Workload:
        found = describe(edited)
        return found.with_layout(micro_batch=found.micro_batch or workload.micro_batch)

    try:
        topology = launch.topology
        network = Network.usual(
            launch.gpu.value, topology.nodes.value, topology.ranks_per_node.value
        )
        space = Space(launch, workload, described)
        verifier = Verifier(launch, workload, described, space.global_batch)
        found = _smallest(space.splits, network, verifier)
        found = found or _smallest(space.last_resorts, network, verifier)
    except NotKnown:
        return None
    if found is None:
        return None
    sentences = [
        *_in_words(found.edits),
        f"Each GPU then needs about {show_bytes(found.fit.total_bytes)}, for the same batch.",
        *space.remarks(found.workload),
        "`trainguard plan` compares more layouts.",
    ]
    return " ".join(sentences), found.edits


def _in_words(edits: Sequence[Edit]) -> Iterator[str]:
    """Yield a sentence for each config file, and one for the command."""
    for file in dict.fromkeys(edit.at.file for edit in edits):
        actions = listed([str(each._replace(at=NOWHERE)) for each in edits if each.at.file == file])
        yield f"In {file}, {actions}." if file else f"{actions[0].upper()}{actions[1:]}."


def _smallest(splits: Sequence[Split], network: Network, verifier: Verifier) -> Verified | None:
    def fits(workload: Workload) -> bool:
        return fit_of(workload.with_layout(), network.gpu).verdict == FITS

    def rank(candidate: Candidate) -> tuple[int, float]:
        return len(candidate.edits), step_time(candidate.workload, network).seconds

    nearest = sorted(splits, key=lambda split: len(split.edits))[:_MOST_SPLITS]
    candidates = [
        split.candidate(size, level)
        for split in nearest
        if any(fits(split.sketch(*each)) for each in split.leanest())
        for size in split.micro_batches
        for level in range(len(split.recomputation))
    ]
    fitting = (each for each in sorted(candidates, key=rank) if each.edits and fits(each.workload))
    for _, candidate in zip(range(_MOST_VERIFICATIONS), fitting, strict=False):
        if (found := verifier.verify(candidate.edits)) and not found.workload.doubts:
            return found
    return None
