"""Builds one rank's model, gradient buffers and optimizer with the real Megatron, on a CPU.

The argument is JSON: [[world, rank, flags], ...]. For each, a line gives the parameters that the
rank has and the bytes that it holds after an optimizer step. The other ranks are pretended.
"""

import dataclasses
import gc
import io
import json
import os
import sys
import traceback
from unittest import mock

from tests.megatron.oracle import framework as oracle

# isort: split
import torch
from megatron.core import distributed, optimizer, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.training import arguments
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.cost.live_tensors import bytes_since, live_storages


def norm(_, config, hidden_size, **__):
    return getattr(torch.nn, config.normalization)(hidden_size)


def cuda_type_name(tensor, dtype=None, real=torch.Tensor.type):
    """The optimizer tells parameters apart by the names of CUDA's types."""
    return real(tensor, dtype) if dtype else real(tensor).replace(".", ".cuda.")


def on_cpu(make):
    return lambda *values, **options: make(*values, **{**options, "device": "cpu"})


def gather_copies(gathered, own, group=None):
    gathered[:] = [own] * len(gathered)


def from_args(kind, args, **more):
    names = (field.name for field in dataclasses.fields(kind))
    return kind(**{name: getattr(args, name) for name in names if hasattr(args, name)} | more)


def build(world, rank, flags):
    launch = {"capability": (9, 0), "env": {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}}
    args = oracle.validated({**launch, "world": world, "argv": flags})
    with mock.patch.object(torch.distributed, "init_process_group"):
        torch.distributed.distributed_c10d.init_process_group(
            "fake", rank=rank, world_size=world, store=FakeStore()
        )
        oracle.form_groups(args)
    config = arguments.core_transformer_config_from_args(args)
    config.use_cpu_initialization, config.gradient_accumulation_fusion = True, False
    before = live_storages()
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, False, normalization=args.normalization),
        vocab_size=args.vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
    )
    count = sum(each.numel() for each in model.parameters())
    if args.bf16:
        model = Float16Module(config, model)
    wide = args.accumulate_allreduce_grads_in_fp32
    buffers = from_args(distributed.DistributedDataParallelConfig, args, grad_reduce_in_fp32=wide)
    model = distributed.DistributedDataParallel(config, buffers, model)
    adam = optimizer.get_megatron_optimizer(
        from_args(optimizer.OptimizerConfig, args), [model], use_gloo_process_groups=False
    )
    for part in getattr(adam, "chained_optimizers", [adam]):
        part.prepare_grads()
        part.optimizer.step()
        part.zero_grad()
    return count, bytes_since(before)


if __name__ == "__main__":
    oracle.stand_in_for_cuda()
    WrappedTorchNorm.__new__ = norm
    torch.tensor = on_cpu(torch.tensor)
    # The local attention has no parameters, and cannot take latent attention's head sizes.
    DotProductAttention.__init__ = lambda self, *_, **__: torch.nn.Module.__init__(self)
    torch.Tensor.type = cuda_type_name
    torch.distributed.all_gather_object = gather_copies
    gc.freeze()
    for job in json.loads(sys.argv[1]):
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        out, sys.stdout = sys.stdout, io.StringIO()
        try:
            print(json.dumps(build(*job)), file=out, flush=True)
        except Exception:
            traceback.print_exc()
        os._exit(0)
