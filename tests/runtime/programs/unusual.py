"""Jobs that work without trainguard, although they do something unusual."""

import atexit
import contextlib
import inspect
import os
import pickle
import pydoc
import shutil
import sys
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._comm_hooks import default_hooks
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, _init_utils
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from tests.runtime.programs.hybrid import fresh_model, steps
from trainguard.live import agreed_nodes, must_agree, unanimous
from trainguard.runtime.ranks import exchange

TIMEOUT = timedelta(seconds=120)


def observe(name, folder):
    """Run one job. Return what anyone could see of it, and how long trainguard made it sleep."""
    os.chdir(folder)
    pauses, threads = [], []
    exchange.time = SimpleNamespace(
        monotonic=time.monotonic,
        sleep=lambda seconds: (pauses.append(seconds), time.sleep(seconds)),
    )
    start = threading.Thread.start
    threading.Thread.start = lambda thread: (threads.append(thread.name), start(thread))[1]
    variables = dict(os.environ)
    result = globals()[name](int(os.environ["RANK"]))
    seen = {
        "result": result,
        "threads": threads,
        "exit handlers": atexit._ncallbacks(),
        "new variables": sorted(os.environ.keys() - variables.keys()),
    }
    return seen, sum(pauses)


def start(**options):
    if options:
        options |= {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group("gloo", timeout=TIMEOUT, **options)


def finish(result):
    total = torch.ones(1)
    dist.all_reduce(total)
    dist.destroy_process_group()
    return result, total.item()


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.05)


def ask_the_other_ranks():
    """This is what the guards do as a framework is set up."""
    must_agree("settings", {"batch": 4})
    agreed_nodes("nodes", in_doubt=False)
    unanimous("change", consent=False)


def hybrid(model, **options):
    # torch refuses sync_module_states on a CPU.
    _init_utils._check_module_states_for_sync_module_states = lambda states: None
    return FSDP(
        model,
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        auto_wrap_policy=ModuleWrapPolicy({nn.Linear}),
        device_id=torch.device("cpu"),
        **options,
    )


def accelerator(**options):
    from accelerate import Accelerator

    return Accelerator(cpu=True, **options)


def evaluates_its_own_weights_on_uneven_data(rank):
    start()
    model = hybrid(fresh_model(seed=rank))
    with torch.no_grad():
        total = sum(model(torch.ones(1, 8) * batch).sum().item() for batch in range(3 * rank))
    return finish([total, sorted(model.state_dict()) if rank == 0 else None])


def evaluates_with_synchronised_weights(rank):
    start()
    model = hybrid(fresh_model(), sync_module_states=True).eval()
    return finish(sum(model(torch.ones(1, 8)).sum().item() for _ in range(3 * rank)))


def takes_gradients_of_the_input_only(rank):
    start()
    model, rows = hybrid(fresh_model().requires_grad_(False)), torch.ones(1, 8, requires_grad=True)
    for _ in range(rank + 1):
        model(rows).sum().backward()
    return finish(rows.grad.tolist())


def computes_saliency_on_uneven_data(rank):
    start()
    model, rows = hybrid(fresh_model()).eval(), torch.ones(1, 8, requires_grad=True)
    for _ in range(rank + 1):
        model(rows).sum().backward()
    return finish(rows.grad.tolist())


def exchanges_gradients_in_its_own_hook(rank):
    start()
    model = hybrid(fresh_model())
    model.register_comm_hook(
        default_hooks.DefaultState(dist.group.WORLD), default_hooks.allreduce_hook
    )
    return finish(steps(model, rank, 2))


def trains_with_hybrid_sharding(rank):
    start()
    os.environ["PRETEND_GPUS"] = "2"  # Some nodes hide their other GPUs only now.
    return finish(steps(hybrid(fresh_model()), rank, dist.get_world_size()))


def wraps_on_one_rank_before_the_other_has_started(rank):
    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"  # As with NCCL, new groups do not wait for the ranks.
    start()
    if rank:
        wait_for("wrapped")
    model = hybrid(fresh_model())
    Path("wrapped").touch()
    return finish(steps(model, rank, 2))


def joins_a_second_group_with_a_new_worker(rank):
    for partner in [rank] if rank else [1, 2]:
        url = f"tcp://127.0.0.1:{os.environ[f'PORT_{partner}']}"
        dist.init_process_group("gloo", url, TIMEOUT, world_size=2, rank=min(rank, 1))
        losses = finish(steps(hybrid(fresh_model()), min(rank, 1), 2))
    return losses


def frees_its_port_at_destroy(rank):
    import socket

    start()
    ask_the_other_ranks()
    finish(None)
    with socket.socket() as probe:
        return rank or probe.connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))) != 0


def goes_on_after_rank_0_and_its_store_have_gone(rank):
    start()
    dist.barrier()
    if rank == 0:
        wait_for("past the barrier")
        dist.destroy_process_group()
        Path("gone").touch()
        return None
    Path("past the barrier").touch()
    wait_for("gone")
    ask_the_other_ranks()
    return accelerator().gradient_accumulation_steps


def removes_its_file_store(rank):
    os.makedirs("rendezvous", exist_ok=True)
    start(init_method=f"file://{os.getcwd()}/rendezvous/store")
    dist.barrier()
    if rank == 0:
        os.remove("rendezvous/store")
    dist.barrier()
    ask_the_other_ranks()
    dist.barrier()
    files = os.listdir("rendezvous")
    dist.barrier()
    if rank == 0:
        shutil.rmtree("rendezvous")
    dist.barrier()
    ask_the_other_ranks()
    return finish(files)


def counts_the_keys_of_its_own_store(rank):
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, rank == 0, TIMEOUT)
    start(store=store)
    ask_the_other_ranks()
    dist.barrier()
    return finish(store.num_keys())


def forks_a_child_that_builds_settings(rank):
    start()
    if (child := os.fork()) == 0:
        must_agree("settings", {"batch": rank})
        os._exit(0)
    return finish(os.waitpid(child, 0)[1])


def builds_a_spare_accelerator_on_rank_0(rank):
    start()
    if rank == 0:
        accelerator().prepare(torch.utils.data.DataLoader([1, 2]))
    real = accelerator(gradient_accumulation_steps=4)
    return finish(steps(real.prepare(fresh_model()), rank, 2))


def trains_a_separate_model_on_each_rank(rank):
    dist.init_process_group("gloo", timeout=TIMEOUT)
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        del os.environ[name]  # Accelerate then sees a single process.
    return finish(steps(accelerator(gradient_accumulation_steps=rank + 1).prepare(fresh_model())))


def has_trainer_and_rollout_ranks(rank):
    if rank == 2:
        os.environ["NCCL_ALGO"] = "Tree"
    start()
    return finish(accelerator(gradient_accumulation_steps=4 if rank < 2 else 1).num_processes)


def inspects_and_pickles_guarded_functions(_rank):
    from accelerate import Accelerator

    seen = []
    for function in (Accelerator.__init__, FSDP.__init__, dist.init_process_group):
        seen += [
            str(inspect.getfullargspec(function)[:3]),
            list(inspect.signature(function).parameters),
            function.__code__.co_varnames,
            len(function.__defaults__ or ()),
            inspect.getfile(function),
            inspect.getsource(function),
            inspect.isfunction(function),
            pydoc.getdoc(function),
            sorted(vars(function)),
            pickle.dumps(function).hex(),
        ]
    return seen


def filters_warnings_by_module(_rank):
    start()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        FSDP(nn.ModuleList([nn.Linear(2, 2)]), device_id=torch.device("cpu"))
    assert any(each.filename == __file__ for each in caught)
    return finish([(each.filename, each.lineno) for each in caught])


def runs_in_a_deleted_directory_without_stderr(_rank):
    from trainguard.live import own_command

    os.mkdir("deleted")
    os.chdir("deleted")
    os.rmdir("../deleted")
    with contextlib.redirect_stderr(None):
        start()
        own_command(sys.argv).files.text_at_hand("train.py")
        return finish(accelerator().num_processes)
