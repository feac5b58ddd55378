"""Low-precision matrix products for PyTorch. Only the names in `__all__` are public."""

from scalemul import compat, nn
from scalemul._checkpoints.reading import load_weights
from scalemul._errors import CheckpointError, FormatError, NoKernelFoundError, ScalemulError
from scalemul._formats.signature import FormatSignature, format_signature, format_signatures
from scalemul._formats.tensor_format import ScaleFormat, TensorFormat
from scalemul._models.loading import from_pretrained
from scalemul._models.quantizing import quantize_model
from scalemul._models.saving import save_pretrained
from scalemul._models.training import convert_for_training
from scalemul._ops.attention import attention, paged_attention
from scalemul._ops.grouped import grouped_linear
from scalemul._ops.invariance import batch_invariant
from scalemul._ops.matmul import linear, matmul
from scalemul._ops.merge import merge_attention
from scalemul._ops.moe import moe
from scalemul._ops.prepare import prepare
from scalemul._ops.quantize import quantize
from scalemul._ops.queries import explain, select_kernel, supports
from scalemul._ops.rope import rope
from scalemul._ops.route import route
from scalemul._qtensor import QTensor
from scalemul._selection.overrides import kernel_override
from scalemul._selection.registry import register_kernel
from scalemul._selection.spec import KernelSpec
from scalemul._targets import Target
from scalemul._targets.fp8_types import fp8_dtype
from scalemul._targets.instruction import infer_instruction
from scalemul._warmup import warmup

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
    "attention",
    "batch_invariant",
    "compat",
    "convert_for_training",
    "explain",
    "format_signature",
    "format_signatures",
    "fp8_dtype",
    "from_pretrained",
    "grouped_linear",
    "infer_instruction",
    "kernel_override",
    "linear",
    "load_weights",
    "matmul",
    "merge_attention",
    "moe",
    "nn",
    "paged_attention",
    "prepare",
    "quantize",
    "quantize_model",
    "register_kernel",
    "rope",
    "route",
    "save_pretrained",
    "select_kernel",
    "supports",
    "warmup",
]
