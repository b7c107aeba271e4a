"""Each kind of fault is reported at the line that is marked `# here`."""

import pytest

from tests.rehearsal.cases import rehearse_case, whole_program
from tests.rehearsal.support import marked_line, require_fault

PROGRAMS = {
    "one rank has a batch more": (
        "hang",
        """
        model = DDP(net())
        optimizer = adam(model)
        for (x,) in DataLoader(data(400 + 4 * (rank == 0)), 4):
            model(x.to(device) + rank).mean().backward()  # here
            optimizer.step()
    """,
    ),
    "a rare evaluation reduces on rank 0 only": (
        "hang",
        """
        model = DDP(net())
        optimizer = adam(model)
        for index in range(1, 10_000):
            loss = step(model, optimizer)
            if rank == 0 and index % 500 == 0:
                dist.all_reduce(loss)  # here
    """,
    ),
    "a barrier after an endless loop": (
        "hang",
        """
        model = DDP(net())
        optimizer = adam(model)
        while True:
            step(model, optimizer)
        if rank == 0:
            dist.barrier()  # here
    """,
    ),
    "a mistake after the loop": (
        "exception",
        """
        model = DDP(net())
        optimizer = adam(model)
        for (x,) in loader():
            print(step(model, optimizer, x).item())
        model.save_pretrained("out")  # here
    """,
    ),
    "shapes that do not fit": (
        "exception",
        """
        model = DDP(net())
        model(batch()) @ torch.ones(WIDTH + 1, WIDTH, device=device)  # here
    """,
    ),
    "a token beyond the embedding": (
        "exception",
        """
        table = nn.Embedding(50_000, WIDTH).to(device)
        table(torch.full((4, 512), 50_000, device=device))  # here
    """,
    ),
    "the module inside the wrapper is trained": (
        "replicas-drift",
        """
        model = DDP(net())
        optimizer = adam(model)
        for (x,) in loader():
            loss = model.module(x.to(device)).pow(2).mean()  # here
            loss.backward()
            optimizer.step()
            dist.all_reduce(loss.detach())
    """,
    ),
    "the scheduler steps on rank 0 only": (
        "replicas-drift",
        """
        model = DDP(net())
        optimizer = adam(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for index in range(1000):
            model(batch()).pow(2).mean().backward()
            optimizer.step()  # here
            if rank == 0:
                scheduler.step()
    """,
    ),
    "every micro-batch is under no_sync": (
        "replicas-drift",
        """
        model = DDP(net())
        optimizer = adam(model)
        for index in range(1000):
            with model.no_sync():
                model(batch()).pow(2).mean().backward()  # here
            optimizer.step()
    """,
    ),
    "the model is never wrapped": (
        "replicas-drift",
        """
        model = net()
        optimizer = adam(model)
        for (x,) in loader():
            model(x.to(device)).pow(2).mean().backward()  # here
            optimizer.step()
    """,
    ),
    "a head outside the wrapper": (
        "replicas-drift",
        """
        model, head = DDP(net()), nn.Linear(WIDTH, 4).to(device)
        optimizer = adam(model, head)
        for index in range(1000):
            head(model(batch())).pow(2).mean().backward()  # here
            optimizer.step()
    """,
    ),
    "a layer is unfrozen after wrapping": (
        "replicas-drift",
        """
        model = net()
        model[2].requires_grad_(False)
        model = DDP(model).requires_grad_(True)
        optimizer = adam(model)
        for index in range(1000):
            model(batch()).pow(2).mean().backward()  # here
            optimizer.step()
    """,
    ),
    "averaged gradients on different initial weights": (
        "replicas-drift",
        """
        torch.manual_seed(rank)
        model = net()
        optimizer = adam(model)
        for index in range(1000):
            model(batch()).pow(2).mean().backward()  # here
            for p in model.parameters():
                dist.all_reduce(p.grad)
            optimizer.step()
    """,
    ),
    "the head is replaced after the optimizer is made": (
        "never-updated",
        """
        model = net()
        optimizer = torch.optim.AdamW(model.parameters())  # here
        model[3] = nn.Linear(WIDTH, 4).to(device)
        model = DDP(model)
        for index in range(1000):
            step(model, optimizer)
    """,
    ),
    "the optimizer is made before sharding": (
        "never-updated",
        """
        model = net()
        optimizer = torch.optim.AdamW(model.parameters())  # here
        shard(model)
        for index in range(1000):
            step(model, optimizer)
    """,
    ),
    "gradients are cleared before the step": (
        "never-updated",
        """
        model = DDP(net())
        optimizer = torch.optim.AdamW(model.parameters())  # here
        for index in range(1000):
            model(batch()).mean().backward()
            optimizer.zero_grad()
            optimizer.step()
    """,
    ),
    "the optimizer never steps": (
        "never-updated",
        """
        model = DDP(net())
        optimizer = adam(model)
        for index in range(5):
            model(batch()).mean().backward()  # here
    """,
    ),
    "the encoder's result is detached": (
        "never-updated",
        """
        class Detached(nn.Module):
            def __init__(self):
                super().__init__()
                self.encoder, self.head = net(), nn.Linear(WIDTH, 4).to(device)
            def forward(self, x):
                return self.head(self.encoder(x).detach())
        model = DDP(Detached(), find_unused_parameters=True)
        optimizer = adam(model)
        for index in range(1000):
            model(batch()).mean().backward()  # here
            optimizer.step()
    """,
    ),
    "a loader with no sampler": (
        "same-samples",
        """
        model = shard(nn.Sequential(net(), nn.Dropout(0.1)))
        optimizer = adam(model)
        for (x,) in DataLoader(data(), 4, shuffle=True, num_workers=2):  # here
            step(model, optimizer, x)
    """,
    ),
    "samples drawn with one seed": (
        "same-samples",
        """
        model, (rows,) = DDP(net()), data().tensors
        optimizer = adam(model)
        for index in range(1000):
            x = torch.stack([rows[i] for i in torch.randint(len(rows), (4,))])
            model(x.to(device)).mean().backward()  # here
            optimizer.step()
    """,
    ),
    "rank 0 saves its FSDP2 shards": (
        "partial-checkpoint",
        """
        model = shard(net())
        optimizer = adam(model)
        for index in range(1000):
            step(model, optimizer)
        if rank == 0:
            torch.save(model.state_dict(), "model.pt")  # here
    """,
    ),
    "every rank saves a state that only rank 0 has": (
        "partial-checkpoint",
        """
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        model = shard(net())
        step(model, adam(model))
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        torch.save(get_model_state_dict(model, options=options), "model.pt")  # here
    """,
    ),
    "rank 0 saves FSDP1's parameters": (
        "partial-checkpoint",
        """
        from safetensors.torch import save_file
        model = FSDP(net(), device_id=device, use_orig_params=True)
        optimizer = adam(model)
        for index in range(1000):
            step(model, optimizer)
        if rank == 0:
            state = {name: p.detach().cpu().clone() for name, p in model.named_parameters()}
            save_file(state, "model.safetensors")  # here
    """,
    ),
}
ON_GPU_ONLY = {
    "a tensor left on the host": (
        "exception",
        """
        model = DDP(net())
        model(batch()) * torch.ones(WIDTH)  # here
    """,
    ),
    "a host tensor given to NCCL": (
        "exception",
        """
        dist.all_reduce(torch.tensor([1.0]))  # here
    """,
    ),
    "numpy from a GPU tensor": (
        "exception",
        """
        net()(batch()).detach().numpy()  # here
    """,
    ),
    "every rank on GPU 0": (
        "same-gpu",
        """
        model = DDP(net().to("cuda:0"))  # here
    """,
    ),
    "the global rank as a GPU": (
        "exception",
        """
        torch.cuda.set_device(rank)  # here
    """,
    ),
    "a sampler with the local rank": (
        "same-samples",
        """
        sampler = DistributedSampler(data(), world, device.index)  # here
    """,
    ),
    "a batch that is too large": (
        "gpu-memory",
        """
        model = DDP(net())
        optimizer = adam(model)
        for index in range(1000):
            model(torch.randn(1 << 20, 16, device=device)).mean().backward()  # here
            optimizer.step()
    """,
    ),
    "each step keeps its result": (
        "gpu-memory",
        """
        model, kept = DDP(net()), []
        optimizer = adam(model)
        for index in range(1000):
            step(model, optimizer)
            kept.append(torch.zeros(1 << 31, device=device))  # here
    """,
    ),
    "each evaluation batch keeps its result": (
        "memory-growth",
        """
        model, kept = DDP(net()), []
        step(model, adam(model))
        with torch.no_grad():
            for index in range(100_000):  # here
                kept.append(model(torch.randn(256, 16, device=device)))
    """,
    ),
}


def check(kind, body, size, **fields):
    require_fault(rehearse_case(body, size, **fields), kind, marked_line(whole_program(body)))


@pytest.mark.parametrize("size", ["small-cpu", "full-size"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_fault_is_reported(name, size):
    check(*PROGRAMS[name], size)


@pytest.mark.parametrize("name", ON_GPU_ONLY)
def test_fault_that_needs_a_gpu_is_reported(name):
    check(*ON_GPU_ONLY[name], "full-size")
