"""A plain torch FSDP program. As a script, each rank prints what `train` returns."""

import json
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, StateDictType, _init_utils
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from trainguard.runtime.ranks import exchange

STEPS = 4


def fresh_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 4)
    )


def steps(model, rank=0, world=1, count=STEPS):
    """Plain SGD, since Adam would hide a wrongly scaled gradient."""
    rows = torch.randn(24, 12, generator=torch.Generator().manual_seed(1))[rank::world]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    losses = []
    for _ in range(count):
        loss = nn.functional.mse_loss(model(rows[:, :8]), rows[:, 8:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        if world > 1:
            dist.all_reduce(total)
        losses.append(total.item() / world)
    return losses


def wrapped(model, strategy, own):
    policy = ModuleWrapPolicy({nn.Linear})
    return FSDP(
        model,
        None if "mesh" in own else own.get("groups"),
        ShardingStrategy[strategy],
        auto_wrap_policy=policy,
        device_id=torch.device("cpu"),
        device_mesh=own.get("mesh"),
        sync_module_states="SYNC" in os.environ,
    )


def resumed(model, folder, strategy):
    """Save a sharded checkpoint, and load it into a model with other weights."""
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        checkpoint.save(model.state_dict(), checkpoint_id=folder)
    model = wrapped(fresh_model(seed=7), strategy, {})
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        state = model.state_dict()
        checkpoint.load(state, checkpoint_id=folder)
        model.load_state_dict(state)
    return model


def train(strategy="HYBRID_SHARD", folder=None, own=None, patience=120):
    # A test machine under load must not count as a rank that is late.
    exchange.SHORT_WAIT_SECONDS = float(os.environ.get("SHORT_WAIT", exchange.SHORT_WAIT_SECONDS))
    exchange.REGISTRATION_SECONDS = float(os.environ.get("REGISTRATION", 60))
    # torch refuses sync_module_states on a CPU.
    _init_utils._check_module_states_for_sync_module_states = lambda states: None
    dist.init_process_group("gloo", timeout=timedelta(seconds=patience))
    dist.barrier()  # gloo fails if a rank exits while others are still connecting.
    dist.distributed_c10d.default_pg_timeout = timedelta(seconds=patience)
    rank, world = dist.get_rank(), dist.get_world_size()
    time.sleep(float(os.environ.get("LATE_BY", 0)))
    os.environ["PRETEND_GPUS"] = os.environ.get("LATER_GPUS", os.environ["PRETEND_GPUS"])
    passed = {}
    if own:
        mesh = dist.device_mesh.init_device_mesh("cpu", (1, world))
        passed = (
            {"mesh": mesh} if own == "mesh" else {"groups": (mesh.get_group(1), mesh.get_group(0))}
        )
    model = wrapped(fresh_model(int(os.environ.get("SEED", 0))), strategy, passed)
    losses = steps(model, rank, world)
    if folder:
        model = resumed(model, folder, strategy)
    losses += steps(model, rank, world)
    with FSDP.summon_full_params(model):
        weights = torch.cat([each.detach().flatten() for each in model.parameters()])
    first = weights.clone()
    dist.broadcast(first, 0)
    alone = steps(fresh_model(), count=2 * STEPS)
    replicas = getattr(model, "_inter_node_pg", None)
    result = {
        "strategy": model.sharding_strategy.name,
        "shard": dist.get_process_group_ranks(model.process_group),
        "replicas": replicas and dist.get_process_group_ranks(replicas),
        "loss_error": max(abs(a - b) for a, b in zip(losses, alone, strict=True)),
        "drift": (weights - first).abs().max().item(),
    }
    dist.barrier()
    dist.destroy_process_group()
    return result


def backward_on_rank_0_only():
    exchange.LONG_WAIT_SECONDS = 0.1
    dist.init_process_group("gloo")
    dist.barrier()
    model = wrapped(fresh_model(), "HYBRID_SHARD", {})
    if dist.get_rank() == 0:
        steps(model)
    dist.barrier()
    dist.destroy_process_group()
    return "done"


def train_on_a_fixed_torch():
    """As if a release, or the site's own patch, sized the groups by the launcher's ranks."""

    def build_groups(state, process_group, device_mesh):
        groups = process_group or _init_utils._init_intra_and_inter_node_groups(
            dist.group.WORLD, int(os.environ["LOCAL_WORLD_SIZE"])
        )
        state.process_group, state._inter_node_pg = groups
        state._inter_node_state = _init_utils._get_default_comm_hook_state(groups[1])
        return state

    _init_utils._init_process_group_state_for_hybrid_shard = build_groups
    return train()


def crash_on_first_attempt(marker):
    """Every rank registers, and then one dies."""
    if not os.path.exists(marker):
        torch.cpu.device_count = lambda: 2
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 3:
            # gloo itself would dial the dead ranks' addresses. trainguard's keys stay.
            store = dist.distributed_c10d._get_default_store()
            assert all(store.delete_key(f"cpu//0/{rank}") for rank in range(4))
            open(marker, "w").close()
            os._exit(1)
        time.sleep(120)


if __name__ == "__main__":
    if marker := os.environ.get("CRASH_MARKER"):
        crash_on_first_attempt(marker)
    torch.cpu.device_count = lambda: int(os.environ["PRETEND_GPUS"])
    print("RESULT " + json.dumps(train()) + "\n", end="", flush=True)
