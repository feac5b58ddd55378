"""Whole transformers models, from checkpoints and back."""
