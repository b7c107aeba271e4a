"""The facts about a Hugging Face training program that an estimate of memory needs."""

from __future__ import annotations

import re
import sys
from typing import Any

from trainguard.api import FlagTable, Launch, NotKnown, Setting, Settings, source_of
from trainguard.cost import Lora
from trainguard_accelerate.sections import ACCELERATE, uses_deepspeed
from trainguard_transformers.readers.model_options import positive_count, read_model_options
from trainguard_transformers.sections import MODEL_OPTIONS, RECIPE, TRAINER

HALF_TYPES = ("bf16", "fp16", "fp8", "bfloat16", "float16")
# Scripts with a training loop of their own copy these flags from the Trainer.
_COPIED_FLAGS = FlagTable(
    {
        "--per_device_train_batch_size": {},
        "--gradient_accumulation_steps": {},
        "--mixed_precision": {},
        "--gradient_checkpointing": {"nargs": "?"},
        "--bf16": {"nargs": "?"},
        "--fp16": {"nargs": "?"},
    },
    dashes=True,
)
# A script with none of these words, and no imports but those below, trains the whole model.
_MAY_TRAIN_LESS = (
    r"(?i)peft|lora(?![a-z])|adapter|freez|frozen|requires_grad|quantiz|bnb|load_in_|optimizers?\b"
    r"|num_hidden_layers|\.layers\b|device_map|tp_plan|fully_shard|\(Trainer\)|\boptim\b"
)
# With these, a program may need much less memory than the settings that were read say.
_TRAINS_A_PART = (
    r"(?i)peft|lora(?![a-z])|freez|frozen|requires_grad|pre.seq.len|(p|prefix|prompt).tun"
)
_RECOMPUTES = (
    r"(?i)gradient_checkpointing(_enable|\s*=\s*True)|--[\w-]*(grad|activ)\w*.(check|ckpt)"
)
_SAVES_OTHERWISE = r"(?i)quantiz|load_in_[48]|device_map|tp_plan|liger|unsloth|8bit|galore"
_PLAIN_IMPORTS = {"accelerate", "datasets", "evaluate", "numpy", "torch", "transformers"}


class TrainingProgram:
    """A value that is absent, unknown or malformed reads as None."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        words = launch.program.words[1:] if launch.program and RECIPE not in launch else ()
        self._own = _COPIED_FLAGS.parse(words).settings
        self._model = launch.get(MODEL_OPTIONS) or Settings()
        if launch.program and MODEL_OPTIONS not in launch:
            self._model = read_model_options(launch.program)
        self._trainer = launch.get(TRAINER) or Settings()
        self._launcher = launch.get(ACCELERATE) or Settings()

    def _setting(self, key: str) -> Setting[Any] | None:
        """Return what the user wrote, or else a default."""
        sources = (self._trainer, self._model, self._own, self._launcher)
        found = [each[key] for each in sources if key in each]
        chosen = [each for each in found if each.given and each.raw is not None]
        return next(iter(chosen or found), None)

    def _value(self, key: str) -> Any:
        setting = self._setting(key)
        return setting.value if setting and setting.known else None

    def why_unknown(self, key: str) -> str | None:
        """Return the reason if the launch sets a value that could not be read."""
        setting = self._setting(key)
        return setting.unknown.reason if setting and setting.unknown else None

    def is_since(self, package: str, version: str) -> bool:
        """A release that is not known is taken to be a present one."""
        try:
            return self._launch.versions.match(package, f">={version}")
        except NotKnown:
            return True

    @property
    def uses_trainer(self) -> bool:
        return TRAINER in self._launch

    @property
    def may_be_shorter(self) -> bool:
        return self._value("fills_seq_len") is False

    def loaded_bytes(self, stored_bytes: int | None) -> int:
        """Return the bytes of a weight as the program loads it."""
        dtype = self.text("dtype")
        if dtype is None and source_of(self._launch).mentions(r"dtype\s*=\s*torch\.b?float16"):
            return 2
        if dtype is None and self.uses_trainer and self.is_since("transformers", "5"):
            dtype = "auto"
        return (stored_bytes or 4) if dtype == "auto" else 2 if dtype in HALF_TYPES else 4

    def kernels(self) -> dict[str, Any] | None:
        """Liger replaces the norms and the activation function, as well as the loss."""
        if not self.switch("fused_loss"):
            return None
        setting = self._model["fused_loss"]
        liger = "liger" in setting.name and setting.given
        return {"loss": "fused", "norm": "fused"} if liger else {"loss": "fused"}

    def may_need_less(self) -> bool:
        """Return whether the script, or a flag of its own, seems to save memory."""
        program = self._launch.program
        if program is None or RECIPE in self._launch or self.text("tuning") == "full":
            return False
        patterns = [] if self.lora() else [_TRAINS_A_PART]
        if not self.switch("gradient_checkpointing"):
            patterns.append(_RECOMPUTES)
        # Flags that are switched off and paths say nothing.
        arguments = " ".join(word.text for word in program.words[1:])
        ignored = r"(?i)--\S+[ =](false|no|0)(?!\S)|--(output_dir|run_name)[ =]\S+|\S*/\S*"
        arguments = re.sub(ignored, "", arguments)
        if any(re.search(pattern, arguments) for pattern in patterns):
            return True
        return any(map(source_of(self._launch).mentions, [*patterns, _SAVES_OTHERWISE]))

    def text(self, key: str) -> str | None:
        value = self._value(key)
        return value if isinstance(value, str) else None

    def count(self, key: str) -> int | None:
        try:
            return positive_count(self._value(key))
        except ValueError:
            return None

    def switch(self, key: str) -> bool:
        return str(self._value(key)).lower() not in ("none", "false", "f", "no", "n", "0")

    @property
    def uses_other_engine(self) -> bool:
        """Whether DeepSpeed or Megatron holds the model, although its settings were not read."""
        megatron = self._launcher.setting("use_megatron_lm").is_known_true()
        return megatron or self._launch.launcher == "deepspeed" or uses_deepspeed(self._launch)

    def lora(self) -> Lora | None:
        """The defaults are TRL's rank and PEFT's targets."""
        if self.text("tuning") != "lora":
            return None
        targets = self._value("lora_targets") or ("q_proj", "v_proj")
        return Lora(self.count("lora_rank") or 16, tuple(targets))

    def proves_full_training(self) -> bool:
        program = self._launch.program
        if (
            program is None
            or self._own.gap
            or self._trainer.gap
            or self.switch("quantization_bits")
        ):
            return False
        changes_model = r"--.*(freez|frozen|config.overrides|config.name)"
        if any(re.match(changes_model, word.text) for word in program.words):
            return False
        if self.text("tuning") == "full":
            return True
        source = source_of(self._launch)
        if not self._trainer.entries or source.imports - _PLAIN_IMPORTS - sys.stdlib_module_names:
            return False
        trains = "AutoModelForCausalLM" in source.text and ".train(" in source.text
        return trains and not source.mentions(_MAY_TRAIN_LESS)
