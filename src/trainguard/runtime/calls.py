"""One call of a guarded function, as a guard's handlers see it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

from trainguard._boot import hidden_from_warnings
from trainguard.hookspecs import Guard
from trainguard.util.internal_errors import report_failure


class LaunchStopped(RuntimeError):
    """trainguard ended the launch on purpose. The message says why."""


@contextlib.contextmanager
def contained(activity: str) -> Iterator[None]:
    """Turn an exception into the line "trainguard: skipped `activity`", and let the job go on.

    Handlers are already contained. Use this in code that a guard leaves to run later.
    """
    try:
        yield
    except LaunchStopped:
        raise
    except Exception as failure:
        report_failure(activity, failure)


class Call:
    """One call of a guarded function. Arguments have the names in its signature, `self` too."""

    def __init__(self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        # This is the function without this guard.
        self.target = target
        self.args = list(args)
        self.kwargs = dict(kwargs)
        # The `after` handler may replace the result.
        self.result: Any = None
        # The `failed` handler finds here what the target raised.
        self.exception: BaseException | None = None
        # The `before` handler may store anything here for the later handlers.
        self.state: Any = None
        self._answered = False
        self._refusal: BaseException | None = None

    @functools.cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.target).parameters)

    def _position(self, name: str) -> int | None:
        for index, parameter in enumerate(list(self._parameters.values())[: len(self.args)]):
            if parameter.kind is parameter.VAR_POSITIONAL:
                break
            if parameter.name == name:
                return index
        return None

    def get(self, name: str) -> Any:
        """Return an argument. If it was not passed, return its default, or else None."""
        if (position := self._position(name)) is not None:
            return self.args[position]
        parameter = self._parameters.get(name)
        has_default = parameter is not None and parameter.default is not parameter.empty
        return self.kwargs.get(name, parameter.default if parameter and has_default else None)

    def set(self, name: str, value: Any) -> None:
        """Change an argument before the target is called."""
        if (position := self._position(name)) is not None:
            self.args[position] = value
        else:
            self.kwargs[name] = value

    def answer(self, result: Any) -> None:
        """Return `result` to the caller. If `before` does this, the target is not called."""
        self.result, self._answered = result, True

    def refuse(self, exception: BaseException) -> None:
        """Raise `exception` in the caller. An exception that a handler raises counts as a bug."""
        self._refusal = exception

    def _handle(self, guard: Guard, handler: str | Callable[[Call], None] | None) -> None:
        if handler is None:
            return
        untouched = list(self.args), dict(self.kwargs), self.result
        try:
            (pkgutil.resolve_name(handler) if isinstance(handler, str) else handler)(self)
        except LaunchStopped:
            raise
        except Exception as failure:
            self.args, self.kwargs, self.result = untouched
            self._answered, self._refusal = False, None
            report_failure(f"the guard {guard.name}", failure)
        if self._refusal is not None:
            raise self._refusal from None


@hidden_from_warnings
def run_guarded(
    guard: Guard, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    call = Call(target, args, kwargs)
    call._handle(guard, guard.before)
    if call._answered:
        return call.result
    try:
        call.result = target(*call.args, **call.kwargs)
    except (Exception, SystemExit) as exception:
        call.exception = exception
        try:
            call._handle(guard, guard.failed)
        finally:
            call.exception = None  # A cycle through the traceback would keep tensors alive.
        if call._answered:
            return call.result
        raise
    call._handle(guard, guard.after)
    return call.result
