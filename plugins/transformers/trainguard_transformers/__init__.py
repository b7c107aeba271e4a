"""The transformers plugin: the Trainer, its flags, and the models that it loads."""
