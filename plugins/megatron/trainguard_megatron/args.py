"""The section "megatron" as rules read it."""

from __future__ import annotations

from typing import Any

from trainguard.api import Launch, NotKnown, Setting
from trainguard_megatron.sections import MEGATRON, SCRIPT


class Args:
    """Each attribute is the Setting with that argparse `dest`. One that is absent holds None."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.script = launch[SCRIPT]
        self._section = launch[MEGATRON]

    def __getattr__(self, key: str) -> Setting[Any]:
        found = self._section.entries.get(key)
        if found is not None:
            return found
        name = "--" + key.replace("_", "-") if self.script.from_flags else key
        return self._section.setting(key, None, name)

    def value_if_set(self, key: str) -> Any:
        """Return the value of a rarely used setting. It counts as off unless it was seen."""
        return self._section[key].value if key in self._section else None

    def if_enabled(self, key: str) -> Setting[Any] | None:
        """Return a rarely used setting if it is on."""
        return self._section[key] if self.value_if_set(key) else None

    def since(self, release: str) -> bool:
        return self.script.release.since(release)

    @property
    def release(self) -> str:
        """The job's release for a message. Raises NotKnown if not even its number is known."""
        number = self.launch.versions.text("megatron-core")
        if number is None or not self.script.is_upstream:
            raise NotKnown(self.script.release.not_exact)
        return f"Megatron-Core {self.script.release.version or number}"

    @property
    def trains(self) -> bool:
        has_length = self.train_iters.value or self.train_samples.value
        return bool(has_length) and not self.value_if_set("skip_train")


def is_upstream(launch: Launch) -> bool:
    """The condition of a rule that may not hold in a fork."""
    return launch[SCRIPT].is_upstream


def has_upstream_flags(launch: Launch) -> bool:
    """The condition of a rule that only Megatron-LM's argument validation enforces."""
    return launch[SCRIPT].is_upstream and launch[SCRIPT].from_flags


def first_explicit(*settings: Setting[Any]) -> Setting[Any]:
    """Return the first of these that the user wrote, for a finding to point to."""
    return next((each for each in settings if each.given), settings[0])
