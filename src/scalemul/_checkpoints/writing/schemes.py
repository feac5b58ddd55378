"""What compressed-tensors can say of a layer, and the words that it uses."""

from dataclasses import dataclass
from typing import Any

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import (
    FormatLike,
    TensorFormat,
    as_scaled_format,
    block_of,
    has_global_scale,
    is_microscaled,
    spelled_out,
    twin_of,
)
from scalemul._ops.act import AUTO, act_name

_NUMBERS = {"e4m3": ("float", 8), "int8": ("int", 8), "e2m1": ("float", 4)}
_BYTE_SCALES = {"e8m0": "torch.uint8", "e4m3": "torch.float8_e4m3fn"}
INT8_IN_WORDS = "pack-quantized"


@dataclass(frozen=True)
class Scheme:
    """The formats of a layer's weight and of its input, whose scale may be static."""

    weight: TensorFormat
    act: TensorFormat | None
    is_static: bool

    @property
    def storage(self) -> str:
        """The standard's name for the way the weight lies in a file."""
        if is_microscaled(self.weight):
            if self.weight.element == "e4m3":
                return "mxfp8-quantized"
            return f"{'nvfp4' if has_global_scale(self.weight) else 'mxfp4'}-pack-quantized"
        if self.weight.element == "e4m3":
            return "float-quantized"
        # vLLM takes weight-only integers in no other form.
        return INT8_IN_WORDS if self.act is None else "int-quantized"

    def config(self, has_partial_groups: bool) -> dict[str, Any]:
        """A config group, but for its targets."""
        weights = _arguments(self.weight, "channel", dynamic=False)
        if has_partial_groups and weights["strategy"] == "group":
            # The library pads a last block but refuses a last group. The tensors are the same.
            size = weights.pop("group_size")
            weights |= {"strategy": "block", "block_structure": [1, size]}
        inputs = None
        if self.act is not None:
            dynamic = "local" if has_global_scale(self.act) else not self.is_static
            inputs = _arguments(self.act, "token", dynamic=dynamic)
        return {
            "format": self.storage,
            "weights": weights,
            "input_activations": inputs,
            "output_activations": None,
        }


def _arguments(format: TensorFormat, by_row: str, *, dynamic: bool | str) -> dict[str, Any]:
    assert format.scale is not None
    (kind, bits), (rows, columns) = _NUMBERS[format.element], format.scale.block
    arguments = {"type": kind, "num_bits": bits, "symmetric": True, "dynamic": dynamic}
    if columns is None:
        return arguments | {"strategy": by_row if rows else "tensor"}
    if rows != 1:
        return arguments | {"strategy": "block", "block_structure": [rows, columns]}
    if is_microscaled(format):
        arguments["scale_dtype"] = _BYTE_SCALES[format.scale.element]
    strategy = "tensor_group" if has_global_scale(format) else "group"
    return arguments | {"strategy": strategy, "group_size": columns}


def scheme_of(
    module: str, format: FormatLike, act: FormatLike | None, is_static: bool = False
) -> Scheme:
    """Refuses what the standard has no words for. It has none for "auto", which is left out."""
    weight, name = as_scaled_format(format), act_name(act)
    if weight.element == "e4m3fnuz":
        weight = twin_of(weight)
    _check_format(weight, f"{module}.weight")
    if name is None or name == AUTO:
        if is_static:
            raise FormatError(f"{module} has an input_scale and act={name!r}; expected a format")
        return Scheme(weight, None, False)
    inputs = as_scaled_format(name)
    _check_act(inputs, module, is_static)
    return Scheme(weight, inputs, is_static)


def check_width(module: str, format: TensorFormat, width: int) -> None:
    """Byte scales exist only as groups, so no block can stand in for a partial one."""
    if is_microscaled(format) and width % (group := block_of(format)[1]):
        raise FormatError(
            f"{module}.weight has {width} columns; expected a multiple of {group}, as "
            f"compressed-tensors has no partial groups in {format}. Skip this layer"
        )


def _check_format(format: TensorFormat, operand: str) -> None:
    assert format.scale is not None
    rows, columns = format.scale.block
    if format.element not in _NUMBERS:
        expected = "e4m3, int8 or e2m1 elements"
    elif (rows is None and columns is not None) or (is_microscaled(format) and rows != 1):
        expected = "scales that run along K"
    else:
        return
    raise FormatError(
        f"{operand} is {spelled_out(format)}, which compressed-tensors cannot store; "
        f"expected {expected}"
    )


def _check_act(act: TensorFormat, module: str, is_static: bool) -> None:
    assert act.scale is not None
    _check_format(act, f"the act of {module}")
    if act.scale.block[0] not in (1, None):
        raise FormatError(
            f"the act of {module} is {act}, which compressed-tensors cannot store; expected a "
            "scale for the tensor, a row or a group"
        )
    if has_global_scale(act) and not is_static:
        # Other loaders would run on whatever their input_global_scale happened to hold.
        raise FormatError(
            f"the act of {module} is {act} with no input_scale; expected a calibrated one, which "
            "compressed-tensors requires. Store the weights with no act, and give act='nvfp4' to "
            "from_pretrained"
        )
    if is_static and not has_global_scale(act) and act.scale.block != (None, None):
        raise FormatError(
            f"{module} has an input_scale and its act is {act}; expected nvfp4 or a scale for the "
            "tensor"
        )
