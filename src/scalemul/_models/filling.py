"""Streams a checkpoint into a model that was built on the meta device, a tensor at a time."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from scalemul._formats.tensor_format import FormatLike
from scalemul._models import glue
from scalemul._models.experts import quantized_expert
from scalemul._models.library import BUILDABLE, blaming
from scalemul._models.quantizing import Choice, replaceable_linears
from scalemul._models.source import Source
from scalemul._models.sources import Sources
from scalemul._models.stored_experts import StoredExperts
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor
from scalemul.nn._expert_stacking import Expert
from scalemul.nn._quant_linear import QuantLinear


@dataclass
class Filler:
    model: Any
    sources: Sources
    device: torch.device
    format: FormatLike | None  # for the layers of `choice`
    choice: Choice
    act: FormatLike | None
    advance: Callable[[int], object]  # told of the bytes that have been read

    def fill(self) -> None:
        model, sources = self.model, self.sources
        wanted, groups = model.state_dict(keep_vars=True), sources.tied_keys()
        stored = {key for keys in groups if self._stored(keys) for key in keys}
        buffers = (name for name, _ in model.named_buffers(remove_duplicate=False))
        names = {*buffers, *(key for keys in groups for key in keys)}
        with blaming(model.config.name_or_path, BUILDABLE):
            glue.compute_constants(model, names - stored, self.device)

        layers = {f"{name}.weight": names for names in replaceable_linears(model) for name in names}
        chosen = {f"{name}.weight" for names in self.choice.linears for name in names}
        widened = []
        for keys in groups:
            like = wanted[keys[0]]
            for sharers, source, read in self._values(keys, like):
                is_chosen = sharers[0] in chosen
                value = quantize(read, self.format) if self.format and is_chosen else read
                if not isinstance(value, QTensor):
                    self._put_tensor(sharers, value, like)
                elif len(layers.get(sharers[0], ())) == len(sharers):
                    self._put_layer(layers[sharers[0]], value, source)
                else:
                    widened.append(source.entry.name)
                    self._put_tensor(sharers, value.dequantize(like.dtype), like)
                del read, value  # before the next is read
        for experts in sources.experts.values():
            self._put_experts(experts)
        sources.names.remember_those_used()
        if widened:
            warnings.warn(
                f"{len(widened)} quantized weights, {widened[0]} first, were dequantized, because "
                f"{type(model).__name__} uses them outside a plain Linear",
                stacklevel=3,
            )

    def _stored(self, keys: list[str]) -> list[str]:
        return [key for key in keys if key in self.sources.tensors]

    def _values(self, keys: list[str], like: Tensor) -> list[tuple[list[str], Source, Any]]:
        """Each distinct value of tied keys, with the keys that share it."""
        values: list[tuple[list[str], Source, Any]] = []
        for key in self._stored(keys):
            source = self.sources.tensors[key]
            value = source.read(like, self.device)
            self.advance(source.entry.nbytes)
            if not values:
                values.append((list(keys), source, value))
            elif not _are_the_same(value, values[0][2]):
                values[0][0].remove(key)
                values.append(([key], source, value))
                glue.untie(self.model)
        return values

    def _put_tensor(self, keys: list[str], value: Tensor, like: Tensor) -> None:
        if isinstance(like, Parameter):
            value = Parameter(value, like.requires_grad)
        for key in keys:
            path, _, leaf = key.rpartition(".")
            setattr(self.model.get_submodule(path), leaf, value)

    def _put_layer(self, names: list[str], weight: QTensor, source: Source) -> None:
        dense = self.model.get_submodule(names[0])
        act, input_scale = source.activations(self.act)
        layer = QuantLinear._holding(weight, act, dense.weight.dtype, self.format)
        layer.bias, layer.input_scale = dense.bias, input_scale
        for name in names:
            self.model.set_submodule(name, layer)

    def _put_experts(self, stored: StoredExperts) -> None:
        is_chosen = any(stored.name in names for names in self.choice.experts)
        dense, format = stored.dense, self.format if is_chosen else None

        def read(index: int) -> Expert:
            expert = stored.read(index, self.device, self.act)
            return expert if format is None else quantized_expert(expert, format, expert.up.act)

        if stored.is_quantized or format is not None:
            self.model.set_submodule(stored.name, dense.replacement(read))
        else:
            dense.module.to_empty(device=self.device, recurse=False)
            for index in range(dense.size):
                dense.put(index, read(index))
        self.advance(sum(source.entry.nbytes for source in stored.sources))


def _are_the_same(a: Tensor | QTensor, b: Tensor | QTensor) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)
    return a.format == b.format and torch.equal(a.dequantize(), b.dequantize())
