"""Parses bash text into a syntax tree."""
