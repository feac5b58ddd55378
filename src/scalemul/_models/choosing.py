"""Which of a model's layers can be changed, for quantizing it and for training it alike."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

from torch.nn import Linear, Module, Parameter

from scalemul import nn
from scalemul._errors import FormatError
from scalemul._formats.tensor_format import dense_format

SKIPPED, READ, NOT_PLAIN = "skipped", "whose weight a parent reads", "not a plain Linear"


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise FormatError(f"model is a {type(model).__name__}; expected a torch.nn.Module")


def as_list(skip: Iterable[str] | str) -> list[str]:
    if not isinstance(skip, Iterable):
        raise FormatError(f"skip is {skip!r}; expected a name or a list of names")
    return [skip] if isinstance(skip, str) else list(skip)


def names_of_each(model: Module, is_wanted: Callable[[Module], object]) -> list[list[str]]:
    """Every name of each wanted module. The model's own is the empty one."""
    aliases = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if is_wanted(module):
            aliases[id(module)].append(name)
    return list(aliases.values())


def reached_by_parents(model: Module, paths_of: Callable[[type], set[str]]) -> set[int]:
    """The ids of the modules at the paths that `paths_of` gives for a class above them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    paths = {cls: paths_of(cls) for cls in set(map(type, modules.values()))}
    return {
        id(modules.get(f"{name}.{path}".lstrip(".")))
        for name, parent in modules.items()
        for path in paths[type(parent)]
    }


def skipped_names(model: Module, skip: list[str]) -> set[str]:
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    skipped: set[str] = set()
    for entry in skip:
        matches = isinstance(entry, str) and [name for name in names if _matches(name, entry)]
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


def weight_of(layer: Module) -> object:
    """Of a Linear, or one of a module of experts. It does not run a parametrization."""
    return layer._parameters.get("weight" if isinstance(layer, Linear) else "down_proj")


def is_plain(layer: Module) -> bool:
    """Whether a Linear or a module of experts does no more than its products."""
    is_subclass = isinstance(layer, Linear) and type(layer) not in (Linear, nn.Linear)
    return not is_subclass and type(weight_of(layer)) is Parameter and "forward" not in vars(layer)


def check_dtypes(layer: Module, name: str) -> None:
    for key, weight in layer.named_parameters(name):
        if not key.endswith("bias"):
            dense_format(weight.dtype, key)


def counted(left: Mapping[str, list[str]]) -> str:
    """For a message: how many layers each reason covers, and the first of them."""
    counts = (f"{len(names)} {why} ({names[0] or 'the model'})" for why, names in left.items())
    return ", ".join(counts) or "none"
