"""The load on the doctor's busiest rank, beside that of `all_gather_object`.

    python -m benchmarks.doctor [--real 8 16 64 256] [--simulated 256 8192]

Real ranks are processes on loopback, and the kernel counts their TCP bytes in both directions.
Simulated ranks run the same leader and workers in one process, and only payloads are counted.
By default there are 16 processes at most, since hundreds starve everything else on the machine.
Nodes have 8 ranks. Rank 5 differs from the rest, and each run must name it.
"""

import argparse
import contextlib
import json
import os
import pickle
import platform
import socket
import struct
import tempfile
from pathlib import Path

os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_CPP_LOG_LEVEL="FATAL", TORCH_GLOO_LAZY_INIT="1")

import torch.distributed as distributed

import trainguard
from tests.doctor.ranks import run_rank
from tests.doctor.simulation import Cluster
from tests.support.processes import free_port
from trainguard.doctor import steps
from trainguard.doctor.findings import judge
from trainguard.doctor.job import Job
from trainguard.doctor.outcome import UNFINISHED
from trainguard.doctor.probes.host_facts import survey
from trainguard.doctor.protocol.process_groups import ProcessGroups
from trainguard.doctor.protocol.worker import Worker
from trainguard.runtime import session

PER_NODE, ODD_RANK = 8, 5


def traffic():
    """This process's TCP bytes in both directions, its connections, and the store's part."""
    total = connections = to_store = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.fromfd(int(descriptor), socket.AF_INET6, socket.SOCK_STREAM) as handle:
                    info = handle.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                    port = handle.getpeername()[1]  # raises for a listener
                moved = sum(struct.unpack_from("QQ", info, 120))
                total, connections = total + moved, connections + 1
                to_store += moved * (port == int(os.environ["MASTER_PORT"]))
    return total, connections, to_store


def own_survey():
    return survey(Job(), ProcessGroups(Job()), 60)


def doctor_rank(path):
    carry_out = Worker.carry_out

    def counting(worker, step):
        if step.task == "guards":  # the step after the merge
            path.write_text(json.dumps(traffic()))
        return carry_out(worker, step)

    Worker.carry_out = counting
    # Test traffic is not load, and hundreds of ranks on a few cores take minutes over it.
    steps._all_reduce = steps._pair_times = lambda *_: UNFINISHED
    os.dup2(os.open(path.with_name("report"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    run_rank(["--format=json", "--timeout=600"], {})


def baseline_rank(path):
    """Opening the group is not counted."""
    facts = own_survey()
    distributed.init_process_group("gloo")
    before, gathered = traffic()[0], [None] * distributed.get_world_size()
    distributed.all_gather_object(gathered, facts)
    path.write_text(json.dumps([traffic()[0] - before]))
    # Leaving early would reset the connections of ranks that are still reading.
    store = distributed.distributed_c10d._get_default_store()
    if store.add("counted", 1) == distributed.get_world_size():
        store.set("all counted", "")
    store.wait(["all counted"])


def fork(function, *arguments):
    if child := os.fork():
        return child
    try:
        function(*arguments)
    finally:
        os._exit(0)


def real(size, body, folder):
    """Return each figure that `body` writes, by rank. The store is a process, as in torchrun."""
    port, (finished, finish) = free_port(), os.pipe()

    def store():
        kept = distributed.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
        os.read(finished, 1)
        del kept

    def start(rank):
        place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % PER_NODE}
        place |= {"LOCAL_WORLD_SIZE": PER_NODE, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        place |= {"TORCHELASTIC_USE_AGENT_STORE": True}
        place |= {"NCCL_ALGO": "Tree"} if rank == ODD_RANK else {}
        os.environ.update({name: str(value) for name, value in place.items()})
        platform.node = lambda: f"node-{rank // PER_NODE}"
        body(folder / str(rank))

    server = fork(store)
    for child in [fork(start, rank) for rank in range(size)]:
        os.waitpid(child, 0)
    os.write(finish, b".")
    os.waitpid(server, 0)
    loads = [json.loads((folder / str(rank)).read_text()) for rank in range(size)]
    return list(zip(*loads, strict=True))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    row(*cells)
    row(*["---"] * len(cells))


def kb(count):
    return f"{count / 1000:,.1f}"


def compare_real(sizes):
    print("\nReal processes\n")
    header("Ranks", "Doctor, kB", "Connections", "`all_gather_object`, kB", "Ratio", "Store, kB")
    for size in sizes:
        with tempfile.TemporaryDirectory() as name:
            moved, connections, to_store = real(size, doctor_rank, Path(name))
            findings = json.loads(Path(name, "report").read_text())["findings"]
            assert [each["ranks"] for each in findings if each["severity"] != "note"] == [
                [ODD_RANK]
            ], findings
            ours, theirs = max(moved), max(real(size, baseline_rank, Path(name))[0])
        row(
            f"{size:,}",
            kb(ours),
            max(connections),
            kb(theirs),
            f"{theirs / ours:.1f}",
            kb(sum(to_store)),
        )


def compare_simulated(sizes):
    facts = own_survey()
    print("\nSimulated ranks\n")
    header(
        *("Ranks", "Doctor, kB", "Tree links", "`all_gather_object`, kB", "Ratio"),
        *("Whole run, kB", "Store, whole run, kB"),
    )
    for size in sizes:
        cluster = Cluster(size // PER_NODE, PER_NODE)
        cluster.survey = lambda rank: facts | ({"=NCCL_ALGO": "Tree"} if rank == ODD_RANK else {})
        findings = judge(cluster.run()).findings
        assert [each.ranks for each in findings if each.severity != "note"] == [(ODD_RANK,)]
        ours = max(cluster.survey_bytes.values())
        # In a ring, each rank sends and receives every other rank's length and pickle.
        theirs = 2 * (size - 1) * (8 + len(pickle.dumps(facts)))
        row(
            *(f"{size:,}", kb(ours), max(cluster.links.values())),
            *(kb(theirs), f"{theirs / ours:,.1f}"),
            *(kb(max(cluster.bytes.values())), kb(cluster.store_bytes.total())),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--real", type=int, nargs="*", default=[8, 16])
    parser.add_argument("--simulated", type=int, nargs="*", default=[256, 1024, 8192])
    options = parser.parse_args()
    trainguard.deactivate()
    _ = session.current().registry  # once, in place of once a rank
    if options.real:
        compare_real(options.real)  # first, since a process with threads must not fork
    if options.simulated:
        compare_simulated(options.simulated)
