"""The doctor's own leader and workers, for thousands of ranks in one process with no sockets.

Only torch is replaced. Each step is carried out from the last rank to the first, so a child
has always answered before its parent asks.
"""

from collections import Counter
from unittest import mock

from trainguard.doctor.outcome import Outcome
from trainguard.doctor.probes import guard_status
from trainguard.doctor.protocol.clock import Clock
from trainguard.doctor.protocol.leader import Leader
from trainguard.doctor.protocol.store import DoctorStore, RankLocation
from trainguard.doctor.protocol.worker import Worker
from trainguard.doctor.steps import look_up_hosts, run_tests


class Cluster:
    """Override the first four methods to give it faults."""

    def survey(self, rank):
        return {"=torch": "2.13.0", "=GPU": "none"}

    def connects(self, backend, one, other):
        return True

    def sum_is_correct(self, rank):
        return True

    def bytes_per_second(self, ranks):
        return 1e9

    def __init__(self, nodes, per_node, fanout=8):
        self.nodes, self.per_node, self.fanout = nodes, per_node, fanout
        self.keys, self.mail = {}, {}
        self.bytes, self.store_bytes, self.links = Counter(), Counter(), Counter()
        # `bytes` once every rank's facts have been merged.
        self.survey_bytes = None

    def run(self):
        size = self.nodes * self.per_node
        self._members = [self._worker(rank) for rank in range(size)]
        outcome, shape = Outcome(size, 0, 120), [self.nodes, self.per_node]
        leader = Leader(
            self._members[0],
            Clock(120),
            outcome,
            after=0,
            shape=shape,
            fanout=self.fanout,
            progress=lambda text: None,
        )
        with mock.patch.object(
            guard_status, "guard_states", lambda _: {"guard example": "attached"}
        ):
            leader.call(first=True)
            run_tests(leader)
        leader.claim_report()
        look_up_hosts(leader, [leader.run], ())
        self._members[0].carry_out(leader.end_run(0))
        return outcome

    def _worker(self, rank):
        host = f"node-{rank // self.per_node}"
        return Worker(rank, RankLocation(host, host), self.survey(rank), _ProcessGroups(self, rank))

    def step_issued(self, number):
        before = self.bytes.copy()
        for worker in reversed(self._members[1:]):
            worker.store.wait(f"step/{number}", 1)
            step = worker.store.step(number)
            if step.task == "all-reduce":
                self.survey_bytes = before
            worker.carry_out(step)


class _Store:
    def __init__(self, cluster, rank):
        self._cluster, self._keys, self._rank = cluster, cluster.keys, rank

    def _moved(self, key, value=b""):
        for counter in (self._cluster.bytes, self._cluster.store_bytes):
            counter[self._rank] += len(key) + len(value)
        return value

    def set(self, key, value):
        self._keys[key] = self._moved(key, value.encode())

    def get(self, key):
        return self._moved(key, self._keys[key])

    def append(self, key, value):
        self._keys[key] = self._keys.get(key, b"") + self._moved(key, value.encode())

    def add(self, key, amount):
        self._keys[key] = self._keys.get(key, 0) + amount
        self._moved(key, bytes(16))
        return self._keys[key]

    def check(self, keys):
        self._moved(keys[0])
        return keys[0] in self._keys

    def wait(self, keys, timeout):
        if not self.check(keys):
            raise RuntimeError("timeout")

    def compare_set(self, key, expected, value):
        self.set(key, value)
        self._cluster.step_issued(int(key.rpartition("/")[2]))
        return self.get(key)


class _ProcessGroups:
    def __init__(self, cluster, rank):
        self.store, self._cluster, self._rank = DoctorStore(_Store(cluster, rank)), cluster, rank

    def open(self, name, index, size, backend, deadline):
        # A pair's name ends in its two ranks.
        ends = () if name.endswith("/all") else tuple(map(int, name.rpartition("/")[2].split("-")))
        if ends and not self._cluster.connects(backend, *ends):
            raise RuntimeError("Connection refused")
        self._cluster.links[self._rank] += "/link/" in name
        return _Group(self._cluster, self._rank, name, ends)


class _Group:
    def __init__(self, cluster, rank, name, ends):
        self._cluster, self._rank, self._name, self._ends = cluster, rank, name, ends

    def _moved(self, text):
        self._cluster.bytes[self._rank] += 8 + len(text)
        return text

    def send(self, text):
        self._cluster.mail[self._name] = self._moved(text)

    def receive(self):
        return self._moved(self._cluster.mail.pop(self._name))

    def anyone(self, vote):
        return vote

    def sum_is_correct(self, size):
        return self._cluster.sum_is_correct(self._rank)

    def time(self, size, repeats, seconds):
        return size / self._cluster.bytes_per_second(self._ends)
