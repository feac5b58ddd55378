"""The sets of signatures that more than one kernel claims."""

from scalemul._formats.signature import every_signature, format_signature
from scalemul._formats.tensor_format import DENSE_ELEMENTS, SCALED_FORMATS

DENSE = frozenset(format_signature(a=name, b=name) for name in DENSE_ELEMENTS)
WEIGHT_ONLY = every_signature(a=DENSE_ELEMENTS, b=SCALED_FORMATS)
HALF_BY_FP8_BLOCK = every_signature(a=("bf16", "fp16"), b=("fp8_block",))
