"""The shape of a decoder, and the parameters that follow from it."""

from __future__ import annotations

from typing import NamedTuple


class Experts(NamedTuple):
    number: int
    top_k: int
    ffn: int
    # The layers, counted from 0, that have experts in place of a dense MLP.
    layers: frozenset[int]
    shared_ffn: int = 0
    shared_gate: bool = False
    # Whether the experts' outputs are weighted in fp32.
    fp32_weights: bool = False


class Latent(NamedTuple):
    """Multi-head latent attention. The model's `head_dim` includes `rope_dim`."""

    query_rank: int | None
    kv_rank: int
    rope_dim: int
    value_dim: int


class Tensor(NamedTuple):
    """One parameter. `name` is that of its module in a Llama, whatever the model calls it."""

    name: str
    rows: int
    columns: int = 1
    # How tensor and expert parallelism cut it: not at all, "tensor" or "expert".
    cut: str | None = None

    @property
    def is_linear(self) -> bool:
        """Whether this is a matrix inside a layer, which is what quantization and FP8 apply to."""
        return "_proj" in self.name or self.name == "experts"


def elements(tensors: list[Tensor]) -> int:
    return sum(tensor.rows * tensor.columns for tensor in tensors)


class Model(NamedTuple):
    kind: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    tied: bool = False
    gated: bool = True
    # Of "qkv", "out", "mlp" and "norm".
    biases: tuple[str, ...] = ()
    learned_positions: int = 0
    # "rms" scales after casting back from fp32, "rms-fp32" before; "fused" is a single kernel.
    norm: str = "rms"
    norms_before: bool = True
    norms_after: bool = False
    # Queries and keys are normalised by "head", or over their "whole" width.
    qk_norm: str | None = None
    # Whether one matrix holds q, k and v, and one the gate and the up projection.
    merged: bool = False
    capped_scores: bool = False
    capped_logits: bool = False
    experts: Experts | None = None
    latent: Latent | None = None
    # "plain" is torch's cross entropy. "in-place" works on one fp32 copy of the logits, "compiled"
    # on two, and "no-copy" on the logits themselves. "fused" never holds all of them at once.
    loss: str = "plain"
    # Whether unfused attention computes its softmax in fp32.
    fp32_softmax: bool = True
    # Where dropout keeps a mask: in "attention", and on the "hidden" states.
    dropout: tuple[str, ...] = ()
    # The extra layers of multi-token prediction. Each computes logits of its own.
    prediction_layers: int = 0
    # The parameters outside the decoder, such as those of a vision tower.
    other_parameters: int = 0
    # The bytes of a weight in the checkpoint, if that is known.
    stored_bytes: int | None = None

    @classmethod
    def of_size(cls, kind: str, parameters: int) -> Model:
        """Return a model of which only the number of parameters is known."""
        return cls(kind, 0, 0, 0, 0, 0, 0, 0, other_parameters=parameters)

    @property
    def shape_known(self) -> bool:
        return self.layers > 0

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    def _linear(self, name: str, rows: int, columns: int, bias: str = "") -> list[Tensor]:
        weight = [Tensor(name, rows, columns, "tensor")]
        cut = None if name in ("o_proj", "down_proj") else "tensor"  # these are cut by column
        return weight + [Tensor("bias", rows, 1, cut)] * (bias in self.biases)

    def norm_tensors(self, width: int) -> list[Tensor]:
        return [Tensor("norm", width)] * (1 + ("norm" in self.biases))

    def embedding(self) -> list[Tensor]:
        positions = [Tensor("positions", self.learned_positions, self.hidden)]
        return self.head() + positions * bool(self.learned_positions)

    def head(self) -> list[Tensor]:
        return [Tensor("vocabulary", self.vocab, self.hidden, "tensor")]

    def attention_in(self) -> list[Tensor]:
        query, key = self.heads * self.head_dim, self.kv_heads * self.head_dim
        if self.latent:
            return self._latent_in(self.latent, query)
        widths = {"q_proj": query, "k_proj": key, "v_proj": key}
        if self.merged:
            widths = {"qkv_proj": query + 2 * key}
        tensors = [t for n, w in widths.items() for t in self._linear(n, w, self.hidden, "qkv")]
        for width in (query, key) if self.qk_norm else ():
            tensors += self.norm_tensors(self.head_dim if self.qk_norm == "head" else width)
        return tensors

    def _latent_in(self, latent: Latent, query: int) -> list[Tensor]:
        expanded = self.heads * (self.head_dim - latent.rope_dim + latent.value_dim)
        tensors = [
            Tensor("kv_a_proj_with_mqa", latent.kv_rank + latent.rope_dim, self.hidden),
            *self._linear("kv_b_proj", expanded, latent.kv_rank),
            *self.norm_tensors(latent.kv_rank) * bool(self.qk_norm),
        ]
        if not latent.query_rank:
            return tensors + self._linear("q_proj", query, self.hidden)
        return [
            *tensors,
            Tensor("q_a_proj", latent.query_rank, self.hidden),
            *self._linear("q_b_proj", query, latent.query_rank),
            *self.norm_tensors(latent.query_rank) * bool(self.qk_norm),
        ]

    def attention_out(self) -> list[Tensor]:
        return self._linear("o_proj", self.hidden, self.heads * self.value_dim, "out")

    def mlp_in(self, ffn: int) -> list[Tensor]:
        if self.gated and self.merged:
            return self._linear("gate_up_proj", 2 * ffn, self.hidden, "mlp")
        names = ("gate_proj", "up_proj") if self.gated else ("up_proj",)
        return [tensor for name in names for tensor in self._linear(name, ffn, self.hidden, "mlp")]

    def mlp_out(self, ffn: int) -> list[Tensor]:
        return self._linear("down_proj", self.hidden, ffn, "mlp")

    def experts_in(self, experts: Experts) -> list[Tensor]:
        """The experts of a layer are stacked in one tensor, a row each."""
        return self._stacked(experts, self._replace(merged=True).mlp_in(experts.ffn))

    def experts_out(self, experts: Experts) -> list[Tensor]:
        return self._stacked(experts, self.mlp_out(experts.ffn))

    @staticmethod
    def _stacked(experts: Experts, one: list[Tensor]) -> list[Tensor]:
        return [Tensor("experts", experts.number, t.rows * t.columns, "expert") for t in one]

    def router(self, experts: Experts) -> list[Tensor]:
        gate = [Tensor("shared_gate", 1, self.hidden)] * experts.shared_gate
        return [Tensor("router", experts.number, self.hidden), *gate]

    def layer(self, sparse: bool) -> list[Tensor]:
        tensors = self.attention_in() + self.attention_out()
        tensors += self.norm_tensors(self.hidden) * 2 * (self.norms_before + self.norms_after)
        ffn = self.ffn
        if sparse and (experts := self.experts):
            tensors += self.router(experts) + self.experts_in(experts) + self.experts_out(experts)
            ffn = experts.shared_ffn
        return tensors + (self.mlp_in(ffn) + self.mlp_out(ffn) if ffn else [])

    def prediction(self) -> list[Tensor]:
        """All the layers of multi-token prediction. They share the embedding and the head."""
        if not self.prediction_layers:
            return []
        joining = self._linear("eh_proj", self.hidden, 2 * self.hidden)
        layer = self.layer(self.is_sparse(self.layers - 1))
        return (layer + joining + self.norm_tensors(self.hidden) * 3) * self.prediction_layers

    def parameter_count(self) -> int:
        sparse = sum(map(self.is_sparse, range(self.layers)))
        ends = self.embedding() + self.norm_tensors(self.hidden) + self.head() * (not self.tied)
        dense = (self.layers - sparse) * elements(self.layer(False))
        extra = elements(self.prediction()) + self.other_parameters
        return elements(ends) + dense + sparse * elements(self.layer(True)) + extra
