"""The expert layer in float64, an expert at a time."""

import torch
from torch import Tensor

from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import TensorFormat, is_microscaled, long_axis, transposed
from scalemul._tools.verify.experts.activations import activated
from scalemul._tools.verify.experts.layer_cases import LayerCase
from scalemul._tools.verify.experts.layer_inputs import LayerInputs, inner_dtype, local_ids
from scalemul._tools.verify.matrix import after_act
from scalemul._tools.verify.oracle import FP8_SUMMING, Bounds, sums_in_fp8, values_of


class LayerOracle(Bounds):
    """It rounds and quantizes h, as the op does. The rest is within one product's tolerance."""

    def __init__(
        self, inputs: LayerInputs, signature: FormatSignature, case: LayerCase, on_gpu: bool
    ) -> None:
        dtype, experts = inner_dtype(signature, case), local_ids(inputs.ids, case).flatten()
        slots = [(experts == expert).nonzero().flatten() for expert in range(case.experts)]
        x = values_of(inputs.x if case.act is None else after_act(inputs.x.data, case.act))
        h = [
            _hidden(x[own // case.top_k], e, inputs, case).to(dtype) for e, own in enumerate(slots)
        ]
        unused = torch.zeros(int((experts < 0).sum()), case.n, dtype=dtype)
        rows, a = torch.cat([*h, unused]), signature["a"]
        rows = (
            rows.double()
            if a.scale is None
            else values_of(after_act(rows, case.act or _along_k(a)))
        )

        sums = torch.zeros(3, case.m, case.k, dtype=torch.float64)
        parts = rows.split([*map(len, h), len(unused)])
        for expert, (own, part) in enumerate(zip(slots, parts, strict=False)):
            down = values_of(inputs.down.matrices[expert]).T
            bias = _bias_of(expert, inputs.down_bias)
            y, weights = part @ down + bias, inputs.weights.flatten()[own, None].double()
            # y is rounded too, and may cancel against another expert's.
            squares = part.square() @ down.square() + bias.square() + y.square()
            terms = (
                weights * y,
                weights.square() * squares,
                weights.abs() * (part.abs() @ down.abs()),
            )
            sums.index_add_(1, own // case.top_k, torch.stack(terms))

        self._finite_rows = sums[0].isfinite().all(1, keepdim=True)
        self.finite = self._finite_rows.expand(-1, case.k)
        self._exact, squares, magnitudes = sums.where(self.finite, 0)
        self._spread = squares.sqrt()
        is_coarse = on_gpu and sums_in_fp8(a, signature["b"])
        self._summing = FP8_SUMMING * magnitudes if is_coarse else 0
        self._has_bf16 = torch.bfloat16 in (dtype, signature["b"].dtype)


def _hidden(x: Tensor, expert: int, inputs: LayerInputs, case: LayerCase) -> Tensor:
    sums = x @ values_of(inputs.gate_up.matrices[expert]).T + _bias_of(expert, inputs.gate_up_bias)
    size, share = activated(sums[:, : case.n], sums[:, case.n :], case.activation)
    return size * share


def _bias_of(expert: int, bias: Tensor | None) -> Tensor:
    return torch.zeros(()) if bias is None else bias[expert].double()


def _along_k(format: TensorFormat) -> TensorFormat:
    return transposed(format) if is_microscaled(format) and long_axis(format) == -2 else format
