"""Estimates the memory of the fullest GPU."""
