"""A case's numbers. They are drawn on the CPU from a seed, so every device sees the same."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import TensorFormat, block_of, has_global_scale
from scalemul._tools.verify import scale_bytes
from scalemul._tools.verify.cases import Case, Values
from scalemul._tools.verify.codes import code_values, finite_codes, held_as, worst_code
from scalemul._tools.verify.matrix import Matrix, after_act

SHARD_MARGIN = 16  # rows or columns of the whole operand that follow a shard
ACTIVATION_GAIN = 4  # which makes quantized activations about as large as dense ones
BIAS_SIZE = 4  # about that of the sums
STACK_GAINS = (1, 0.5, 2)


@dataclass(frozen=True)
class Inputs:
    a: Matrix
    b: Matrix
    bias: Tensor | None

    def after(self, act: TensorFormat | None) -> "Inputs":
        """As they are multiplied."""
        return replace(self, a=after_act(self.a.data, act)) if act else self


def blank_inputs(signature: FormatSignature, case: Case) -> Inputs:
    """The shapes and dtypes, with no values yet."""
    return Inputs(
        blank(signature["a"], (case.m, case.k), case.a_start),
        blank(signature["b"], (case.n, case.k), case.b_start),
        None if case.bias_dtype is None else torch.empty(case.n, dtype=case.bias_dtype),
    )


def blank(format: TensorFormat, sizes: tuple[int, ...], starts: tuple[int, int] = (0, 0)) -> Matrix:
    stack, margins = sizes[:-2], (start and start + SHARD_MARGIN for start in starts)
    shape = [size + margin for size, margin in zip(sizes[-2:], margins, strict=True)]
    if format.scale is None:
        return Matrix(format, torch.empty(*stack, *shape, dtype=format.dtype), None)
    scale = torch.empty(*stack, *map(ceil_div, shape, block_of(format)), dtype=torch.float32)
    global_scale = torch.empty(stack, dtype=torch.float32) if has_global_scale(format) else None
    return Matrix(format, torch.empty(*stack, *shape, dtype=torch.uint8), scale, global_scale)


def inputs_for(signature: FormatSignature, case: Case) -> Inputs:
    inputs, generator = blank_inputs(signature, case), Generator().manual_seed(case.seed)
    a, b = inputs.a, inputs.b
    draw(a, ACTIVATION_GAIN, case, generator)
    draw(b, 1, case, generator)
    if inputs.bias is not None:
        inputs.bias.normal_(std=BIAS_SIZE, generator=generator)
    HARD_VALUES[case.values](a, b)
    round_scales(a, b)
    if case.views[0] == "expanded":
        scale = None if a.scale is None else a.scale[:1].expand_as(a.scale)
        return replace(inputs, a=replace(a, data=a.data[:1].expand_as(a.data), scale=scale))
    return inputs


def round_scales(*matrices: Matrix) -> None:
    """To what their bytes can hold."""
    for matrix in matrices:
        if matrix.scale is not None and matrix.scale_element in ("e8m0", "e4m3"):
            matrix.scale.copy_(held_as(matrix.scale, matrix.scale_element))


def draw_stack(stack: Matrix, gain: float, case: Case, generator: Generator) -> None:
    """Neighbouring matrices differ in size, and so in every scale, the global one too."""
    for index, matrix in enumerate(stack.matrices):
        draw(matrix, gain * STACK_GAINS[index % len(STACK_GAINS)], case, generator)


def draw(matrix: Matrix, gain: float, case: Case, generator: Generator) -> None:
    """Codes up to the largest, under scales that keep every result within FP16.

    Neighbouring scales differ by about 4 or 8 times, and only e8m0's are powers of two. The last
    block of the first row has the largest, so that a fault in K's tail cannot hide behind the rest.
    """
    data, scale, is_signed = matrix.data, matrix.scale, case.values != "positive"
    if scale is None:
        data.normal_(generator=generator)
        data.copy_(data if is_signed else data.abs())
        return
    values = code_values(matrix.format.element).nan_to_num(0)
    sizes = values.abs() if is_signed else values
    large = (sizes > sizes.max() / 16).nonzero().flatten().to(torch.uint8)
    data.copy_(large.take(torch.randint(len(large), data.shape, generator=generator)))
    down, across = matrix.block_indices()
    scale.uniform_(1.05 * gain, 1.45 * gain, generator=generator)
    scale /= sizes.max() * 2 ** ((2 * down + 3 * across.flip(0)) % 5)
    if matrix.global_scale is not None:
        scale /= matrix.global_scale.copy_(scale.max() / 400)  # near e4m3's largest


def _every_code(full: Matrix, picker: Matrix) -> None:
    """Each row of `picker` picks one column of `full`, so a result is one code.

    In any longer sum the small codes would be lost, above all on FP8 tensor cores.
    """
    codes, (rows, k) = finite_codes(full.format.element), full.data.shape
    full.data.copy_(codes[(torch.arange(rows)[:, None] + 7 * torch.arange(k)) % len(codes)])
    full.fill_scales(1)
    picker.pick_columns()


def _extreme_scales(a: Matrix, b: Matrix) -> None:
    """Rows of blocks near 2^-30, rows near 2^20, and rows in which the two take turns.

    NVFP4's span what e4m3 can, and its global scale is the extreme one.
    """
    for first, matrix in enumerate((b, a)):
        if (scale := matrix.scale) is not None:
            large, small = 2.0**20, 2.0**-30
            if matrix.global_scale is not None:
                matrix.global_scale.fill_(1.3 * (small if first else large))
                large, small = 2.0**8, 2.0**-6
            down, across = matrix.block_indices()
            kind = (down + first) % 3
            is_large = torch.where(kind == 2, across % 2, kind) == 1
            scale.copy_(scale.frexp().mantissa * torch.where(is_large, large, small))


def _zeros(a: Matrix, b: Matrix) -> None:
    a.data[1::5] = 0
    b.data[3::50] = 0
    for matrix in (a, b):
        if matrix.scale is not None:
            rows, columns = block_of(matrix.format)
            if matrix.scale.numel() > 1:
                matrix.data[:rows, :columns] = 0
            matrix.scale[-1, 1::2] = 0
            matrix.scale[2::7] = 0
            if matrix.scale_element == "e8m0":  # whose byte 0 is no zero, but marks a zero block
                matrix.data[matrix.spread(matrix.scale == 0)] = 0


def _not_finite(a: Matrix, b: Matrix) -> None:
    """At the ends of their rows, where a read past a neighbouring row would meet them."""
    marked = a.data if a.scale is None else a.scale
    marked[0::5, -1] = torch.nan
    marked[2::5, 0] = torch.inf
    if a.scale is not None:  # under such a scale any code may stand
        blocks = torch.arange(len(a.data)) // block_of(a.format)[0]
        a.data[blocks % 5 == 2, 0] = worst_code(a.format.element)


HARD_VALUES: dict[Values, Callable[[Matrix, Matrix], None]] = {
    "random": lambda a, b: None,
    "positive": lambda a, b: None,
    "every code of a": _every_code,
    "every code of b": lambda a, b: _every_code(b, a),
    "extreme scales": _extreme_scales,
    "zeros": _zeros,
    "not finite": _not_finite,
    "small scale bytes of a": lambda a, b: scale_bytes.every_scale(a, b, is_large=False),
    "large scale bytes of a": lambda a, b: scale_bytes.every_scale(a, b, is_large=True),
    "small scale bytes of b": lambda a, b: scale_bytes.every_scale(b, a, is_large=False),
    "large scale bytes of b": lambda a, b: scale_bytes.every_scale(b, a, is_large=True),
    "e8m0 bytes 0 and 254": scale_bytes.ends_of_e8m0,
    "subnormal scales": scale_bytes.subnormal_scales,
    "NaN scale bytes": scale_bytes.nan_bytes,
    "FP16 overflow on the way": scale_bytes.fp16_overflow,
}
