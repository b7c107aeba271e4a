"""Runs a user's training program without a GPU, to find its faults before it is queued.

This package is also imported by the job's own interpreter, which may have nothing installed but
torch. So this module imports nothing, and neither does a real job import it.
"""
