"""Modules that hold low-precision weights."""

from scalemul.nn._quant_linear import QuantLinear

__all__ = ["QuantLinear"]
