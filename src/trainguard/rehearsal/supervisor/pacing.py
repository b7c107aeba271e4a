"""Decides how long each loop runs. Costs are in seconds of a typical machine."""

from __future__ import annotations

from trainguard.rehearsal.job import Job
from trainguard.rehearsal.protocol import LoopAnswer, LoopQuestion, Plan

_GO_ON = LoopAnswer()
_FEWEST_STEPS = 3
# A cheap program takes this many steps, and runs to its own end if that is within the second.
_CHEAP_STEPS, _WHOLE_PROGRAM_STEPS = 10, 64
# In a patient run, a loop of unknown length gets this many steps to reach its own end.
_UNKNOWN_LENGTH_STEPS = 200
_CHEAP_COST, _PATIENT_COST = 3.0, 15.0
# Growing memory is followed this far, to see whether it runs out or levels off.
_GROWTH_ITERATIONS, _GROWTH_COST = 256, 10.0
# Ranks whose epochs are longer run this many of their further batches.
_UNEVEN_ITERATIONS = 2


def decide(questions: list[LoopQuestion], job: Job, plan: Plan, late: bool) -> list[LoopAnswer]:
    """Answer each rank's question about one loop. `late` means that time is running short."""
    first = max(questions, key=lambda question: question.total_cost)
    lengths = [question.remaining for question in questions if question.remaining is not None]
    remaining = max(lengths, default=None)
    periodic = any(question.has_periodic_work for question in questions) and not late
    growing = any(question.growing for question in questions) and not late

    if 0 in lengths or (growing and _can_follow_growth(first)):
        return [_GO_ON] * len(questions)
    if not first.is_training:
        goes_on = not late and _evaluation_goes_on(first, remaining, plan)
    elif job.steps and not plan.patient:
        goes_on = first.steps < job.steps
        if periodic and first.steps == job.steps - 1:
            return [LoopAnswer(run_periodic_work=True)] * len(questions)
        periodic = False
    else:
        goes_on = not late and _training_goes_on(first, remaining, job, plan)
    if goes_on or periodic:
        return [LoopAnswer(run_periodic_work=not goes_on)] * len(questions)

    # Only the batches that all ranks have are dropped, so that uneven epochs still show.
    comparable = len(lengths) == len(questions) and not any(
        question.can_break or question.site != first.site for question in questions
    )
    if not comparable:
        return [LoopAnswer(stop_after=0)] * len(questions)
    return [LoopAnswer(min(length - min(lengths), _UNEVEN_ITERATIONS)) for length in lengths]


def _can_follow_growth(question: LoopQuestion) -> bool:
    return question.iterations < _GROWTH_ITERATIONS and question.loop_cost < _GROWTH_COST


def _cost_to_finish(question: LoopQuestion, remaining: int | None) -> float:
    if remaining is None:
        return float("inf")
    return remaining * question.loop_cost / question.iterations


def _evaluation_goes_on(question: LoopQuestion, remaining: int | None, plan: Plan) -> bool:
    spent, to_finish = (2.0, _PATIENT_COST) if plan.patient else (0.5, 2.0)
    return question.loop_cost < spent or _cost_to_finish(question, remaining) < to_finish


def _training_goes_on(question: LoopQuestion, remaining: int | None, job: Job, plan: Plan) -> bool:
    steps, cost = question.steps, question.total_cost
    if steps < _FEWEST_STEPS or (question.iterations < 2 and not question.was_cut):
        return True
    if plan.patient:
        # It must run longer than the first run did, even if it cannot reach the end.
        cheap_steps = _UNKNOWN_LENGTH_STEPS if remaining is None else 2 * _CHEAP_STEPS
        if steps < max(job.steps or 0, _FEWEST_STEPS) + 2 or (
            steps < cheap_steps and cost < 2 * _CHEAP_COST
        ):
            return True
        return not question.was_cut and cost + _cost_to_finish(question, remaining) < _PATIENT_COST
    if steps < _CHEAP_STEPS and cost < _CHEAP_COST:
        return True
    if remaining is None or question.was_cut:
        return False
    steps_per_iteration = steps / question.iterations if question.is_outer else 1
    is_short = steps + remaining * steps_per_iteration <= _WHOLE_PROGRAM_STEPS
    return is_short and cost + _cost_to_finish(question, remaining) < 2 * _CHEAP_COST
