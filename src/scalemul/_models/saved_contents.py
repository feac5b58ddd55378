"""What a model in memory holds for a checkpoint. Every refusal here comes before any writing."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from scalemul._checkpoints.writing.parts import check_weight
from scalemul._checkpoints.writing.schemes import check_width, scheme_of
from scalemul._errors import FormatError
from scalemul._models.experts import DenseExperts
from scalemul.nn._quant_experts import QuantExperts
from scalemul.nn._quant_linear import QuantLinear
from scalemul.nn._quant_weight import QuantWeight


class Contents:
    """`items` has each tensor, each QuantLinear as its weight, and each module of experts.

    It is not made from the state dict, which would copy every prepared weight at once.
    """

    def __init__(self, model: Module) -> None:
        self.items: dict[str, Tensor | QuantLinear | QuantExperts | DenseExperts] = {}
        self.is_untied = False
        self._collect(model, "")

    def _collect(self, module: Module, name: str) -> None:
        if "_shard" in vars(module):
            raise FormatError(
                f"{name or 'model'} is sharded across ranks; expected the whole of it. Save before "
                "parallelize_module"
            )
        prefix = f"{name}." if name else ""
        if isinstance(module, QuantExperts):
            _check_experts(name, module)
            self.items[name] = module
            return
        if isinstance(module, QuantLinear):
            _check_layer(name, module)
            check_weight(name, module.weight)
            self.items[f"{prefix}weight"] = module
        own = {key: _checked(prefix + key, tensor) for key, tensor in _own_tensors(module)}
        if dense := DenseExperts.of(module):
            self.items[name] = dense
            return
        self.items |= {prefix + key: tensor for key, tensor in own.items()}
        for key, child in module._modules.items():
            if child is not None:  # `torch.compile` wraps a module under this name
                self._collect(child, name if key == "_orig_mod" else prefix + key)

    def fit_to(self, empty: Any) -> None:
        """Keeps tied weights once, and refuses what would not load into the config's model."""
        wanted, tied = empty.state_dict(keep_vars=True), defaultdict(list)
        experts = {key for key, item in self.items.items() if _are_experts(item)}
        for key, tensor in wanted.items():
            if key.rpartition(".")[0] not in experts:
                _check_shape(key, self.items.get(key), tensor)
                tied[id(tensor)].append(key)
        modules, head = dict(empty.named_modules()), empty.get_output_embeddings()
        for key, item in self.items.items():
            if key not in wanted:
                _check_experts_fit(key, item, modules.get(key))
        for keys in tied.values():
            keys.sort(key=lambda key: modules.get(key.rpartition(".")[0]) is head)
            for key in keys[1:]:
                if _are_one(self.items[key], self.items[keys[0]]):
                    del self.items[key]
                else:
                    self.is_untied = True

    @property
    def nbytes(self) -> int:
        """About those of the files."""
        return sum(t.nbytes for item in self.items.values() for t in _tensors_of(item))


def _own_tensors(module: Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    if not isinstance(module, QuantWeight):
        for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if key not in module._non_persistent_buffers_set:
                yield key, buffer


def _tensors_of(item: Any) -> list[Tensor]:
    module = item.module if isinstance(item, DenseExperts) else item
    return [item] if isinstance(item, Tensor) else [*module.parameters(), *module.buffers()]


def _checked(key: str, tensor: Tensor) -> Tensor:
    if type(tensor) not in (Tensor, Parameter):
        raise FormatError(f"{key} is a {type(tensor).__name__}; expected a whole, ordinary tensor")
    if tensor.is_meta:
        raise FormatError(f"{key} is on the meta device; expected a tensor with values")
    if tensor.is_floating_point() and tensor.itemsize == 1:
        raise FormatError(
            f"{key} is {tensor.dtype} outside a scalemul layer; expected a dense tensor. Load a "
            "quantized model with sm.from_pretrained"
        )
    return tensor


def _check_layer(name: str, layer: QuantWeight) -> None:
    _checked(f"{name}.weight", layer.weight_data)
    scheme_of(name, layer._format, layer.act, layer.input_scale is not None)


def _check_experts(name: str, experts: QuantExperts) -> None:
    if experts._first is not None:
        raise FormatError(f"{name} holds only some of its experts; expected them all")
    for role, stack in experts._stacks.items():
        _check_layer(f"{name}.{role}", stack)
        check_width(f"{name}.{role}", stack._format, stack.in_features)


def _are_experts(item: object) -> bool:
    return isinstance(item, QuantExperts | DenseExperts)


def _check_shape(key: str, item: Any, wanted: Tensor) -> None:
    if item is None:
        raise FormatError(f"the model has no {key}; expected all that its config describes")
    if (shape := (item.weight if isinstance(item, QuantLinear) else item).shape) != wanted.shape:
        raise FormatError(
            f"{key} has shape {list(shape)}; expected {list(wanted.shape)}, as the model's config "
            "says"
        )


def _check_experts_fit(key: str, item: Any, empty: Module | None) -> None:
    """Only experts go by a name that is no tensor's."""
    wanted = None if empty is None else DenseExperts.of(empty)
    if wanted is None or not _are_experts(item):
        raise FormatError(f"{key} is not in the model that its config describes; expected it there")
    count = item.size if isinstance(item, DenseExperts) else item.num_experts
    if count != wanted.size:
        raise FormatError(f"{key} has {count} experts; expected {wanted.size}, as the config says")


def _are_one(a: Any, b: Any) -> bool:
    """`load_state_dict(assign=True)` leaves tied weights as two Parameters of one memory."""
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return a is b or (are_tensors and (a.data_ptr(), a.stride()) == (b.data_ptr(), b.stride()))
