"""The fused optimizer, and the kernels that work on many tensors at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainguard.rehearsal.stand_ins import not_computed
from trainguard_megatron.stand_ins.extensions.kernels import result


class FusedAdam(torch.optim.Optimizer):  # type: ignore[misc]
    # Megatron looks for some of these names in the signature.
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        **_options: Any,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "bias_correction": True})
        self.master_weights, self.use_decoupled_grad = master_weights, use_decoupled_grad
        self.store_param_remainders = (
            store_param_remainders and master_weight_dtype == torch.float32
        )
        self._dtypes = {"exp_avg": exp_avg_dtype, "exp_avg_sq": exp_avg_sq_dtype}
        if master_weights:
            self._dtypes["master_param"] = master_weight_dtype

    def initialize_state(self, parameter: Tensor, *_: Any) -> None:
        for name, dtype in self._dtypes.items():
            is_remainder = name == "master_param" and self.store_param_remainders
            if is_remainder and parameter.dtype == torch.bfloat16:
                dtype = torch.int16
            self.state[parameter][name] = torch.zeros_like(parameter, dtype=dtype)

    def get_unscaled_state(self, parameter: Tensor, name: str, **_options: Any) -> Tensor:
        state = self.state[parameter][name]
        return state if state.dtype == torch.int16 else state.float()

    def set_scaled_state(self, parameter: Tensor, name: str, value: Tensor) -> None:
        if name not in self.state[parameter]:
            self.initialize_state(parameter)
        self.state[parameter][name].copy_(value)

    def step(self, closure: Any = None, grad_scaler: Any = None) -> None:
        for group in self.param_groups:
            if group["params"]:
                group["step"] = group.get("step", 0) + 1
            for parameter in group["params"]:
                if not self.state[parameter]:
                    self.initialize_state(parameter)
                name = "decoupled_grad" if self.use_decoupled_grad else "grad"
                if (gradient := getattr(parameter, name, None)) is not None:
                    written = [parameter, *self.state[parameter].values()]
                    not_computed(written, [parameter, gradient])


def multi_tensor_applier(kernel: Callable[..., Any], overflow: Tensor, *arguments: Any) -> Any:
    return kernel(0, overflow, *arguments)


def multi_tensor_l2norm(_chunk: int, overflow: Tensor, lists: Any, *_: Any) -> tuple[Tensor, None]:
    return result((1,), torch.float32, lists[0] or [overflow]), None


def multi_tensor_scale(_chunk: int, _overflow: Tensor, lists: Any, _scale: Any) -> None:
    for source, target in zip(*lists, strict=True):
        not_computed([target], [source])
