"""Gathers a checkpoint's stored tensors into the parts of each quantized layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scalemul._checkpoints.tensor_file import Stored


@dataclass(frozen=True)
class Naming:
    """What follows a module's name in the name of each part. Any one of a tuple may be there."""

    data: str
    scale: tuple[str, ...]
    global_scale: tuple[str, ...] = ()
    input_scale: tuple[str, ...] = ()
    shape: tuple[str, ...] = ()  # of values that are packed into int32
    zero_points: tuple[str, ...] = ()  # all of these may be
    texts: tuple[str, ...] = ()  # likewise all of these, which describe the layer
    divisors: tuple[str, ...] = ()  # those of the above that divide


@dataclass(frozen=True, slots=True)
class Parts:
    module: str
    naming: Naming
    data: Stored
    scale: Stored
    global_scale: Stored | None
    input_scale: Stored | None
    shape: Stored | None
    zero_points: tuple[Stored, ...]
    texts: tuple[Stored, ...]

    @property
    def stored(self) -> list[Stored]:
        parts = (self.data, self.scale, self.global_scale, self.input_scale, self.shape)
        return [part for part in parts if part is not None] + [*self.zero_points, *self.texts]


def gather(tensors: Mapping[str, Stored], namings: Sequence[Naming]) -> dict[str, Parts]:
    """By module. Only codes with a scale beside them make a layer, whatever the config lists."""
    layers: dict[str, Parts] = {}
    for name, data in tensors.items():
        if data.dtype.is_floating_point and data.dtype.itemsize > 1:
            continue
        for naming in namings:
            module = name.removesuffix(naming.data)
            if name.endswith(naming.data) and (parts := _parts(tensors, module, naming)):
                if module in layers:
                    raise data.error(f"is beside {layers[module].data.name}", "only one of them")
                layers[module] = parts
                break
    return layers


def _parts(tensors: Mapping[str, Stored], module: str, naming: Naming) -> Parts | None:
    def every(suffixes: tuple[str, ...]) -> tuple[Stored, ...]:
        return tuple(tensors[module + suffix] for suffix in suffixes if module + suffix in tensors)

    def first(suffixes: tuple[str, ...]) -> Stored | None:
        return next(iter(every(suffixes)), None)

    if (scale := first(naming.scale)) is None:
        return None
    others = first(naming.global_scale), first(naming.input_scale), first(naming.shape)
    data = tensors[module + naming.data]
    return Parts(
        module, naming, data, scale, *others, every(naming.zero_points), every(naming.texts)
    )
