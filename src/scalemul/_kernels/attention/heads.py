"""How tensors of heads lie in memory, and the formats that a KV cache can have."""

from dataclasses import dataclass

from torch import Tensor

from scalemul._formats.tensor_format import TensorFormat, formats_named
from scalemul._qtensor import QTensor
from scalemul._selection.problem import Layout, alignment_of

Cache = Tensor | QTensor

CACHE_FORMAT_NAMES = ("fp8_tensor", "fp8_row")
FP8_CACHES: tuple[TensorFormat, ...] = tuple(
    format for name in CACHE_FORMAT_NAMES for format in sorted(formats_named(name), key=str)
)


@dataclass(frozen=True)
class Heads(Layout):
    """Of [tokens, heads, dim], or of a cache's [pages, page_size, heads, dim].

    `strides` are a token's and an element's, and `stack_stride` a head's.
    """

    page_stride: int = 0
    # Of an FP8 cache's scales: a page's, a token's and a head's. All are 0 if there is one scale.
    scale_strides: tuple[int, int, int] = (0, 0, 0)

    @property
    def outer_strides(self) -> tuple[int, int, int]:
        """A page's, a token's and a head's."""
        return self.page_stride, self.strides[0], self.stack_stride

    def row_alignment(self, itemsize: int) -> int:
        return alignment_of(super().row_alignment(itemsize) | self.page_stride * itemsize)


def heads_of(t: Cache) -> Heads:
    data = t.data if isinstance(t, QTensor) else t
    page, token, head = (0, *_steps(data))[-3:]
    scale_strides = _steps(t.scale) if isinstance(t, QTensor) else (0, 0, 0)
    strides, alignment = (token, data.stride(-1)), alignment_of(data.data_ptr())
    return Heads(
        strides,
        alignment,
        stack_stride=head,
        page_stride=page,
        scale_strides=(scale_strides[0], scale_strides[1], scale_strides[2]),
    )


def _steps(t: Tensor) -> tuple[int, ...]:
    """Of every dimension but the last. That of a single entry means nothing, and may be odd."""
    return tuple(t.stride(dim) * (t.shape[dim] > 1) for dim in range(t.ndim - 1))


def has_row_scales(format: TensorFormat) -> bool:
    return format.scale is not None and format.scale.block[0] == 1


def whole_heads(format: TensorFormat, heads: int, dim: int, page_size: int = 0) -> Heads:
    """Of a contiguous tensor, which is a cache if it has a `page_size`."""
    return Heads(
        (heads * dim, 1),
        stack_stride=dim,
        page_stride=page_size * heads * dim,
        scale_strides=(page_size * heads, heads, 1) if has_row_scales(format) else (0, 0, 0),
    )
