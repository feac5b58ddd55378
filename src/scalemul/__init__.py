"""Low-precision matrix products for PyTorch. Only the names in `__all__` are public."""

from scalemul._errors import CheckpointError, FormatError, NoKernelFoundError, ScalemulError
from scalemul._formats.signature import FormatSignature, format_signature
from scalemul._formats.tensor_format import ScaleFormat, TensorFormat
from scalemul._ops.matmul import linear, matmul
from scalemul._ops.quantize import quantize
from scalemul._ops.queries import explain, select_kernel
from scalemul._qtensor import QTensor
from scalemul._selection.registry import KernelSpec, register_kernel
