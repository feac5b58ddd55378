"""`convert_for_training`: a model's Linear layers and experts take on classes that quantize.

No module is replaced. So parameters, ties, hooks and whatever else refers to one stay as they are.
"""

import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from torch.nn import Linear, Module

from scalemul import nn
from scalemul._errors import FormatError, ScalemulError
from scalemul._models import choosing, glue
from scalemul._training.layer import is_dtensor
from scalemul._training.recipes import DEFAULT_RECIPE, checked_recipe
from scalemul.nn._trained import Trained, checked_cache_weight
from scalemul.nn._trained_experts import TrainedExperts, TrainedExpertsOfCopies, mixed
from scalemul.nn._weight_reads import used_whole_by, weights_read_by

_Model = TypeVar("_Model", bound=Module)

# Here a weight stays a Tensor, so only a use of its values matters.
_values_read_by = functools.partial(weights_read_by, harmless=("device", "dtype", "shape", "size"))


def convert_for_training(
    model: _Model,
    recipe: str = DEFAULT_RECIPE,
    *,
    skip: Iterable[str] | str = (),
    cache_weight: bool = True,
) -> _Model:
    """Makes each `torch.nn.Linear` an `nn.Linear`, in place, and returns `model`.

    The stacked experts of a transformers model are converted too. Every module and parameter stays
    the same object. A layer that is converted already takes the new `recipe` and `cache_weight`.
    `skip` is as in `quantize_model`. A warning names any other layer that is left as it is.
    """
    recipe, cache_weight = checked_recipe(recipe), checked_cache_weight(cache_weight)
    choosing.check_model(model)
    for layer in _chosen_layers(model, choosing.as_list(skip)):
        if not isinstance(layer, Trained):
            layer.__class__ = _trained_class(layer)
        assert isinstance(layer, Trained)
        layer.recipe, layer.cache_weight = recipe, cache_weight
    return model


def _trained_class(layer: Module) -> type[Trained]:
    if (layout := glue.experts_layout(layer)) is None:
        return nn.Linear
    return mixed(TrainedExpertsOfCopies if layout.takes_copies else TrainedExperts, type(layer))


def _chosen_layers(model: Module, skip: list[str]) -> list[Module]:
    """Every refusal and warning happens here, before anything changes."""
    skipped = choosing.skipped_names(model, skip)
    read = choosing.reached_by_parents(model, _values_read_by)
    never_called = read - choosing.reached_by_parents(model, used_whole_by)
    chosen: list[Module] = []
    left, also_read = defaultdict(list), []
    for names in choosing.names_of_each(model, _multiplies):
        name, layer = names[0], model.get_submodule(names[0])
        if skipped.intersection(names):
            left[choosing.SKIPPED].append(name)
        elif isinstance(layer, Trained):
            chosen.append(layer)
        elif reason := choosing.READ if id(layer) in never_called else _why_left(layer, name):
            left[reason].append(name)
        else:
            choosing.check_dtypes(layer, name)
            chosen.append(layer)
            also_read += [name] * (id(layer) in read)
    if not chosen:
        raise ScalemulError(
            f"{type(model).__name__} has nothing to convert; expected a torch.nn.Linear or "
            f"stacked experts, and found {choosing.counted(left)}"
        )
    left.pop(choosing.SKIPPED, None)
    _warn(left, also_read)
    return chosen


def _multiplies(module: Module) -> bool:
    """Whether a user would count on its conversion, possible or not."""
    if isinstance(module, Linear | Trained | nn.QuantLinear | nn.QuantExperts):
        return True
    name, has_weights = type(module).__name__, bool(module._parameters)
    is_named_so = has_weights and ("Expert" in name or name == "Conv1D")
    return is_named_so or glue.experts_layout(module) is not None


def _why_left(layer: Module, name: str) -> str | None:
    if isinstance(layer, nn.QuantLinear | nn.QuantExperts):
        return "quantized and frozen"
    _check_whole(layer, name or "model")
    if isinstance(layer, Linear):
        return None if choosing.is_plain(layer) else choosing.NOT_PLAIN
    if (layout := glue.experts_layout(layer)) is None:
        return "of a kind that cannot be converted"
    # transformers wraps the forward of its experts; a subclass's own could do anything.
    is_theirs = layout.takes_copies or hasattr(type(layer).forward, "__wrapped__")
    return None if is_theirs and choosing.is_plain(layer) else "not plain experts"


def _check_whole(layer: Module, name: str) -> None:
    if getattr(layer, "_is_fsdp_managed_module", False):
        raise FormatError(
            f"{name} is sharded by FSDP; expected a whole layer. Call convert_for_training before "
            "fully_shard"
        )
    if any(map(is_dtensor, layer.parameters(recurse=False))):
        raise FormatError(
            f"{name} holds a DTensor; expected ordinary parameters, since a layer that trains in "
            f"low precision cannot be tensor-parallel. Put {name!r} in skip"
        )


def _warn(left: dict[str, list[str]], also_read: list[str]) -> None:
    if left:
        warnings.warn(
            f"convert_for_training leaves some layers as they are: {choosing.counted(left)}. Put "
            "them in skip if that is meant",
            stacklevel=4,
        )
    if also_read:
        warnings.warn(
            f"convert_for_training converts {choosing.counted({choosing.READ: also_read})}. Where "
            "the parent multiplies by that weight itself, and does not call the layer, the product "
            "stays wide",
            stacklevel=4,
        )
