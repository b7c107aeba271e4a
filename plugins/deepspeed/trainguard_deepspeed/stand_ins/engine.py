"""Tells the rehearsal when DeepSpeed's engine steps and saves, and which ranks share a model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trainguard.rehearsal.stand_ins import (
    declare_replicas,
    enter_phase,
    note_not_checked,
    optimizer_step,
    wrap,
)
from trainguard_deepspeed.stand_ins import checkpoints


def patch_engine(module: Any) -> None:
    engine_class = module.DeepSpeedEngine

    @wrap(engine_class, "__init__")
    def _(original: Any, engine: Any, *arguments: Any, **options: Any) -> None:
        original(engine, *arguments, **options)
        if engine.optimizer is not None and type(engine.optimizer).__name__ != "DummyOptim":
            # Experts differ between ranks on purpose, as the shards of ZeRO-3 do.
            differ = engine.zero_optimization_partition_weights() or engine.has_moe_layers
            declare_replicas(engine, engine.data_parallel_group, sharded=differ)

    @wrap(engine_class, "_take_model_step")
    def _(original: Any, *arguments: Any, **options: Any) -> Any:
        note_not_checked("never-updated", "the rehearsal does not follow DeepSpeed's optimizers")
        with optimizer_step():
            return original(*arguments, **options)

    @wrap(engine_class, "save_checkpoint")
    def _(
        original: Any, engine: Any, save_dir: Any, tag: Any = None, *rest: Any, **options: Any
    ) -> Any:
        enter_phase("save")
        saved = original(engine, save_dir, tag, *rest, **options)
        folder = Path(save_dir, f"global_step{engine.global_steps}" if tag is None else str(tag))
        checkpoints.add_absent_shards(folder, engine.dp_world_size)
        return saved

    wrap(engine_class, "load_checkpoint")(checkpoints.load_tolerantly)
