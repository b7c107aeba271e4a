"""Searches the layouts of a launch. Plugins answer `trainguard_layouts` with these types."""

from trainguard.planning.space import Choice, SearchSpace

__all__ = ["Choice", "SearchSpace"]
