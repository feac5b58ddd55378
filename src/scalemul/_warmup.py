"""Compiling ahead of the first call, many kernels at a time."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from scalemul._errors import FormatError
from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import DENSE_FORMATS, dense_format
from scalemul._ops.act import ActChoice, act_name, choose_act, plan_or_none
from scalemul._ops.invariance import in_scope
from scalemul._ops.operands import Operand, layout_of
from scalemul._ops.prepare import reading_plan
from scalemul._ops.quantize import activation_quantizer
from scalemul._ops.queries import choice_asked
from scalemul._qtensor import PREPARED
from scalemul._selection.layout_names import layout_name
from scalemul._selection.overrides import check_kernel_type, requested_kernel
from scalemul._selection.plan import Plan, build_launch, fresh_plan_for, plan_for
from scalemul._selection.problem import Layout, Problem, checked_size, with_packing
from scalemul._selection.shapes_file import read_shapes
from scalemul._targets import as_target
from scalemul._targets.detect import checked_device
from scalemul.nn import QuantExperts, QuantLinear
from scalemul.nn._input_scale import quantize_rows

EVERY_TOKEN_COUNT = range(1, 4097)


class _Job(NamedTuple):
    choice: ActChoice
    kernel: str | None
    device: torch.device
    static_act: str | None = None

    def plan(self) -> Plan:
        return plan_for(self.choice.problem, self.kernel)

    def build_product(self) -> None:
        build_launch(self.choice.problem, self.kernel, self.device)

    def build_quantizer(self) -> None:
        asked, format, _ = self.choice
        if self.static_act is not None:  # `quantize` compiles at its first call, and no sooner
            x = torch.zeros(asked.m, asked.k, dtype=asked.signature["a"].dtype, device=self.device)
            quantize_rows(x, self.static_act, x.new_ones((), dtype=torch.float32))
        elif format is not None:
            activation_quantizer(asked, format, self.device)


def warmup(
    problems: Module | Iterable[Mapping[str, Any]] | str | os.PathLike[str],
    *,
    tokens: Iterable[int] | int | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> list[Plan]:
    """Compiles and loads, in parallel, the kernels that calls will need. It runs no product.

    `problems` is a model, a shapes file, or dicts of `select_kernel`'s arguments. A model is warmed
    where it lies, for each count in `tokens` (by default 1 to 4096) and activations of `dtype`.
    Where a layer's or a dict's `act` quantizes them, the quantizer is compiled too. Experts are
    not warmed, since their kernels depend on the routing's shape.
    """
    extras: list[_Job] = []
    if isinstance(problems, Module):
        if device is not None:
            raise FormatError(
                "device is given beside a model; expected the model to be moved there"
            )
        jobs = list(_jobs_of_model(problems, tokens, dtype))
    elif tokens is not None or dtype is not None:
        raise FormatError("tokens or dtype is given beside problems; expected them with a model")
    elif isinstance(problems, str | os.PathLike):
        where = checked_device(device)
        shapes = map(in_scope, read_shapes(problems, as_target(where)))
        jobs = [_Job(ActChoice(problem), requested_kernel(None), where) for problem in shapes]
        extras = [extra for job in dict.fromkeys(jobs) for extra in _if_prepared(job)]
    else:
        is_many = isinstance(problems, Iterable) and not isinstance(problems, Mapping)
        jobs = [_job_of_call(call, device) for call in (problems if is_many else [problems])]
    jobs = list(dict.fromkeys(jobs))
    for job in jobs:  # every refusal comes before any compile
        job.plan()
    builds = [
        build
        for job in dict.fromkeys(jobs + extras)
        for build in (job.build_product, job.build_quantizer)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda build: build(), builds))
    return [job.plan() for job in jobs]


def _if_prepared(job: _Job) -> Iterator[_Job]:
    """A forward row may stand for a layer that prepares its weight."""
    problem = job.choice.problem
    x, w = problem.signature["a"], problem.signature["b"]
    if w.scale is None or layout_name(problem) != "forward":
        return
    dtype = x.dtype if x.scale is None else torch.bfloat16
    if reading_plan(w, problem.n, problem.k, problem.target, None, dtype, job.kernel):
        problem = with_packing(problem, PREPARED, "b")
        if (plan := plan_or_none(problem, job.kernel)) and not plan.restored:
            yield job._replace(choice=ActChoice(problem))


def problems_of_layer(
    layer: QuantLinear, tokens: Iterable[int], dtype: torch.dtype
) -> list[Problem]:
    """For contiguous activations, before the layer's `act` has its say."""
    weight = layer.weight
    n, k = weight.shape
    problem = Problem(
        op="matmul",
        signature=format_signature(a=dense_format(dtype, "x (dtype)"), b=weight.format),
        target=as_target(weight.device),
        m=1,
        n=n,
        k=k,
        a=Layout((k, 1)),
        b=layout_of(weight),
        out=Layout((n, 1)),
        out_dtype=dtype,
        bias_dtype=None if layer.bias is None else layer.bias.dtype,
    )
    return [replace(problem, m=m) for m in tokens if n and k]


def _jobs_of_model(
    model: Module, tokens: Iterable[int] | int | None, dtype: torch.dtype | None
) -> Iterator[_Job]:
    layers = [layer for layer in model.modules() if isinstance(layer, QuantLinear)]
    if not layers and not any(isinstance(each, QuantExperts) for each in model.modules()):
        raise FormatError(
            f"{type(model).__name__} has no QuantLinear; expected a model after quantize_model"
        )
    dtype, kernel = dtype or _activation_dtype(model), requested_kernel(None)
    given = tokens if isinstance(tokens, Iterable) else [tokens]
    counts = EVERY_TOKEN_COUNT if tokens is None else [checked_size("tokens", m) for m in given]
    distinct = {
        (_quantizing(layer), layer.weight.device, *problems_of_layer(layer, [1], dtype)): layer
        for layer in layers
    }
    for layer in distinct.values():
        (act, is_static), device = _quantizing(layer), layer.weight.device
        # A static scale depends on no row, so batch_invariant has no reason to refuse it.
        choices = [
            choose_act(each, act, kernel)._replace(asked=in_scope(each))
            if is_static
            else choose_act(in_scope(each), act, kernel)
            for each in problems_of_layer(layer, counts, dtype)
        ]
        if tokens is None:
            choices = list({_code_of(each, kernel): each for each in reversed(choices)}.values())
        yield from (_Job(choice, kernel, device, act if is_static else None) for choice in choices)


def _quantizing(layer: QuantLinear) -> tuple[str | None, bool]:
    """Its `act`, and whether the scale of that is static."""
    return act_name(layer.act), layer.input_scale is not None


def _code_of(choice: ActChoice, kernel: str | None) -> Hashable:
    """Equal for token counts that share their compiled code."""
    plan = fresh_plan_for(choice.problem, kernel)
    # A quantizer's tile changes only where the token count passes a power of two.
    quantizer = choice.format and (choice.format, (choice.asked.m - 1).bit_length())
    return plan.kernel, repr(plan.config), quantizer


def _activation_dtype(model: Module) -> torch.dtype:
    """That of its first dense parameter, which is usually an embedding."""
    dtypes = (parameter.dtype for parameter in model.parameters())
    return next((dtype for dtype in dtypes if dtype in DENSE_FORMATS), torch.bfloat16)


def _job_of_call(call: Any, device: torch.device | str | None) -> _Job:
    if not isinstance(call, Mapping):
        raise FormatError(
            f"problems holds a {type(call).__name__}; expected a model, a shapes file, or dicts of "
            "select_kernel's arguments"
        )
    arguments = {"op": "matmul", **call}
    if not isinstance(op := arguments["op"], str) or op != "matmul":
        raise FormatError(f"op is {op!r}; expected matmul, the only op that warmup compiles")
    check_kernel_type(kernel := arguments.pop("kernel", None))
    operands = (value.device for value in call.values() if isinstance(value, Operand))
    where = checked_device(arguments.pop("target", None) or device or next(operands, None))
    choice = choice_asked(target=where, kernel=kernel, **arguments)
    return _Job(choice, requested_kernel(kernel), where)
