"""Attaches each guard as soon as the module that it patches has been imported."""

from __future__ import annotations

import sys
from types import ModuleType

from trainguard import _boot
from trainguard.hookspecs import Guard
from trainguard.runtime import session
from trainguard.runtime.patching import Patch, namespace_of
from trainguard.util.internal_errors import contained


def activate() -> None:
    """Guard this process where `.pth` files do not run. Call it before or after the imports."""
    _boot.install()
    if any(name in sys.modules for name in _boot.watched):
        with contained("activation"):
            _start()
            if "torch.distributed" in sys.modules and session.current().config.mode != "off":
                from trainguard.runtime.ranks import agreement

                agreement.join()


def deactivate() -> None:
    """Take every guard off and forget all state. Repairs that were already made stay."""
    _boot.uninstall()
    for patch in reversed(session.current().patches.values()):
        patch.remove()
    session.reset()


def retire(name: str) -> None:
    """Take off a guard that has nothing more to do, before its target runs at every step."""
    patches = session.current().patches
    for guard in [guard for guard in patches if guard.name == name]:
        patches.pop(guard).remove()


def module_loaded(module: ModuleType) -> None:
    """The import hook calls this after it has run one of the modules in `_boot.watched`."""
    _start()
    for guard in session.current().waiting.pop(module.__name__, ()):
        _attach(guard, module, imported_earlier=False)
    # A module that was half imported when trainguard started has been skipped until now.
    if "." not in module.__name__:
        _attach_to_loaded_modules()


def reason_to_skip(guard: Guard) -> str | None:
    """Return why a guard should not be attached, or None if it should."""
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
    own = session.current()
    if own.started:
        return
    own.started = True
    if own.config.mode == "off":
        return
    for problem in (*own.config.problems, *own.config.misspelt_names()):
        from trainguard.runtime.reporter import print_once

        print_once(f"trainguard: {problem}")
    for _, guard in own.registry.guards:
        own.waiting.setdefault(guard.target.partition(":")[0], []).append(guard)
    _boot.watched.update(own.waiting)
    _attach_to_loaded_modules()


def _attach_to_loaded_modules() -> None:
    waiting = session.current().waiting
    for name in list(waiting):
        # A mock or an empty module that the program put in `sys.modules` has no loader.
        spec = namespace_of(sys.modules.get(name)).get("__spec__")
        if getattr(spec, "loader", None) and not getattr(spec, "_initializing", False):
            for guard in waiting.pop(name, ()):
                _attach(guard, sys.modules[name], imported_earlier=True)


def _attach(guard: Guard, module: ModuleType, *, imported_earlier: bool) -> None:
    patches = session.current().patches
    with contained(f"the guard {guard.name}"):
        if guard not in patches and reason_to_skip(guard) is None and not _is_stub(module, guard):
            patches[guard] = Patch(guard, module, imported_earlier=imported_earlier)


def _is_stub(module: ModuleType, guard: Guard) -> bool:
    """Return whether this is the user's own file with a framework's name, such as deepspeed.py."""
    name = guard.target.partition(":")[2].partition(".")[0]
    is_top_level = "." not in module.__name__
    return is_top_level and "__version__" not in namespace_of(module) and not hasattr(module, name)
