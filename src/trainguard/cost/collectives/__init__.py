"""Estimates the time of NCCL's collectives."""
