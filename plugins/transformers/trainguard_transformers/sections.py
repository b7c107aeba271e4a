"""What this plugin stores on a launch. Other plugins may import this module."""

from __future__ import annotations

from typing import Any, NamedTuple

from trainguard.api import Field, Launch, NotKnown, Section, Settings
from trainguard_transformers.releases import RELEASES

# The entries are the flags that HfArgumentParser makes of TrainingArguments.
TRANSFORMERS_RELEASES = RELEASES


class TrainerArguments(Settings):
    """The fields of TrainingArguments. Those that the user did not set hold their defaults."""

    bf16 = Field[bool]()
    fp16 = Field[bool]()
    deepspeed = Field[str | dict[str, Any] | None]()
    fsdp = Field[str | bool | None]()
    fsdp_config = Field[str | dict[str, Any] | None]()
    gradient_accumulation_steps = Field[int]()
    gradient_checkpointing = Field[bool]()
    per_device_train_batch_size = Field[int]()
    optim = Field[str]()

    def is_on(self, field: str) -> bool:
        """Return whether a boolean field is certainly on."""
        return self.setting(field).is_known_true()

    def asks_for(self, field: str) -> bool:
        """Return whether `fsdp` or `deepspeed` is set, by the user or by a tool's default."""
        setting = self.setting(field)
        return bool(setting.raw) and (setting.given or setting.known)


class ModelOptions(Settings):
    """What a training program says about its model, beside the Trainer's own arguments.

    An option that is absent holds None, which means that nothing is known about it.
    """

    # A Hub id or a folder.
    model = Field[str | None]()
    # The most tokens in one sequence.
    seq_len = Field[int | None]()
    # False if a batch is only as long as its samples, so that `seq_len` is just a limit.
    fills_seq_len = Field[bool | None]()
    # The type in which the weights are loaded: "auto", "float32", "bfloat16" or "float16".
    dtype = Field[str | None]()
    # As transformers names it: "eager", "sdpa" or "flash_attention_2".
    attn_implementation = Field[str | None]()
    # "full", "lora", or "other" if some other part of the weights is trained.
    tuning = Field[str | None]()
    lora_rank = Field[int | None]()
    # Module names, or ["all-linear"].
    lora_targets = Field[list[str] | None]()
    # 4 or 8 if the weights are quantized.
    quantization_bits = Field[int | None]()
    # Whether the loss is computed without the full logits, as with Liger or Cut Cross Entropy.
    fused_loss = Field[bool | None]()
    # "sft" for a plain language-model loss, or another method such as "dpo" or "grpo".
    objective = Field[str | None]()


class Recipe(NamedTuple):
    """The settings that a training tool gives to the Trainer, from its recipe file and its flags.

    A plugin stores one in `trainguard_read_program`, with `tryfirst=True`. The Trainer's reader
    then uses it in place of the program's flags. Each Setting keeps the name, file and line that
    the user wrote, so findings show those.
    """

    # The tool's name for messages, such as "TRL".
    tool: str
    # By the name of the TrainingArguments field. Text is converted to the field's type. A default
    # of the tool's own has `given=False`. Other fields get the Trainer's defaults, or are unknown
    # if there is a gap. A value that the Trainer refuses, and a field that only other releases of
    # it have, are reported as errors. "fsdp_config.KEY" may give the origin of a key in a block.
    trainer: Settings
    model: ModelOptions


TRAINER = Section[TrainerArguments]("trainer")
MODEL_OPTIONS = Section[ModelOptions]("trainer.model")
RECIPE = Section[Recipe]("trainer.recipe")


def optimizer_name(launch: Launch) -> str | None:
    """Return the Trainer's `optim`. Its default is fused AdamW in present releases."""
    if TRAINER not in launch:
        return None
    if isinstance(name := launch[TRAINER].optim.raw, str):
        return name
    try:
        versions = launch.versions
        fused = versions.match("transformers", ">=4.55") and versions.match("torch", ">=2.8")
    except NotKnown:
        fused = True
    return "adamw_torch_fused" if fused else "adamw_torch"
