"""Writes compressed-tensors checkpoints, a tensor at a time, and whole or not at all."""
