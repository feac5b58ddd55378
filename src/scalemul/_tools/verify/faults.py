"""How a check fails, and whether the device can go on."""

import torch

from scalemul._errors import ScalemulError
from scalemul._tools.errors import describe


class KernelFaultError(ScalemulError):
    """A kernel broke its contract."""


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, KernelFaultError) else describe(error)


def lasting_fault(device: torch.device) -> str | None:
    """After an illegal access every later call fails, and would be blamed on a sound kernel."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        return describe(error)
    return None
