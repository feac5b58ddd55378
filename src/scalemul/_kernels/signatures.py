"""The sets of signatures that more than one kernel claims."""

from scalemul._formats.signature import format_signature, format_signatures
from scalemul._formats.tensor_format import (
    DENSE_ELEMENTS,
    SCALED_ELEMENTS,
    SCALED_FORMATS,
    scaled_format,
)

DENSE = frozenset(format_signature(a=name, b=name) for name in DENSE_ELEMENTS)
WEIGHT_ONLY = format_signatures(a=DENSE_ELEMENTS, b=SCALED_FORMATS)
HALF_BY_FP8_BLOCK = format_signatures(
    a=("bf16", "fp16"), b=[scaled_format(element, 128, 128) for element in SCALED_ELEMENTS]
)
