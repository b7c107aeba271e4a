"""Stands in for Transformer Engine and Apex, whose kernels bypass torch and need a real GPU.

The stand-ins have the parameters, collectives and saved activations of the real layers, as far as
Megatron uses them. They compute no values.
"""
