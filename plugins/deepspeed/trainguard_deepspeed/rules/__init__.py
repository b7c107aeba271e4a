"""The DeepSpeed rules, with one module for each topic."""
