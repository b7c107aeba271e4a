"""The data model: a launch, its settings, and the findings about it."""
