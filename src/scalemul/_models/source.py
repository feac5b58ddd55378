"""One tensor of a model, as a checkpoint holds it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._checkpoints.entry import Entry
from scalemul._checkpoints.reading import Checkpoint
from scalemul._errors import CheckpointError
from scalemul._formats.tensor_format import FormatLike
from scalemul._models import glue
from scalemul._models.library import blaming
from scalemul._ops.act import act_name

AS_STORED = "checkpoint"  # as an `act`


class Converted:
    """Dense entries that transformers joins, splits or reorders into tensors of the model."""

    def __init__(self, names: glue.Names, checkpoint: Checkpoint) -> None:
        self._names, self._checkpoint = names, checkpoint
        self.inputs: list[tuple[glue.Conversion, Entry]] = []
        self._results: dict[str, Tensor] = {}

    def take(self, target: str, index: int | None) -> Tensor:
        """Each result is kept until it, or its last expert, has been taken."""
        if target not in self._results:
            tensors = [(how, self._checkpoint.read(entry.name)) for how, entry in self.inputs]
            with blaming(self._checkpoint.name, f"the tensors that make {target}"):
                self._results = self._names.convert(tensors)  # type: ignore[arg-type]
        if index is None or index == len(self._results[target]) - 1:
            result = self._results.pop(target)
        else:
            result = self._results[target]
        return result if index is None else result[index]


class Source(NamedTuple):
    checkpoint: Checkpoint
    entry: Entry  # the first of them, if several are converted
    group: Converted | None = None
    target: str = ""

    def error(self, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.entry.file}: {self.entry.name} {fault}")

    def expect(self, shape: tuple[int, ...], found: tuple[int, ...] | None = None) -> None:
        """Before it is read, the shape of a converted tensor is not known."""
        if found is None and self.group is not None:
            return
        if tuple(found := self.entry.shape if found is None else found) != tuple(shape):
            raise self.error(
                f"has shape {list(found)}; expected {list(shape)}, as config.json says"
            )

    def read(
        self, like: Tensor, device: torch.device, index: int | None = None
    ) -> Any:  # a Tensor or a QTensor
        """With the shape of `like` and, if it is dense, its dtype. `index` picks one expert."""
        if self.group is None:
            value = self.checkpoint.read(self.entry.name, device, index)
        else:
            value = self.group.take(self.target, index).to(device).contiguous()
            self.expect(like.shape, value.shape)
        if not isinstance(value, Tensor):
            return value
        if like.is_floating_point() and not value.is_floating_point():
            raise self.error(f"has dtype {value.dtype} and no scale; expected floats")
        return value.to(like.dtype)

    def activations(
        self, act: FormatLike | None, index: int | None = None
    ) -> tuple[FormatLike | None, Tensor | None]:
        """The layer's `act`, and its static scale, which serves only the checkpoint's own."""
        if act != AS_STORED and act_name(act) != self.entry.act:
            return act, None
        scale = self.checkpoint.input_scale(self.entry.name) if self.entry.is_static else None
        if scale is not None and scale.ndim and index is not None:
            scale = scale[index]
        return self.entry.act, scale
