"""Swaps a model's Linear layers for QuantLinear."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import Tensor
from torch.nn import Linear, Module, Parameter

from scalemul._errors import FormatError, ScalemulError
from scalemul._formats.tensor_format import (
    FormatLike,
    TensorFormat,
    as_scaled_format,
    check_even,
    dense_format,
)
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


def quantize_model(
    model: _Model,
    format: FormatLike,
    *,
    act: FormatLike | None = None,
    skip: Iterable[str] | str = (),
) -> _Model:
    """Replaces each `torch.nn.Linear` with a `QuantLinear`, in place, and returns `model`.

    `act` is each new layer's: a format for its activations, "auto", or None to leave them wide.
    An entry of `skip` is a run of whole name components, each of which may be a glob: "lm_head",
    "mlp.gate", "layers.0", "*_proj". Also left as it is: a layer whose weight is tied to another
    module's, one whose weight a parent reads, and one that is not a plain Linear.
    """
    # A name stays a name, since its e4m3 depends on each layer's device.
    formats = [as_scaled_format(format)]
    if (named := act_name(act)) is not None and named != AUTO:
        formats.append(as_scaled_format(named))
    if not isinstance(model, Module):
        raise FormatError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    if isinstance(model, Linear):
        raise FormatError(
            "model is a Linear, which cannot be replaced in place; expected a module that holds "
            "it. Use nn.QuantLinear.from_linear"
        )
    # Only names are kept, so that each dense weight is freed as soon as it is replaced.
    layers = layers_to_quantize(model, [skip] if isinstance(skip, str) else list(skip))
    for first, *_ in layers:
        _check_sizes(model.get_parameter(f"{first}.weight").shape, first, formats)
    for names in layers:
        dense = model.get_submodule(names[0])
        assert isinstance(dense, Linear)
        layer = QuantLinear.from_linear(dense, format, act=act)
        for hooks in _HOOKS:  # the same dicts, so that the hooks' handles still work
            setattr(layer, hooks, getattr(dense, hooks))
        for name in names:
            model.set_submodule(name, layer)
    return model


def _check_sizes(shape: tuple[int, ...], name: str, formats: list[TensorFormat]) -> None:
    try:
        for format in formats:
            check_even(shape, format, f"{name}.weight")
    except FormatError as error:
        raise FormatError(f"{error}. Put {name!r} in skip") from None


def layers_to_quantize(model: Module, skip: list[str]) -> list[list[str]]:
    """Every name of each layer to replace. All refusals happen here, before anything changes."""
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = _skipped_names(modules, skip)
    reads = {cls: weights_read_by(cls) for cls in set(map(type, modules.values()))}
    read = {
        id(modules.get(f"{name}.{path}".lstrip(".")))
        for name, parent in modules.items()
        for path in reads[type(parent)]
    }
    holders = Counter(
        _identity(parameter) for module in model.modules() for parameter in module.parameters(False)
    )
    linears = defaultdict(list)
    for name, module in modules.items():
        if isinstance(module, Linear):
            linears[id(module)].append(name)

    chosen, left = [], defaultdict(list)
    for names in linears.values():
        layer = modules[names[0]]
        assert isinstance(layer, Linear)
        if skipped.intersection(names):
            left["skipped"].append(names[0])
        elif id(layer) in read:
            left["whose weight a parent reads"].append(names[0])
        elif not _is_plain(layer):
            left["not a plain Linear"].append(names[0])
        elif holders[_identity(layer.weight)] > 1:
            left["tied to another module"].append(names[0])
        else:
            dense_format(layer.weight.dtype, f"{names[0]}.weight")
            chosen.append(names)
    if not chosen:
        found = ", ".join(f"{len(names)} {why} ({names[0]})" for why, names in left.items())
        raise ScalemulError(
            f"{type(model).__name__} has nothing to quantize; expected a torch.nn.Linear to "
            f"replace, and found {found or 'none'}"
        )
    return chosen


def _skipped_names(names: Iterable[str], skip: list[str]) -> set[str]:
    skipped: set[str] = set()
    for entry in skip:
        matches = isinstance(entry, str) and [n for n in names if n and _matches(n, entry)]
        if not matches:
            raise FormatError(
                f"skip has {entry!r}, which matches no module; expected whole components of a "
                "name in model.named_modules()"
            )
        skipped.update(matches)
    return skipped


def _matches(name: str, entry: str) -> bool:
    parts, globs = name.split("."), entry.split(".")
    starts = range(len(parts) - len(globs) + 1)
    return any(all(map(fnmatchcase, parts[start:], globs)) for start in starts)


def _is_plain(layer: Linear) -> bool:
    """Whether a QuantLinear would do all that this layer does."""
    return (
        type(layer) is Linear and type(layer.weight) is Parameter and "forward" not in vars(layer)
    )


def _identity(parameter: Tensor) -> int:
    """Equal for tied weights, even two Parameters of one memory, as `assign=True` leaves them."""
    return (type(parameter) is Parameter and parameter.data_ptr()) or id(parameter)
