"""Reads the Trainer's settings from flags or from a recipe."""
