"""A Llama job that runs under a rehearsal or under torch's memory tracker.

    tracked_job.py {rehearsal,tracker} {fsdp2,plain} CONFIG_JSON WORLD_SIZE TOKENS

It prints one line of JSON: CPU seconds without imports, the resident memory, and the tensors' peak.
"""

import contextlib
import json
import resource
import sys
import time

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

STEPS = 3


def build(config, device, mesh):
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(device):
        model = LlamaForCausalLM(LlamaConfig(**config, use_cache=False))
    torch.set_default_dtype(torch.float32)
    if mesh:
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
    return model


def main(mode, parallelism, config, world_size, tokens):
    began = time.process_time()
    device = "cpu" if mode == "tracker" else "cuda"
    if parallelism == "fsdp2" and mode == "tracker":
        dist.init_process_group("fake", rank=0, world_size=int(world_size), store=FakeStore())
    elif parallelism == "fsdp2":
        dist.init_process_group("nccl")
        torch.cuda.set_device(dist.get_node_local_rank())
    mesh = dist.is_initialized() and dist.device_mesh.init_device_mesh(device, (int(world_size),))
    with contextlib.ExitStack() as stack:
        if mode == "tracker":
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        model = build(json.loads(config), device, mesh)
        # With foreach, the tracker would count the unsharded shapes that DTensor only infers.
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        if mode == "tracker":
            tracker = MemTracker()
            tracker.track_external(model, optimizer)
            stack.enter_context(tracker)
        else:
            torch.cuda.reset_peak_memory_stats()
        for _ in range(STEPS):
            ids = torch.randint(1000, (1, int(tokens)), device=device)
            # Left to itself, transformers would make a mask only for the tracker's fake tensors.
            mask = torch.ones(1, 1, int(tokens), int(tokens), dtype=torch.bool, device=device)
            model(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if mode == "tracker":
                tracker.reset_mod_stats()
    if mode == "tracker":
        peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    else:
        peak = torch.cuda.max_memory_allocated()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    print(json.dumps({"seconds": time.process_time() - began, "resident": resident, "peak": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
