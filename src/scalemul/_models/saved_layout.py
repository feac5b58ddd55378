"""Where each weight of a model goes in a checkpoint: under the names that its own ones use."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Embedding, Linear, Module

from scalemul._checkpoints.settings import STORAGE_KEYS, without_keys
from scalemul._checkpoints.writing.writer import Writer
from scalemul._models import glue
from scalemul._models.experts import DenseExperts
from scalemul.nn._expert_stacking import Expert
from scalemul.nn._quant_stack import Projection

_ROLES = {role: f"{role}_proj" for role in Expert._fields}


class Layout:
    """`names` is None for a model that is not from transformers, whose names stay as they are."""

    def __init__(self, model: Module, names: glue.Names | None) -> None:
        self._model, self._names = model, names
        self._roles = names.stored_roles() if names else _ROLES

    def key(self, key: str) -> str:
        return self._names.stored(key) if self._names else key

    def module(self, name: str) -> str:
        stored = self.key(f"{name}.weight")
        return stored.removesuffix(".weight") if stored.endswith(".weight") else name

    def expert(self, experts: str, index: int, role: str) -> str:
        return self.module(f"{experts}.{index}.{self._roles[role]}".lstrip("."))

    def keeps_experts_apart(self, experts: str) -> bool:
        """Whether transformers stacks them on loading. If not, it reads only dense stacks."""
        names, first = self._names, f"{self.expert(experts, 0, 'down')}.weight"
        return names is not None and names.conversion(names.renamed(first)) is not None

    def left_dense(self, quantized: Container[str]) -> Iterator[str]:
        """Each name by which a loader may know a module that it must not quantize.

        That includes a router, which is a Linear in vLLM even where it is none in transformers.
        """
        for name, module in self._model.named_modules(remove_duplicate=False):
            if name in quantized or isinstance(module, Embedding):
                continue
            if dense := DenseExperts.of(module):
                roles = Expert._fields[not dense.layout.has_gate :]
                yield from (self.expert(name, e, role) for e in range(dense.size) for role in roles)
            elif isinstance(module, Linear) or _has_a_matrix(module):
                yield from (name, self.module(name))

    def write_layer(self, writer: Writer, name: str, layer: Projection) -> None:
        """But for its bias, which is an ordinary parameter."""
        stored = self.module(name)
        writer.add_quantized(stored, layer.weight, layer.act, layer.input_scale, alias=name)

    def write_expert(self, writer: Writer, experts: str, index: int, expert: Expert) -> None:
        """Dense or quantized."""
        for role, one in expert.by_role().items():
            module = self.expert(experts, index, role)
            weight: Any = one.weight
            if isinstance(weight, Tensor):
                writer.add_dense(f"{module}.weight", weight)
            else:
                writer.add_quantized(module, weight, one.act, one.input_scale)
            if one.bias is not None:
                writer.add_dense(f"{module}.bias", one.bias)

    def write_dense_experts(self, writer: Writer, name: str, dense: DenseExperts) -> None:
        if self.keeps_experts_apart(name):
            for index in range(dense.size):
                self.write_expert(writer, name, index, dense.views(index))
        else:
            for key, stack in dense.module.named_parameters(name):
                writer.add_dense(self.key(key), stack)


def _has_a_matrix(module: Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return weight is not None and weight.ndim == 2


def saved_config(settings: Mapping[str, Any], is_untied: bool) -> dict[str, Any]:
    """Less what describes other files: the source's weights, and code, which is never copied."""
    saved = without_keys(settings, (*STORAGE_KEYS, "auto_map"))
    for config in (saved, saved.get("text_config")):
        if is_untied and config is not None:
            config["tie_word_embeddings"] = False
    return saved
