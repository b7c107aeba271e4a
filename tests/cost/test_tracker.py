"""Estimates against the real transformers models, and against torch's memory tracker."""

import pytest

from tests.cost.cases import DENSE, SPARSE, Case, config, estimate, random_case
from trainguard_transformers.checkpoints.architectures import model_of

pytestmark = pytest.mark.frameworks

SMALL = config("llama", 512, 1792, 2, 8, 2, 2048)
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
# Their classes have no usable default for these.
UNSET = {"deepseek_v2": {"num_experts_per_tok": 6}, "ministral": {"head_dim": 128}}
# One for each moment at which the peak can come.
CASES = {
    "optimizer step": Case({**SMALL, "num_hidden_layers": 4}, 1, 16),
    "forward pass": Case({**SMALL, "intermediate_size": 4096}, 64, 16, reshard=False),
    "backward pass": Case(SMALL, 8, 4096, recompute=True),
}


@pytest.mark.parametrize("moment", CASES)
def test_the_peak_at_each_moment(moment, tmp_path):
    from tests.cost.tracker import peak_bytes

    record = estimate(CASES[moment], tmp_path)
    assert record["peak_at"] == moment
    assert record["tensor_bytes"] == pytest.approx(peak_bytes(CASES[moment]), rel=0.02)


@pytest.mark.parametrize("kind", DENSE + SPARSE)
def test_the_peak_of_a_random_job_of_each_architecture(kind, tmp_path):
    from tests.cost.tracker import peak_bytes

    cases = map(random_case, range(5000, 9000))
    wanted = {"model_type": kind, "num_hidden_layers": 2}.items()
    case = next(c for c in cases if wanted <= c.config.items() and c.accumulation == 1)
    assert estimate(case, tmp_path)["tensor_bytes"] == pytest.approx(peak_bytes(case), rel=0.05)


@pytest.mark.parametrize(
    "changes",
    [
        {"fsdp": False, "world": 1, "recompute": True},
        {"fsdp": False, "world": 1, "loaded": "bfloat16", "lora_targets": ("all-linear",)},
        {"lora_targets": ("q_proj", "v_proj")},
    ],
    ids=["one GPU", "LoRA on one GPU", "LoRA under FSDP2"],
)
def test_the_peak_of_small_jobs(changes, tmp_path):
    from tests.cost.tracker import peak_bytes

    case = Case({**SMALL, "vocab_size": 8000}, 8, 1024)._replace(**changes)
    record = estimate(case, tmp_path)
    assert "tracker" in record["evidence"]
    assert record["tensor_bytes"] == pytest.approx(peak_bytes(case), rel=0.05)


def test_accumulation_keeps_whole_gradients(tmp_path):
    from tests.cost.tracker import peak_bytes

    case = Case({**SMALL, "tie_word_embeddings": True}, 16, 128, accumulation=3)
    size = estimate(case, tmp_path)["tensor_bytes"]
    assert size == pytest.approx(peak_bytes(case), rel=0.05)
    assert size > 1.2 * estimate(case._replace(accumulation=1), tmp_path)["tensor_bytes"]


def real_count(settings):
    import torch

    from tests.cost.tracker import build

    with torch.device("meta"):
        return build(settings).num_parameters()


@pytest.mark.parametrize(
    "kind", [*DENSE, *SPARSE, "deepseek_v2", "deepseek_v3", "gpt2", "gpt_neox"]
)
def test_parameter_counts_of_each_default_model(kind):
    from transformers import AutoConfig

    saved = AutoConfig.for_model(kind).to_dict()
    saved.pop("layer_types", None)
    saved.pop("no_rope_layers", None)
    saved["n_layer" if kind == "gpt2" else "num_hidden_layers"] = 4
    saved |= UNSET.get(kind, {})
    assert model_of(saved).parameter_count() == real_count(saved)


@pytest.mark.parametrize(
    "settings",
    [
        *({"model_type": kind, **UNSET.get(kind, {})} for kind in DENSE),
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 48},
        {"model_type": "qwen3", "attention_bias": True},
        {"model_type": "qwen3_moe", "num_experts": 6, "mlp_only_layers": [0], **EXPERTS},
        {"model_type": "qwen3_moe", "num_experts": 6, "decoder_sparse_step": 2, **EXPERTS},
    ],
    ids=str,
)
def test_parameter_counts_of_sparse_configs(settings):
    """What is left out has the default of the config's class."""
    settings = {**config("llama", 512, 768, 3, 32, 0, 1000), **settings}
    del settings["num_key_value_heads"]
    assert model_of(settings).parameter_count() == real_count(settings)


def test_a_nested_config_has_the_defaults_of_its_class():
    import torch
    from transformers import AutoConfig, Gemma3ForCausalLM

    text = {"model_type": "gemma3_text", "hidden_size": 64, "intermediate_size": 96}
    settings = {"model_type": "gemma3", "text_config": {**text, "num_hidden_layers": 2}}
    model = model_of(settings["text_config"])
    with torch.device("meta"):
        real = Gemma3ForCausalLM(AutoConfig.for_model(**settings).text_config)
    assert model.parameter_count() == real.num_parameters()
