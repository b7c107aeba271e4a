"""What this plugin stores on a launch. Other plugins may import this module."""

from __future__ import annotations

from typing import Literal, NamedTuple

from trainguard.api import Release, Section, Settings, Unknown


class Script(NamedTuple):
    """What is known about the code that will use the settings."""

    release: Release
    # "stock" is one of Megatron-LM's own scripts on a known release. "extended" may add flags and
    # defaults. "fork" has a Megatron of its own, or an old one. "newer" is newer than any tested.
    kind: Literal["stock", "extended", "fork", "newer"]
    # Whether the settings pass through Megatron-LM's parser and `validate_args`.
    from_flags: bool = True
    # Why the launcher's world size does not decide the data-parallel size, if it does not.
    own_world: Unknown | None = None
    # Whether the script has the name of one that runs Megatron-LM's training loop.
    pretrains: bool = False

    @property
    def is_upstream(self) -> bool:
        """Whether it runs a tested Megatron, whose limits are therefore known."""
        return self.kind in ("stock", "extended")


class BridgeGate(NamedTuple):
    """What Megatron-Bridge's test of the GPU did with a request for DeepEP or HybridEP."""

    # "apply" or "validate" is the function that refused it. "switched" means that `apply`
    # switched the config to DeepEP only because of a repair.
    stage: Literal["apply", "validate", "switched"]
    backend: str
    # The dispatcher before any switch.
    dispatcher: str
    all_ranks_switched: bool = True


class DispatchFacts(NamedTuple):
    """What only the running job knows about its token dispatch."""

    all_ranks_guarded: bool
    can_import_deepep: bool
    # The size of this rank's real dispatch group, once it exists.
    group_size: int | None


# The settings by argparse's `dest`.
MEGATRON = Section[Settings]("megatron")
SCRIPT = Section[Script]("megatron.script")
# A tool that builds Megatron's config from flags of its own stores them here, by Megatron-LM's
# `dest`, in `trainguard_read_program`. A key that it leaves out is unknown.
TOOL_SETTINGS = Section[Settings]("megatron.tool")
GATE = Section[BridgeGate]("megatron.bridge")
DISPATCH = Section[DispatchFacts]("megatron.job")
