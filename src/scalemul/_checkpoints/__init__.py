"""Checkpoints on disk, read and written without transformers."""
