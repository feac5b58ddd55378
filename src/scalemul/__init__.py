"""Low-precision matrix products for PyTorch. Only the names in `__all__` are public."""

from scalemul import nn
from scalemul._errors import CheckpointError, FormatError, NoKernelFoundError, ScalemulError
from scalemul._formats.signature import FormatSignature, format_signature
from scalemul._formats.tensor_format import ScaleFormat, TensorFormat
from scalemul._ops.matmul import linear, matmul
from scalemul._ops.quantize import quantize
from scalemul._ops.queries import explain, select_kernel
from scalemul._qtensor import QTensor
from scalemul._quantize_model import quantize_model
from scalemul._selection.registry import KernelSpec, register_kernel
from scalemul._targets import Target

__all__ = [
    "CheckpointError",
    "FormatError",
    "FormatSignature",
    "KernelSpec",
    "NoKernelFoundError",
    "QTensor",
    "ScaleFormat",
    "ScalemulError",
    "Target",
    "TensorFormat",
    "explain",
    "format_signature",
    "linear",
    "matmul",
    "nn",
    "quantize",
    "quantize_model",
    "register_kernel",
    "select_kernel",
]
