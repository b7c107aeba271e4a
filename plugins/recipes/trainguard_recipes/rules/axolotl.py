"""axolotl's settings. These are its most common faults, and not all that its validators test."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.api import Finding, Launch, error, listed, rule
from trainguard_recipes.readers.axolotl import fsdp_version
from trainguard_recipes.releases import AXOLOTL_RELEASES
from trainguard_recipes.rules.refusals import exclusive, is_set, missing
from trainguard_recipes.sections import AXOLOTL

_EXCLUSIVE = (
    ("deepspeed", "fsdp"),
    ("batch_size", "gradient_accumulation_steps"),
    ("warmup_steps", "warmup_ratio"),
    ("saves_per_epoch", "save_steps"),
    ("evals_per_epoch", "eval_steps"),
    ("test_datasets", "val_set_size"),
    ("sample_packing", "rl"),
)
_FSDP1_KEYS = ("fsdp", "fsdp_version", "fsdp_config.version", "fsdp_config.sharding_strategy")


@rule("axolotl-missing-setting", "error", needs=AXOLOTL)
def missing_setting(launch: Launch) -> Iterable[Finding]:
    """An axolotl recipe lacks `base_model`, `learning_rate` or a dataset.

    These have no default. A streamed `pretraining_dataset` also needs `max_steps`.
    """
    settings = launch[AXOLOTL]
    yield from missing("axolotl", settings, "base_model")
    yield from missing("axolotl", settings, "learning_rate")
    yield from missing("axolotl", settings, "datasets", "pretraining_dataset")
    if is_set(settings.setting("pretraining_dataset")):
        yield from missing("With pretraining_dataset, axolotl", settings, "max_steps")


@rule("axolotl-settings-conflict", "error", needs=AXOLOTL)
def settings_conflict(launch: Launch) -> Iterable[Finding]:
    """axolotl refuses two keys together.

    The pairs are `deepspeed` and `fsdp`, `batch_size` and `gradient_accumulation_steps`,
    `warmup_steps` and `warmup_ratio`, `saves_per_epoch` and `save_steps`, `evals_per_epoch` and
    `eval_steps`, `test_datasets` and `val_set_size`, and `sample_packing` and `rl`. `save_steps`
    and `eval_steps` also need their strategy to be `steps`, and evaluation needs data.
    """
    settings = launch[AXOLOTL]
    yield from exclusive("axolotl", settings, _EXCLUSIVE)
    for kind in ("save", "eval"):
        if settings.setting(f"{kind}_strategy").raw != "steps":
            yield from exclusive("axolotl", settings, [(f"{kind}_strategy", f"{kind}_steps")])
    share, strategy = settings.setting("val_set_size"), settings.setting("eval_strategy")
    wanted = next(filter(is_set, (settings.setting("eval_steps"), strategy)), None)
    no_data = share.given and share.raw == 0 and not settings.value("test_datasets")
    if wanted and no_data and strategy.value != "no":
        message = f"{wanted} asks for evaluation, but {share} leaves no data, so axolotl stops."
        yield error(message, f"Raise {share.name}, or remove {wanted.name}.", wanted)


@rule("axolotl-fsdp1-removed", "error", needs=AXOLOTL)
def fsdp1_removed(launch: Launch) -> Iterable[Finding]:
    """The recipe has a setting of FSDP1, which axolotl refuses from 0.20."""
    settings, release = launch[AXOLOTL], AXOLOTL_RELEASES.of(launch)
    old = [settings.entries[key] for key in _FSDP1_KEYS if key in settings.entries]
    old = [each for each in old if is_set(each) and str(each.raw) != "2"]
    if old and release.since("0.20"):
        names = listed(each.name for each in old)
        message = f"{release} has only FSDP2, so it refuses the FSDP1 settings in {names}."
        yield error(message, "Remove them, and set fsdp_version: 2 and fsdp_config.", old[0])


@rule("axolotl-quantization", "error", needs=AXOLOTL)
def quantization(launch: Launch) -> Iterable[Finding]:
    """The adapter and the quantization of an axolotl recipe do not match.

    `adapter: qlora` does not quantize by itself, and needs `load_in_4bit`. Quantized weights cannot
    be trained, so `load_in_4bit` and `load_in_8bit` need an adapter.
    """
    option = launch[AXOLOTL].setting
    adapter, four, eight = option("adapter"), option("load_in_4bit"), option("load_in_8bit")
    if adapter.value == "qlora" and not option("merge_lora").value:
        if eight.value:
            message = f"{adapter} cannot load in 8 bits, so with {eight} axolotl stops."
            fix = f"Replace {eight.name} with load_in_4bit, or set {adapter.written_as('lora')}."
            yield error(message, fix, eight)
        elif not four.value:
            message = f"{adapter} needs {four.name}, which is off, so axolotl stops."
            yield error(message, f"Set {four.written_as('true')}.", adapter)
    elif not adapter.value and (quantized := next(filter(is_set, (four, eight)), None)):
        message = f"{quantized} is set without an adapter, so axolotl stops."
        fix = f"Set adapter to lora or qlora, or remove {quantized.name} to train all the weights."
        yield error(message, fix, quantized)


@rule("axolotl-fsdp-optimizer", "error", needs=AXOLOTL)
def fsdp_optimizer(launch: Launch) -> Iterable[Finding]:
    """axolotl refuses an 8-bit optimizer with this FSDP setup.

    The 8-bit AdamW of bitsandbytes does not work under FSDP2. No 8-bit optimizer works with FSDP1's
    `offload_params`.
    """
    settings = launch[AXOLOTL]
    optimizer = settings.setting("optimizer")
    offload = settings.setting("fsdp_config.offload_params")
    if not is_set(settings.setting("fsdp_config")) or "8bit" not in str(optimizer.value):
        return
    version = fsdp_version(launch, settings)
    if not version.given:
        AXOLOTL_RELEASES.of(launch).since("0.20")  # the default depends on the release
    if version.value == 2 and optimizer.value in ("adamw_8bit", "adamw_bnb_8bit"):
        message = f"{optimizer} does not work under FSDP2, so axolotl stops."
        yield error(message, f"Set {optimizer.written_as('adamw_torch_8bit')}.", optimizer)
    elif version.value != 2 and offload.value:
        message = f"{optimizer} does not work with {offload} under FSDP1, so axolotl stops."
        fix = f"Set {optimizer.written_as('adamw_torch')}, or turn {offload.name} off."
        yield error(message, fix, optimizer)
