"""Reads the recipes of TRL, LLaMA-Factory, ms-swift and axolotl."""
