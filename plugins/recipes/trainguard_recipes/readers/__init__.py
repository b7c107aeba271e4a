"""Turns the command and the recipe file of each tool into settings."""
