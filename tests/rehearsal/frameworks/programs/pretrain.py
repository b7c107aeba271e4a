"""Pretrains a GPT model on mock data with Megatron-LM's trainer."""

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.training import get_args, pretrain
from megatron.training.arguments import core_transformer_config_from_args


class Tokens(torch.utils.data.Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        args, generator = get_args(), torch.Generator().manual_seed(index)
        return {"text": torch.randint(args.vocab_size, (args.seq_length + 1,), generator=generator)}


def build_model(pre_process=True, post_process=True, vp_stage=None, config=None, **_):
    args = get_args()
    config = config or core_transformer_config_from_args(args)
    uses_engine = args.transformer_impl == "transformer_engine"
    return GPTModel(
        config,
        get_gpt_decoder_block_spec(config, uses_engine, args.normalization, vp_stage=vp_stage),
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        vp_stage=vp_stage,
    )


def average(losses):
    loss = losses.float().mean()
    return loss, {"lm loss": loss.detach().clone().view(1)}


def forward_step(batches, model):
    batch = next(batches) if parallel_state.get_tensor_model_parallel_rank() == 0 else None
    text = tensor_parallel.broadcast_data(["text"], batch, torch.int64)["text"]
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    return model(tokens, positions, None, labels=labels), average


def build_datasets(sizes, vp_stage=None):
    return tuple(map(Tokens, sizes))


pretrain(build_datasets, build_model, ModelType.encoder_or_decoder, forward_step)
