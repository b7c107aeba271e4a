"""Asks the real Megatron, on a CPU, whether launches start. One JSON line in, one out.

Each launch plays rank 0 of a fake process group, from argument parsing to the
first forward pass of a narrowed model. Transformer Engine and DeepEP are absent, so a verdict says
nothing of their limits, nor of anything after the MoE router.
"""

import argparse
import contextlib
import copy
import dataclasses
import gc
import io
import json
import logging
import os
import sys
import types
from unittest import mock

from packaging.version import Version

from tools.tables.megatron_core import allow_old_python

allow_old_python()
logging.disable(logging.WARNING)
sys.modules["transformers"] = None  # optional, and seconds to import

import torch  # noqa: E402
from megatron.core import __version__, parallel_state, tensor_parallel, utils  # noqa: E402
from megatron.core import num_microbatches_calculator as batches  # noqa: E402
from megatron.core.datasets.blended_megatron_dataset_config import (  # noqa: E402
    BlendedMegatronDatasetConfig,
)
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec  # noqa: E402
from megatron.core.optimizer import OptimizerConfig  # noqa: E402
from megatron.core.pipeline_parallel import schedules  # noqa: E402
from megatron.core.transformer.moe import router, token_dispatcher  # noqa: E402
from megatron.core.transformer.torch_norm import WrappedTorchNorm  # noqa: E402
from megatron.core.transformer.transformer_block import get_num_layers_to_build  # noqa: E402
from megatron.training import arguments, global_vars, training  # noqa: E402
from megatron.training.utils import get_blend_and_blend_per_split  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402

HAS_CONTAINER = Version(__version__).release >= (0, 21)


class Reached(Exception):
    """Every check before this point has passed."""


def reached(*_args, **_options):
    raise Reached


def stand_in_for_cuda():
    zeros = torch.zeros
    torch.zeros = lambda *shape, **options: zeros(*shape, **{**options, "device": "cpu"})
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = mock.MagicMock
    torch.use_deterministic_algorithms = lambda *_: None
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()
    # The fallback norm refuses sequence parallelism, which Transformer Engine's accepts.
    WrappedTorchNorm.__new__ = lambda _, config, hidden_size, **__: torch.nn.LayerNorm(hidden_size)
    for name in ("fused_dispatch", "hybrid_ep_dispatch"):
        setattr(token_dispatcher, name, reached)
    token_dispatcher.set_deepep_num_sms = lambda _: None
    # The precision-aware optimizer looks only at this signature.
    adam = lambda master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad: None  # noqa: E731
    sys.modules["transformer_engine.pytorch.optimizers"] = types.SimpleNamespace(FusedAdam=adam)
    router.TopKRouter.forward = schedules.get_model_type = reached


def validated(launch):
    major, minor = launch["capability"]
    probe = types.SimpleNamespace(name="fake", major=major, minor=minor)
    torch.cuda.get_device_properties = lambda *_: probe
    torch.cuda.get_device_capability = lambda *_: (major, minor)
    for name in ("CUDA_DEVICE_MAX_CONNECTIONS", "NCCL_ALGO"):
        os.environ.pop(name, None)
    os.environ.update(launch["env"], RANK="0", WORLD_SIZE=str(launch["world"]))
    sys.argv = ["pretrain_gpt.py", *launch["argv"]]
    args = copy.deepcopy(arguments.parse_args())  # the parser's default lists are shared
    arguments.validate_args(args)
    batches.init_num_microbatches_calculator(
        rank=0,
        rampup_batch_size=getattr(args, "rampup_batch_size", None),
        global_batch_size=args.global_batch_size,
        micro_batch_size=args.micro_batch_size,
        data_parallel_size=args.data_parallel_size,
        decrease_batch_size_if_needed=args.decrease_batch_size_if_needed,
    )
    args.apply_rope_fusion = False  # it needs Transformer Engine
    args.padded_vocab_size = 1024
    if HAS_CONTAINER:
        from megatron.training import argument_utils

        model = argument_utils.gpt_config_from_args(args)
        container = argument_utils.pretrain_cfg_container_from_args(args, model)
        container.finalize()
        training.get_run_config = lambda: container
    global_vars.set_args(args)
    if not HAS_CONTAINER:
        training.update_train_iters(args)
        args.iteration = 0
        training.get_train_valid_test_num_samples()
        names = {field.name for field in dataclasses.fields(OptimizerConfig)}
        OptimizerConfig(**{name: getattr(args, name) for name in names & set(vars(args))})
    if not args.skip_train:
        training.get_optimizer_param_scheduler(types.SimpleNamespace(param_groups=[]))
    batches.update_num_microbatches(0, consistency_check=True)
    blend, per_split = get_blend_and_blend_per_split(args)
    data = BlendedMegatronDatasetConfig(
        1, args.seq_length, blend=blend, blend_per_split=per_split, split=args.split
    )
    if HAS_CONTAINER:
        data.validate_without_tokenizer()
    # The others would read or download files.
    if not (args.tokenizer_model or args.tokenizer_type.startswith(("GPT2", "Bert"))):
        global_vars._build_tokenizer(*[container] if HAS_CONTAINER else [], args)
    return args


def form_groups(args):
    torch.distributed.init_process_group(
        "fake", rank=0, world_size=args.world_size, store=FakeStore()
    )
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.virtual_pipeline_model_parallel_size,
        context_parallel_size=args.context_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
        order="tp-cp-ep-pp-dp" if args.use_tp_pp_dp_mapping else "tp-cp-ep-dp-pp",
        create_gloo_process_groups=False,
        hierarchical_context_parallel_sizes=args.hierarchical_context_parallel_sizes,
        num_distributed_optimizer_instances=args.num_distributed_optimizer_instances,
    )


def layers_built(config):
    total = 0
    for rank in range(config.pipeline_model_parallel_size):
        parallel_state.set_pipeline_model_parallel_rank(rank)
        chunks = config.virtual_pipeline_model_parallel_size
        for chunk in range(chunks) if chunks else [None]:
            total += max(0, get_num_layers_to_build(config, vp_stage=chunk))
    parallel_state.set_pipeline_model_parallel_rank(0)
    return total


def narrow(size, ranks):
    """A small size with the same remainder."""
    return size and size % (4 * ranks) + 4 * ranks


def first_step(args, config):
    ranks, chunks = config.tensor_model_parallel_size, config.virtual_pipeline_model_parallel_size
    is_local = args.transformer_impl == "local"
    off = "bf16 fp16 moe_grouped_gemm gradient_accumulation_fusion masked_softmax_fusion"
    off += " persist_layer_norm bias_activation_fusion bias_dropout_fusion perform_initialization"
    vars(config).update(
        dict.fromkeys(off.split(), False),
        hidden_size=config.num_attention_heads * 4,
        kv_channels=4,
        ffn_hidden_size=narrow(config.ffn_hidden_size, ranks),
        moe_ffn_hidden_size=narrow(config.moe_ffn_hidden_size, config.expert_tensor_parallel_size),
        use_cpu_initialization=True,
        params_dtype=torch.float32,
        fp8=None,
        fp8_param=False,
        context_parallel_size=config.context_parallel_size if is_local else 1,
        transformer_impl="local",
        recompute_granularity=None,
        hidden_dropout=0.0,
        attention_dropout=0.0,
    )
    chunk = 0 if chunks else None
    length = narrow(args.seq_length // args.context_parallel_size, ranks)
    if config.num_moe_experts:
        get_gpt_decoder_block_spec(config, use_transformer_engine=False, vp_stage=chunk)
    # Every rank has layers of its own; a few, of each kind, stand for them all.
    vars(config).update(
        num_layers=2 * config.pipeline_model_parallel_size * (chunks or 1),
        moe_layer_freq=2 if isinstance(config.moe_layer_freq, list) else config.moe_layer_freq,
        pipeline_model_parallel_layout=None,
        num_layers_in_first_pipeline_stage=None,
        num_layers_in_last_pipeline_stage=None,
        account_for_embedding_in_pipeline_split=False,
        account_for_loss_in_pipeline_split=False,
    )
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, use_transformer_engine=False, vp_stage=chunk),
        vocab_size=16 * ranks,
        max_sequence_length=length,
        post_process=False,
        vp_stage=chunk,
    )
    if chunks:
        with contextlib.suppress(Reached):
            schedules.get_forward_backward_func()(
                forward_step_func=reached,
                data_iterator=[None] * chunks,
                model=[model] * chunks,
                num_microbatches=batches.get_num_microbatches(),
                seq_length=length,
                micro_batch_size=1,
            )
    tokens = torch.zeros(1, length, dtype=torch.long)
    with contextlib.suppress(Reached):
        model(tokens, tokens, torch.zeros(1, 1, length, length, dtype=torch.bool))


def verdict(launch):
    try:
        with mock.patch.object(utils, "get_te_version", lambda: Version(launch["engine"])):
            args = validated(launch)
            form_groups(args)
            config = arguments.core_transformer_config_from_args(args)
        facts = {
            "layers": layers_built(config),
            "query_groups": config.num_query_groups,
            "dispatcher": config.moe_token_dispatcher_type,
        }
        first_step(args, config)
    except (Exception, SystemExit) as refusal:
        return {"refusal": f"{type(refusal).__name__}: {refusal}"[:300]}
    return {"refusal": None, **facts}


@contextlib.contextmanager
def forgetting():
    """Undo what a launch leaves behind, which is several times quicker than a fork for each."""
    with contextlib.ExitStack() as stack:
        for state in (os.environ, *map(vars, (parallel_state, batches, global_vars))):
            stack.enter_context(mock.patch.dict(state))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def serve():
    stand_in_for_cuda()
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    parser.print_usage = lambda *_: None
    arguments.add_megatron_arguments = lambda _: parser  # built once, since that is slow
    arguments._print_args = lambda *_: None
    gc.freeze()
    for line in sys.stdin.readlines():  # Megatron's exit() closes it
        with forgetting():
            answer = verdict(json.loads(line))
        print(json.dumps(answer))


if __name__ == "__main__":
    serve()
