"""What a kernel tells selection about itself."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from scalemul._errors import FormatError
from scalemul._formats.signature import FormatSignature, SignatureGrids
from scalemul._selection.problem import check_op, check_roles
from scalemul._selection.traits import checked_traits
from scalemul._targets.instruction import Instruction

REFERENCE, PORTABLE, TUNED, PLUGIN = 0, 100, 200, 300
BANDS = {"reference": REFERENCE, "portable": PORTABLE, "tuned": TUNED, "plugin": PLUGIN}

# Each of `a`, `b` and `down` is a QTensor or a Tensor, as the signature says.
#   matmul takes a, b, bias, out
#   grouped_linear and grouped_linear_k take a, b, offsets, bias, out
#   moe takes a, b, down, weights, ids, gate_up_bias, down_bias, out
Launch = Callable[..., None]

_FIELD_KINDS: dict[str, Any] = {
    "name": str,
    "signatures": Collection,
    "build": Callable,
    "traits": Mapping,
    "rejects": Callable,
    "configure": Callable,
    "candidates": Callable,
    "instruction": Callable,
    "batch_invariant": bool,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class KernelSpec:
    """A kernel and what it can do. Of those that take a problem, the highest `priority` runs.

    `rejects(problem)` gives a reason beyond its `traits` why it cannot take a problem, or None.
    `configure(problem)` picks its tiles, `candidates(problem)` gives others for tuning to try, and
    `instruction(problem, config)` says what multiplies. None of these may touch a GPU.
    `build(problem, config, device)` compiles it and returns `launch(a, b, bias, out)`, which fills
    `out` on the device's current stream. `batch_invariant` promises that, where the problem's own
    is set, a row's bits depend on neither M nor the other rows, and nor does `rejects`.
    """

    name: str
    op: str
    signatures: Collection[FormatSignature]
    build: Callable[[Any, Any, torch.device], Launch]
    traits: Mapping[str, Any] = field(default_factory=dict)
    rejects: Callable[[Any], str | None] = lambda problem: None
    configure: Callable[[Any], Any] = lambda problem: None
    candidates: Callable[[Any], Iterable[Any]] = lambda problem: ()
    instruction: Callable[[Any, Any], Instruction | None] = lambda problem, config: None
    priority: int = PLUGIN  # a band's name stands for its number
    batch_invariant: bool = False
    _reads_tiles: bool = False  # it takes a `b` that is a TiledQTensor
    # Whether it takes that role's operand as it is packed. If not, each call restores it first.
    _reads_packing: Callable[[Any, str], bool] = lambda problem, role: False
    # The name of a kernel that ranks lower but, if it takes the problem, is faster.
    _yields_to: Callable[[Any], str | None] = lambda problem: None

    def __post_init__(self) -> None:
        # One unsound entry in the registry would break every later call, whatever its operands.
        for name, kind in _FIELD_KINDS.items():
            if not isinstance(value := getattr(self, name), kind):
                raise FormatError(f"{name} is {value!r}; expected {kind.__name__}")
        if not isinstance(priority := BANDS.get(str(self.priority), self.priority), int):
            raise FormatError(
                f"priority is {priority!r}; expected int or one of {', '.join(BANDS)}"
            )
        check_op(self.op)
        if not isinstance(self.signatures, SignatureGrids):
            object.__setattr__(self, "signatures", _checked_signatures(self.op, self.signatures))
        object.__setattr__(self, "traits", checked_traits(self.traits))
        object.__setattr__(self, "priority", priority)

    @property
    def _key(self) -> tuple[str, str]:
        """Kernels of different ops may share a name, so that one override asks for them all."""
        return self.op, self.name


def _checked_signatures(op: str, given: Iterable[FormatSignature]) -> frozenset[FormatSignature]:
    signatures = tuple(given)
    for signature in signatures:
        if not isinstance(signature, FormatSignature):
            raise FormatError(f"signatures holds {signature!r}; expected FormatSignature")
        check_roles(op, dict(signature.roles))
    return frozenset(signatures)


def band_of(spec: KernelSpec) -> str:
    return next((band for band in reversed(BANDS) if spec.priority >= BANDS[band]), "reference")
