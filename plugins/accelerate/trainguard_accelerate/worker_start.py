"""The whole environment that `accelerate launch` gives its workers, for a rehearsal.

It follows the `prepare_*_env` functions in accelerate/utils/launch.py. `launch.env` already has
the variables that rules look at, which are those of FSDP and of the parallelism config.
"""

from __future__ import annotations

from typing import Any

from trainguard.api import Launch, NotKnown, Setting, Settings, Unknown
from trainguard.hookspecs import WorkerStart
from trainguard_accelerate.sections import ACCELERATE, ACCELERATE_FLAGS, ACCELERATE_YAML

_DEEPSPEED = {
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "deepspeed_moe_layer_cls_names": "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES",
}
_DEEPSPEED_IN_LOWER_CASE = {
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "zero3_init_flag": "ACCELERATE_DEEPSPEED_ZERO3_INIT",
    "zero3_save_16bit_model": "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL",
}
_ONLY_ABOVE_SIZE_ONE = {
    "cp_size": ("CP_COMM_STRATEGY",),
    "sp_size": ("SP_SEQ_LENGTH", "SP_SEQ_LENGTH_IS_VARIABLE", "SP_ATTN_IMPLEMENTATION"),
}
_DYNAMO = ("mode", "use_fullgraph", "use_dynamic", "use_regional_compilation")


def worker_start(launch: Launch) -> WorkerStart:
    options = launch[ACCELERATE]

    def value(key: str) -> Any:
        """Text keeps its holes, because the rehearsal can fill those that are harmless."""
        setting = options.entries.get(key)
        if setting is None or _is_unknown_default(setting):
            return None
        if isinstance(setting.raw, Unknown):
            raise NotKnown(setting.raw)
        return setting.raw

    def exported(names: dict[str, str]) -> dict[str, str]:
        return {name: str(value(key)) for key, name in names.items() if value(key) is not None}

    # These are unknown if a part of the command or of the config file could not be read.
    for decisive in (options.use_deepspeed, options.use_fsdp, options.mixed_precision):
        decisive.require()
    if value("use_megatron_lm") or value("tpu"):
        raise NotKnown(Unknown("Accelerate's Megatron-LM and TPU launches cannot be rehearsed"))
    environment: dict[str, str | None] = {
        name: None for name, each in launch.env.entries.items() if _is_unknown_default(each)
    }
    precision = environment["ACCELERATE_MIXED_PRECISION"] = value("mixed_precision").lower()
    if precision == "fp8":
        keys = (key for key in options if key.startswith("fp8_"))
        environment |= exported({key: f"ACCELERATE_{key.upper()}" for key in keys})
    if value("debug") or (launch.get(ACCELERATE_YAML) or Settings()).value("debug"):
        environment["ACCELERATE_DEBUG_MODE"] = "true"
    for size, names in _ONLY_ABOVE_SIZE_ONE.items():
        if value(f"parallelism_config_{size}") == 1:
            environment |= {f"PARALLELISM_CONFIG_{name}": None for name in names}

    if value("use_deepspeed") and not value("cpu"):
        environment |= exported(_DEEPSPEED)
        environment |= {k: v.lower() for k, v in exported(_DEEPSPEED_IN_LOWER_CASE).items()}
        environment["ACCELERATE_CONFIG_DS_FIELDS"] = ",".join(_fields_from_file(launch)).lower()
        if launch.program:
            inherited = launch.env["PYTHONPATH"].raw if "PYTHONPATH" in launch.env else ""
            environment["PYTHONPATH"] = f"{inherited}:{launch.program.files.cwd}".lstrip(":")
        return WorkerStart(environment)

    environment["ACCELERATE_DYNAMO_BACKEND"] = str(value("dynamo_backend") or "no").upper()
    environment |= exported({f"dynamo_{k}": f"ACCELERATE_DYNAMO_{k.upper()}" for k in _DYNAMO})
    if value("cpu") or not (value("use_fsdp") or value("multi_gpu")):
        environment["ACCELERATE_USE_CPU"] = str(bool(value("cpu") or value("use_cpu")))
    return WorkerStart(environment)


def _is_unknown_default(setting: Setting[Any]) -> bool:
    """Where the release is not known, the workers are left to use their own default."""
    return not setting.given and isinstance(setting.raw, Unknown)


def _fields_from_file(launch: Launch) -> list[str]:
    config = launch.get(ACCELERATE_YAML) or Settings()
    prefix = "deepspeed_config."
    fields = [key.removeprefix(prefix) for key in config if key.startswith(prefix)]
    if "mixed_precision" in config and "mixed_precision" not in launch[ACCELERATE_FLAGS]:
        fields.append("mixed_precision")
    return fields
