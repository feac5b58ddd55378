"""Opens a checkpoint of any dialect as named tensors, each dense or a QTensor."""

import os
import re
from typing import Any

import torch
from torch import Tensor

from scalemul._checkpoints.dialects import declared_dialect, evident_dialect
from scalemul._checkpoints.dialects.dialect import Dialect
from scalemul._checkpoints.entry import Entry
from scalemul._checkpoints.exact_scales import decode_multipliers
from scalemul._checkpoints.layer import Layer
from scalemul._checkpoints.leftovers import check_dense, is_cache_scale, refuse_unimplemented
from scalemul._checkpoints.location import Location, locate
from scalemul._checkpoints.orientation import is_transposed
from scalemul._checkpoints.parts import gather
from scalemul._checkpoints.settings import Settings, read_settings
from scalemul._checkpoints.shards import read_headers
from scalemul._checkpoints.tensor_file import Stored
from scalemul._checkpoints.values import read_factors, read_weight
from scalemul._errors import CheckpointError, FormatError
from scalemul._qtensor import QTensor
from scalemul._targets.detect import checked_device

Device = torch.device | str | int


def load_weights(
    folder: str | os.PathLike[str],
    *,
    device: Device = "cpu",
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
) -> dict[str, Tensor | QTensor]:
    """Every tensor of a folder, a safetensors file or a Hugging Face Hub name, as it is stored.

    A quantized weight is one QTensor named `<module>.weight`, whatever its parts are called. A
    static activation scale is `<module>.input_scale`, in FP32, and multiplies.
    """
    device, weights = checked_device(device), {}
    checkpoint = open_checkpoint(
        folder,
        revision=revision,
        token=token,
        cache_dir=cache_dir,
        local_files_only=local_files_only,
    )
    for name in checkpoint.entries:
        weights[name] = checkpoint.read(name, device)
        if (scale := checkpoint.input_scale(name)) is not None:
            weights[name.removesuffix("weight") + "input_scale"] = scale.to(device)
    return weights


def open_checkpoint(name: str | os.PathLike[str], **hub_options: Any) -> "Checkpoint":
    """Reads only JSON and headers, and makes every check that they allow."""
    return Checkpoint(locate(name, **hub_options))


class Checkpoint:
    """Its `entries` are the logical tensors: scales and other parts of a weight are not."""

    def __init__(self, location: Location) -> None:
        self.name, self.folder = location.name, location.folder
        config = read_settings(self.folder / "config.json")
        dialect = declared_dialect(config)  # first, to refuse a scheme before any download
        tensors = read_headers(location, config)
        refuse_unimplemented(tensors.values())
        dialect = evident_dialect(config, tensors) or dialect
        self._layers = _layers_of(tensors, dialect, config) if dialect else {}
        taken = {part.name for layer in self._layers.values() for part in layer.parts.stored}
        self._dense = {name: tensor for name, tensor in tensors.items() if name not in taken}
        has_cache_scheme = dialect is not None and dialect.has_cache_scheme
        cache_scales = {name for name in self._dense if has_cache_scheme and is_cache_scale(name)}
        rest = (tensor for name, tensor in self._dense.items() if name not in cache_scales)
        check_dense(rest, tensors, self._layers, dialect.settings.file.name if dialect else None)
        self._multipliers: dict[str, float] = {}
        for file in dict.fromkeys(tensor.file for tensor in tensors.values()):
            self._multipliers |= decode_multipliers(file.metadata, file.path)

        entries = {name: layer.entry for name, layer in self._layers.items()}
        for name, tensor in self._dense.items():
            if name in entries:
                raise tensor.error(f"is beside {self._layers[name].parts.data.name}", "only one")
            entries[name] = Entry(name, tensor.file.path, tensor.shape, tensor.dtype, tensor.nbytes)
        self.config: dict[str, Any] = config.values
        self.dialect = dialect.name if dialect and self._layers else None
        self.entries = {name: entries[name] for name in sorted(entries, key=_natural_order)}
        self.cache_scales = sorted(cache_scales, key=_natural_order)

    def read(self, name: str, device: Device = "cpu", index: int | None = None) -> Tensor | QTensor:
        """Into memory of its own. `index` reads only that item of dim 0, such as one expert."""
        entry = self._entry(name)
        if index is not None:
            count = entry.shape[0] if len(entry.shape) > (2 if entry.format else 0) else 0
            if not 0 <= index < count:
                raise FormatError(f"index is {index}; expected one of the {count} items of {name}")
        if name in self._dense:
            return self._dense[name].read(index).to(device)
        return read_weight(self._layers[name], torch.device(device), index, self._multipliers)

    def input_scale(self, name: str) -> Tensor | None:
        """The static scale for the entry's `act`: FP32 on the CPU, [] or [E], and multiplying."""
        entry, layer = self._entry(name), self._layers.get(name)
        if layer is None or layer.parts.input_scale is None:
            return None
        factors = read_factors(layer, layer.parts.input_scale, self._multipliers)
        return factors.expand(entry.shape[:-2]).contiguous()

    def _entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise CheckpointError(f"{self.name} has no {name}; expected that tensor")
        return self.entries[name]


def _layers_of(tensors: dict[str, Stored], dialect: Dialect, config: Settings) -> dict[str, Layer]:
    gathered, layers = gather(tensors, dialect.namings), {}
    hidden_size = (config.section("text_config") or config).values.get("hidden_size")
    for parts in gathered.values():
        dialect.check_not_skipped(parts)
        turned = is_transposed(parts, gathered, lambda p: dialect.scheme(p).format, hidden_size)
        layer = dialect.layer(parts, turned)
        layers[layer.entry.name] = layer
    return layers


def _natural_order(name: str) -> str:
    """Puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)
