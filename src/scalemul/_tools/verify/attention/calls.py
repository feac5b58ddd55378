"""The operands and the call of `attention` and `paged_attention`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.signature import FormatSignature
from scalemul._kernels.attention.heads import Cache
from scalemul._kernels.attention.problem import Operands
from scalemul._ops.attention import attention, paged_attention
from scalemul._ops.attention_problem import Options, problem_of
from scalemul._selection.problem import Problem
from scalemul._targets import Target
from scalemul._tools.verify.attention.caches import cache_of, cache_parts, spread_out, unfolded
from scalemul._tools.verify.attention.cases import BROKEN_ENDS, AttentionCase
from scalemul._tools.verify.attention.inputs import Inputs, blank_inputs, inputs_for
from scalemul._tools.verify.attention.oracle import AttentionOracle
from scalemul._tools.verify.guarded import guarded
from scalemul._tools.verify.placed import Launched, Part
from scalemul._tools.verify.trial import Trial


def trial(signature: FormatSignature, case: AttentionCase, on_gpu: bool) -> Trial:
    inputs = inputs_for(signature, case)
    sequences = None if case.twist in BROKEN_ENDS else inputs.sequences()
    operands = _AttentionOperands(inputs, case).filled()
    oracle = AttentionOracle(inputs.q, sequences, inputs.sinks, case)
    return Trial(operands, oracle, [True] * len(operands.outs))


def problem_for(
    signature: FormatSignature, case: AttentionCase, target: Target, instruction: str | None
) -> Problem:
    return _AttentionOperands(blank_inputs(signature, case), case).copied_to("meta").problem(target)


class _AttentionOperands(Launched):
    def __init__(self, inputs: Inputs, case: AttentionCase) -> None:
        self._case, self._format = case, inputs.k.format
        parts = {"q": Part(inputs.q, case.views[0])}
        for name, heads, view in zip("kv", (inputs.k, inputs.v), case.views[1:], strict=True):
            own = {name: Part(heads.data, view)}
            parts |= cache_parts(name, heads, view, case) if case.page_size else own
        if case.twist == "bad pages":  # a read just outside the cache must not give the right NaN
            parts = {name: part._replace(around=0) for name, part in parts.items()}
        for name, t in (inputs.indices | {"sinks": inputs.sinks}).items():
            if t is not None:  # a launch gets its vectors contiguous
                parts[name] = Part(t, case.bias_view if name == "page_table" else "whole")
        outs = [guarded(inputs.q.shape, inputs.q.dtype, "whole")]
        outs += [guarded((case.m, case.n), torch.float32, "whole")] * case.return_lse
        super().__init__(parts, outs)

    def problem(self, target: Target) -> Problem:
        return problem_of(self._operands(), Options(**self._options()), target)

    def results_of_op(self, kernel: str | None) -> Sequence[Tensor]:
        operands: Any = self._operands()
        q, k, v, starts, counts, table, sinks = operands
        options: dict[str, Any] = self._options() | {"sinks": sinks, "kernel": kernel}
        if self._case.page_size:
            results = paged_attention(q, k, v, table, counts, cu_seqlens_q=starts, **options)
        else:
            key_starts = self.optional("cu_seqlens_k")
            results = attention(q, k, v, starts, cu_seqlens_k=key_starts, **options)
        return results if self._case.return_lse else [results]

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self._case, name) for name in Options._fields}

    def arguments(self) -> tuple[object, ...]:
        out, lse, *_ = *(each.matrix for each in self.outs), None
        return *self._operands(), out, lse

    def _operands(self) -> Operands:
        q, sinks = self.tensor("q"), self.optional("sinks")
        if self._case.page_size:
            starts, lengths = self.optional("cu_seqlens_q"), self.tensor("cache_seqlens")
            k, v = self._caches()
            return Operands(q, k, v, starts, lengths, self.tensor("page_table"), sinks)
        starts = self.tensor("cu_seqlens")
        key_starts = self.tensor("cu_seqlens_k") if "cu_seqlens_k" in self.inputs else starts
        return Operands(q, self.tensor("k"), self.tensor("v"), starts, key_starts, None, sinks)

    def _caches(self) -> list[Cache]:
        stored = [unfolded(self.tensor(name), self._case) for name in "kv"]
        return [
            cache_of(data, self.optional(f"{name}.scale"), self._format)
            for name, data in zip(
                "kv", spread_out(*stored) if self._case.is_huge else stored, strict=True
            )
        ]
