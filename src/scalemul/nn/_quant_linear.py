"""A linear layer whose weight is a QTensor."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from scalemul._errors import CheckpointError, FormatError
from scalemul._formats.tensor_format import FormatLike, takes_either_e4m3
from scalemul._ops.act import act_name
from scalemul._ops.dispatch import ops_are_intercepted
from scalemul._ops.matmul import linear
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor, assemble, scale_shape
from scalemul._targets.fp8_types import format_on_device
from scalemul.nn import _stored_weight as stored
from scalemul.nn._stored_weight import DATA, HEADER, PART_DTYPES, SCALE


def _contiguous(q: QTensor) -> QTensor:
    """As safetensors needs the buffers to be."""
    return assemble(q.data.contiguous(), q.scale.contiguous(), q.format, q._offset)


class QuantLinear(torch.nn.Module):
    """`torch.nn.Linear` with a quantized, frozen weight. `dtype` is the bias's.

    A new layer is all zeros: load a state dict, assign a QTensor to `weight`, or use `from_linear`.
    `act` is passed to `linear`. It says how to run, not what is stored, so no state dict holds it.
    """

    weight_data: Tensor
    weight_scale: Tensor
    bias: torch.nn.Parameter | None
    act: FormatLike | None = None  # here too, for layers that were pickled without one

    # The QTensor over the buffers, with their identities and addresses when it was made. Keeping
    # it keeps its plan key, which takes longer to work out than a small product takes to run.
    _cached: tuple[QTensor, tuple[int, ...]] | None = None
    _takes_either_e4m3 = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        format: FormatLike = "fp8_block",
        act: FormatLike | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, int) or size < 0:
                raise FormatError(f"{name} is {size!r}; expected a size of 0 or more")
        self.in_features, self.out_features = in_features, out_features
        self.act = act_name(act)
        self._takes_either_e4m3 = takes_either_e4m3(format)
        shape = out_features, in_features
        codes = torch.zeros(shape, dtype=torch.uint8, device=device)
        format = format_on_device(format, codes.device)
        scale = torch.zeros(scale_shape(shape, format), dtype=torch.float32, device=device)
        self._hold(assemble(codes.view(format.dtype), scale, format))
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", torch.nn.Parameter(zeros) if bias else None)

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Linear,
        format: FormatLike = "fp8_block",
        *,
        act: FormatLike | None = None,
    ) -> Self:
        """A layer with `linear`'s weight quantized. The two share their bias."""
        if not isinstance(linear, torch.nn.Linear):
            raise FormatError(f"linear is a {type(linear).__name__}; expected a torch.nn.Linear")
        out_features, in_features = linear.weight.shape
        layer = cls(in_features, out_features, bias=False, format=format, act=act, device="meta")
        layer._hold(_contiguous(quantize(linear.weight, format)))
        layer.bias = linear.bias
        return layer.train(linear.training)

    @property
    def weight(self) -> QTensor:
        """A view of the buffers. Assigning a QTensor of the same shape stores a copy of it."""
        buffers: dict[str, Any] = self._buffers  # Module.__getattr__ is slow
        data, scale = buffers[DATA], buffers[SCALE]
        # Views made under a tracer or a fake mode are no use after it, so they are not kept.
        if torch.compiler.is_compiling() or ops_are_intercepted():
            return stored.from_parts(data, scale, self._format, self._offset)
        # The addresses catch what no hook sees, such as `buffer.data = other`.
        source = id(data), id(scale), data.data_ptr(), scale.data_ptr()
        cached = self._cached
        if cached is None or cached[1] != source:
            with torch.inference_mode(False):  # or a later backward pass could not use the views
                weight = stored.from_parts(data, scale, self._format, self._offset)
            cached = self._cached = weight, source
        return cached[0]

    @weight.setter
    def weight(self, weight: QTensor) -> None:
        if not isinstance(weight, QTensor):
            raise FormatError(f"weight is a {type(weight).__name__}; expected a QTensor")
        if list(weight.shape) != (shape := [self.out_features, self.in_features]):
            raise FormatError(f"weight has shape {list(weight.shape)}; expected {shape}")
        # A view would keep the whole of its base alive, and safetensors would refuse it.
        data = weight.data.clone(memory_format=torch.contiguous_format)
        scale = weight.scale.clone(memory_format=torch.contiguous_format)
        self._hold(assemble(data, scale, weight.format, weight._offset))

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, act=self.act)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self._format}"
        ) + f", act={self.act}" * (self.act is not None)

    def _hold(self, weight: QTensor) -> None:
        self._format, self._offset, self._cached = weight.format, weight._offset, None
        for name, part in stored.to_parts(weight).items():
            self.register_buffer(name, part)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cached": None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._cached = None  # or the old device's memory would stay in use
        before = {name: self.get_buffer(name) for name in PART_DTYPES}
        super()._apply(fn, recurse)
        for name, part in before.items():
            if (after := self.get_buffer(name)).dtype != part.dtype:  # Module.type casts integers
                self.register_buffer(name, part.to(after.device))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Not a buffer, which a move to the meta device or `to_empty` would wipe.
        destination[prefix + HEADER] = stored.header_of(self.weight)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any
    ) -> None:
        """Checks everything first, whatever `strict` is: `copy_` would cast any dtype to bytes."""
        if prefix + "weight" in state_dict:
            raise CheckpointError(
                f"{prefix}weight is not a QuantLinear's entry; expected {prefix}{DATA}, {SCALE} "
                f"and {HEADER}. Load a dense checkpoint first and quantize afterwards"
            )
        rest = {key: value for key, value in state_dict.items() if key != prefix + HEADER}
        if prefix + DATA in state_dict or prefix + SCALE in state_dict:
            weight = stored.read_weight(state_dict, prefix, self.weight, self._takes_either_e4m3)
            if self.bias is not None:
                stored.read_tensor(state_dict, prefix + "bias", self.bias.shape, None)
            elif prefix + "bias" in state_dict:
                raise CheckpointError(
                    f"{prefix}bias is given; expected none, as the layer has none"
                )
            is_assigned = local_metadata.get("assign_to_params_buffers")
            if weight.format != self._format and not is_assigned:
                # Earlier views and captured graphs go on reading the buffers as the old element.
                weight = stored.as_twin(weight, prefix)
                rest |= {prefix + name: part for name, part in stored.to_parts(weight).items()}
            self._format, self._offset = weight.format, weight._offset
            if weight.scale.shape != self.weight_scale.shape:  # an offset can add a block
                self.weight_scale = self.weight_scale.new_zeros(weight.scale.shape)
        self._cached = None
        super()._load_from_state_dict(rest, prefix, local_metadata, *args)
