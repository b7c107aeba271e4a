"""Finds the plugins and registers them with pluggy, so that a broken one never stops the rest."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import pluggy

from trainguard import hookspecs
from trainguard.util import package_metadata
from trainguard.util.internal_errors import describe, report_failure
from trainguard.util.suggest import did_you_mean

if TYPE_CHECKING:
    from trainguard.engine.rule import Rule
    from trainguard.model.launch import Launch

# The core's own plugin cannot be disabled, and works even if the package's metadata is missing.
_CORE = {"core": "trainguard.builtin.hooks"}
# The hooks that return a list of declarations, with the type of each item.
_DECLARED_TYPES = {
    "trainguard_rules": "trainguard.engine.rule:Rule",
    "trainguard_guards": "trainguard.hookspecs:Guard",
    "trainguard_frameworks": "trainguard.hookspecs:Framework",
    "trainguard_launchers": "trainguard.hookspecs:Launcher",
}
_HOOKS = [name for name in vars(hookspecs) if name.startswith("trainguard_")]


@functools.cache
def _entry_points() -> dict[str, str]:
    return package_metadata.entry_points("trainguard")


def _load(target: str) -> Any:
    module, _, attributes = target.partition(":")
    names = filter(None, attributes.split("."))
    return functools.reduce(getattr, names, importlib.import_module(module))


def installed_plugins() -> list[str]:
    return sorted(_entry_points())


class Registry:
    """`hook` calls the plugins in pluggy's order: by name from z to a, and the core last."""

    def __init__(self, disabled: Collection[str] = ()) -> None:
        self._manager = pluggy.PluginManager("trainguard")
        self._manager.add_hookspecs(hookspecs)
        self.hook: Any = self._manager.hook
        # Mistakes in the plugins, each of which means that some check may be missing.
        self.problems: list[str] = []
        # The plugins that are off because of another, with the name of that one.
        self.disabled_with: dict[str, str] = {}
        self._plugin_of: dict[object, str] = {}
        enabled = {name: _entry_points()[name] for name in installed_plugins()}
        for name, target in (_CORE | enabled).items():
            if name in _CORE or name not in disabled:
                try:
                    plugin = _load(target)
                    if off := [n for n in getattr(plugin, "BUILDS_ON", ()) if n in disabled]:
                        self.disabled_with[name] = off[0]
                    else:
                        self._register(name, plugin)
                except Exception as failure:
                    self._skip(f"the plugin {name}", failure)
                except SystemExit:
                    self._skip(f"the plugin {name}", ImportError("it exits when it is imported"))

    def _register(self, name: str, plugin: object) -> None:
        try:
            self._manager.register(plugin, name)
        except pluggy.PluginValidationError:
            self._manager.unregister(name=name)  # pluggy keeps the hooks before the bad one
            raise
        callers = self._manager.get_hookcallers(plugin) or ()
        for hook in _HOOKS:
            if callable(getattr(plugin, hook, None)) and all(hook != each.name for each in callers):
                self._skip(f"{hook} of the plugin {name}", TypeError("it lacks @hookimpl"))
        for caller in callers:
            own = [each for each in caller.get_hookimpls() if each.plugin is plugin]
            for each in own:
                if not caller.has_spec() and not each.optionalhook:
                    cause = f"there is no such hook{did_you_mean(caller.name, _HOOKS)}"
                    self._skip(f"{caller.name} of the plugin {name}", NameError(cause))
                is_wrapper = each.wrapper or each.hookwrapper
                contain = self._contained_wrapper if is_wrapper else self._contained
                each.function = contain(caller.name, each)  # type: ignore[misc]

    def _contained(self, hook: str, implementation: pluggy.HookImpl) -> Callable[..., Any]:
        function, plugin = implementation.function, implementation.plugin_name

        def call(*arguments: Any) -> Any:
            try:
                answer: Any = function(*arguments)
                if isinstance(answer, Iterator):
                    answer = list(answer)
                return self._declared(hook, plugin, answer) if hook in _DECLARED_TYPES else answer
            except Exception as failure:
                self._absorb(failure, hook, implementation, arguments)
                return None

        return call

    def _declared(self, hook: str, plugin: str, items: Iterable[object] | None) -> list[object]:
        """Return the items that have the right type. A function that lacks `@rule` does not."""
        kind, valid = _load(_DECLARED_TYPES[hook]), []
        for item in items or ():
            if isinstance(item, kind):
                valid.append(item)
                self._plugin_of.setdefault(item, plugin)
            else:
                cause = f"{getattr(item, '__name__', item)} is not a {kind.__name__}"
                self._skip(f"an item in {hook} of the plugin {plugin}", TypeError(cause))
        return valid

    def _contained_wrapper(self, hook: str, implementation: pluggy.HookImpl) -> Callable[..., Any]:
        """If a wrapper fails or returns nothing, the other plugins' answer stands."""
        function: Callable[..., Any] = implementation.function

        def call(*arguments: Any) -> Generator[None, Any, Any]:
            try:
                wrapper = function(*arguments)
                next(wrapper)
            except Exception as failure:
                self._absorb(failure, hook, implementation, arguments)
                return (yield)
            try:
                answer = yield
            except BaseException:
                wrapper.close()
                raise
            try:
                wrapper.send(answer)
            except StopIteration as end:
                return answer if end.value is None else end.value
            except Exception as failure:
                self._absorb(failure, hook, implementation, arguments)
            return answer

        return call

    def _absorb(
        self, failure: Exception, hook: str, source: pluggy.HookImpl, arguments: tuple[Any, ...]
    ) -> None:
        from trainguard.model.files import InputError
        from trainguard.model.settings import NotKnown, Unknown

        launch: Launch | None = dict(zip(source.argnames, arguments, strict=True)).get("launch")
        reads = hook.startswith("trainguard_read") if launch is None else not launch.live
        if reads and isinstance(failure, InputError):
            raise failure
        activity = f"{hook} of the plugin {source.plugin_name}"
        if launch is None:
            self._skip(activity, failure)
        elif isinstance(failure, NotKnown):
            launch.unread.append(failure.unknown)
        else:
            report_failure(activity, failure)
            launch.unread.append(Unknown(f"{activity} failed"))

    def _skip(self, activity: str, failure: Exception) -> None:
        report_failure(activity, failure)
        if (problem := f"{activity} was skipped: {describe(failure)}") not in self.problems:
            self.problems.append(problem)

    @property
    def plugins(self) -> list[str]:
        return [name for name, _ in self._manager.list_name_plugin()]

    def plugin_of(self, declared: Rule | hookspecs.Guard) -> str:
        return self._plugin_of.get(declared, "a hook wrapper")

    @functools.cached_property
    def frameworks(self) -> list[hookspecs.Framework]:
        return sorted({each for answer in self.hook.trainguard_frameworks() for each in answer})

    @functools.cached_property
    def guards(self) -> list[tuple[str, hookspecs.Guard]]:
        """Each guard, with the name of its plugin."""
        answers = self.hook.trainguard_guards()
        return [(self.plugin_of(guard), guard) for answer in answers for guard in answer]

    @functools.cached_property
    def rules(self) -> dict[str, Rule]:
        """Every rule by its id. This imports all of them, which `rules_for` avoids."""
        return self._by_id(self.hook.trainguard_rules(launch=None))

    def rules_for(self, launch: Launch) -> list[Rule]:
        """Return the rules that may apply to a launch."""
        declared = self._by_id(self.hook.trainguard_rules(launch=launch))
        return list(dict.fromkeys([*declared.values(), *launch.reader_findings]))

    def _by_id(self, answers: list[list[Rule]]) -> dict[str, Rule]:
        """Of two rules with one id, a built-in one is kept, and otherwise the first."""
        rules: dict[str, Rule] = {}
        for answer in answers:
            for rule in answer:
                if (other := rules.setdefault(rule.id, rule)) is rule:
                    continue
                kept, dropped = sorted((other, rule), key=self._is_third_party)
                rules[rule.id] = kept
                cause = f"the plugin {self.plugin_of(kept)} has a rule with the same id"
                activity = f"the rule {rule.id} of the plugin {self.plugin_of(dropped)}"
                self._skip(activity, ValueError(cause))
        return rules

    def _is_third_party(self, rule: Rule) -> bool:
        name = self.plugin_of(rule)
        return name not in _CORE and _entry_points().get(name) != f"trainguard_{name}.hooks"


@functools.cache
def load_registry(disabled: frozenset[str] = frozenset()) -> Registry:
    """`disabled` may hold rule ids too; only the plugin names among them matter here."""
    return Registry(disabled)
