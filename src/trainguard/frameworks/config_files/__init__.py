"""Loads YAML, JSON and Hjson configs as the frameworks do, and keeps the line of every key."""
