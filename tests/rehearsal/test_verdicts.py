"""How a run ends, and that the rehearsal never blames a program for its own shortcuts."""

import textwrap

import pytest

from tests.rehearsal.cases import rehearse_case, whole_program
from tests.rehearsal.support import (
    H100,
    describe,
    marked_line,
    outcome,
    rehearse,
    require_fault,
    require_pass,
)
from trainguard.rehearsal import rules
from trainguard.rehearsal.result import Fault, Place, Result, read_message, write_message

TRAINS = """\
model = DDP(net())
optimizer, losses = adam(model), []
for index in range(100_000):
    losses.append(step(model, optimizer).item())
"""
MAY_BE_OUR_FAULT = {
    "an assertion on values that were not computed": "assert losses[-1] < losses[0] / 2",
    "a list that a short loop leaves short": "print(losses[50_000])",
    "a length that a short loop changes": "torch.tensor(losses) + torch.ones(100_000)",
    "a file of a rank that did not run": "open('result-5.json')",
    "a missing package": "import a_package_of_the_cluster",
    "a variable that the cluster sets": "os.environ['SCRATCH_OF_THE_CLUSTER']",
    "something that a stand-in lacks": "torch.cuda.get_device_properties(0).a_new_field",
    "a CUDA graph": "torch.cuda.CUDAGraph()",
    "the GPU's driver": "torch.cuda.current_blas_handle()",
}


@pytest.mark.parametrize("name", MAY_BE_OUR_FAULT)
def test_failure_that_the_rehearsal_may_cause_is_incomplete(name):
    body = f"{TRAINS}{MAY_BE_OUR_FAULT[name]}  # here\n"
    result = rehearse_case(body, "full-size", steps=2)
    assert outcome(result) == "incomplete", describe(result)
    assert result.incomplete.place.line == marked_line(whole_program(body))


def test_failure_after_a_cut_is_cleared_by_running_to_the_end():
    body = TRAINS.replace("100_000", "150") + "assert len(losses) == 150"
    result = rehearse_case(body, "small-cpu")
    require_pass(result)
    assert result.steps == 150


def test_failure_with_absent_ranks_is_cleared_by_running_them_all():
    body = """
        total = torch.tensor(rank)
        dist.all_reduce(total)
        assert total == sum(range(world))
        model = DDP(net())
        step(model, adam(model))
    """
    result = rehearse_case(body, "small-cpu", ranks_per_node=6)
    require_pass(result)
    assert result.live_ranks == tuple(range(6))


def test_rank_whose_data_cannot_be_invented_is_started():
    body = f"box = [rank]\ndist.broadcast_object_list(box, 5)\nassert box == [5]\n{TRAINS}"
    result = rehearse_case(body, "full-size", steps=1)
    require_pass(result)
    assert result.live_ranks == (0, 5, 63)


def test_steps_and_phases():
    body = f"""{TRAINS}
with torch.no_grad():
    model(batch())
torch.save(model.state_dict(), f"{{rank}}.pt")
os._exit(0)
"""
    result = rehearse_case(body, "small-cpu", steps=5)
    require_pass(result)
    assert (result.steps, result.finished) == (5, True)
    assert result.phases == ("loading", "setup", "training", "evaluation", "save")


def test_loop_that_cannot_be_rewritten_is_ended():
    body = "model = DDP(net())\noptimizer = adam(model)\n"
    body += "any(map(lambda _: step(model, optimizer) is None, itertools.count()))"
    require_pass(rehearse_case(body, "small-cpu"))


def test_program_that_does_not_train_is_incomplete():
    result = rehearse("print('nothing to do')")
    assert "without taking an optimizer step" in result.incomplete.reason


def test_running_out_of_time_is_incomplete_and_says_where():
    result = rehearse("import time\ntime.sleep(1000)", timeout_seconds=5)
    assert "within 5 seconds" in result.incomplete.reason
    assert result.incomplete.place.line in (2, None)  # On a loaded machine it may not have begun.


def test_using_too_much_real_memory_is_incomplete():
    program = "import time\nheld = b'x' * (600 << 20)\ntime.sleep(1000)"
    result = rehearse(program, ranks_per_node=1, real_memory_bytes=500 << 20)
    assert "real memory" in result.incomplete.reason


def test_exit_status_fails_with_the_last_output():
    program = "import argparse\nargparse.ArgumentParser().parse_args()"
    fault = require_fault(rehearse(program, arguments=("--typo",)), "exception", 2)
    assert "unrecognized arguments: --typo" in fault.message


def test_hang_shows_each_ranks_line():
    body = """
        if rank == 0:
            dist.all_reduce(batch())
        else:
            dist.barrier()
    """
    lines = rehearse_case(body, "small-cpu").faults[0].message.splitlines()
    assert "rank 0 calls all_reduce of 64 float32 values" in lines[1]
    assert lines[1].endswith("dist.all_reduce(batch())")
    assert lines[2].endswith("dist.barrier()")


def test_gloo_program_is_not_failed_for_gpus_that_it_never_asked_for():
    body = """
        model = DDP(net().to("cuda" if torch.cuda.is_available() else "cpu"))
        step(model, adam(model))
    """
    result = rehearse_case(body, "small-cpu")
    require_pass(result)
    assert "With GPUs it would stop" in result.not_checked["exception"]
    assert outcome(rehearse_case(body, "small-cpu", gpu=H100)) == "failed"


SPAWNS = """
    import torch
    import torch.distributed as dist

    def train(rank, world):
        dist.init_process_group("nccl", "tcp://127.0.0.1:29500", rank=rank, world_size=world)
        torch.cuda.set_device(rank)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for index in range(20):
            model(torch.randn(2, 4).cuda()).sum().backward()
            optimizer.step()
        if CONDITION:
            dist.barrier()  # here

    if __name__ == "__main__":
        torch.multiprocessing.spawn(train, (3,), nprocs=3)
"""


def test_program_that_starts_its_own_ranks():
    alone = {"launcher": "none", "ranks_per_node": 1, "steps": 2}
    result = rehearse(SPAWNS.replace("CONDITION", "True"), **alone)
    require_pass(result)
    assert result.live_ranks == (0, 1, 2)
    for condition, kind, offset in (("rank", "hang", 0), ("rank.real.x", "exception", -1)):
        result = rehearse(SPAWNS.replace("CONDITION", condition), **alone)
        require_fault(result, kind, marked_line(SPAWNS) + offset)


def test_module_and_the_loops_of_its_own_package():
    files = {
        "tool/__init__.py": "",
        "tool/loop.py": whole_program(TRAINS),
        "tool/__main__.py": "from . import loop\nraise ValueError('after the loop')",
    }
    environment = {"WIDTH": "8", "BACKEND": "gloo"}
    result = rehearse("", files, program="tool", is_module=True, environment=environment, steps=2)
    assert outcome(result) == "failed", describe(result)
    assert result.faults[0].place.file.endswith("tool/__main__.py")


def test_program_that_recovers_from_a_full_gpu():
    body = """
        size = 1 << 36
        while True:
            try:
                held = torch.empty(size, device=device)
                break
            except torch.cuda.OutOfMemoryError:
                size //= 2
        assert size == 1 << 34
    """
    require_pass(rehearse_case(textwrap.dedent(body) + TRAINS, "full-size", steps=1))


def test_host_memory_counts_what_the_ranks_of_a_node_hold_at_one_time():
    limit = {"host_memory_bytes": 100 << 30, "steps": 1}
    together = "torch.zeros(1 << 33)  # here\n" + TRAINS
    result = rehearse_case(together, "full-size", **limit)
    require_fault(result, "host-memory", marked_line(whole_program(together)))
    assert result.host_bytes >= 8 * (32 << 30)
    in_turn = "for turn in range(8):\n    turn == device.index and torch.zeros(1 << 33).shape\n"
    require_pass(rehearse_case(f"{in_turn}    dist.barrier()\n{TRAINS}", "full-size", **limit))


@pytest.mark.parametrize(
    "rule",
    [
        "rehearse-exception",
        "rehearse-hang",
        "rehearse-same-gpu",
        "rehearse-replicas-drift",
        "rehearse-never-updated",
        "rehearse-same-samples",
        "rehearse-partial-checkpoint",
        "rehearse-gpu-memory",
        "rehearse-host-memory",
        "rehearse-memory-growth",
    ],
)
def test_each_kind_of_fault_becomes_a_finding_of_its_rule(rule):
    kind = rule.removeprefix("rehearse-")
    faults = Fault(kind, "Text.", Place("a.py", 3), (1,)), Fault(kind, "Text.", certain=False)
    found = rules.findings(read_message(write_message(Result(faults=faults))))
    assert [(each.id, finding.severity) for each, finding in found] == [
        (rule, "error"),
        (rule, "warning"),
    ]
    assert (found[0][1].origin, found[0][1].ranks) == (("a.py", 3), (1,))
