"""A float64 definition of `route`, token by token, and the cases that each kernel must pass."""

import math
from dataclasses import dataclass, field

import torch

from expert_passes import scattered
from scalemul._ops.route_problem import Rule, problem_of
from scalemul._selection.plan import plan_for

V2 = {"groups": 8, "top_groups": 3, "scale": 16.0}
V3 = {"scoring": "sigmoid", "renormalize": True, "groups": 8, "top_groups": 4, "scale": 2.5}


def _best(keys, among, count):
    return sorted(among, key=lambda at: (-keys[at], at))[:count]


def _lowest_if_nan(key):
    return -math.inf if math.isnan(key) else key


def expected_routing(
    logits,
    top_k,
    scoring="softmax",
    renormalize=False,
    groups=1,
    top_groups=1,
    correction_bias=None,
    scale=1.0,
):
    logits, experts = logits.detach().cpu().double(), logits.shape[-1]
    size, weights, ids = experts // groups, [], []
    for row in logits.reshape(-1, experts):
        scores = row.softmax(0) if scoring == "softmax" else row.sigmoid()
        raw = row if correction_bias is None else scores + correction_bias.cpu().double()
        keys = [_lowest_if_nan(key) for key in raw.tolist()]
        counted = 1 if correction_bias is None else 2
        tops = [sorted(keys[at : at + size])[-counted:] for at in range(0, experts, size)]
        kept = _best([_lowest_if_nan(sum(top)) for top in tops], range(groups), top_groups)
        ids.append(_best(keys, [at for at in range(experts) if at // size in kept], top_k))
        shares = scores[ids[-1]]
        shares = shares / (shares.sum() + 1e-20) if renormalize else shares
        weights.append(shares * (math.nan if raw.isnan().any() else scale))
    shape = (*logits.shape[:-1], top_k)
    return torch.stack(weights).view(shape), torch.tensor(ids, dtype=torch.int32).view(shape)


def assert_routing(result, logits, top_k, **options):
    weights, ids = result
    expected_weights, expected_ids = expected_routing(logits, top_k, **options)
    assert (weights.dtype, weights.device) == (torch.float32, logits.device)
    torch.testing.assert_close(ids.cpu(), expected_ids, rtol=0, atol=0)
    torch.testing.assert_close(
        weights.detach().cpu().double(), expected_weights, rtol=1e-5, atol=1e-30, equal_nan=True
    )


def hard_logits(tokens, experts):
    """Ordinary tokens, and after them ties, infinities and NaN."""
    logits = torch.randn(tokens + 10, experts) * 2
    hard = logits[tokens:]
    hard[0] = 1.5
    hard[1] = hard[1].round()
    hard[2, ::2], hard[2, 1::2] = -0.0, 0.0
    hard[3, :-1] = -torch.inf  # fewer finite ones than choices
    hard[4] = -torch.inf
    hard[5, experts // 2] = torch.inf
    hard[6, experts // 3] = torch.nan
    hard[7] = torch.nan
    hard[8] -= 1000  # every sigmoid is 0
    hard[9] += 1000
    return logits


@dataclass(frozen=True)
class RouteCase:
    experts: int
    top_k: int
    options: dict = field(default_factory=dict)
    bias_dtype: torch.dtype | None = None
    dtype: torch.dtype = torch.float32
    is_scattered: bool = False

    def operands(self, device, tokens):
        logits = hard_logits(tokens, self.experts).to(device, self.dtype)
        bias = None
        if self.bias_dtype:
            # Many are below -1, where an expert that was masked with 0 would win.
            bias = (torch.rand(self.experts) - 1.8).to(device, self.bias_dtype)
        if self.is_scattered:
            return scattered(logits), None if bias is None else scattered(bias[:, None])[:, 0]
        return logits, bias

    def check(self, target, device):
        logits, bias = self.operands(device, 2)
        problem = problem_of(logits, bias, Rule(self.top_k, **self.options), target)
        plan = plan_for(problem, "triton")
        weights = torch.zeros(len(logits), self.top_k, device=device)
        ids = torch.full_like(weights, -1, dtype=torch.int32)
        plan.spec.build(problem, plan.config, logits.device)(logits, bias, weights, ids)
        assert_routing((weights, ids), logits, self.top_k, correction_bias=bias, **self.options)


CASES = [
    RouteCase(1, 1),
    RouteCase(8, 2, {"renormalize": True}, dtype=torch.bfloat16),
    RouteCase(60, 4, dtype=torch.float16, is_scattered=True),
    RouteCase(160, 6, V2),
    RouteCase(256, 8, V3, torch.float32),
    RouteCase(384, 8, V3 | {"groups": 1, "top_groups": 1}, torch.float32),
    RouteCase(15, 6, V3 | {"groups": 5, "top_groups": 2}, torch.bfloat16, is_scattered=True),
    RouteCase(24, 3, {"groups": 3, "top_groups": 1}, torch.float32),
    RouteCase(7, 7, {"scoring": "sigmoid", "scale": -0.5}),
    RouteCase(2100, 3, {"renormalize": True}),
]
