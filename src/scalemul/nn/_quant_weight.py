"""What the modules that hold a quantized weight share: its buffers, layout and state dict."""

import copy
import os
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import torch
from torch import Tensor

from scalemul._errors import CheckpointError, FormatError
from scalemul._formats.tensor_format import (
    FormatLike,
    check_even,
    is_microscaled,
    takes_either_e4m3,
)
from scalemul._ops.act import act_name
from scalemul._ops.dispatch import ops_are_intercepted
from scalemul._ops.prepare import preparing_pays
from scalemul._qtensor import PREPARED, QTensor
from scalemul._qtensor.repacked import can_be_prepared, prepared
from scalemul._qtensor.write_through import plain
from scalemul._targets.fp8_types import format_on_device
from scalemul.nn import _input_scale
from scalemul.nn import _stored_weight as stored
from scalemul.nn._input_scale import INPUT_FORMAT, INPUT_SCALE
from scalemul.nn._state_entries import check_bias, refuse_meta, text_as_tensor
from scalemul.nn._stored_weight import DATA, GLOBAL_SCALE, HEADER, PARTS, SCALE
from scalemul.nn._weight_header import header_of

PREPARE_VARIABLE = "SCALEMUL_PREPARE"
_INTEGER_BUFFERS = (*PARTS, INPUT_SCALE)


class QuantWeight(torch.nn.Module):
    """A frozen weight [N, K] or a stack [E, N, K], its bias, and how its input is quantized.

    The buffers are prepared wherever that is faster. State dicts and pickles never are.
    """

    weight_data: Tensor
    weight_scale: Tensor
    bias: torch.nn.Parameter | None
    act: FormatLike | None = None  # here too, for layers that were pickled without one

    # The QTensor over the buffers, with their identities and addresses when it was made. Keeping
    # it keeps its plan key, which takes longer to work out than a small product takes to run.
    _cached: tuple[QTensor, tuple[int, ...]] | None = None
    _stack: tuple[int, ...] = ()  # the dimensions before the last two
    _takes_either_e4m3 = False
    _input_dtype: torch.dtype  # a guess, which only sways the choice of layout
    _captured_at: int | None = None  # the address of the codes that a CUDA graph reads

    def __init__(
        self,
        shape: tuple[int, ...],
        bias: bool,
        format: FormatLike,
        act: FormatLike | None,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self._stack, (self.out_features, self.in_features) = shape[:-2], shape[-2:]
        vars(self)["act"] = act_name(act)
        self._takes_either_e4m3 = takes_either_e4m3(format)
        self._input_dtype = dtype or torch.get_default_dtype()
        device = torch.empty(0, device=device).device
        format = format_on_device(format, device)
        check_even(shape, format, "the weight")
        self._hold_best(stored.zeros(shape, format, device))
        zeros = torch.zeros(shape[:-1], device=device, dtype=dtype)
        self.register_parameter("bias", torch.nn.Parameter(zeros) if bias else None)

    @property
    def weight(self) -> QTensor:
        """A view of the buffers. Assigning a QTensor of the same shape stores a copy of it."""
        buffers: dict[str, Any] = self._buffers  # Module.__getattr__ is slow
        data, scale, global_scale = buffers[DATA], buffers[SCALE], buffers.get(GLOBAL_SCALE)
        # Views made under a tracer or a fake mode are no use after it, so they are not kept.
        if torch.compiler.is_compiling() or ops_are_intercepted():
            return self._of_parts(data, scale, global_scale)
        # The addresses catch what no hook sees, such as `buffer.data = other`.
        source: tuple[int, ...] = id(data), id(scale), data.data_ptr(), scale.data_ptr()
        if _is_capturing(data):
            vars(self)["_captured_at"] = source[2]
        if global_scale is not None:
            source += (global_scale.data_ptr(),)
        cached = self._cached
        if cached is not None and cached[1] == source:
            return cached[0]
        with torch.inference_mode(False):  # or a later backward pass could not use the views
            weight = self._of_parts(plain(data).detach(), plain(scale).detach(), global_scale)
        # Buffers of two layouts give a copy, which would miss later writes.
        is_view = weight._packing == PREPARED or data.ndim == scale.ndim == len(self._stack) + 2
        self._cached = (weight, source) if is_view else None
        return weight

    @weight.setter
    def weight(self, weight: QTensor) -> None:
        if not isinstance(weight, QTensor):
            raise FormatError(f"weight is a {type(weight).__name__}; expected a QTensor")
        if list(weight.shape) != (shape := [*self._stack, self.out_features, self.in_features]):
            raise FormatError(f"weight has shape {list(weight.shape)}; expected {shape}")
        self._hold_best(weight, must_copy=True)

    @property
    def input_scale(self) -> Tensor | None:
        """The static FP32 scale of `act`, which multiplies. A new `act` drops it."""
        bits = self._buffers.get(INPUT_SCALE)
        return None if bits is None else bits.view(torch.float32)

    @input_scale.setter
    def input_scale(self, scale: Tensor | float | None) -> None:
        if scale is None:
            self._buffers.pop(INPUT_SCALE, None)
            return
        scale = _input_scale.checked(scale, act_name(self.act), self._stack)
        self._buffers[INPUT_SCALE] = stored.as_integers(scale.to(self.weight_data.device))

    def __setattr__(self, name: str, value: Any) -> None:
        is_new_act = name == "act" and act_name(value) != act_name(self.act)
        super().__setattr__(name, value)
        if is_new_act:
            self.input_scale = None
        # One way only: the standard layout serves every act, so switching repacks once at most.
        if is_new_act and self._is_prepared:
            self._choose_layout()

    def extra_repr(self) -> str:
        act = f", act={self.act}" * (self.act is not None)
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self._format}{act}"
        ) + " (static)" * (INPUT_SCALE in self._buffers)

    @property
    def _is_prepared(self) -> bool:
        return self.weight_data.ndim == len(self._stack) + 4

    def _of_parts(self, data: Tensor, scale: Tensor, global_scale: Tensor | None) -> QTensor:
        ndim = len(self._stack) + 2
        return stored.from_parts(data, scale, global_scale, self._format, self._offset, ndim)

    def _prepares(self, weight: QTensor, dtype: torch.dtype | None = None) -> bool:
        data = weight._held[0]
        if torch.compiler.is_compiling() or ops_are_intercepted() or type(data) is not Tensor:
            return False
        if os.environ.get(PREPARE_VARIABLE) == "0" or not can_be_prepared(weight):
            return False
        (n, k), act, dtype = weight.shape[-2:], act_name(self.act), dtype or self._input_dtype
        return preparing_pays(weight.format, n, k, data.device, act, dtype, *self._stack)

    def _hold(self, weight: QTensor) -> None:
        self._format, self._offset, self._cached = weight.format, weight._offset, None
        self._buffers.pop(GLOBAL_SCALE, None)
        for name, part in stored.to_parts(weight).items():
            self.register_buffer(name, part)

    def _hold_best(self, weight: QTensor, must_copy: bool = False) -> None:
        """In the layout that suits its device. Standard buffers are as safetensors needs them."""
        weight = weight._standard()
        if (whole := weight.global_scale) is not None and whole.shape != self._stack:
            weight = weight._with_parts(*weight._held, whole.expand(self._stack).contiguous())
        if self._prepares(weight):
            return self._hold(prepared(weight))
        # A view would keep the whole of its base alive.
        parts = (
            part.clone(memory_format=torch.contiguous_format) if must_copy else part.contiguous()
            for part in weight._parts
        )
        return self._hold(weight._with_parts(*parts))

    def _choose_layout(self) -> None:
        """The buffers stay where they are unless it changes, and always once a graph reads them."""
        if self._captured_at is not None and self._captured_at == self.weight_data.data_ptr():
            return
        if any(part.device != self.weight_data.device for part in self._held_parts().values()):
            return  # a loader is moving them one at a time
        if self._prepares(weight := self.weight) != self._is_prepared:
            # Or a change made in inference mode would bar later gradients and loads.
            with torch.inference_mode(self.weight_data.is_inference()):
                self._hold_best(weight)

    def _held_parts(self) -> dict[str, Tensor]:
        return {name: self.get_buffer(name) for name in PARTS if name in self._buffers}

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"_cached": None, "_captured_at": None}
        standard = stored.standard_parts(self._held_parts(), self.weight)
        return state | {"_buffers": self._buffers | standard} if standard else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_input_dtype" not in state:  # an earlier release's
            self._input_dtype = torch.get_default_dtype() if self.bias is None else self.bias.dtype

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        ForkingPickler.register(cls, _reduce_for_another_process)

    def __copy__(self) -> Self:
        """Unlike a pickle, a copy keeps the layout."""
        layer = object.__new__(type(self))
        vars(layer).update(super().__getstate__(), _cached=None)
        return layer

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        layer = memo[id(self)] = object.__new__(type(self))
        vars(layer).update(copy.deepcopy(vars(self.__copy__()), memo))
        return layer

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device, dtype = self.weight_data.device, self._input_dtype
        sample = fn(torch.empty(0, dtype=dtype, device=device))
        self._input_dtype = sample.dtype
        if self._is_prepared and sample.device.type != device.type:
            self._hold(self.weight._standard())  # here, as a GPU unpacks far faster than a CPU
        self._cached = None  # or the old device's memory would stay in use
        before = {name: self.get_buffer(name) for name in _INTEGER_BUFFERS if name in self._buffers}
        super()._apply(fn, recurse)
        for name, part in before.items():
            after = self.get_buffer(name)
            # Module.type casts integers, and channels_last reorders four or five dimensions.
            if after.dtype != part.dtype or (part.ndim >= 4 and not after.is_contiguous()):
                self._buffers[name] = part.to(after.device)
        if not self._is_prepared or (sample.device, sample.dtype) != (device, dtype):
            self._choose_layout()
        self._cached = None
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weight = self.weight
        for name, part in stored.standard_parts(self._held_parts(), weight).items():
            if prefix + name in destination:
                destination[prefix + name] = part
        # Not a buffer, which a move to the meta device or `to_empty` would wipe.
        destination[prefix + HEADER] = header_of(weight)
        if INPUT_SCALE in self._buffers:
            destination[prefix + INPUT_FORMAT] = text_as_tensor(str(act_name(self.act)))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any
    ) -> None:
        """Checks everything first, whatever `strict` is: `copy_` would cast any dtype to bytes."""
        if prefix + "weight" in state_dict:
            raise CheckpointError(
                f"{prefix}weight is not a {type(self).__name__}'s entry; expected {prefix}{DATA}, "
                f"{SCALE} and {HEADER}. Load a dense checkpoint first and quantize afterwards"
            )
        texts = prefix + HEADER, prefix + INPUT_FORMAT
        rest = {key: value for key, value in state_dict.items() if key not in texts}
        static = _input_scale.read(state_dict, prefix, self._stack)
        is_assigned, is_relaid = local_metadata.get("assign_to_params_buffers", False), False
        is_kept = False
        if not self.weight_data.is_meta:  # what is copied needs values
            copied = (INPUT_SCALE,) if is_assigned else (INPUT_SCALE, DATA, "bias")
            refuse_meta(state_dict, (prefix + name for name in copied))
        if any(prefix + name in state_dict for name in self._held_parts()):
            weight = stored.read_weight(state_dict, prefix, self.weight, self._takes_either_e4m3)
            check_bias(state_dict, prefix + "bias", self.bias)
            if weight.format != self._format and not is_assigned:
                # Earlier views and captured graphs go on reading the buffers as the old element.
                weight = stored.as_twin(weight, prefix)
            if static is not None and (static[0] != self.act or self.input_scale is None):
                self.act, self.input_scale = static
            is_relaid = is_assigned or weight._offset != self._offset
            if is_assigned:  # which promises to share the state dict's memory
                source = stored.prepared_source(state_dict, prefix, weight)
                is_shared = source is not None and self._prepares(source, torch.bfloat16)
                weight = source if source is not None and is_shared else weight
                # Only the formats that gain most from preparing are copied for it.
                is_kept = is_shared or not is_microscaled(weight.format)
            if self._is_prepared and not is_relaid and weight._offset == (0, 0):
                weight = prepared(weight.to(self.weight_data.device))
            self._format, self._offset = weight.format, weight._offset
            for name, part in stored.to_parts(weight).items():
                rest[prefix + name] = part
                # An offset can add a block, and the layout can change.
                buffer = self.get_buffer(name)
                if part.shape != buffer.shape or (is_relaid and not buffer.is_contiguous()):
                    self.register_buffer(name, buffer.new_empty(part.shape))
        self._cached = None
        super()._load_from_state_dict(rest, prefix, local_metadata, *args)
        if is_assigned and self.bias is not None:
            self._input_dtype = self.bias.dtype
        if is_relaid and not is_kept:
            self._choose_layout()


def _is_capturing(t: Tensor) -> bool:
    return t.is_cuda and torch.cuda.is_current_stream_capturing()


def _reduce_for_another_process(layer: Any) -> tuple[Any, ...]:
    """With the buffers themselves, since multiprocessing shares their memory."""
    rebuild, arguments, *rest = layer.__reduce_ex__(2)
    if rest and isinstance(state := rest[0], dict) and "_buffers" in state:
        rest[0] = state | {"_buffers": layer._buffers}
    return rebuild, arguments, *rest
