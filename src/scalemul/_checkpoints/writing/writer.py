"""Turns a stream of tensors into the files of a compressed-tensors checkpoint."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from scalemul._checkpoints.writing.config import quantization_config
from scalemul._checkpoints.writing.parts import parts_of
from scalemul._checkpoints.writing.schemes import Scheme, scheme_of
from scalemul._checkpoints.writing.shards import DEFAULT_SHARD_SIZE, Shards, shard_bytes, write_json
from scalemul._formats.tensor_format import FormatLike, block_of
from scalemul._qtensor import QTensor


class Writer:
    """`folder` is empty, and normally `staged`. No tensor may change before `finish`."""

    def __init__(self, folder: Path, max_shard_size: int | str = DEFAULT_SHARD_SIZE) -> None:
        self.folder = folder
        self._shards = Shards(folder, shard_bytes(max_shard_size))
        self._layers: dict[str, Scheme | None] = {}
        self._with_partial_groups: set[Scheme] = set()

    @property
    def nbytes(self) -> int:
        """Of the tensors so far."""
        return self._shards.nbytes

    def add_dense(self, name: str, tensor: Tensor) -> None:
        self._shards.add({name: tensor}, {})

    def add_quantized(
        self,
        module: str,
        weight: QTensor,
        act: FormatLike | None = None,
        input_scale: Tensor | None = None,
        *,
        alias: str | None = None,
    ) -> None:
        """`alias` is the layer's name in a model that renames it on loading."""
        scheme = scheme_of(module, weight.format, act, input_scale is not None)
        self._shards.add(*parts_of(module, weight, scheme, input_scale))
        self._layers |= {module: scheme, alias or module: scheme}
        if weight.shape[1] % block_of(weight.format)[1]:
            self._with_partial_groups.add(scheme)

    def finish(self, config: Mapping[str, Any], ignore: Iterable[str] = ()) -> None:
        """`ignore` names the modules that are left dense but could pass for a Linear."""
        self._shards.finish()
        if self._layers:
            layers = dict.fromkeys(ignore) | self._layers
            quantization = quantization_config(layers, self._with_partial_groups)
            config = {**config, "quantization_config": quantization}
        write_json(self.folder / "config.json", config)  # last: it is what makes a checkpoint
