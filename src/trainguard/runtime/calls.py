"""One call of a guarded function, as a guard's handlers see it."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from trainguard.hookspecs import Guard
from trainguard.util.internal_errors import report_failure


class LaunchStopped(RuntimeError):
    """trainguard ended the launch on purpose. The message says why."""


class Call:
    """Arguments go by the names in the target's signature, `self` included."""

    def __init__(self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        # The function without this guard.
        self.target = target
        self.args = list(args)
        self.kwargs = dict(kwargs)
        # `after` may replace it.
        self.result: Any = None
        # What the target raised, for `failed`.
        self.exception: BaseException | None = None
        # Carries anything from `before` to the later handlers.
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
        """The argument, else its default, else None."""
        if (position := self._position(name)) is not None:
            return self.args[position]
        parameter = self._parameters.get(name)
        has_default = parameter is not None and parameter.default is not parameter.empty
        return self.kwargs.get(name, parameter.default if parameter and has_default else None)

    def set(self, name: str, value: Any) -> None:
        if (position := self._position(name)) is not None:
            self.args[position] = value
        else:
            self.kwargs[name] = value

    def answer(self, result: Any) -> None:
        """Return `result` to the caller. From `before`, the target is then not called."""
        self.result, self._answered = result, True

    def refuse(self, exception: BaseException) -> None:
        """Raise `exception` in the caller. One that a handler merely raises counts as its bug."""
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
            call.exception = None  # a cycle through the traceback would keep tensors alive
        if call._answered:
            return call.result
        raise
    call._handle(guard, guard.after)
    return call.result
