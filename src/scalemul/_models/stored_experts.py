"""A layer's experts as a checkpoint holds them: one by one, or in stacks."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._checkpoints.reading import Checkpoint
from scalemul._formats.tensor_format import FormatLike
from scalemul._models.experts import DenseExperts, as_expert
from scalemul._models.source import Source
from scalemul._qtensor import QTensor
from scalemul.nn._expert_stacking import Expert
from scalemul.nn._quant_stack import Projection

_PART = re.compile(
    r"(?P<module>.+?)\.(?:(?P<index>\d+)\.)?(?P<role>gate_up|gate|up|down|w[123])(?P<proj>_proj)?"
    r"(?P<part>\.weight|[._]bias)?"
)
_NUMBERED_ROLES = {"w1": "gate", "w3": "up", "w2": "down"}


class Part(NamedTuple):
    module: str
    index: int | None  # type: ignore[assignment]  # None for a stack of every expert
    role: str  # gate_up, gate, up or down
    part: str  # weight or bias
    is_the_modules: bool  # it is named as the module's own parameter, and so lies as that does


def expert_part(key: str) -> Part | None:
    """What `key` would be, if it were in a module of experts."""
    if (match := _PART.fullmatch(key)) is None:
        return None
    index = None if match["index"] is None else int(match["index"])
    role = _NUMBERED_ROLES.get(match["role"], match["role"])
    part = "bias" if (match["part"] or "").endswith("bias") else "weight"
    return Part(match["module"], index, role, part, index is None and bool(match["proj"]))


class StoredExperts:
    def __init__(self, name: str, dense: DenseExperts, checkpoint: Checkpoint) -> None:
        self.name, self.dense, self._checkpoint = name, dense, checkpoint
        self._parts: dict[tuple[int | None, str, str], tuple[Part, Source]] = {}
        # Shapes and dtypes only. They outlive the module's parameters.
        gate, up, down = (one and one.weight for one in dense.views(0))
        like: dict[str, Any] = {"gate": gate, "up": up, "down": down}
        like["gate_up"] = None if gate is None else torch.cat([like["gate"], like["up"]])
        self._like: dict[str, Tensor] = {role: t for role, t in like.items() if t is not None}

    @property
    def sources(self) -> list[Source]:
        return [source for _, source in self._parts.values()]

    @property
    def is_quantized(self) -> bool:
        return any(source.entry.format is not None for source in self.sources)

    def add(self, part: Part, source: Source) -> None:
        count, has_bias = self.dense.size, self.dense.layout.has_bias
        is_surplus = part.role not in self._like or (part.part == "bias" and not has_bias)
        if is_surplus or (part.index or 0) >= count:
            raise source.error(f"has no place in {self.name}; expected what config.json describes")
        roles = ("gate", "up") if part.role == "gate_up" else (part.role,)
        for role in (*roles, *(("gate_up",) if part.role != "down" else ())):
            for index in {part.index, None, *(range(count) if part.index is None else ())}:
                if (other := self._parts.get((index, role, part.part))) is not None:
                    raise source.error(f"repeats {other[1].entry.name}; expected one of them")
        shape = self._shape(part, source)
        source.expect((count, *shape) if part.index is None else shape)
        self._parts[part.index, part.role, part.part] = part, source

    def missing(self) -> list[str]:
        layout = self.dense.layout
        return [
            f"{self.name}.{index}.{role}_proj.{part}"
            for index in range(self.dense.size)
            for role in self._roles(index)
            for part in ("weight", "bias")[: 1 + layout.has_bias]
            if self._find(index, role, part) is None
        ]

    def check_alike(self) -> None:
        """A stack has one format, and a layer is quantized throughout or not at all."""
        firsts: dict[str, Source] = {}
        is_quantized = self.is_quantized
        for part, source in self._parts.values():
            if part.part != "weight":
                continue
            if is_quantized and source.entry.format is None:
                raise source.error(f"has no scale; expected one, as others in {self.name} have")
            first = firsts.setdefault(part.role, source)
            if _scheme(source) != _scheme(first):
                raise source.error(
                    f"is {_scheme(source)}; expected {_scheme(first)}, as {first.entry.name} is"
                )

    def read(self, index: int, device: torch.device, act: FormatLike | None = None) -> Expert:
        """Dense or quantized, as stored. `act` is `from_pretrained`'s."""
        projections, layout = {}, self.dense.layout
        for role in self._roles(index):
            found = self._find(index, role, "weight")
            assert found is not None
            (part, source), bias = found, self._find(index, role, "bias")
            projections[role] = Projection(
                self._read(part, source, index, device),
                None if bias is None else self._read(*bias, index, device),
                *source.activations(act, index),
            )
            if role == "gate_up" and part.index is None and not part.is_the_modules:
                layout = layout._replace(is_interleaved=False)  # a QuantExperts' own stack
        return as_expert(projections, layout)

    def _roles(self, index: int) -> tuple[str, ...]:
        if self._find(index, "gate_up", "weight") is not None:
            return "gate_up", "down"
        return ("gate", "up", "down") if self.dense.layout.has_gate else ("up", "down")

    def _find(self, index: int, role: str, part: str) -> tuple[Part, Source] | None:
        return self._parts.get((index, role, part)) or self._parts.get((None, role, part))

    def _is_turned(self, part: Part, source: Source) -> bool:
        """Quantized stacks are [E, N, K] whichever way the module's own lie."""
        is_dense_weight = part.part == "weight" and source.entry.format is None
        return is_dense_weight and part.is_the_modules and self.dense.layout.is_transposed

    def _shape(self, part: Part, source: Source) -> tuple[int, ...]:
        shape = tuple(self._like[part.role].shape)
        return (
            shape[:1]
            if part.part == "bias"
            else shape[:: -1 if self._is_turned(part, source) else 1]
        )

    def _read(self, part: Part, source: Source, index: int, device: torch.device) -> Any:
        like = self._like[part.role].new_empty(self._shape(part, source))
        value: Tensor | QTensor = source.read(like, device, index if part.index is None else None)
        return value.T if self._is_turned(part, source) else value


def _scheme(source: Source) -> str:
    entry = source.entry
    act = f" with act={entry.act}" * (entry.act is not None) + " (static)" * entry.is_static
    return f"{entry.format or 'dense'}{act}"
