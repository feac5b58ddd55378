"""`prepare`: repacks a weight or a stack where the kernels that would run are faster for it."""

import functools

import torch

import scalemul._kernels  # noqa: F401 - registers the built-in kernels
from scalemul._errors import FormatError, NoKernelFoundError
from scalemul._formats.tensor_format import DENSE_FORMATS, FormatLike, TensorFormat
from scalemul._ops.act import act_name, choose_act, plan_or_none
from scalemul._ops.dispatch import ops_are_intercepted
from scalemul._qtensor import PREPARED, QTensor, check_intact
from scalemul._qtensor.origins import inheriting
from scalemul._qtensor.repacked import can_be_prepared, fits_tiles, prepared
from scalemul._selection import registry
from scalemul._selection.described_experts import MAX_ROWS, described_grouped
from scalemul._selection.expert_problems import GROUPED
from scalemul._selection.layout_names import described_problem
from scalemul._selection.overrides import requested_kernel
from scalemul._selection.plan import MAX_CACHED_PLANS, Plan, build_launch
from scalemul._selection.problem import Problem, with_packing
from scalemul._selection.spec import REFERENCE, KernelSpec
from scalemul._targets import Target, as_target

_FEW_AND_MANY_TOKENS = (1, 8192)  # many is for each expert of a stack

_loaded: set[tuple[KernelSpec, torch.device]] = set()


def prepare(w: QTensor, *, act: FormatLike | None = None) -> QTensor:
    """`w`, [N, K] or [E, N, K], repacked without loss if that is faster on its device; else itself.

    Give the `act` that the product will get. The result shares nothing with `w`, so drop `w`. Its
    `data`, `scale`, `narrow`, `to` and `dequantize` make copies in the standard layout, but a
    range of a stack's experts is a prepared view.
    """
    if not isinstance(w, QTensor):
        raise FormatError(f"w is a {type(w).__name__}; expected a QTensor")
    act = act_name(act)
    if torch.compiler.is_compiling() or ops_are_intercepted():  # it would repack in every call
        return w
    check_intact(w, "w")
    if is_prepared(w) or not can_be_prepared(w):
        return w
    *stack, n, k = w.shape
    pays = preparing_pays(w.format, n, k, w.device, act, experts=stack[0] if stack else None)
    return inheriting(prepared(w._standard()), w) if pays else w


def is_prepared(w: QTensor) -> bool:
    """As a weight [..., N, K], which the `.T` of a prepared one is not."""
    return w._packing == PREPARED and not w._is_transposed


def preparing_pays(
    format: TensorFormat,
    n: int,
    k: int,
    device: torch.device,
    act: str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    experts: int | None = None,
) -> bool:
    """Whether the products with activations of `dtype` would all read the prepared layout."""
    if device.type == "meta" or dtype not in DENSE_FORMATS:
        return False
    kernel = requested_kernel(None)
    while plan := reading_plan(format, n, k, as_target(device), act, dtype, kernel, experts):
        if (plan.spec, device) in _loaded:
            return True
        # Only a build shows that a compiler is missing. It retires the kernel, so ask again.
        try:
            build_launch(plan.problem, kernel, device)
        except NoKernelFoundError:
            return False
        _loaded.add((plan.spec, device))
    return False


@functools.lru_cache(maxsize=MAX_CACHED_PLANS)
def reading_plan(
    format: TensorFormat,
    n: int,
    k: int,
    target: Target,
    act: str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    kernel: str | None = None,
    experts: int | None = None,
) -> Plan | None:
    """The plan for one token and the prepared weight, unless some product would restore it."""
    if not fits_tiles(format, n, k):
        return None
    plans = []
    for stored in _products(DENSE_FORMATS[dtype], format, n, k, target, experts):
        for problem in (stored, choose_act(stored, act, kernel).problem):
            plan = plan_or_none(with_packing(problem, PREPARED, "b"), kernel)
            # The reference takes a prepared stack only by restoring each expert.
            if plan is None or plan.restored or plan.spec.priority == REFERENCE:
                return None
            plans.append(plan)
    return plans[0]


def _products(
    x: TensorFormat, w: TensorFormat, n: int, k: int, target: Target, experts: int | None
) -> list[Problem]:
    few, many = _FEW_AND_MANY_TOKENS
    if experts is None:
        return [described_problem("matmul", target, a=x, b=w, m=m, n=n, k=k) for m in (few, many)]
    return [
        described_grouped(GROUPED, target, a=x, b=w, m=m, n=n, k=k, groups=experts)
        for m in (few, min(many * experts, MAX_ROWS))
    ]


registry.clear_on_change(reading_plan.cache_clear)
