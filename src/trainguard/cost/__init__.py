"""What a launch costs: the memory of each GPU, and the time of its collectives."""

from trainguard.cost.explain import quote_sharding, quote_wrapping
from trainguard.cost.model import Experts, Latent, Model
from trainguard.cost.workload import (
    Gathering,
    Lora,
    Optimizer,
    Parallel,
    Sharding,
    Share,
    State,
    Workload,
    replicated,
)

__all__ = [
    "Experts",
    "Gathering",
    "Latent",
    "Lora",
    "Model",
    "Optimizer",
    "Parallel",
    "Sharding",
    "Share",
    "State",
    "Workload",
    "quote_sharding",
    "quote_wrapping",
    "replicated",
]
