"""Attaches each guard as soon as the module that it patches has been imported."""

from __future__ import annotations

import sys
from types import ModuleType

from trainguard import _boot
from trainguard.hookspecs import Guard
from trainguard.runtime import session
from trainguard.runtime.patching import Patch
from trainguard.util.internal_errors import contained

_started = False
_waiting: dict[str, list[Guard]] = {}
patches: dict[Guard, Patch] = {}


def activate() -> None:
    """Guard this process, where `.pth` files do not run. It may come before or after imports."""
    _boot.install()
    if any(name in sys.modules for name in _boot.watched):
        with contained("activation"):
            _start()
            if "torch.distributed" in sys.modules and session.toggles().mode != "off":
                from trainguard.runtime.ranks import exchange

                exchange.join(None)


def deactivate() -> None:
    """Take every guard off again. Repairs that were already made stay."""
    global _started
    _boot.uninstall()
    if exchange := sys.modules.get("trainguard.runtime.ranks.exchange"):
        exchange.leave()
    while patches:
        patches.popitem()[1].remove()
    _waiting.clear()
    session.toggles.cache_clear()
    _started = False


def retire(name: str) -> None:
    """Take off a guard that has nothing more to do, before its target runs at every step."""
    for guard in [guard for guard in patches if guard.name == name]:
        patches.pop(guard).remove()


def module_loaded(module: ModuleType) -> None:
    _start()
    for guard in _waiting.pop(module.__name__, ()):
        _attach(guard, module, imported_earlier=False)
    # A module that was half imported when trainguard started has been passed over until now.
    if "." not in module.__name__:
        _attach_to_loaded_modules()


def reason_to_stand_down(guard: Guard) -> str | None:
    toggles = session.toggles()
    if toggles.mode == "off":
        return "trainguard is off"
    if guard.rules and all(toggles.mode_of(rule) == "off" for rule in guard.rules):
        return "its rules are off"
    if guard.package and guard.versions:
        from trainguard.model.versions import installed_version, matches, release

        version = installed_version(guard.package)
        if version is None:
            return f"no release of {guard.package} is installed"
        if not matches(release(version), guard.versions):
            return f"it is for {guard.package}{guard.versions}, and this is {version}"
    return None


def _start() -> None:
    global _started
    if _started:
        return
    _started = True
    toggles = session.toggles()
    if toggles.mode == "off":
        return
    for problem in (*toggles.problems, *toggles.misspelt_names()):
        from trainguard.runtime.reporter import say_once

        say_once(f"trainguard: {problem}")
    for _, guard in session.registry().guards:
        _waiting.setdefault(guard.target.partition(":")[0], []).append(guard)
    _boot.watched.update(_waiting)
    _attach_to_loaded_modules()


def _attach_to_loaded_modules() -> None:
    for name in list(_waiting):
        module = sys.modules.get(name)
        if module is not None and not getattr(module.__spec__, "_initializing", False):
            for guard in _waiting.pop(name, ()):
                _attach(guard, module, imported_earlier=True)


def _attach(guard: Guard, module: ModuleType, *, imported_earlier: bool) -> None:
    with contained(f"the guard {guard.name}"):
        if guard not in patches and reason_to_stand_down(guard) is None:
            patches[guard] = Patch(guard, module, imported_earlier=imported_earlier)
