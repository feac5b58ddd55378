"""Checks a product against float64, so that a wrong result gets no time."""

import torch
from torch import Tensor

from scalemul._errors import ScalemulError
from scalemul._qtensor import QTensor, row_slices

CONTRACT = 5e-3  # relative Frobenius error, where BF16 is an input or the output
RIVAL_TOLERANCE = 2e-2  # others made no such promise: some round scales and sums to 16 bits
SAMPLED_ROWS = 256


class WrongResultError(ScalemulError):
    """A contender's product is not the oracle's."""


def sampled_rows(m: int, device: torch.device) -> Tensor:
    """Evenly spread, with the first and the last among them."""
    count = min(m, SAMPLED_ROWS)
    return torch.arange(count, device=device) * (m - 1) // max(count - 1, 1)


class Sample:
    """Holds a matrix of `m` rows to `exact`, which is what its `sampled_rows` should be."""

    def __init__(self, m: int, exact: Tensor) -> None:
        self._shape, self._exact = (m, exact.shape[1]), exact
        self._rows = sampled_rows(m, exact.device)

    def check(self, y: Tensor, tolerance: float) -> float:
        """Returns the relative error, and leaves `y` full of NaN.

        The next output may be given the same memory, where a right answer left behind would hide
        rows that were never written.
        """
        if y.shape != self._shape:
            raise WrongResultError(f"its shape is {list(y.shape)}, not {list(self._shape)}")
        is_finite, miss = y.isfinite().all(), (y[self._rows].double() - self._exact).abs()
        y.fill_(torch.nan)
        if not is_finite:
            raise WrongResultError("it holds NaN or Inf")
        error = float(miss.norm() / self._exact.norm())
        if error > tolerance:
            raise WrongResultError(f"its relative error is {error:.1e}, above {tolerance:.0e}")
        # One wrong value hides in a norm. Rounding grows with the value and with the typical one.
        typical = self._exact.square().mean().sqrt()
        if strays := int((miss > tolerance * (2 * self._exact.abs() + 10 * typical)).sum()):
            raise WrongResultError(f"it is far off in {strays} of its elements")
        return error


class Oracle(Sample):
    """The exact product of `x` and `w`."""

    def __init__(
        self, x: QTensor | Tensor, w: QTensor | Tensor, bias: Tensor | None = None
    ) -> None:
        values = x if isinstance(x, Tensor) else x.dequantize(torch.float64)
        sample = values[sampled_rows(x.shape[0], x.device)].double()
        parts = (w.narrow(0, rows.start, rows.stop - rows.start) for rows in row_slices(w.shape))
        exact = torch.cat([sample @ in_float64(part).T for part in parts], 1)
        super().__init__(x.shape[0], exact if bias is None else exact + bias)


def in_float64(t: QTensor | Tensor) -> Tensor:
    return t.double() if isinstance(t, Tensor) else t.dequantize(torch.float64)
