"""The definition of `route`, in PyTorch."""

import functools

import torch
from torch import Tensor

from scalemul._formats.signature import format_signatures
from scalemul._formats.tensor_format import DENSE_FORMATS
from scalemul._selection.route_problem import ROUTE, TINY_SUM, RouteProblem
from scalemul._selection.spec import REFERENCE, KernelSpec


def _comparable(keys: Tensor) -> Tensor:
    """NaN ranks as -Inf does, and -0 as 0."""
    return keys.masked_fill(keys.isnan(), -torch.inf) + 0.0


def _best(keys: Tensor, count: int) -> Tensor:
    """Unlike `topk`, a stable sort gives ties to the lowest index."""
    return keys.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _choose(problem: RouteProblem, keys: Tensor) -> Tensor:
    if problem.groups == 1:
        return _best(keys, problem.k)
    size, counted = problem.n // problem.groups, 1 if problem.bias_dtype is None else 2
    group_keys = keys.unflatten(1, (-1, size)).topk(counted).values.sum(-1)
    kept = _best(_comparable(group_keys), problem.top_groups).sort().values
    allowed = (kept[..., None] * size + torch.arange(size, device=keys.device)).flatten(1)
    return allowed.gather(1, _best(keys.gather(1, allowed), problem.k))


def _route(
    problem: RouteProblem, logits: Tensor, bias: Tensor | None, weights: Tensor, ids: Tensor
) -> None:
    logits = logits.float().contiguous()  # so that the strides cannot sway the rounding
    scores = logits.softmax(-1) if problem.scoring == "softmax" else logits.sigmoid()
    # Logits are in the order of the exact scores, even where those round to 0 or 1.
    keys = logits if bias is None else scores + bias.float()
    chosen = _choose(problem, _comparable(keys))
    shares = scores.gather(1, chosen)
    if problem.renormalize:
        shares = shares / (shares.sum(-1, keepdim=True) + TINY_SUM)
    weights.copy_((shares * problem.scale).masked_fill(keys.isnan().any(-1, True), torch.nan))
    ids.copy_(chosen)


SPEC = KernelSpec(
    name="reference",
    op=ROUTE,
    signatures=format_signatures(a=DENSE_FORMATS.values()),
    build=lambda problem, config, device: functools.partial(_route, problem),
    priority=REFERENCE,
)
