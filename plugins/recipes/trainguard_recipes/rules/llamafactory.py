"""LLaMA-Factory's settings."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.api import Finding, Launch, error, rule
from trainguard_deepspeed.sections import DEEPSPEED
from trainguard_recipes.releases import LLAMAFACTORY_RELEASES
from trainguard_recipes.rules.refusals import exclusive, is_set, missing
from trainguard_recipes.sections import LLAMAFACTORY

_TOOL = LLAMAFACTORY_RELEASES.title


@rule("llamafactory-needs-torchrun", "error", needs=LLAMAFACTORY)
def needs_torchrun(launch: Launch) -> Iterable[Finding]:
    """LLaMA-Factory runs in one plain process, but the job needs a distributed launch.

    `llamafactory-cli train` starts torchrun only if it sees several GPUs or `FORCE_TORCHRUN=1` is
    set, and it refuses DeepSpeed without torchrun. `python src/train.py` is also refused if it
    sees several GPUs.
    """
    if launch.launcher != "python" or "LOCAL_RANK" in launch.env:
        return
    deepspeed, gpus = launch[LLAMAFACTORY].setting("deepspeed"), launch.topology.visible_gpus
    if deepspeed.value and launch.env.get("LOCAL_RANK") is None:
        cause = f"with one GPU {launch.tool}" if launch.tool else "this command"
        fix = "Set FORCE_TORCHRUN=1." if launch.tool else "Start it with torchrun."
        message = f"{deepspeed} needs torchrun, but {cause} does not start it, so {_TOOL} stops."
        yield error(message, fix, deepspeed)
    elif gpus.value > 1 and launch.env.get("LOCAL_RANK") is None:
        message = f"{_TOOL} refuses to run on {gpus.value} GPUs without a launcher."
        fix = "Start it with llamafactory-cli train or torchrun, or make only one GPU visible."
        yield error(message, fix, launch.origin)


@rule("llamafactory-missing-setting", "error", needs=LLAMAFACTORY)
def missing_setting(launch: Launch) -> Iterable[Finding]:
    """A LLaMA-Factory job lacks its model, its dataset, or the data for its evaluation.

    `do_eval`, `do_predict` and any `eval_strategy` other than `no` need `eval_dataset` or
    `val_size`. `streaming` needs `max_steps`.
    """
    settings = launch[LLAMAFACTORY]
    option = settings.setting
    yield from missing(_TOOL, settings, "model_name_or_path")
    if option("do_train").value:
        yield from missing(_TOOL, settings, "dataset")
    if is_set(streaming := option("streaming")) and option("max_steps").value == -1:
        message = f"With {streaming}, {_TOOL} needs max_steps, which is not set, so it stops."
        yield error(message, "Set max_steps to the number of steps to train.", streaming)
    keys = ("eval_strategy", "evaluation_strategy", "do_eval", "do_predict")
    wanted = next((option(k) for k in keys if is_set(option(k)) and option(k).raw != "no"), None)
    if wanted and not option("eval_dataset").value and not option("val_size").value:
        data, share = option("eval_dataset"), option("val_size")
        message = (
            f"{wanted} needs {data.name} or {share.name}, but neither is set, so {_TOOL} stops."
        )
        fix = f"Set {share.written_as(0.1)}, name an {data.name}, or remove {wanted.name}."
        yield error(message, fix, wanted)


@rule("llamafactory-settings-conflict", "error", needs=LLAMAFACTORY)
def settings_conflict(launch: Launch) -> Iterable[Finding]:
    """LLaMA-Factory refuses two settings together.

    Quantization and adapters need LoRA. `eval_dataset` excludes `val_size`. GaLore and APOLLO
    exclude LoRA and DeepSpeed. ZeRO-3 excludes `predict_with_generate`, `pure_bf16`, `pissa_init`
    and `use_unsloth`.
    """
    settings = launch[LLAMAFACTORY]
    option = settings.setting
    pairs = [("eval_dataset", "val_size"), ("deepspeed", "use_galore"), ("deepspeed", "use_apollo")]
    yield from exclusive(_TOOL, settings, pairs)
    method = option("finetuning_type")
    for setting in map(option, ("quantization_bit", "adapter_name_or_path")):
        if is_set(setting) and method.value in ("full", "freeze"):
            message = f"{setting} works only with LoRA, but {method} is set, so {_TOOL} stops."
            yield error(
                message, f"Set {method.written_as('lora')}, or remove {setting.name}.", setting
            )
    for setting in filter(is_set, map(option, ("use_galore", "use_apollo", "use_badam"))):
        if method.value == "lora":
            message = f"{_TOOL} refuses {setting} together with {method.describe()}."
            yield error(message, f"Set {method.written_as('full')}.", setting)
    keys = ["predict_with_generate", "pure_bf16", "pissa_init", "use_unsloth"]
    for setting in filter(is_set, map(option, keys)):
        # Only the Trainer's own deepspeed setting makes it see ZeRO-3 this early.
        deepspeed = option("deepspeed")
        if deepspeed.value and DEEPSPEED in launch and launch[DEEPSPEED].stage.value == 3:
            message = f"{_TOOL} refuses {setting} with ZeRO-3, which {deepspeed} selects."
            yield error(message, f"Remove {setting.name}, or use ZeRO-2.", setting)
