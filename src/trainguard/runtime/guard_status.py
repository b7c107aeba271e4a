"""Finds out which guards really attach, by importing what they patch."""

from __future__ import annotations

import contextlib
import importlib
import io
import sys
import warnings

from trainguard.hookspecs import Guard
from trainguard.runtime import activation, session
from trainguard.util.internal_errors import describe

ATTACHED = "attached"


def attached_guards() -> dict[str, str]:
    """Map each guard's name to "attached", or to the reason why it is not. This takes seconds."""
    activation.activate()
    return {guard.name: _state(guard) for _, guard in session.current().registry.guards}


def _state(guard: Guard) -> str:
    if reason := activation.reason_to_skip(guard):
        return f"stands down: {reason}"
    module = guard.target.partition(":")[0]
    output = io.StringIO()
    try:
        with (
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(output),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            importlib.import_module(module)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{module}.".startswith(f"{missing}."):
            return f"not attached: there is no module {missing}"
        return f"failed: importing {module} raises {describe(error)}"
    if guard in session.current().patches:
        return ATTACHED
    return f"failed: {guard.target} cannot be patched" if module in sys.modules else "failed"
