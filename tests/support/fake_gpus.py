"""Answers the device probes as a GPU node would. Groups, meshes and sharding stay real.

The changes last as long as the process, so call this in a worker or a forked child.
"""

import os
import sys
from types import SimpleNamespace

# What the device probe returns: the name, and the major and minor compute capability.
B300 = "NVIDIA B300 SXM6 AC", 10, 3
B200_VARIANT = "NVIDIA B200 SXM", 10, 0
GB200 = "NVIDIA GB200", 10, 0
H100 = "NVIDIA H100 80GB HBM3", 9, 0
A100 = "NVIDIA A100-SXM4-80GB", 8, 0
L40S = "NVIDIA L40S", 8, 9
V100 = "Tesla V100-SXM2-32GB", 7, 0
P100 = "Tesla P100-PCIE-16GB", 6, 0
FUTURE = "NVIDIA X900", 13, 0


def fake_gpus(count=None, model=None, *, initialized=False, accelerate_backend=None):
    """Each argument that is left out leaves its probes as they are.

    count: how many GPUs the node has.
    model: one of the tuples above.
    initialized: whether CUDA counts as started. trainguard asks for the model only then.
    accelerate_backend: "gloo" or "fake". Accelerate then takes its multi-GPU path over it.
    """
    import torch

    if count is not None:
        torch.cpu.device_count = lambda: count
        torch.cuda._device_count_nvml = lambda: count  # what a CUDA build is asked
    if model is not None:
        name, major, minor = model
        properties = SimpleNamespace(name=name, major=major, minor=minor)
        torch.cuda.get_device_properties = lambda *_: properties
        torch.cuda.get_device_capability = lambda *_: (major, minor)
    if initialized:
        torch.cuda.is_initialized = lambda: True
    if model is not None or accelerate_backend:
        torch.cuda.current_device = lambda: "cpu"
    if accelerate_backend:
        _run_accelerate_on_cpu(accelerate_backend)


def _run_accelerate_on_cpu(backend):
    import accelerate
    import torch
    from torch.distributed.fsdp import _init_utils

    current = accelerate.PartialState._prepare_backend
    original = getattr(current, "original", current)

    def prepare_backend(*args, **kwargs):
        if "LOCAL_RANK" in os.environ:
            return backend, accelerate.DistributedType.MULTI_GPU
        return original(*args, **kwargs)

    prepare_backend.original = original
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    accelerate.PartialState._prepare_backend = prepare_backend
    # sync_module_states refuses CPU tensors, in torch and in each release of Accelerate.
    _init_utils._check_module_states_for_sync_module_states = lambda states: None
    plugins = sys.modules["accelerate.utils.dataclasses"]
    plugins.get_torch_accelerator_backend = lambda: ("cuda", torch.cuda)
    plugins.is_cuda_available = lambda: True
    torch.Tensor.cuda = lambda tensor: tensor
