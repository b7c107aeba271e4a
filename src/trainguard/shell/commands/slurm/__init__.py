"""Slurm's commands, and the job that a batch script asks for."""
