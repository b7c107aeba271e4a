"""Ways of writing a program that published programs use, and that once misled the rehearsal."""

import pytest

from tests.rehearsal.cases import rehearse_case
from tests.rehearsal.support import H100, errors, outcome, rehearse, require_pass
from tests.support.checking import check_script
from trainguard.rehearsal.from_launch import prepare

RESTARTS_ITSELF = """
    import os, subprocess, sys, torch, torch.distributed as dist
    if "LOCAL_RANK" not in os.environ:
        os.environ.update(LOCAL_RANK="0", MASTER_ADDR="localhost", MASTER_PORT="29500")
        command = [sys.executable, os.path.abspath(sys.argv[0]), "second"]
        subprocess.Popen(command, env={**os.environ, "LOCAL_RANK": "1"})
    rank = int(os.environ["LOCAL_RANK"])
    assert sys.argv[1:] == ["second"] * rank
    dist.init_process_group("nccl", rank=rank, world_size=2)
    torch.cuda.set_device(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        model(torch.randn(2, 4).cuda()).sum().backward()
        optimizer.step()
"""


def test_a_program_that_starts_itself_again_gets_its_further_ranks():
    result = rehearse(RESTARTS_ITSELF, launcher="none", ranks_per_node=1, gpu=H100)
    require_pass(result)
    assert result.live_ranks == (0, 1)
    hangs = RESTARTS_ITSELF + "    if rank == 1:\n        dist.barrier()\n"
    assert errors(rehearse(hangs, launcher="none", ranks_per_node=1, gpu=H100)) == ["hang"]


MESH_CHOOSES_GPU = """
    import torch
    from torch.distributed.fsdp import fully_shard
    torch.distributed.init_process_group("nccl")
    {before}
    model = fully_shard(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        model(torch.randn(2, 8, device="cuda")).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(("before", "found"), [("", []), ("torch.ones(1).cuda()", ["same-gpu"])])
def test_a_device_mesh_chooses_the_gpu_unless_cuda_has_been_used(before, found):
    result = rehearse(MESH_CHOOSES_GPU.format(before=before), gpu=H100)
    assert (errors(result), result.incomplete) == (found, None)


def test_gradients_that_have_only_been_zero_give_a_warning():
    program = """
        model = DDP(net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for index in range(10_000):
            advantage = float(index > 5000)
            (advantage * model(batch()).mean()).backward()
            optimizer.step()
    """
    result = rehearse_case(program, "small-cpu")
    assert outcome(result) == "passed"
    assert [fault.kind for fault in result.faults] == ["never-updated"]


def test_a_save_under_a_negated_remainder_is_reached():
    program = """
        model = DDP(net())
        optimizer = adam(model)
        for index in range(1, 10_000):
            step(model, optimizer)
            if not index % 5000 and rank == 0:
                torch.save(model.state_dict(), "last.pt")
    """
    result = rehearse_case(program, "small-cpu")
    require_pass(result)
    assert "save" in result.phases


@pytest.mark.parametrize(
    ("statement", "found"), [("mask[rows, rows] = True", []), ("mask[rows]", ["exception"])]
)
def test_indices_on_a_gpu_may_assign_to_a_host_tensor_but_not_read_it(statement, found):
    program = f"""
        mask, rows = torch.zeros(4, 4, dtype=torch.bool), torch.arange(4, device=device)
        {statement}
        model = DDP(net())
        step(model, adam(model))
    """
    result = rehearse_case(program, "small-gpu")
    assert (errors(result), result.incomplete) == (found, None)


def test_a_program_is_rehearsed_whatever_its_name_is(tmp_path):
    seen = []
    check_script("python main.py 50", {"main.py": ""}, folder=tmp_path, on_launch=seen.append)
    assert [prepare(launch, {}).job.arguments for launch in seen] == [("50",)]


@pytest.mark.parametrize(("devices", "ranks"), [("4", 4), ("0,3", 2), ("-1", 8), ("auto", 1)])
def test_fabric_run_is_a_launcher(tmp_path, devices, ranks):
    script = f"fabric run --accelerator=cuda main.py --lr 1 --devices {devices}"
    report = check_script(script, {"main.py": ""}, folder=tmp_path, gpus_per_node=8)
    made = prepare(report.launches[0], {})
    assert (made.job.world_size, made.job.arguments) == (ranks, ("--lr", "1"))
    assert (made.environment["LT_ACCELERATOR"], made.environment["LT_DEVICES"]) == ("cuda", devices)
    assert not report.findings
