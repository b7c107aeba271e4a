"""Finds the plugins and calls their hooks, so that a broken one never stops the rest."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import pluggy

from trainguard import hookspecs
from trainguard.builtin import hooks as core_hooks
from trainguard.util import package_metadata
from trainguard.util.internal_errors import report_failure

if TYPE_CHECKING:
    from trainguard.engine.rule import Rule
    from trainguard.model.launch import Launch


@functools.cache
def _entry_points() -> dict[str, str]:
    return package_metadata.entry_points("trainguard")


def _load(target: str) -> object:
    module, _, attributes = target.partition(":")
    names = filter(None, attributes.split("."))
    return functools.reduce(getattr, names, importlib.import_module(module))


def installed_plugins() -> list[str]:
    return sorted(_entry_points())


class Registry:
    def __init__(self, disabled: Collection[str] = ()) -> None:
        self._manager = pluggy.PluginManager("trainguard")
        self._manager.add_hookspecs(hookspecs)
        self._manager.register(core_hooks, "core")
        for name in installed_plugins():
            if name not in disabled:
                try:
                    self._manager.register(_load(_entry_points()[name]), name)
                except Exception as failure:
                    report_failure(f"the plugin {name}", failure)

    @property
    def plugins(self) -> list[str]:
        return [name for name, _ in self._manager.list_name_plugin()]

    def answers(self, hook: str, **arguments: Any) -> Iterator[tuple[str, Any]]:
        """Call a hook on each plugin in pluggy's order; yield each name with its answer."""
        from_hook = getattr(self._manager.hook, hook).get_hookimpls()
        for each in reversed(from_hook):
            try:
                answer = each.function(*(arguments[name] for name in each.argnames))
                if isinstance(answer, Iterator):
                    answer = list(answer)
            except Exception as failure:
                self._absorb(failure, f"{hook} of the plugin {each.plugin_name}", arguments)
                continue
            if answer is not None:
                yield each.plugin_name, answer

    @staticmethod
    def _absorb(failure: Exception, activity: str, arguments: dict[str, Any]) -> None:
        from trainguard.model.files import InputError
        from trainguard.model.settings import NotKnown, Unknown

        launch: Launch | None = arguments.get("launch")
        if launch is not None and isinstance(failure, InputError) and not launch.live:
            raise failure
        if launch is not None and isinstance(failure, NotKnown):
            launch.unread.append(failure.unknown)
            return
        report_failure(activity, failure)
        if launch is not None:
            launch.unread.append(Unknown(f"{activity} failed"))

    def first(self, hook: str, **arguments: Any) -> Any:
        return next((answer for _, answer in self.answers(hook, **arguments)), None)

    def _collect(self, hook: str) -> list[tuple[str, Any]]:
        return [(name, item) for name, items in self.answers(hook) for item in items]

    @functools.cached_property
    def frameworks(self) -> list[hookspecs.Framework]:
        return sorted({framework for _, framework in self._collect("trainguard_frameworks")})

    @functools.cached_property
    def guards(self) -> list[tuple[str, hookspecs.Guard]]:
        """Each guard, after the name of its plugin."""
        return self._collect("trainguard_guards")

    @functools.cached_property
    def rules_by_plugin(self) -> list[tuple[str, Rule]]:
        return self._collect("trainguard_rules")

    @functools.cached_property
    def rules(self) -> dict[str, Rule]:
        return {rule.id: rule for _, rule in self.rules_by_plugin}

    def complete(self, launch: Launch) -> None:
        """Let every plugin read the launch's program, and then each other's sections."""
        launch.registry = self
        if launch.program is not None:
            list(self.answers("trainguard_read_program", launch=launch))
        list(self.answers("trainguard_resolve", launch=launch))


@functools.cache
def load_registry(disabled: frozenset[str] = frozenset()) -> Registry:
    """`disabled` may hold rule ids too; only the plugin names among them matter here."""
    return Registry(disabled)
