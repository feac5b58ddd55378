"""The activations of `moe`, from their definitions."""

import math

import torch
from torch import Tensor

from scalemul._selection.expert_problems import Activation


def activated(gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """h is the product of the two. The second lies between 0 and 1."""
    if activation.name == "clamped_swiglu":
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return (up + 1) * gate, torch.sigmoid(activation.alpha * gate)
    if activation.name == "geglu":
        return up * gate, torch.erfc(-gate / math.sqrt(2)) / 2
    if activation.name == "geglu_tanh":  # (1 + tanh(t)) / 2 is sigmoid(2 t)
        return up * gate, torch.sigmoid(math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3))
    return up * gate, torch.sigmoid(gate)
