"""Megatron's rules, with one topic in each module."""
