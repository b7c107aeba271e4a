"""Starts the live ranks, stands between them, and judges what they have seen."""
