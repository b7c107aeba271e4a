"""Ends the Trainer's loops early, after the evaluation and the save that the job has asked for."""

from __future__ import annotations

from typing import Any

from trainguard.rehearsal.stand_ins import (
    Loop,
    note_out_of_memory_is_caught,
    shorten_loops_in,
    whole_epochs,
    wrap,
)


def shorten_training(module: Any) -> None:
    shorten_loops_in(module.Trainer.evaluation_loop)
    loops: list[Loop] = []

    @wrap(module.Trainer, "train")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.args.auto_find_batch_size:
            note_out_of_memory_is_caught()
        loops.append(Loop())
        try:
            with whole_epochs():
                return original(self, *args, **kwargs)
        finally:
            loops.pop()

    @wrap(module.CallbackHandler, "on_step_end")
    def _(original: Any, self: Any, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if loops and not loops[-1].goes_on(state.max_steps - state.global_step, counts_steps=True):
            control.should_training_stop = True
            # With the strategy "epoch", the Trainer does these itself as it leaves the epoch.
            control.should_log |= args.logging_strategy == "steps"
            control.should_evaluate |= args.eval_strategy == "steps"
            control.should_save |= args.save_strategy == "steps"
        return original(self, args, state, control, **kwargs)

    @wrap(module.Trainer, "init_hf_repo")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        self.hub_model_id, self.push_in_progress = self.args.hub_model_id, None

    for name in ("push_to_hub", "_push_from_checkpoint"):
        wrap(module.Trainer, name)(lambda original, *args, **kwargs: None)
