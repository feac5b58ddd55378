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
    has_block_axis: bool = False  # the data is [..., blocks, the bytes of a block]

    def names_data(self, name: str) -> bool:
        return f".{name}".endswith(self.data)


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


def part_name(module: str, suffix: str) -> str:
    """A layer that was saved by itself has no name."""
    return module + suffix if module else suffix.removeprefix(".")


def gather(tensors: Mapping[str, Stored], namings: Sequence[Naming]) -> dict[str, Parts]:
    """By module. Only codes with a scale beside them make a layer, whatever the config lists."""
    layers: dict[str, Parts] = {}
    for name, data in tensors.items():
        if data.dtype.is_floating_point and data.dtype.itemsize > 1:
            continue
        for naming in namings:
            module = f".{name}".removesuffix(naming.data)[1:]
            if naming.names_data(name) and (parts := _parts(tensors, module, naming)):
                if module in layers:
                    raise data.error(f"is beside {layers[module].data.name}", "only one of them")
                layers[module] = parts
                break
    return layers


def _parts(tensors: Mapping[str, Stored], module: str, naming: Naming) -> Parts | None:
    def every(suffixes: tuple[str, ...]) -> tuple[Stored, ...]:
        names = (part_name(module, suffix) for suffix in suffixes)
        return tuple(tensors[name] for name in names if name in tensors)

    def first(suffixes: tuple[str, ...]) -> Stored | None:
        return next(iter(every(suffixes)), None)

    if (scale := first(naming.scale)) is None:
        return None
    others = first(naming.global_scale), first(naming.input_scale), first(naming.shape)
    data = tensors[part_name(module, naming.data)]
    return Parts(
        module, naming, data, scale, *others, every(naming.zero_points), every(naming.texts)
    )
