"""The kernels that selection chooses among."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scalemul._errors import FormatError, ScalemulError
from scalemul._formats.signature import FormatSignature
from scalemul._selection.problem import Problem

OP_ROLES = {"matmul": ("a", "b")}

REFERENCE, PORTABLE, TUNED, PLUGIN = 0, 100, 200, 300

# (a, b, bias, out). `b` is a QTensor or a Tensor, as the signature says.
Launch = Callable[[Tensor, Any, Tensor | None, Tensor], None]

_FIELD_KINDS: dict[str, Any] = {
    "name": str,
    "signatures": Collection,
    "build": Callable,
    "rejects": Callable,
    "configure": Callable,
    "priority": int,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class KernelSpec:
    """A kernel and what it can do. Of those that take a problem, the highest `priority` runs.

    `rejects(problem)` gives the reason why it cannot take a problem, or None. `configure(problem)`
    picks its tiles. Neither may touch a GPU. `build(problem, config, device)` compiles it and
    returns `launch(a, b, bias, out)`, which fills `out` on the device's current stream.
    """

    name: str
    op: str
    signatures: Collection[FormatSignature]
    build: Callable[[Problem, Any, torch.device], Launch]
    rejects: Callable[[Problem], str | None] = lambda problem: None
    configure: Callable[[Problem], Any] = lambda problem: None
    priority: int = PLUGIN

    def __post_init__(self) -> None:
        # One unsound entry in the registry would break every later call, whatever its operands.
        for field, kind in _FIELD_KINDS.items():
            if not isinstance(value := getattr(self, field), kind):
                raise FormatError(f"{field} is {value!r}; expected {kind.__name__}")
        check_op(self.op)
        signatures = tuple(self.signatures)
        for signature in signatures:
            if not isinstance(signature, FormatSignature):
                raise FormatError(f"signatures holds {signature!r}; expected FormatSignature")
            check_roles(self.op, dict(signature.roles))
        object.__setattr__(self, "signatures", frozenset(signatures))


_lock = threading.Lock()
_kernels: dict[str, KernelSpec] = {}
_load_failures: dict[tuple[str, str], str] = {}
_dependent_caches: list[Callable[[], None]] = []


def clear_on_change(clear: Callable[[], None]) -> None:
    """Has `clear` called whenever a choice made earlier may no longer be the right one."""
    _dependent_caches.append(clear)


def forget_choices() -> None:
    for clear in _dependent_caches:
        clear()


def check_op(op: str) -> None:
    if not isinstance(op, str) or op not in OP_ROLES:
        raise FormatError(f"op is {op!r}; expected one of {', '.join(OP_ROLES)}")


def check_roles(op: str, roles: Collection[str]) -> None:
    check_op(op)
    if set(roles) != set(OP_ROLES[op]):
        raise FormatError(f"the roles are {sorted(roles)}; expected {list(OP_ROLES[op])} for {op}")


def register_kernel(spec: KernelSpec) -> KernelSpec:
    """Adds a kernel to those that every later call chooses among."""
    if not isinstance(spec, KernelSpec):
        raise FormatError(f"spec is a {type(spec).__name__}; expected a KernelSpec")
    with _lock:
        if spec.name in _kernels:
            raise ScalemulError(f"a kernel named {spec.name!r} is already registered")
        _kernels[spec.name] = spec
    forget_choices()
    return spec


def kernels_for(op: str) -> list[KernelSpec]:
    """Best first; among equals, the first registered."""
    with _lock:
        return sorted((s for s in _kernels.values() if s.op == op), key=lambda s: -s.priority)


def record_load_failure(spec: KernelSpec, problem: Problem, reason: str) -> bool:
    """Takes the kernel out of selection for this target. Returns whether that is news."""
    with _lock:
        is_news = (spec.name, problem.target.name) not in _load_failures
        _load_failures[spec.name, problem.target.name] = reason
    forget_choices()
    return is_news


def why_not(spec: KernelSpec, problem: Problem) -> str | None:
    """The one source of reasons, for selection, errors and `explain` alike."""
    if problem.signature not in spec.signatures:
        return f"does not take {problem.signature}"
    if failure := _load_failures.get((spec.name, problem.target.name)):
        return f"could not load: {failure}"
    return spec.rejects(problem)
