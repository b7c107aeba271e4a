"""The core's own plugin: torchrun, plain Python, and the rules for any framework."""
