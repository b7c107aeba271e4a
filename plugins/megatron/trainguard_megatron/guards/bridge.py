"""Guards Bridge's test of the GPU. They react to its result, so a fixed release is not changed."""

from __future__ import annotations

import logging
import sys
from typing import Any, Literal

from trainguard.api import Launch, Setting
from trainguard.hardware import gpu_from_properties
from trainguard.live import Call, enforce, plugin_state
from trainguard_megatron.guards import dispatch, objects
from trainguard_megatron.phases import BRIDGE_TESTED_GPU
from trainguard_megatron.rules.bridge import gpu_name, pointer
from trainguard_megatron.rules.deepep_limits import LIBRARIES
from trainguard_megatron.sections import GATE, BridgeGate


class _HeldLog(logging.Filter):
    """Holds back Bridge's warning until it is known whether a repair makes it untrue."""

    def __init__(self, logger: logging.Logger) -> None:
        self.logger = logger
        self.records: list[logging.LogRecord] = []
        logger.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        self.records.append(record)
        return False

    def release(self, launch: Launch | None = None) -> None:
        self.logger.removeFilter(self)
        while self.records:
            record = self.records.pop(0)
            if launch:
                record.msg, record.args = _naming_gpu(record.getMessage(), launch), ()
            self.logger.handle(record)


def _properties() -> Any:
    """Bridge has just made the same call, so this does not start CUDA."""
    return sys.modules["torch"].cuda.get_device_properties(0)


def _refusal(config: Any, stage: Literal["apply", "validate"], backend: str) -> Launch:
    launch = objects.from_fields(vars(objects.transformer_of(config)))
    launch.gpu = Setting("GPU", gpu_from_properties(_properties()))
    launch[GATE] = BridgeGate(stage, backend, config.moe_token_dispatcher_type)
    return launch


def _naming_gpu(message: str, launch: Launch) -> str:
    gpu = launch.gpu.value
    named = f"Current GPU: {gpu}" in message
    parts = [message.rstrip(".") + ".", "" if named else f"Current GPU: {gpu}."]
    return " ".join(filter(None, [*parts, pointer(gpu, launch[GATE].backend)]))


def before_apply(call: Call) -> None:
    call.state = _HeldLog(logging.getLogger(call.target.__module__))


def apply_failed(call: Call) -> None:
    call.state.release()


def after_apply(call: Call) -> None:
    config, backend = call.get("model_config"), call.get("moe_flex_dispatcher_backend")
    launch = None
    try:
        if backend not in LIBRARIES or not getattr(config, "num_moe_experts", None):
            return
        applied = dispatch.is_flex(config) and config.moe_flex_dispatcher_backend == backend
        if applied and not config.moe_shared_expert_overlap and not call.state.records:
            return
        launch = _refusal(config, "apply", backend)
        dispatch.add_job(launch, gpu_name)
        repairs = enforce(launch, phase=BRIDGE_TESTED_GPU, repairs=[gpu_name])
        plugin_state(dispatch.SwitchState).refused_here = backend == "deepep" and not repairs
        for repair in repairs:
            if not dispatch.is_flex(config):
                dispatch.remember_switch(config, _properties())
            dispatch.change(config, repair.changes)
            call.state.records.clear()
    finally:
        call.state.release(launch)


def before_validate(call: Call) -> None:
    config = call.get("model_config")
    if dispatch.is_flex(config) and dispatch.was_switched(config):
        dispatch.repair_if_unfit(config, objects.from_fields(vars(config)))
        call.answer(None)


def validate_failed(call: Call) -> None:
    config = call.get("model_config")
    backend = getattr(config, "moe_flex_dispatcher_backend", None)
    refusal = call.exception
    if not isinstance(refusal, ValueError) or "is supported for" not in str(refusal):
        return
    if backend not in LIBRARIES:
        return
    launch = _refusal(config, "validate", backend)
    if enforce(launch, phase=BRIDGE_TESTED_GPU, repairs=[gpu_name]):
        call.answer(None)
    else:
        refusal.args = (_naming_gpu(str(refusal), launch),)
