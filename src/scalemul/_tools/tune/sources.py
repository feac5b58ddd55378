"""Where the problems come from: shapes, a model's config, or shapes files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import DENSE_ELEMENTS, as_format
from scalemul._models.glue import meta_model
from scalemul._models.library import blaming, config_of, import_transformers
from scalemul._models.quantizing import layers_to_quantize
from scalemul._ops.act import act_name, choose_act
from scalemul._ops.prepare import reading_plan
from scalemul._qtensor import PREPARED
from scalemul._selection.layout_names import described_problem, parts_of_layout
from scalemul._selection.problem import Problem
from scalemul._selection.shapes_file import read_shapes
from scalemul._targets import Target
from scalemul._targets.fp8_types import format_on
from scalemul._tools.bench.settings import STANDARD_TOKENS
from scalemul.nn._quant_weight import PREPARE_VARIABLE


@dataclass(frozen=True, kw_only=True)
class Sources:
    """The last five go with `shapes` and `model`. A file's rows have their own."""

    shapes: Sequence[tuple[int, int]] = ()  # (N, K)
    model: str | None = None
    files: Sequence[Path] = ()
    tokens: Sequence[int] = ()
    format: str | None = None
    dtype: str | None = None
    act: str | None = None
    layout: str | None = None


class _Layer(NamedTuple):
    n: int
    k: int
    has_bias: bool = False
    dtype: str = "bf16"  # of the activations
    prepares: bool = False  # as a QuantLinear does


def problems_of(sources: Sources, target: Target) -> list[Problem]:
    _check_options(sources)
    problems = [problem for path in sources.files for problem in read_shapes(path, target)]
    layers = [_Layer(n, k) for n, k in sources.shapes]
    if sources.model is not None:
        layers += _layers_of_model(sources.model)
    return problems + [
        _problem(layer, m, sources, target)
        for layer in dict.fromkeys(layers)
        for m in sorted(sources.tokens or STANDARD_TOKENS)
    ]


def _check_options(sources: Sources) -> None:
    if sources.format is not None:
        as_format(sources.format)
    act_name(sources.act)
    if sources.layout is not None:
        parts_of_layout(sources.layout)
    if sources.shapes or sources.model is not None:
        return
    if not sources.files:
        raise FormatError("there is nothing to tune; expected --shape, --model or --shapes-file")
    for option in ("tokens", "format", "dtype", "act", "layout"):
        if getattr(sources, option):
            raise FormatError(
                f"--{option} is given beside a shapes file, whose rows have their own; expected "
                "it with --shape or --model"
            )


def _problem(layer: _Layer, m: int, sources: Sources, target: Target) -> Problem:
    dtype, format = sources.dtype or layer.dtype, format_on(sources.format or "fp8_block", target)
    may_prepare = layer.prepares and format.scale and os.environ.get(PREPARE_VARIABLE) != "0"
    call = format, layer.n, layer.k, target, sources.act, DENSE_ELEMENTS[dtype]
    is_prepared = may_prepare and reading_plan(*call) is not None
    dense = described_problem(
        "matmul",
        target,
        a=dtype,
        b=format,
        m=m,
        n=layer.n,
        k=layer.k,
        layout=sources.layout or (PREPARED if is_prepared else "forward"),
        bias_dtype=DENSE_ELEMENTS[dtype] if layer.has_bias else None,
    )
    return choose_act(dense, sources.act, kernel=None).problem


def _layers_of_model(name: str) -> list[_Layer]:
    """Those that `quantize_model` would replace. No weight is read or allocated."""
    config, transformers = config_of(name), import_transformers()
    with blaming(name, "a folder or a Hub name with a causal language model's config.json"):
        dtype = "fp16" if config.dtype == torch.float16 else "bf16"
        model = meta_model(transformers.AutoModelForCausalLM, config, dtype=DENSE_ELEMENTS[dtype])
    linears = (model.get_submodule(names[0]) for names in layers_to_quantize(model, []).linears)
    return [
        _Layer(linear.out_features, linear.in_features, linear.bias is not None, dtype, True)
        for linear in linears
        if linear.weight.numel()
    ]
