"""Attaches each guard as soon as the module that it patches has been imported."""

from __future__ import annotations

import sys
from types import ModuleType

from trainguard import _boot
from trainguard.hookspecs import Guard
from trainguard.runtime import session
from trainguard.runtime.patching import Patch
from trainguard.util.internal_errors import contained


def activate() -> None:
    """Guard this process, where `.pth` files do not run. It may come before or after imports."""
    _boot.install()
    if any(name in sys.modules for name in _boot.watched):
        with contained("activation"):
            _start()
            if "torch.distributed" in sys.modules and session.current().config.mode != "off":
                from trainguard.runtime.ranks import exchange

                exchange.join(None)


def deactivate() -> None:
    """Take every guard off again. Repairs that were already made stay."""
    _boot.uninstall()
    if exchange := sys.modules.get("trainguard.runtime.ranks.exchange"):
        exchange.leave()
    for patch in reversed(session.current().patches.values()):
        patch.remove()
    session.reset()


def retire(name: str) -> None:
    """Take off a guard that has nothing more to do, before its target runs at every step."""
    patches = session.current().patches
    for guard in [guard for guard in patches if guard.name == name]:
        patches.pop(guard).remove()


def module_loaded(module: ModuleType) -> None:
    _start()
    for guard in session.current().waiting.pop(module.__name__, ()):
        _attach(guard, module, imported_earlier=False)
    # A module that was half imported when trainguard started has been passed over until now.
    if "." not in module.__name__:
        _attach_to_loaded_modules()


def reason_to_stand_down(guard: Guard) -> str | None:
    config = session.current().config
    if config.mode == "off":
        return "trainguard is off"
    if guard.rules and all(config.mode_of(rule) == "off" for rule in guard.rules):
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
    if session.current().started:
        return
    session.current().started = True
    config = session.current().config
    if config.mode == "off":
        return
    for problem in (*config.problems, *config.misspelt_names()):
        from trainguard.runtime.reporter import print_once

        print_once(f"trainguard: {problem}")
    for _, guard in session.current().registry.guards:
        session.current().waiting.setdefault(guard.target.partition(":")[0], []).append(guard)
    _boot.watched.update(session.current().waiting)
    _attach_to_loaded_modules()


def _attach_to_loaded_modules() -> None:
    for name in list(session.current().waiting):
        module = sys.modules.get(name)
        if module is not None and not getattr(module.__spec__, "_initializing", False):
            for guard in session.current().waiting.pop(name, ()):
                _attach(guard, module, imported_earlier=True)


def _attach(guard: Guard, module: ModuleType, *, imported_earlier: bool) -> None:
    patches = session.current().patches
    with contained(f"the guard {guard.name}"):
        if guard not in patches and reason_to_stand_down(guard) is None:
            patches[guard] = Patch(guard, module, imported_earlier=imported_earlier)
