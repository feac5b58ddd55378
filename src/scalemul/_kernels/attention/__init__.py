"""Attention, the joining of its partial results, and rotary embedding."""
