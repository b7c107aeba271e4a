"""The rules of the Trainer, with one topic in each module."""
