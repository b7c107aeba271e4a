"""What a launch trains, and how the GPUs hold it. Plugins describe this, and the core estimates."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from trainguard.cost.model import Model, Tensor

_DEFAULT = "AdamW with foreach kernels"
# Words in the names of optimizers that project their moments, narrow them or keep them elsewhere.
_LEANER = ("galore", "apollo", "anyprecision", "cpu")
# When two descriptions are merged, these fields are False if either says so.
_CLAIMS = ("trains_all", "state_backed", "peak_backed")
# These fields hold the entries of both.
_LISTS = ("assumptions", "doubts", "omissions", "possible_savings", "unread")


class Share(NamedTuple):
    """Bytes per parameter, divided among `ranks` GPUs."""

    bytes: float = 0
    ranks: int = 1


class Gathering(NamedTuple):
    """Sharded weights that are gathered for use, a layer at a time, as in FSDP and ZeRO-3."""

    ranks: int
    reshard_after_forward: bool = True
    per_layer: bool = True
    # Whether the embedding and the head stay gathered from the forward pass to the end.
    ends_stay: bool = False
    # Whether a tensor is sharded by rows, padded to a multiple of the ranks, and then copied out
    # of the buffer that it was gathered in. FSDP2 does this.
    by_rows: bool = False
    # Whether gradients stay whole until the last micro-batch of a step.
    defers_reduction: bool = False
    # Whether the shards are then reduced across replicas. The inputs of that reduction are kept
    # until the backward pass ends.
    replicated: bool = False
    # Whether the backward pass gathers the next layer while it computes the present one.
    prefetches: bool = True
    # Whether the gradients of a unit are concatenated into one flat tensor, as in FSDP1.
    flat: bool = False
    # ZeRO-3 gathers a module at a time, and fetches ahead until so many bytes are gathered.
    live_bytes: float = 0


class State(NamedTuple):
    """What a GPU holds for each parameter that trains, and for each that is frozen."""

    name: str
    weights: Share
    gradients: Share
    # Moments, and master weights where those are a second copy.
    optimizer: Share
    frozen: Share
    # The bytes of an element in the forward pass.
    compute_bytes: int = 2
    # Whether fp32 weights are cast for each use, which leaves the residual stream in fp32.
    autocast: bool = False
    # Whether the gradients exist during the forward pass too.
    gradients_stay: bool = False
    # What the optimizer step allocates and frees again, for so many parameters at a time.
    scratch: Share = Share()
    scratch_parameters: float = math.inf
    # Communication buckets: in proportion to the model, and of a fixed size.
    buckets: Share = Share()
    bucket_bytes: int = 0
    gathering: Gathering | None = None
    # The program may choose a narrower type or a leaner optimizer than is assumed. Weights,
    # gradients and optimizer state then take at least this fraction of the sizes above.
    least_share: float = 1.0
    # Buffers that exist only during the backward pass.
    backward_bytes: int = 0
    # What becomes of a gradient that the backward pass makes. "kept": it stays until its unit is
    # reduced. "moved": it goes into a buffer at once. "fused": it is written straight into one.
    new_gradients: str = "kept"
    # The bytes of the temporary copy with which a full bucket of gradients is reduced.
    reduce_copy_bytes: int = 0
    # The copies of `gradients` that exist from the second micro-batch of a step on.
    accumulation_copies: int = 1
    # Whether the optimizer step frees the gradients once it has its own copy in `scratch`.
    step_frees_gradients: bool = False
    # The bytes of an element in the copy from which the norm of each gradient is computed.
    norm_bytes: int = 0
    # A copy of the weights that is made once during the setup, and only if the GPU has room.
    setup_copy: Share = Share()
    # Copies of the weights of linear layers, such as those in FP8.
    weight_copies: Share = Share()
    # What is offloaded to host memory, for a parameter that trains and for a frozen one.
    host: Share = Share()
    host_frozen: Share = Share()
    # Whether the optimizer may keep less on the GPU than `optimizer` says, as a paged one does.
    optimizer_may_shrink: bool = False
    # What has been compared with real tensors: nothing, the "state", or the whole peak, in a
    # "rehearsal" or by torch's "tracker".
    validated: str = ""
    # As in a Workload, but they apply only if this state is the one that is used.
    assumptions: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()

    @property
    def casts(self) -> bool:
        """Whether the trainable weights are cast for each use, as under autocast."""
        return not self.gathering and self.weights.bytes > self.compute_bytes


class Parallel(NamedTuple):
    """The degree of each kind of parallelism."""

    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    expert: int = 1
    expert_tensor: int = 1
    # Whether tensor parallelism also splits the norms and the residual stream.
    sequence: bool = False
    # The model chunks of each pipeline stage, which are also called virtual stages.
    chunks: int = 1
    # The layers of each stage, where they differ.
    stage_layers: tuple[int, ...] = ()
    # The replicas that each get different samples.
    data: int = 1

    @property
    def world_size(self) -> int:
        return self.tensor * self.pipeline * self.context * self.data


class Sharding(NamedTuple):
    """How the data-parallel and context-parallel ranks divide the training state."""

    # As in ZeRO: 1 shards the optimizer state, 2 also the gradients, and 3 also the weights.
    stage: int = 0
    # The ranks of one shard group. Under hybrid sharding there are several groups.
    ranks: int = 1
    offload_optimizer: bool = False
    offload_weights: bool = False


class Lora(NamedTuple):
    rank: int
    # Names of modules, or "all-linear".
    targets: tuple[str, ...]

    def adapts(self, tensor: Tensor) -> bool:
        return "_proj" in tensor.name and not {tensor.name, "all-linear"}.isdisjoint(self.targets)


class Optimizer(NamedTuple):
    """The bytes of its state and of its step's temporaries, for each fp32 parameter."""

    state_bytes: float = 8
    scratch_bytes: float = 4
    # False if the optimizer may keep less than this on the GPU.
    modelled: bool = True

    @classmethod
    def assumed(cls, name: str | None) -> tuple[Optimizer, str]:
        """Return the optimizer with a name such as "FusedAdam", and a phrase that describes it."""
        key = (name or "adamw_torch").lower()
        moments = 2 if "adam" in key or "lamb" in key else 1 if "lion" in key else 0
        if key in ("adamw_torch", "adamw_hf"):
            return cls(), _DEFAULT
        if any(word in key for word in _LEANER) or not (moments or key in ("sgd", "adafactor")):
            return cls(modelled=False), f"{_DEFAULT} in place of {name}, which is not modelled"
        size = 0.5 if "4bit" in key else 1 if "8bit" in key else 4
        if "paged" in key:
            return cls(moments * size, 0, False), f"{name}, with all of its state on the GPU"
        return cls(moments * size, 0), f"{name}, with no temporaries in its step"


class Workload(NamedTuple):
    """A plugin leaves out what it does not know, and other plugins may fill that in."""

    state: State | None = None
    model: Model | None = None
    # In place of `model`: a folder or an id that the hook `trainguard_model` can look up.
    model_name: str | None = None
    parallel: Parallel | None = None
    seq_len: int | None = None
    micro_batch: int | None = None
    # Micro-batches in an optimizer step.
    accumulation: int | None = None
    # How many layers of each pipeline stage are recomputed; True for all of them.
    recompute: int | bool | None = None
    lora: Lora | None = None
    # Whether attention builds its matrix of scores. By default, only if the architecture must.
    eager_attention: bool | None = None
    # True if the launch proves that every parameter of exactly this model trains.
    trains_all: bool | None = None
    # True if no verdict may rest on the estimate. `doubts` says the same, and gives the reason.
    doubtful: bool | None = None
    # Whether the state, and the whole peak, have been compared with the tensors of a real run.
    # By default `State.validated` decides.
    state_backed: bool | None = None
    peak_backed: bool | None = None
    # Phrases for the user, such as "balanced routing".
    assumptions: tuple[str, ...] = ()
    sharding: Sharding | None = None
    # In place of `state`: a function that builds it from the merged workload, for any layout.
    build_state: Callable[[Workload], State] | None = None
    # Whether only the attention scores are recomputed, which is called selective recomputation.
    recompute_attention: bool | None = None
    # The parts of each layer that are recomputed: "norm", "latent projection", "mlp", "experts"
    # or "expert activation".
    recomputed_parts: frozenset[str] | None = None
    # Whether linear layers compute in FP8.
    fp8: bool | None = None
    # 4 or 8 if the frozen weights of linear layers are quantized, as in QLoRA.
    quantization_bits: int | None = None
    # The fields of `model` that the launch replaces, such as {"loss": "fused"}.
    kernels: dict[str, Any] | None = None
    # The communication that runs during computation: "gradients", "parameters" or "tensor".
    overlaps: frozenset[str] | None = None
    # True if `seq_len` is only a limit, and the real batches may be much shorter.
    may_be_shorter: bool | None = None
    # Whether torch.compile fuses the kernels.
    compiled: bool | None = None
    # The optimizer steps of the whole job.
    steps: int | None = None
    # True if the program's source suggests that it saves memory by itself, as by freezing layers.
    may_need_less: bool | None = None
    # Clauses that say why the estimate may be too high or too low. There is then no verdict.
    doubts: tuple[str, ...] = ()
    # Clauses that say what the estimate leaves out. It can then show only that a job does not fit.
    omissions: tuple[str, ...] = ()
    # The savings, "recomputation" or "fused loss", that may be on although they are counted as off.
    # A verdict is given only if it holds both with them and without them.
    possible_savings: tuple[str, ...] = ()
    # The fields, such as "seq_len", that the launch sets to a value that could not be read.
    unread: tuple[str, ...] = ()
    # True for a guess from common flags. It is ignored if another plugin describes the whole job.
    fallback: bool = False

    @property
    def global_batch(self) -> int:
        """The sequences of one optimizer step, on all GPUs together."""
        replicas = self.parallel.data if self.parallel else 1
        return (self.micro_batch or 1) * (self.accumulation or 1) * replicas

    def over(self, other: Workload) -> Workload:
        """Return this description, with its gaps filled from `other`."""
        pairs = zip(self, other, strict=True)
        merged = Workload._make(theirs if ours is None else ours for ours, theirs in pairs)
        both: dict[str, Any] = {key: getattr(self, key) + getattr(other, key) for key in _LISTS}
        both |= {key: False for key in _CLAIMS if getattr(other, key) is False}
        if self.state:
            both["build_state"] = self.build_state
        return merged._replace(**both)

    def with_layout(self, **changes: Any) -> Workload:
        """Return a copy with other fields, and with the state that its framework then keeps."""
        changed = self._replace(**changes)
        return changed._replace(state=self.build_state(changed)) if self.build_state else changed


def replicated(
    optimizer: Optimizer, ranks: int, compute_bytes: int, weight_bytes: int = 4
) -> State:
    """Return the state on one GPU, or under DDP, whose buckets are a copy of the gradients."""
    weights, scale = Share(weight_bytes), weight_bytes / 4
    return State(
        f"DDP over {ranks} GPUs" if ranks > 1 else "one GPU",
        weights,
        weights,
        # The moments have the type of the weights, unless they are quantized.
        Share(optimizer.state_bytes * (scale if optimizer.state_bytes >= 4 else 1)),
        frozen=weights,
        compute_bytes=min(compute_bytes, weight_bytes),
        autocast=compute_bytes < weight_bytes,
        scratch=Share(optimizer.scratch_bytes * scale),
        buckets=weights if ranks > 1 else Share(),
        least_share=2 / weight_bytes,
        optimizer_may_shrink=not optimizer.modelled,
    )
