"""Shortens the loop of Megatron-LM's trainer.

Each limit is applied after Megatron has validated the real settings and has built the learning
rate schedule from them.
"""

from __future__ import annotations

from typing import Any

from trainguard.rehearsal.stand_ins import enter_phase, job, whole_epochs, wrap

_DEFAULT_STEPS = 3
_EVALUATION_ITERATIONS = 2


def patch_training(module: Any) -> None:
    steps = job().steps or _DEFAULT_STEPS

    @wrap(module, "get_train_valid_test_num_samples")
    def _(original: Any, *arguments: Any, **options: Any) -> Any:
        """An index for the samples of the whole run can take hours to build."""
        args, counts = module.get_args(), original(*arguments, **options)
        if _iteration(module) or getattr(args, "dataloader_fast_cache_load", False):
            return counts
        most = (steps + 2) * _EVALUATION_ITERATIONS * args.global_batch_size
        return tuple(count and min(count, most) for count in counts)

    @wrap(module, "get_forward_backward_func")
    def _(original: Any, *arguments: Any, **options: Any) -> Any:
        schedule = original(*arguments, **options)

        def shortened(*given: Any, num_microbatches: int, **named: Any) -> Any:
            fewer = _enough_microbatches(module.get_args(), num_microbatches)
            return schedule(*given, num_microbatches=fewer, **named)

        return shortened

    @wrap(module, "train")
    def _(original: Any, *arguments: Any, **options: Any) -> Any:
        _limit(module, "train", "train_iters", _iteration(module) + steps)
        _limit(module, "validation", "eval_iters", _EVALUATION_ITERATIONS)
        with whole_epochs():
            return original(*arguments, **options)

    @wrap(module, "evaluate")
    def _(original: Any, *arguments: Any, **options: Any) -> Any:
        enter_phase("evaluation")
        with whole_epochs():
            return original(*arguments, **options)

    @wrap(module, "save_checkpoint")
    def _(original: Any, *arguments: Any, **options: Any) -> Any:
        enter_phase("save")
        return original(*arguments, **options)


def _enough_microbatches(args: Any, wanted: int) -> int:
    """Return enough microbatches to fill the pipeline, which is when memory is at its peak."""
    stages: int = args.pipeline_model_parallel_size
    if not args.virtual_pipeline_model_parallel_size:
        return min(wanted, stages + 1)
    # The interleaved schedule works in groups, and has a rule for the size of the last one.
    group: int = getattr(args, "microbatch_group_size_per_vp_stage", None) or stages
    return min(wanted, 3 * group + wanted % group)


def _iteration(module: Any) -> int:
    iteration: int = getattr(module, "get_train_state", module.get_args)().iteration
    return iteration


def _limit(module: Any, section: str, name: str, most: int) -> None:
    """Newer releases keep a setting both in the arguments and in a config."""
    holders = [module.get_args()]
    if hasattr(module, "get_run_config"):
        holders.append(getattr(module.get_run_config(), section))
    for holder in holders:
        if isinstance(value := getattr(holder, name), int):
            setattr(holder, name, min(value, most))
