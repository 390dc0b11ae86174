"""Watching a Trainer, and telling OneLogger."""
