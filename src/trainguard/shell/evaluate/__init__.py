"""Evaluates a syntax tree with values that may be unknown. Nothing is executed."""
