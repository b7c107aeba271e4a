"""Compares a rehearsal with torch's memory tracker, on three steps of Llama-3-8B under FSDP2.

python -m benchmarks.rehearse
"""

import json
import resource

from tests.rehearsal.tracking import run_rehearsal, run_tracker

JOB = {"model": "8b", "parallelism": "fsdp2", "tokens": 4096}


def children_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main():
    tracker = run_tracker(**JOB, world_size=8)
    print("tracker, 8 ranks:", json.dumps(tracker))
    for world_size in (8, 512):
        before = children_seconds()
        rank = run_rehearsal(**JOB, world_size=world_size)
        print(
            f"rehearsal, {world_size} ranks: one rank takes {rank['seconds']:.1f} CPU seconds, "
            f"{tracker['seconds'] / rank['seconds']:.1f} times as fast as the tracker, and "
            f"{rank['resident'] / 2**30:.2f} GiB. Its peak is {rank['peak'] / 2**30:.2f} GiB. "
            f"The whole rehearsal takes {children_seconds() - before:.1f} CPU seconds."
        )


if __name__ == "__main__":
    main()
