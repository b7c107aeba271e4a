"""Two torchrun agents on loopback. An agent ends its other workers as soon as one exits."""

import json
import sys
import tempfile

import pytest

from tests.doctor.jobs import message, named, side_by_side, the_report
from tests.support.processes import environment, free_port, run_together

pytestmark = pytest.mark.frameworks
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2")


def static(port, node):
    return "--master-addr=127.0.0.1", f"--master-port={port}", f"--node-rank={node}"


def c10d(port, node):
    return "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"


def with_faults(faults, *options, rendezvous=static):
    port, doctor = free_port(), ("-m", "tests.doctor.ranks", "--format=json")
    with tempfile.TemporaryDirectory() as folder:
        env = environment(FAULTS=json.dumps(faults), FAULTS_ONCE=f"{folder}/rank")
        return run_together(
            [((*TORCHRUN, *rendezvous(port, node), *options, *doctor), env) for node in (0, 1)]
        )


def test_one_text_report_names_the_odd_node():
    port, doctor = free_port(), ("-m", "trainguard", "doctor")
    envs = [environment(TRAINGUARD="off", NCCL_IB_DISABLE=value) for value in (None, 1)]
    first, second = run_together(
        [((*TORCHRUN, *static(port, node), *doctor), envs[node]) for node in (0, 1)]
    )
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.output
    assert "4 of 4, on 2 nodes" in first.stdout
    assert "gloo, 4 MiB, sum correct" in first.stdout
    assert "warning[ranks-differ]: Values differ for ranks 2-3 on " in first.stdout
    assert "NCCL_IB_DISABLE is 1; the other 2 have unset" in first.stdout


def the_report_gets_out_before_the_agent_ends_the_rest():
    agents = with_faults({0: {"at": "all-reduce", "signal": "SIGKILL"}})
    report = the_report(agents)
    assert named(report) == {"rank-dead": [0]}
    assert "because rank 0 on " in message(report, "rank-dead")
    assert all(agent.returncode for agent in agents)


def a_restart_does_not_read_the_old_keys():
    faults = {3: {"at": "survey", "signal": "SIGKILL"}}
    agents = with_faults(faults, "--max-restarts=2", rendezvous=c10d)
    documents = "".join(agent.stdout for agent in agents).replace("}\n{", "},{")
    reports = json.loads(f"[{documents}]")
    assert [agent.returncode for agent in agents] == [0, 0], agents
    assert sorted(map(named, reports), key=len) == [{}, {"rank-dead": [3]}]
    assert max(report["heard"] for report in reports) == 4


test_deaths = side_by_side(
    the_report_gets_out_before_the_agent_ends_the_rest, a_restart_does_not_read_the_old_keys
)
