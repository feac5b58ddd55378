"""The exact product and the accuracy contract. It shares no arithmetic with any kernel."""

import torch
from torch import Tensor

from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.tensor_format import TensorFormat, block_of, is_microscaled
from scalemul._tools.verify.cases import Case
from scalemul._tools.verify.codes import code_values
from scalemul._tools.verify.faults import KernelFaultError
from scalemul._tools.verify.inputs import Inputs
from scalemul._tools.verify.matrix import Matrix

TOLERANCE, BF16_TOLERANCE = 1e-3, 5e-3
SPREADS = 3  # errors that just meet the tolerance on average reach this far in a few elements
# FP8 tensor cores keep about 14 bits within a run of 128 products. One element may lose this share
# of its products' total magnitude to that. The norm's bound is the same on every device.
FP8_SUMMING = 2.0**-9


class Bounds:
    """A float64 result, and how far from it the contract lets a kernel be."""

    finite: Tensor  # where it is; elsewhere `_exact` holds any finite number
    _finite_rows: Tensor  # those without a NaN or an Inf from `a`
    _exact: Tensor
    # How large each sum would typically be, whatever cancels in it. Rounding grows with this.
    _spread: Tensor
    _summing: Tensor | float  # what FP8 tensor cores may lose besides
    _has_bf16: bool
    _needs_nan = False

    def check(self, result: Tensor) -> float:
        """Returns the relative Frobenius error, as a share of what the contract allows."""
        if self._needs_nan and (lost := int((~result.isnan() & ~self.finite).sum())):
            raise KernelFaultError(
                f"{lost} values are not NaN, though a NaN scale is in their sums"
            )
        if lost := int((result.isfinite() & ~self._finite_rows).sum()):
            raise KernelFaultError(f"{lost} values are finite in rows where `a` has NaN or Inf")
        has_bf16 = self._has_bf16 or result.dtype == torch.bfloat16
        tolerance, output = BF16_TOLERANCE if has_bf16 else TOLERANCE, torch.finfo(result.dtype)
        miss = (result.double() - self._exact).abs().where(self.finite, 0)
        miss = (miss - output.tiny * output.eps / 2).clamp_min(0)  # a subnormal's rounding
        self._check_elements(result, miss, tolerance)
        # Only a result of a few elements can cancel to far below its spread.
        size = max(float(self._exact.norm()), float(self._spread.norm()) / 2)
        error = float(miss.norm()) / size if size else 0.0
        if error > tolerance:
            raise KernelFaultError(
                f"the relative error is {error:.2e}; expected {tolerance} at most"
            )
        return error / tolerance

    def _check_elements(self, result: Tensor, miss: Tensor, tolerance: float) -> None:
        """One wrong value hides in a norm, and so do whole rows under small scales."""
        bound = tolerance * (self._exact.abs() + SPREADS * self._spread) + self._summing
        _refuse_misses("out", result, self._exact, miss, bound)


class Oracle(Bounds):
    """The float64 product of the exactly dequantized inputs, on the CPU."""

    def __init__(self, inputs: Inputs, case: Case, on_gpu: bool) -> None:
        a = _values(inputs.a, case.a_start, case.m, case.k)
        b = _values(inputs.b, case.b_start, case.n, case.k)
        bias = b.new_zeros(()) if inputs.bias is None else inputs.bias.double()
        self._finite_rows, finite_columns = (t.isfinite().all(1, keepdim=True) for t in (a, b))
        self.finite = self._finite_rows & finite_columns.T
        self._needs_nan = case.values == "NaN scale bytes"
        a, b = a.where(self._finite_rows, 0), b.where(finite_columns, 0)
        self._exact = a @ b.T + bias
        self._spread = (a.square() @ b.square().T + bias.square()).sqrt()
        formats = inputs.a.format, inputs.b.format
        self._has_bf16 = torch.bfloat16 in (*(each.dtype for each in formats), case.bias_dtype)
        is_coarse = on_gpu and sums_in_fp8(*formats)
        self._summing = FP8_SUMMING * (a.abs() @ b.abs().T) if is_coarse else 0


def check_each(
    name: str, result: Tensor, exact: Tensor, bound: Tensor | float, where: Tensor | bool = True
) -> float:
    """Returns the largest error, as a share of its bound. An Inf must be met exactly."""
    bounds = torch.as_tensor(bound).expand_as(exact)
    miss = (result.double() - exact).abs().where((result.double() != exact) & where, 0)
    _refuse_misses(name, result, exact, miss, bounds.nan_to_num(0, 0))
    return float((miss / bounds).nan_to_num(0).max())


def _refuse_misses(name: str, result: Tensor, exact: Tensor, miss: Tensor, bound: Tensor) -> None:
    is_wrong = ~(miss <= bound)  # true of a NaN too
    if is_wrong.any():
        at = first_of(is_wrong)
        raise KernelFaultError(
            f"{int(is_wrong.sum())} of {result.numel()} values are wrong; {name}{list(at)} is "
            f"{float(result[at]):.6g}; expected {float(exact[at]):.6g} within "
            f"{float(bound[at]):.2g}"
        )


def rounding_of(size: Tensor, dtype: torch.dtype) -> Tensor:
    """Half the step between numbers of that dtype and size."""
    limits = torch.finfo(dtype)
    return size.clamp_min(limits.tiny).log2().floor().exp2() * limits.eps / 2


def sums_in_fp8(*formats: TensorFormat) -> bool:
    return all(each.element in FP8_ELEMENTS and not is_microscaled(each) for each in formats)


def values_of(matrix: Matrix) -> Tensor:
    return _values(matrix, (0, 0), *matrix.data.shape)


def scales_of(matrix: Matrix) -> Tensor:
    """Each element's, with any global scale. A dense matrix has ones."""
    if matrix.scale is None:
        return torch.ones(matrix.data.shape, dtype=torch.float64)
    return _scales(matrix, (0, 0), *matrix.data.shape)


def first_of(mask: Tensor) -> tuple[int, ...]:
    return tuple(mask.nonzero()[0].tolist())


def _values(matrix: Matrix, start: tuple[int, int], rows: int, columns: int) -> Tensor:
    data = matrix.data.narrow(0, start[0], rows).narrow(1, start[1], columns)
    if matrix.scale is None:
        return data.double()
    codes = code_values(matrix.format.element).take(data.long())
    return codes.mul_(_scales(matrix, start, rows, columns))


def _scales(matrix: Matrix, start: tuple[int, int], *sizes: int) -> Tensor:
    assert matrix.scale is not None
    scale = matrix.scale.double()
    if matrix.global_scale is not None:
        scale = scale * matrix.global_scale.double()
    for dim, side in enumerate(block_of(matrix.format)):
        scale = scale.index_select(dim, (start[dim] + torch.arange(sizes[dim])) // side)
    return scale
