"""The numbers of a `moe` case. Whatever the result must not depend on is NaN."""

from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import DENSE_FORMATS
from scalemul._ops.quantize import quantize
from scalemul._tools.verify.experts import steady
from scalemul._tools.verify.experts.layer_cases import FIRST_LOCAL, LayerCase
from scalemul._tools.verify.inputs import blank, draw_stack, round_scales
from scalemul._tools.verify.matrix import Matrix, matrix_of
from scalemul._tools.verify.oracle import values_of

GATE_SIZE = 1.5  # of a typical gate, at which every activation bends
NEGATIVE_GATE = -2.5  # here GELU and its approximation are 3% apart
SKEW = (5, 0, 130, 0, 75)


@dataclass(frozen=True)
class LayerInputs:
    x: Matrix
    gate_up: Matrix
    down: Matrix
    weights: Tensor
    ids: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


def inner_dtype(signature: FormatSignature, case: LayerCase) -> torch.dtype:
    assert case.out_dtype is not None
    return case.out_dtype if signature["a"].scale else signature["a"].dtype


def blank_inputs(signature: FormatSignature, case: LayerCase) -> LayerInputs:
    x = signature["a"] if case.act is None else DENSE_FORMATS[inner_dtype(signature, case)]
    gate_up_bias, down_bias = (
        None if case.bias_dtype is None else torch.empty(case.experts, size, dtype=case.bias_dtype)
        for size in (2 * case.n, case.k)
    )
    return LayerInputs(
        blank(x, (case.m, case.k)),
        blank(signature["b"], (case.experts, 2 * case.n, case.k)),
        blank(signature["b"], (case.experts, case.k, case.n)),
        torch.empty(case.m, case.top_k, dtype=case.weights_dtype),
        torch.empty(case.m, case.top_k, dtype=case.ids_dtype),
        gate_up_bias,
        down_bias,
    )


def inputs_for(signature: FormatSignature, case: LayerCase) -> LayerInputs:
    inputs, generator = blank_inputs(signature, case), Generator().manual_seed(case.seed)
    for stack in (inputs.gate_up, inputs.down):
        draw_stack(stack, 1, case, generator)
        round_scales(stack)
    _draw_biases(inputs, case, generator)
    inputs.ids.copy_(_ids(case, generator))
    inputs.weights.uniform_(0.25, 1, generator=generator)
    inputs.weights[1::3, -1] *= -1
    x = _tokens(inputs, signature, case, generator)
    experts = local_ids(inputs.ids, case)
    inputs.weights[experts < 0] = torch.nan
    if case.values == "not finite":  # with no local expert, such a token still gives zeros
        x[::9, 0] = x[(experts < 0).all(1), 0] = torch.nan
    for expert in set(range(case.experts)) - set(experts.flatten().tolist()):
        _spoil(expert, inputs)
    format = inputs.x.format
    return replace(inputs, x=matrix_of(quantize(x, format) if format.scale else x))


def local_ids(ids: Tensor, case: LayerCase) -> Tensor:
    """Each slot's place in the stacks, or -1."""
    local = case.local_experts or range(case.experts)
    return (ids.long() - local.start).where((ids >= local.start) & (ids < local.stop), -1)


def _draw_biases(inputs: LayerInputs, case: LayerCase, generator: Generator) -> None:
    """Neither may drown what it is added to."""
    if inputs.gate_up_bias is not None and inputs.down_bias is not None:
        is_faint = case.has_negative_gates
        inputs.gate_up_bias.normal_(std=0.125 if is_faint else 0.5, generator=generator)
        inputs.gate_up_bias[:, : case.n] += NEGATIVE_GATE * is_faint
        inputs.down_bias.normal_(std=2.0**-10 if is_faint else 0.5, generator=generator)


def _tokens(
    inputs: LayerInputs, signature: FormatSignature, case: LayerCase, generator: Generator
) -> Tensor:
    """Dense, though they may yet be quantized."""
    dtype, gain = inner_dtype(signature, case), 0.125 if case.has_negative_gates else 1
    if signature["a"].scale is not None:
        x = steady.sparse_tokens(case, case.act or signature["a"], gain, generator).to(dtype)
        steady.settle(inputs.gate_up, inputs.gate_up_bias, x, signature["a"], case, generator)
        return x
    row_size = values_of(inputs.gate_up.matrices[0]).square().sum(1).mean().sqrt()
    x = torch.randn(case.m, case.k, generator=generator)
    return (x * (gain * GATE_SIZE / row_size)).to(dtype)


def _ids(case: LayerCase, generator: Generator) -> Tensor:
    shape, slots, limits = (case.m, case.top_k), case.m * case.top_k, torch.iinfo(case.ids_dtype)
    if case.routing == "skewed":
        deck = torch.arange(len(SKEW)).repeat_interleave(torch.tensor(SKEW))
        return deck[torch.randperm(slots, generator=generator) * len(deck) // slots].view(shape)
    if case.routing in ("one expert", "none local"):
        return torch.full(shape, FIRST_LOCAL - 1)
    choices = case.experts + 2 * FIRST_LOCAL * bool(case.local_experts)
    ids = torch.rand(case.m, choices, generator=generator).topk(case.top_k).indices
    if case.routing == "twice":
        ids[::2, -1] = ids[::2, 0]
    if case.routing in ("local", "wild"):
        # Cut to fewer bits, the first would be a local id. A lone token has one of each kind.
        wild = [2 ** (limits.bits // 2) + FIRST_LOCAL, -1, choices, limits.min, limits.max]
        ids[::4, 0] = torch.tensor(wild)[torch.arange(len(ids[::4])) % len(wild)]
        ids[0, 1:] = torch.tensor([FIRST_LOCAL + 1, -1])
        ids[3::16] = -1
    return ids


def _spoil(expert: int, inputs: LayerInputs) -> None:
    for stack in (inputs.gate_up, inputs.down):
        stack.matrices[expert].spoil(torch.tensor(True))
    for bias in (inputs.gate_up_bias, inputs.down_bias):
        if bias is not None:
            bias[expert] = torch.nan
