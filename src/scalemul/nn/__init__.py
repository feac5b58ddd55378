"""Modules that hold low-precision weights."""

from scalemul.nn._quant_experts import QuantExperts
from scalemul.nn._quant_linear import QuantLinear

__all__ = ["QuantExperts", "QuantLinear"]
