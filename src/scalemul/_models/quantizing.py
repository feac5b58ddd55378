"""Swaps a model's Linear layers for QuantLinear, and its experts for QuantExperts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from torch.nn import Linear, Module, Parameter

from scalemul._errors import FormatError, ScalemulError
from scalemul._formats.tensor_format import (
    FormatLike,
    TensorFormat,
    as_scaled_format,
    check_even,
)
from scalemul._models import choosing
from scalemul._models.experts import DenseExperts, quantized_expert
from scalemul._ops.act import AUTO, act_name
from scalemul.nn._quant_linear import QuantLinear
from scalemul.nn._weight_reads import weights_read_by

_Model = TypeVar("_Model", bound=Module)

_HOOKS = (
    "_backward_hooks",
    "_backward_pre_hooks",
    "_is_full_backward_hook",
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)
_TIED = "tied to another module"


class Choice(NamedTuple):
    """Every name of each module. Only names, so that a replaced weight is freed at once."""

    linears: list[list[str]]
    experts: list[list[str]]


def quantize_model(
    model: _Model,
    format: FormatLike,
    *,
    act: FormatLike | None = None,
    skip: Iterable[str] | str = (),
) -> _Model:
    """Replaces each `torch.nn.Linear` with a `QuantLinear`, in place, and returns `model`.

    The stacked experts of a transformers model become a `QuantExperts`.
    `act` is each new layer's: a format for its activations, "auto", or None to leave them wide.
    An entry of `skip` is a run of whole name components, each of which may be a glob: "lm_head",
    "mlp.gate", "layers.0", "*_proj". Also left as it is: a layer whose weight is tied to another
    module's, one whose weight a parent reads, and one that is not a plain Linear.
    """
    choice = choose_layers(model, format, act, choosing.as_list(skip))
    for names in choice.linears:
        dense = model.get_submodule(names[0])
        assert isinstance(dense, Linear)
        _replace(model, names, QuantLinear.from_linear(dense, format, act=act))
    for names in choice.experts:
        experts = DenseExperts.of(model.get_submodule(names[0]))
        assert experts is not None
        _replace(model, names, _quantized_experts(experts, format, act))
    return model


def _quantized_experts(dense: DenseExperts, format: FormatLike, act: FormatLike | None) -> Module:
    return dense.replacement(lambda index: quantized_expert(dense.views(index), format, act))


def _replace(model: Module, names: list[str], layer: Module) -> None:
    for hooks in _HOOKS:  # the same dicts, so that the hooks' handles still work
        setattr(layer, hooks, getattr(model.get_submodule(names[0]), hooks))
    for name in names:
        model.set_submodule(name, layer)


def choose_layers(
    model: Module, format: FormatLike, act: FormatLike | None, skip: list[str]
) -> Choice:
    """What `quantize_model` replaces. All its refusals happen here, before anything changes."""
    formats = [as_scaled_format(format)]
    if (named := act_name(act)) is not None and named != AUTO:
        formats.append(as_scaled_format(named))
    choosing.check_model(model)
    if isinstance(model, Linear):
        raise FormatError(
            "model is a Linear, which cannot be replaced in place; expected a module that holds "
            "it. Use nn.QuantLinear.from_linear"
        )
    if DenseExperts.of(model):
        raise FormatError(
            f"model is a {type(model).__name__}, which cannot be replaced in place; expected a "
            "module that holds it"
        )
    choice = layers_to_quantize(model, skip)
    for first, *_ in choice.linears:
        _check_sizes(model.get_parameter(f"{first}.weight").shape, first, formats)
    for first, *_ in choice.experts:  # its last two sizes are the K of both products
        for size in model.get_parameter(f"{first}.down_proj").shape[1:]:
            _check_sizes((size, size), first, formats)
    return choice


def _check_sizes(shape: tuple[int, ...], name: str, formats: list[TensorFormat]) -> None:
    try:
        for format in formats:
            check_even(shape, format, f"{name}.weight")
    except FormatError as error:
        raise FormatError(f"{error}. Put {name!r} in skip") from None


def layers_to_quantize(model: Module, skip: list[str]) -> Choice:
    skipped = choosing.skipped_names(model, skip)
    choice, left = Choice([], []), defaultdict(list)
    for names, reason in _candidates(model):
        layer = model.get_submodule(names[0])
        if reason := choosing.SKIPPED if skipped.intersection(names) else reason:
            left[reason].append(names[0])
            continue
        choosing.check_dtypes(layer, names[0])
        (choice.linears if isinstance(layer, Linear) else choice.experts).append(names)
    if not any(choice):
        raise ScalemulError(
            f"{type(model).__name__} has nothing to quantize; expected a torch.nn.Linear to "
            f"replace, and found {choosing.counted(left)}"
        )
    return choice


def replaceable_linears(model: Module) -> list[list[str]]:
    """Every name of each Linear that a QuantLinear could stand in for, if it were not tied."""
    return [
        names
        for names, reason in _candidates(model)
        if reason in (None, _TIED) and isinstance(model.get_submodule(names[0]), Linear)
    ]


def _candidates(model: Module) -> Iterator[tuple[list[str], str | None]]:
    """Every name of each Linear and each module of experts, and any reason to leave it."""
    read = choosing.reached_by_parents(model, weights_read_by)
    holders = Counter(
        _identity(parameter) for module in model.modules() for parameter in module.parameters(False)
    )
    for names in choosing.names_of_each(
        model, lambda m: isinstance(m, Linear) or DenseExperts.of(m)
    ):
        if (layer := model.get_submodule(names[0])) is model:
            continue
        if id(layer) in read:
            yield names, choosing.READ
        elif not choosing.is_plain(layer):
            yield names, choosing.NOT_PLAIN
        else:
            yield names, _TIED if holders[_identity(choosing.weight_of(layer))] > 1 else None


def _identity(parameter: object) -> int:
    """Equal for tied weights, even two Parameters of one memory, as `assign=True` leaves them."""
    return (type(parameter) is Parameter and parameter.data_ptr()) or id(parameter)
