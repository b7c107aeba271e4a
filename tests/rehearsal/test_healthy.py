"""Unusual but correct programs pass, with no finding at all."""

# ruff: noqa: E501

import pytest

from tests.rehearsal.cases import rehearse_case
from tests.rehearsal.support import require_pass

PROGRAMS = {
    "epochs with evaluation, save and reload": """
        model = DDP(net())
        optimizer, batches = adam(model), loader(num_workers=2, pin_memory=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=50 * len(batches))
        for epoch in range(50):
            batches.sampler.set_epoch(epoch)
            for index, (x,) in enumerate(batches):
                loss = step(model, optimizer, x)
                schedule.step()
            with torch.no_grad():
                total = sum(model(x.to(device)).mean() for (x,) in loader(2000))
            dist.all_reduce(total)
            if rank == 0:
                torch.save({"model": model.module.state_dict(), "adam": optimizer.state_dict()}, "last.pt")
            dist.barrier()
        saved = torch.load("last.pt", map_location=device)
        model.module.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["adam"])
        step(model, optimizer)
    """,
    "accumulation under no_sync with clipping": """
        model = DDP(net(), gradient_as_bucket_view=True)
        optimizer = adam(model)
        for index, (x,) in enumerate(loader()):
            last = (index + 1) % 4 == 0
            with contextlib.nullcontext() if last else model.no_sync():
                model(x.to(device)).mean().backward()
            if last:
                norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                if not torch.isfinite(norm):
                    raise RuntimeError("diverged")
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
    """,
    "local SGD": """
        model = DDP(net())
        optimizer = adam(model)
        for index in range(10_000):
            with model.no_sync():
                step(model, optimizer)
            if (index + 1) % 100 == 0:
                for p in model.parameters():
                    dist.all_reduce(p.data, dist.ReduceOp.SUM)
                    p.data /= world
    """,
    "torch's post-local SGD": """
        from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks
        from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
        model = DDP(net())
        own, _ = dist.new_subgroups(1)
        model.register_comm_hook(hooks.PostLocalSGDState(None, own, 1), hooks.post_localSGD_hook)
        optimizer, averager = adam(model), PeriodicModelAverager(period=50, warmup_steps=1)
        for index in range(100):
            model(batch()).mean().backward()
            optimizer.step()
            averager.average_parameters(model.parameters())
            optimizer.zero_grad()
    """,
    "gradients averaged by hand, with no optimizer": """
        model = net()
        for index in range(1000):
            model(batch()).pow(2).mean().backward()
            works = [dist.all_reduce(p.grad, async_op=True) for p in model.parameters()]
            for work, p in zip(works, model.parameters()):
                work.wait()
                p.data -= 0.01 * p.grad / world
                p.grad = None
    """,
    "teacher, EMA and a frozen layer": """
        student, teacher = net(), net()
        student[0].requires_grad_(False)
        ema, model = copy.deepcopy(student), DDP(student)
        optimizer = adam(model)
        for (x,) in loader():
            x = x.to(device)
            with torch.no_grad():
                target = teacher(x)
            F.mse_loss(model(x), target).backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(list(ema.parameters()), list(student.parameters()), 0.01)
        if rank == 0:
            student.load_state_dict(ema.state_dict())
            with torch.inference_mode():
                print([student(x.to(device)).sum().item() for (x,) in DataLoader(data(400), 4)])
        dist.barrier()
    """,
    "GAN with a critic that steps more often": """
        generator, critic = DDP(net(16)), DDP(net(1))
        g_optimizer, c_optimizer = adam(generator), adam(critic)
        for index, (real,) in enumerate(loader()):
            fake = generator(torch.randn(4, 16, device=device))
            c_optimizer.zero_grad()
            (critic(torch.cat([fake.detach(), real.to(device)]))).mean().backward()
            c_optimizer.step()
            g_optimizer.zero_grad()
            (-critic(fake).mean()).backward()
            if index % 5 == 4:
                g_optimizer.step()
    """,
    "tensor parallelism by hand on shared batches": """
        class Sum(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                dist.all_reduce(x := x.clone())
                return x
            @staticmethod
            def backward(context, gradient):
                return gradient
        model = net(16)
        optimizer = adam(model)
        for (x,) in DataLoader(data(), 4):
            Sum.apply(model(x.to(device))).pow(2).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.save(model.state_dict(), f"part{rank}.pt")
    """,
    "DTensor tensor parallelism with FSDP2 and a distributed checkpoint": """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        mesh = dist.device_mesh.init_device_mesh(device.type, (world // 2, 2), mesh_dim_names=("dp", "tp"))
        model = parallelize_module(net(), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        sampler = DistributedSampler(data(), world // 2, rank // 2)
        for (x,) in DataLoader(data(), 4, sampler=sampler):
            step(model, optimizer, x)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        dcp.save(state, checkpoint_id="checkpoint")
    """,
    "pipeline by hand": """
        model = net(16)
        optimizer = adam(model)
        for index in range(1000):
            x = batch()
            if rank > 0:
                dist.recv(x, rank - 1)
            y = model(x.requires_grad_())
            gradient = torch.ones_like(y)
            if rank < world - 1:
                dist.send(y.detach(), rank + 1)
                dist.recv(gradient, rank + 1)
            y.backward(gradient)
            if rank > 0:
                dist.send(x.grad, rank - 1)
            optimizer.step()
            optimizer.zero_grad()
    """,
    "ring exchange": """
        model = DDP(net())
        optimizer = adam(model)
        for index in range(1000):
            x, other = batch(), batch()
            calls = [dist.P2POp(dist.isend, x, (rank + 1) % world), dist.P2POp(dist.irecv, other, (rank - 1) % world)]
            for work in dist.batch_isend_irecv(calls):
                work.wait()
            step(model, optimizer, x + other)
    """,
    "experts that DDP is told to ignore": """
        model = net()
        DDP._set_params_and_buffers_to_ignore_for_model(model, ["2.weight", "2.bias"])
        model = DDP(model)
        optimizer = adam(model)
        for index in range(1000):
            step(model, optimizer)
    """,
    "sequence parallelism inside the model": """
        class Split(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = net()
            def forward(self, x):
                return self.net(x.chunk(world)[rank])
        model = DDP(Split())
        optimizer = adam(model)
        for (x,) in DataLoader(data(), 2 * world):
            step(model, optimizer, x)
    """,
    "one model for each subgroup": """
        group, _ = dist.new_subgroups(world // 2)
        model = DDP(net(), process_group=group)
        optimizer = adam(model)
        for index in range(1000):
            step(model, optimizer)
    """,
    "uneven inputs under join": """
        model = DDP(net())
        optimizer = adam(model)
        with model.join():
            for index in range(1000 + (rank == 0)):
                step(model, optimizer)
    """,
    "uneven loaders that stop together": """
        model = DDP(net())
        optimizer, batches = adam(model), DataLoader(data(4000 + 4 * (rank == 0)), 4)
        shortest = torch.tensor(len(batches), device=device)
        dist.all_reduce(shortest, dist.ReduceOp.MIN)
        for index, (x,) in enumerate(batches):
            if index >= shortest:
                break
            step(model, optimizer, x + rank)
        dist.barrier()
    """,
    "ZeroRedundancyOptimizer": """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        model = DDP(net())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        while True:
            step(model, optimizer)
    """,
    "a head that is declared unused": """
        class TwoHeads(nn.Module):
            def __init__(self):
                super().__init__()
                self.net, self.pooler = net(), nn.Linear(WIDTH, 2).to(device)
            def forward(self, x):
                self.pooler(y := self.net(x))
                return y
        model = DDP(TwoHeads(), find_unused_parameters=True)
        optimizer = adam(model)
        for index in range(4):
            step(model, optimizer)
    """,
    "FSDP1 with a full state dict": """
        from torch.distributed.fsdp import FullStateDictConfig, StateDictType
        model = FSDP(net(), device_id=device)
        optimizer = adam(model)
        for (x,) in loader():
            step(model, optimizer, x)
        config = FullStateDictConfig(offload_to_cpu=device.type == "cuda", rank0_only=True)
        with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, config):
            state = {"model": model.state_dict(), "optimizer": FSDP.optim_state_dict(model, optimizer)}
        if rank == 0:
            torch.save(state, "full.pt")
    """,
    "FSDP2 with a file for each rank and a full one": """
        model = shard(net())
        optimizer = adam(model)
        for (x,) in loader():
            step(model, optimizer, x)
        torch.save(model.state_dict(), f"{rank}.pt")
        full = {name: value.full_tensor().cpu() for name, value in model.state_dict().items()}
        if rank == 0:
            torch.save(full, "full.pt")
    """,
    "compiled model with checkpointed layers and objects": """
        from torch.utils.checkpoint import checkpoint
        class Recomputed(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = nn.Sequential(net(), nn.Dropout(0.1))
            def forward(self, x):
                return checkpoint(self.net, x, use_reentrant=False)
        compiled = torch.compile(Recomputed())
        model = DDP(compiled)
        optimizer, name = adam(model), [f"run-{rank}"]
        dist.broadcast_object_list(name)
        assert name == ["run-0"] and all(key.startswith("_orig_mod") for key in compiled.state_dict())
        for index in range(1000):
            with torch.autocast(device.type, torch.bfloat16):
                loss = step(model, optimizer)
        losses = [None] * world
        dist.all_gather_object(losses, {"loss": loss.item(), "tensor": loss})
        print(sum(each["loss"] for each in losses))
    """,
    "a bounded buffer of results": """
        import collections
        model = DDP(net())
        optimizer, recent = adam(model), collections.deque(maxlen=20)
        for index in range(100_000):
            step(model, optimizer)
            recent.append(model.module[2].weight.detach()[:1024].clone())
    """,
    "HSDP with an asynchronous checkpoint that is loaded again": """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import (
            StateDictOptions,
            get_model_state_dict,
            get_state_dict,
            set_model_state_dict,
            set_state_dict,
        )
        mesh = dist.device_mesh.init_device_mesh(
            device.type, (2, world // 2), mesh_dim_names=("r", "s")
        )
        model = fully_shard(net(), mesh=mesh)
        optimizer = adam(model)
        for (x,) in loader():
            model(x.to(device)).mean().backward()
            n = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            print(n.full_tensor().item())
            optimizer.step()
            optimizer.zero_grad()
        m, o = get_state_dict(model, optimizer)
        st = {"m": m, "o": o}
        dcp.async_save(st, checkpoint_id="c", process_group=dist.new_group(backend="gloo")).result()
        dcp.load(st, checkpoint_id="c")
        set_state_dict(model, optimizer, model_state_dict=st["m"], optim_state_dict=st["o"])
        full = get_model_state_dict(
            model, options=StateDictOptions(full_state_dict=True, cpu_offload=True)
        )
        if rank == 0:
            torch.save(full, "f.pt")
        set_model_state_dict(
            model, full, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        )
        step(model, optimizer)
    """,
    "convolutions, a packed LSTM and an encoder": """
        class M(nn.Module):
            def __init__(s):
                super().__init__()
                W = min(WIDTH, 2048)
                s.c = nn.Sequential(
                    nn.Conv2d(3, W, 3),
                    nn.BatchNorm2d(W),
                    nn.ReLU(inplace=True),
                    nn.MaxPool2d(2),
                    nn.Conv2d(W, W, 3),
                    nn.GroupNorm(2, W),
                    nn.Upsample(scale_factor=2),
                    nn.AdaptiveAvgPool2d(4),
                )
                s.l = nn.LSTM(W, W, batch_first=True)
                s.t = nn.TransformerEncoder(nn.TransformerEncoderLayer(W, 2, batch_first=True), 2)
                s.h = nn.Linear(W, 10)
                s.p = nn.Parameter(torch.Tensor(16, W))
                nn.init.trunc_normal_(s.p)
                nn.init.orthogonal_(s.h.weight)
            def forward(s, x):
                x = s.c(x).flatten(2).transpose(1, 2) + s.p
                x = nn.utils.rnn.pad_packed_sequence(
                    s.l(nn.utils.rnn.pack_padded_sequence(x, [16] * len(x), batch_first=True))[0],
                    batch_first=True,
                )[0]
                return s.h(
                    s.t(
                        x,
                        src_key_padding_mask=torch.zeros(
                            len(x), 16, dtype=torch.bool, device=x.device
                        ),
                    ).mean(1)
                )
        model = DDP(M().to(device, memory_format=torch.channels_last))
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        S = 16 if WIDTH < 99 else 128
        for i in range(1000):
            x, y = (
                torch.randn(4, 3, S, S, generator=draws).to(device),
                torch.randint(10, (4,)).to(device),
            )
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                out = model(x)
                loss = F.cross_entropy(out, F.one_hot(y, 10).float(), label_smoothing=0.1)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            acc = (out.topk(5)[1].t().eq(y.view(1, -1))).float().sum()
            print(f"{loss:.3f} {acc}")
        model.eval()
        with torch.no_grad():
            p = model(x).argmax(1).cpu().numpy()
    """,
    "experts behind all_to_all": """
        import torch.distributed.nn.functional as dnn
        router, expert = DDP(nn.Linear(16, world).to(device)), net(16)
        optimizer = adam(router, expert)
        for (x,) in loader():
            x = x.to(device)
            probs = router(x).softmax(-1)
            w, choice = probs.max(-1)
            order = choice.argsort()
            counts = torch.bincount(choice, minlength=world)
            got = torch.empty_like(counts)
            dist.all_to_all_single(got, counts)
            r = dnn.all_to_all_single(
                x.new_empty(int(got.sum()), 16),
                x[order].requires_grad_(),
                got.tolist(),
                counts.tolist(),
            )
            y = dnn.all_to_all_single(
                x.new_empty(len(x), 16), expert(r), counts.tolist(), got.tolist()
            )
            (y * w[order, None]).pow(2).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    """,
    "an outer optimizer over local steps": """
        model = net()
        inner = adam(model)
        glob = [p.detach().clone().requires_grad_() for p in model.parameters()]
        outer = torch.optim.SGD(glob, 0.7, momentum=0.9)
        for r in range(100):
            for i in range(5):
                step(model, inner)
            for g, p in zip(glob, model.parameters()):
                g.grad = g.data - p.data
                dist.all_reduce(g.grad)
            outer.step()
            for g, p in zip(glob, model.parameters()):
                p.data.copy_(g)
        if rank == 0:
            torch.save(model.state_dict(), "m.pt")
    """,
    "a sharded optimizer by hand, and optimizers in the backward pass": """
        model = net()
        flat = torch.cat([p.detach().flatten() for p in model.parameters()])
        pad = -len(flat) % world
        flat = F.pad(flat, (0, pad))
        mine = nn.Parameter(flat.chunk(world)[rank].clone())
        optimizer = torch.optim.Adam([mine])
        for (x,) in loader():
            model(x.to(device)).mean().backward()
            g = F.pad(torch.cat([p.grad.flatten() for p in model.parameters()]), (0, pad))
            dist.all_reduce(g)
            mine.grad = g.chunk(world)[rank]
            optimizer.step()
            dist.all_gather_into_tensor(flat, mine.detach())
            nn.utils.vector_to_parameters(flat, model.parameters())
            model.zero_grad()
        m2 = shard(net())
        os_ = {p: torch.optim.SGD([p], 0.1) for p in m2.parameters()}
        for p in m2.parameters():
            p.register_post_accumulate_grad_hook(
                lambda p: (os_[p].step(), os_[p].zero_grad()) and None
            )
        for i in range(1000):
            m2(batch()).mean().backward()
    """,
    "an ensemble with a model on each rank": """
        torch.manual_seed(rank)
        model = net()
        optimizer = adam(model)
        for (x,) in DataLoader(data(), 4):
            loss = step(model, optimizer, x)
        ls = [None] * world
        dist.all_gather_object(ls, loss.item())
        if rank == 0:
            torch.save(model.state_dict(), "m.pt")
    """,
}
ON_GPU_ONLY = {
    "results that fit, after a phase that needed most of the GPU": """
        model, kept = DDP(net()), []
        step(model, adam(model))
        torch.empty(60 << 30, dtype=torch.uint8, device=device)
        with torch.no_grad():
            for index in range(100_000):
                model(batch())
                kept.append(torch.empty(1 << 16, device=device))
    """,
    "loss scaling, SyncBatchNorm and a fused optimizer": """
        layers = nn.Sequential(net(), nn.BatchNorm1d(WIDTH), nn.Softmax(-1))
        model = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(layers).cuda(), device_ids=[device.index])
        optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
        for (x,) in loader():
            with torch.autocast("cuda"):
                y = model(x)
            assert y.dtype == torch.float32 and y.device == device
            scaler.scale(y.pow(2).mean()).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    """,
    "the rest of torch.cuda": """
        with torch.device(device.index):
            model = DDP(nn.Sequential(nn.Linear(16, WIDTH), nn.LayerNorm(WIDTH)))
        optimizer, stream = adam(model), torch.cuda.Stream()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        generator = torch.Generator(device).manual_seed(rank)
        with torch.profiler.profile() as profile:
            for index in range(3):
                start.record()
                with torch.cuda.stream(stream), torch.cuda.nvtx.range("load"):
                    x = torch.randn(4, 16, device="cuda", generator=generator)
                    x = x + torch.cuda.FloatTensor([1.0]) + x.new_tensor([1.0]) + x.new(16).zero_()
                    x = x + torch.ones(16).pin_memory().type_as(x) + torch.ones(16).type(x.type())
                torch.cuda.current_stream().wait_stream(stream)
                step(model, optimizer, x)
                end.record()
                torch.cuda.synchronize()
                print(1 / start.elapsed_time(end), torch.cuda.memory_stats()["active_bytes.all.peak"])
        print(torch.cuda.memory_summary(), torch.cuda.get_device_properties(0).total_memory, x)
        torch.cuda.set_rng_state(torch.cuda.get_rng_state())
        print(torch.cuda.nccl.version(), torch.accelerator.max_memory_allocated(), x.cpu().numpy())
    """,
    "a mask that vmap builds under a function mode": """
        from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
        def allowed(q, k):
            return (start := q.new_ones((), dtype=torch.bool)) & (k <= q).to(start.device)
        positions = torch.arange(8, device=device)
        with TransformGetItemToIndex():
            mask = torch.vmap(torch.vmap(allowed, (None, 0)), (0, None))(positions, positions)
        assert mask.device == device
        model = DDP(net())
        step(model, adam(model))
    """,
    "a layer that is kept on the host": """
        table, model = nn.Embedding(100, 16), net()
        optimizer = adam(table, model)
        for index in range(5):
            model(table(torch.tensor([1, 2])).to(device)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    """,
    "FSDP with mixed precision and offloading": """
        from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, MixedPrecision, MixedPrecisionPolicy
        first = FSDP(net().cpu(), device_id=device.index, cpu_offload=CPUOffload(True),
                     mixed_precision=MixedPrecision(torch.bfloat16), use_orig_params=True, sync_module_states=True)
        with torch.device("meta"):
            second = nn.Sequential(nn.Linear(16, WIDTH), nn.Linear(WIDTH, WIDTH))
        fully_shard(second, mp_policy=MixedPrecisionPolicy(torch.bfloat16), offload_policy=CPUOffloadPolicy())
        second.to_empty(device="cpu")
        for layer in second:
            layer.reset_parameters()
        for model in (first, second):
            optimizer = adam(model)
            for index in range(100):
                step(model, optimizer)
    """,
}


@pytest.mark.parametrize("size", ["small-cpu", "full-size"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_healthy_program_passes(name, size):
    require_pass(rehearse_case(PROGRAMS[name], size))


@pytest.mark.parametrize("size", ["small-gpu", "full-size"])
@pytest.mark.parametrize("name", ON_GPU_ONLY)
def test_healthy_gpu_program_passes(name, size):
    require_pass(rehearse_case(ON_GPU_ONLY[name], size))
