"""Reads, quantizes and writes one tensor, or one expert, at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import Parameter

from scalemul._checkpoints.writing.writer import Writer
from scalemul._errors import CheckpointError
from scalemul._models.experts import quantized_expert
from scalemul._models.saved_layout import saved_config
from scalemul._models.stored_experts import StoredExperts
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor, row_slices
from scalemul._tools.quantize.plan import Plan
from scalemul.nn._expert_stacking import Expert
from scalemul.nn._quant_stack import Projection

CPU = torch.device("cpu")


@dataclass
class Conversion:
    plan: Plan
    writer: Writer
    device: torch.device  # where weights are quantized
    advance: Callable[[int], object]  # told of the bytes that have been read
    _errors: dict[str, float] = field(default_factory=dict)
    _is_untied: bool = False

    def run(self) -> dict[str, float]:
        """The relative error of each quantized matrix."""
        plan = self.plan
        wanted = plan.model.state_dict(keep_vars=True)
        for keys in plan.sources.tied_keys():
            self._write_tied([key for key in keys if key in plan.sources.tensors], wanted[keys[0]])
        for experts in plan.sources.experts.values():
            self._write_experts(experts)
        ignore = plan.ignore + self._copy_unused()
        config = saved_config(plan.checkpoint.config, self._is_untied)
        if not (config.get("dtype") or config.get("torch_dtype")):  # fewer tensors now show it
            config["dtype"] = str(plan.model.config.dtype).removeprefix("torch.")
        self.writer.finish(config, ignore)
        return self._errors

    def _write_tied(self, keys: list[str], like: Tensor) -> None:
        """Most tensors have one key. A second one is written only if its values are its own."""
        plan, first = self.plan, None
        for key in keys:
            source, name = plan.sources.tensors[key], key.removesuffix(".weight")
            if name in plan.linears:
                value = source.read(like, self.device)
            else:  # as stored: a model's config has one dtype, and its checkpoint can have several
                is_float = like.is_floating_point() and source.entry.dtype.is_floating_point
                value = source.read(like.to(source.entry.dtype) if is_float else like, CPU)
            self.advance(source.entry.nbytes)
            if isinstance(like, Parameter) and not _is_finite(value):  # a mask may hold -inf
                raise source.error("holds NaN or Inf; expected finite weights")
            if first is not None and torch.equal(first, value):
                continue
            self._is_untied |= first is not None
            first = value if first is None else first
            if name in plan.linears:
                weight = quantize(value, plan.format)
                self._errors[plan.layout.module(name)] = _relative_error(weight, value)
                plan.layout.write_layer(self.writer, name, Projection(weight, None, plan.act))
            else:
                self.writer.add_dense(plan.layout.key(key), value)

    def _write_experts(self, stored: StoredExperts) -> None:
        layout, name, count = self.plan.layout, stored.name, stored.dense.size
        is_chosen, nbytes = name in self.plan.experts, sum(s.entry.nbytes for s in stored.sources)
        if is_chosen or layout.keeps_experts_apart(name):
            for index in range(count):
                self._write_expert(stored, index, is_chosen)
                self.advance(nbytes // count)
            return
        module = stored.dense.module.to_empty(device=CPU)
        for index in range(count):
            stored.dense.put(index, self._read_expert(stored, index, CPU))
        layout.write_dense_experts(self.writer, name, stored.dense)
        module.to_empty(device="meta")
        self.advance(nbytes)

    def _write_expert(self, stored: StoredExperts, index: int, is_chosen: bool) -> None:
        plan = self.plan
        expert = self._read_expert(stored, index, self.device if is_chosen else CPU)
        if is_chosen:
            dense: dict[str, Any] = expert.by_role()
            expert = quantized_expert(expert, plan.format, plan.act)
            for role, one in expert.by_role().items():
                error = _relative_error(one.weight, dense[role].weight)
                self._errors[plan.layout.expert(stored.name, index, role)] = error
        plan.layout.write_expert(self.writer, stored.name, index, expert)

    def _read_expert(self, stored: StoredExperts, index: int, device: torch.device) -> Expert:
        expert = stored.read(index, device)
        dense: dict[str, Any] = expert.by_role()
        for role, one in dense.items():
            for part, value in (("weight", one.weight), ("bias", one.bias)):
                if value is not None and not _is_finite(value):
                    raise CheckpointError(
                        f"{self.plan.checkpoint.name}: "
                        f"{self.plan.layout.expert(stored.name, index, role)}.{part} holds NaN or "
                        "Inf; expected finite weights"
                    )
        return expert

    def _copy_unused(self) -> list[str]:
        """What transformers leaves out, such as a speculative head, may serve another loader."""
        checkpoint, matrices = self.plan.checkpoint, []
        for entry in self.plan.sources.unused:
            value = checkpoint.read(entry.name)
            assert isinstance(value, Tensor)
            self.writer.add_dense(entry.name, value)
            self.advance(entry.nbytes)
            if entry.name.endswith(".weight") and value.ndim == 2:
                matrices.append(entry.name.removesuffix(".weight"))
        return matrices


def _is_finite(t: Tensor) -> bool:
    return not t.numel() or all(end.isfinite() for end in t.aminmax())  # with no copy of `t`


def _relative_error(weight: QTensor, dense: Tensor) -> float:
    """In the Frobenius norm."""
    squares = torch.zeros(2, dtype=torch.float64, device=dense.device)
    for rows in row_slices(dense.shape):
        lost = weight.narrow(0, rows.start, rows.stop - rows.start).dequantize().sub_(dense[rows])
        norms = [vector_norm(t, dtype=torch.float64) for t in (lost, dense[rows])]
        squares += torch.stack(norms) ** 2
    error, whole = squares.sqrt().tolist()
    return error / whole if whole else 0.0
