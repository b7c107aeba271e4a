"""What one rank does with the real Megatron. Only the device is faked."""

import contextlib
import copy
import importlib.machinery
import importlib.util
import os
import sys
from unittest import mock

from tests.support.fake_gpus import fake_gpus
from tools.tables.megatron_core import allow_old_python

allow_old_python()

import torch  # noqa: E402
from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402
from megatron.core.transformer.moe import fused_a2a, moe_utils, token_dispatcher  # noqa: E402

SHAPE = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "add_bias_linear": False}
MOE = {**SHAPE, "num_moe_experts": 8, "moe_ffn_hidden_size": 16}


def bridge(module):
    """Bridge's own __init__ needs Transformer Engine, so an empty package takes its place."""
    if "megatron.bridge" not in sys.modules:
        spec = importlib.util.find_spec("megatron.bridge")
        sys.modules["megatron.bridge"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"megatron.bridge.{module}")


def dispatch_settings(config):
    return [
        config.moe_token_dispatcher_type,
        config.moe_flex_dispatcher_backend,
        config.moe_shared_expert_overlap,
    ]


def applied(gpu, backend="deepep", importable=True, **settings):
    gate = bridge("training.flex_dispatcher_backend")
    fake_gpus(model=gpu)
    fused_a2a.HAVE_DEEP_EP = importable
    config = TransformerConfig(**{**MOE, "moe_token_dispatcher_type": "alltoall", **settings})
    with mock.patch.object(torch.cuda, "is_available", return_value=True):
        gate.apply_flex_dispatcher_backend(config, backend)
    return config


def apply(gpu, later=None, then="validate", **options):
    """As a recipe: apply, override some settings, and finish a copy of the config."""
    config = copy.deepcopy(applied(gpu, **options))
    vars(config).update(later or {})
    if then == "validate":
        bridge("training.flex_dispatcher_backend").validate_flex_dispatcher_backend(config)
    elif then == "finalize":
        TransformerConfig.__post_init__(config)
    return dispatch_settings(config)


def validate(gpu, backend="deepep"):
    gate = bridge("training.flex_dispatcher_backend")
    fake_gpus(model=gpu)
    flex = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": backend}
    gate.validate_flex_dispatcher_backend(TransformerConfig(**MOE, **flex))
    return "accepted"


def build(config):
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.stream = mock.MagicMock()
    zeros = torch.zeros
    torch.zeros = lambda *shape, **options: zeros(*shape, **{**options, "device": "cpu"})
    # Megatron turns the split sizes into lists only as it copies them from a GPU.
    exchange = token_dispatcher.all_to_all
    token_dispatcher.all_to_all = lambda group, tensor, received, sent, **options: exchange(
        group, tensor, received.tolist(), sent.tolist(), **options
    )
    torch.Tensor.record_stream = lambda *_: None
    moe_utils.te_general_gemm = None  # read even without Transformer Engine
    config.use_cpu_initialization = True
    config.hidden_dropout = config.attention_dropout = 0.0
    torch.manual_seed(0)
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    return GPTModel(config, spec, vocab_size=64, max_sequence_length=8)


def start(**sizes):
    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel(**sizes)


def finish(result):
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return result


def train(sizes, gpu=None, config_first=False, **settings):
    """The losses of three steps of a small GPT."""
    values = {**(MOE if "expert_model_parallel_size" in sizes else SHAPE), **sizes, **settings}
    config = TransformerConfig(**values) if config_first else None
    if gpu:
        fake_gpus(model=gpu, initialized=True)
    start(**sizes)
    model = build(config or TransformerConfig(**values))
    tokens, mask = torch.arange(8)[None], torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
    losses = []
    for _ in range(3):
        loss = model(tokens, tokens, mask, labels=tokens).mean()
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for parameter in filter(lambda each: each.grad is not None, model.parameters()):
                parameter -= 0.1 * parameter.grad
        losses.append(loss.item())
    return finish(losses)


def dispatcher_built(gpu, switched=False, lacking=None, **settings):
    """The dispatcher that a model ends up with. Every rank but `lacking` has DeepEP."""
    size = {"expert_model_parallel_size": int(os.environ["WORLD_SIZE"])}
    if switched:
        config = applied(gpu, importable=int(os.environ["RANK"]) != lacking, **size, **settings)
    else:
        config = TransformerConfig(**MOE, **size, moe_token_dispatcher_type="flex", **settings)
    fake_gpus(model=gpu, initialized=True)
    token_dispatcher.fused_dispatch = token_dispatcher.set_deepep_num_sms = mock.Mock()
    token_dispatcher.hybrid_ep_dispatch = mock.Mock()
    start(**size)
    return finish(type(build(config).decoder.layers[0].mlp.token_dispatcher).__name__)


def configure(**settings):
    TransformerConfig(**{**SHAPE, **settings})
    return "made"


def form_groups(**sizes):
    start(**sizes)
    return finish("formed")


def start_from_flags(argv, gpu, extra=()):
    """Megatron-LM's start-up, as far as the model. Returns the dispatcher and who ran last."""
    from megatron.training import arguments

    sys.argv = ["pretrain_gpt.py", *argv, *(extra if os.environ["RANK"] == "1" else ())]
    fake_gpus(model=gpu)
    args = arguments.parse_args()
    arguments._print_args = lambda *_: None
    arguments.validate_args(args)
    early = arguments.core_transformer_config_from_args(args)  # from 0.18 it precedes the groups
    fake_gpus(model=gpu, initialized=True)
    start(expert_model_parallel_size=args.expert_model_parallel_size)
    print("building the model", file=sys.stderr, flush=True)
    build(early)
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    each_step = arguments.core_transformer_config_from_args(args)  # as pretrain_gpt.py does
    sys.setprofile(None)
    dispatchers = {early.moe_token_dispatcher_type, each_step.moe_token_dispatcher_type}
    return finish([sorted(dispatchers), [name for name in files if "trainguard" in name]])


def validate_recipe(model, train, gpu=None):
    """A real ConfigContainer. The libraries that its module imports and never calls are stubs."""
    for name in (
        *("datasets", "six", "omegaconf", "omegaconf._utils", "triton", "triton.language"),
        *("transformer_engine", "transformer_engine.pytorch"),
    ):
        spec = importlib.machinery.ModuleSpec(name, None)
        sys.modules.setdefault(name, mock.MagicMock(__path__=[], __spec__=spec))
    configs = bridge("training.config")
    dataset = configs.MockGPTDatasetConfig(
        seq_length=64,
        random_seed=1,
        split="98,1,1",
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    provider = configs.GPTModelProvider(**{**SHAPE, "seq_length": 64, **model})
    if gpu:
        fake_gpus(model=gpu, initialized=True)
    configs.runtime_config_update(
        configs.ConfigContainer(
            model=provider,
            train=configs.TrainingConfig(train_iters=10, **train),
            optimizer=configs.OptimizerConfig(lr=1e-3),
            scheduler=configs.SchedulerConfig(start_weight_decay=0.0, end_weight_decay=0.0),
            dataset=dataset,
            logger=configs.LoggerConfig(),
            tokenizer=configs.TokenizerConfig(),
            checkpoint=configs.CheckpointConfig(),
        )
    )
    if not gpu:
        return "valid"
    start(expert_model_parallel_size=provider.expert_model_parallel_size)
    return finish(provider.moe_token_dispatcher_type)
