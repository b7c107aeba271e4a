"""The facts about a Hugging Face training program that an estimate of memory needs."""

from __future__ import annotations

import re
import sys
from typing import Any

from trainguard.api import FlagTable, Launch, Settings, source_of
from trainguard.cost import Lora
from trainguard_accelerate.sections import ACCELERATE, uses_deepspeed
from trainguard_transformers.readers.model_options import positive_count, read_model_options
from trainguard_transformers.sections import MODEL_OPTIONS, RECIPE, TRAINER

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

    def _value(self, key: str) -> Any:
        """Return what the user wrote, or else a default. The default optimizer is not used."""
        sources = (self._trainer, self._model, self._own, self._launcher)
        found = [each[key] for each in sources if key in each]
        chosen = [each for each in found if each.given and each.raw is not None]
        if not chosen and key != "optim":
            chosen = found
        return chosen[0].value if chosen and chosen[0].known else None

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
    def quantized(self) -> bool:
        return self.switch("quantization_bits")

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
        if program is None or self._own.gap or self._trainer.gap or self.quantized:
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
