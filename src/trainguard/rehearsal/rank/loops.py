"""Ends training and evaluation loops early, at the same iteration on every rank."""

from __future__ import annotations
import __future__

import ast
import builtins
import collections
import inspect
import itertools
import operator
import sys
import threading
import time
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from trainguard.rehearsal.protocol import LoopAnswer, LoopQuestion
from trainguard.rehearsal.rank import channel, source, values, weights
from trainguard.rehearsal.rank.frames import user_place
from trainguard.rehearsal.rank.growth import MemoryGrowth
from trainguard.rehearsal.rank.source import Site
from trainguard.rehearsal.rank.state import rank, thread

_OPERATORS_PER_SECOND = 20_000
# A loop that has made this many backward passes is not merely accumulating gradients.
_MOST_MICRO_BATCHES = 1024
_questions: collections.Counter[Hashable] = collections.Counter()
_cut_sites: set[Site] = set()
# The target of a rewritten `while` loop.
unused = None


def _cost() -> float:
    """Measure work mainly in operators, so that one program gets the same steps on any machine."""
    return max(rank.operators / _OPERATORS_PER_SECOND, (time.process_time() - 20) / 4)


class _Periods:
    """Conditions such as `step % 500 == 0`, which guard evaluations and saves.

    Before a loop is cut, those that have never been true are made true once. Each is known by its
    site and its period.
    """

    def __init__(self) -> None:
        # The counter that each last saw, and the value of `rank.activity` at that time.
        self.last_seen: dict[tuple[int, int], tuple[int, int]] = {}
        # Those whose counter rises as the program works, and that have not yet been true.
        self.waiting: set[tuple[int, int]] = set()
        self.settled: set[tuple[int, int]] = set()
        self.due: set[tuple[int, int]] = set()
        # The counters and periods that have been made true. They stay so wherever they are tested.
        self.forced: set[tuple[int, int]] = set()


_periods = _Periods()


def remainder(counter: Any, period: Any, site: int) -> Any:
    result = counter % period
    if type(counter) is not int or type(period) is not int or thread.module_depth:
        return result
    key = (site, period)
    if key not in _periods.settled:
        last, activity = _periods.last_seen.get(key, (-1, -1))
        _periods.last_seen[key] = (counter, rank.activity)
        if key in _periods.due and counter > last and result:
            _periods.forced.add((counter, period))
            _note_cut(source.sites[site])
        is_no_counter = counter < last or (counter > last and activity == rank.activity)
        if is_no_counter or (counter and not result) or (counter, period) in _periods.forced:
            _periods.settled.add(key)
            _periods.waiting.discard(key)
        elif 0 <= last < counter:
            _periods.waiting.add(key)
    return 0 if (counter, period) in _periods.forced else result


def _note_cut(site: Site) -> None:
    departures = rank.report.departures
    departures.loop_cut = departures.loop_cut or site.place


class Loop:
    """One execution of a loop. Call `goes_on` after each iteration."""

    # The step at which any training loop last asked, and how many have asked.
    last_asked_step = 0
    training_questions = 0

    def __init__(self, site: Site | None = None) -> None:
        self.site = site or Site(user_place(), can_break=False)
        self._optimizer_calls = rank.optimizer_calls
        self._backward_calls = rank.backward_calls
        self._forward_calls = rank.forward_calls
        self._training_questions = Loop.training_questions
        self._module: int | None = None
        self._is_training = False
        self._iterations = 0
        self._stop_after: int | None = None
        self._ran_periodic_work = False
        self._began = _cost()
        self._growth = MemoryGrowth()

    def goes_on(self, remaining: int | None, counts_steps: bool = False) -> bool:
        """`remaining` is the number of iterations that the real loop has left, if it is known."""
        if self._stop_after is not None:
            self._stop_after -= 1
        elif self._has_worked(counts_steps):
            self._ask(remaining)
        return self._stop_after is None or self._stop_after > 0

    def _has_worked(self, counts_steps: bool) -> bool:
        """Whether the iteration was a training step or an evaluation batch."""
        weights.notice_manual_step()
        stepped = counts_steps or rank.optimizer_calls != self._optimizer_calls
        self._optimizer_calls = rank.optimizer_calls
        if stepped:
            if not self._is_training:
                self._is_training, self._iterations, self._growth = True, 0, MemoryGrowth()
            weights.take_snapshot()
            return counts_steps or not rank.whole_epochs
        if self._is_training or rank.step_began is not None:
            return False
        if rank.backward_calls != self._backward_calls:
            return rank.backward_calls - self._backward_calls >= _MOST_MICRO_BATCHES
        # A loop over the layers of a model calls another module each time.
        ran_forward, self._forward_calls = (
            rank.forward_calls != self._forward_calls,
            rank.forward_calls,
        )
        self._module = self._module or rank.last_module
        return ran_forward and self._module == rank.last_module

    def _ask(self, remaining: int | None) -> None:
        self._iterations += 1
        self._growth.measure()
        count = self._iterations
        if not self._is_training and (count < 4 or count & (count - 1)):
            return  # Asking takes time, so an evaluation loop asks only at powers of two.
        is_outer = self._is_training and Loop.training_questions != self._training_questions
        if self._is_training:
            Loop.last_asked_step = rank.steps
            Loop.training_questions += 1
            self._training_questions = Loop.training_questions
        # The stages of a pipeline may train in different loops, so those have no site in the key.
        key = rank.steps if self._is_training else (rank.steps, self.site.place, count)
        _questions[key] += 1
        question = LoopQuestion(
            (key, _questions[key]),
            self.site.place,
            self._is_training,
            rank.steps,
            count,
            remaining,
            _cost() - self._began,
            _cost(),
            values.is_full_size(),
            self.site.can_break,
            is_outer,
            self.site in _cut_sites,
            self._growth.would_run_out(remaining, self.site),
            bool(_periods.waiting) and self._is_training and not self._ran_periodic_work,
        )
        answer: LoopAnswer = channel.ask(question)
        if answer.run_periodic_work:
            _periods.due |= _periods.waiting
            self._ran_periodic_work = True
        self._stop_after = answer.stop_after
        if answer.stop_after is not None:
            _cut_sites.add(self.site)
            _note_cut(self.site)
            self._growth.report(remaining, self.site, "step" if self._is_training else "batch")


def _remaining(iterator: Any, done: int) -> int | None:
    """Return how many more items an iterator has, looking through enumerate, zip and tqdm."""
    if isinstance(iterator, (enumerate, zip)):
        inner = iterator.__reduce__()[1]
        counts = [_remaining(each, done) for each in inner if isinstance(each, Iterator)]
        known = [count for count in counts if count is not None]
        return min(known, default=None) if len(known) == len(counts) else None
    if isinstance(iterator, types.GeneratorType):
        frame = iterator.gi_frame
        iterator = (
            frame.f_locals.get("self") if frame and frame.f_code.co_name == "__iter__" else None
        )
    try:
        left = len(iterator) - done
    except Exception:  # A loader over a stream has no length, and may say so in any way.
        left = operator.length_hint(iterator, -1) if not hasattr(iterator, "__len__") else -1
    return left if left >= 0 else None


class _ShortenedIterator:
    """It keeps no reference to an item, so that memory is freed as in the real job."""

    def __init__(self, items: Iterable[Any], site: Site) -> None:
        self._iterator = iter(items)
        inner = self._iterator.__reduce__()[1][0] if type(self._iterator) is enumerate else items
        self._reads_loader = isinstance(inner, (DataLoader, _BaseDataLoaderIter))
        self._loop = Loop(site)
        self._activity = rank.activity
        self._done = 0

    def __iter__(self) -> _ShortenedIterator:
        return self

    def __next__(self) -> Any:
        if rank.activity != self._activity and rank.channel:
            remaining = _remaining(self._iterator, self._done)
            if not self._loop.goes_on(remaining):
                if remaining is None and self._reads_loader and rank.world_size > 1:
                    rank.report.not_checked["hang"] = (
                        f"the loop at {self._loop.site.place} reads a stream whose end was not "
                        "reached. The job can hang there if some ranks get more batches than others"
                    )
                raise StopIteration
            self._activity = rank.activity
        self._done += 1
        return next(self._iterator)


def iterate(items: Any, site: int) -> Any:
    inside_model = thread.module_depth or torch._C._current_graph_task_id() != -1
    # A list of names holds stages or tasks, each of which runs other code.
    is_names = (
        type(items) in (list, tuple)
        and len(items) < 16
        and all(type(item) is str for item in items)
    )
    in_main_thread = threading.current_thread() is threading.main_thread()
    if inside_model or is_names or isinstance(items, (str, dict, set)) or not in_main_thread:
        return items
    return _ShortenedIterator(items, source.sites[site])


def repeat(site: int) -> Any:
    return iterate(itertools.repeat(None), site)


def shorten_loops_in(function: Any) -> None:
    """Let the loops of a library's function be ended early, like those of the user's code."""
    function = inspect.unwrap(function)
    code = function.__code__
    if code.co_freevars:
        return  # A closure cannot be compiled apart from the code around it.
    lines, first_line = inspect.getsourcelines(code)
    text = "".join(lines)
    indented = text[0].isspace()
    tree = ast.parse("if True:\n" + text if indented else text)
    ast.increment_lineno(tree, first_line - 1 - indented)
    module = source.rewrite(tree, code.co_filename, __future__.annotations.compiler_flag)
    compiled = (each for each in module.co_consts if isinstance(each, types.CodeType))
    function.__code__ = next(each for each in compiled if each.co_name == code.co_name)


def install() -> None:
    setattr(builtins, source.HELPER, sys.modules[__name__])
    source.install()
