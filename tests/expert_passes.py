"""Checks of the sort and the weighted sum, for a GPU or for Triton's interpreter."""

from dataclasses import dataclass

import torch

import scalemul as sm
from scalemul._kernels.experts import combine, sort
from scalemul._selection.expert_problems import MOE, MoeProblem
from scalemul._selection.problem import Layout, alignment_of


def layer_problem(target, tokens, top_k, experts=128, hidden=2048, **fields):
    defaults = {"out": Layout((hidden, 1)), "out_dtype": torch.bfloat16}
    return MoeProblem(
        op=MOE,
        signature=sm.format_signature(a="bf16", b="bf16"),
        target=target,
        m=tokens,
        n=64,
        k=hidden,
        a=Layout((hidden, 1)),
        b=Layout((hidden, 1)),
        down=Layout((64, 1)),
        groups=experts,
        top_k=top_k,
        **defaults | {"inner_dtype": torch.bfloat16} | fields,
    )


def scattered(t):
    """The same values in a view that is transposed, stepped and unaligned."""
    rows, columns = t.shape
    return t.new_zeros(columns, 2 * rows + 1).T[1::2].copy_(t)


@dataclass(frozen=True)
class SortCase:
    tokens: int
    top_k: int
    experts: int
    ids: tuple[int, int]  # the range that they are drawn from
    first: int = 0
    dtype: torch.dtype = torch.int32
    is_scattered: bool = False

    def check(self, target, device):
        ids = torch.randint(*self.ids, (self.tokens, self.top_k), dtype=self.dtype)
        if self.first:  # values that are local once they wrap or lose their high bits
            limits = torch.iinfo(self.dtype)
            strays = [limits.min, limits.max, -1, limits.min + self.first]
            ids.view(-1)[1:6] = torch.tensor([*strays, min(2**32 + self.first, limits.max)])
        fields = {"first_expert": self.first, "ids_dtype": self.dtype}
        problem = layer_problem(target, self.tokens, self.top_k, self.experts, **fields)
        given = scattered(ids.to(device)) if self.is_scattered else ids.to(device)
        routing = sort.build(problem, given.device)(given)

        flat = ids.flatten().long()
        local = ((flat >= self.first) & (flat < self.first + self.experts)).nonzero()[:, 0]
        order = local[flat[local].argsort(stable=True)]
        positions = torch.full_like(flat, -1).index_put_((order,), torch.arange(len(order)))
        counts = torch.bincount(flat[local] - self.first, minlength=self.experts)
        assert routing.offsets.tolist() == counts.cumsum(0).tolist()
        assert torch.equal(routing.positions.cpu().long(), positions)
        assert torch.equal(routing.sources[: len(order)].cpu().long(), order // self.top_k)
        assert routing.counters.tolist() == [0, 0, 0]


@dataclass(frozen=True)
class CombineCase:
    tokens: int
    top_k: int
    hidden: int
    dtype: torch.dtype = torch.bfloat16
    weights_dtype: torch.dtype = torch.float32
    is_scattered: bool = False

    def check(self, target, device):
        """Eighths of small integers, so that FP32 holds every sum and float64 must agree."""
        slots = self.tokens * self.top_k
        y = torch.randint(-64, 64, (slots, self.hidden)).double()
        weights = torch.randint(-8, 9, (slots,)).double() / 8
        positions = torch.randperm(slots)
        absent = (torch.rand(slots) < 0.3) | (positions == 0)
        absent[slots - self.top_k :] |= self.tokens > 1
        terms = (weights[:, None] * y[positions]).masked_fill(absent[:, None], 0)
        expected = terms.view(self.tokens, self.top_k, -1).sum(1)
        y[positions[absent]], weights[absent], positions[absent] = torch.nan, torch.nan, -1

        weights = weights.view(self.tokens, -1).to(device, self.weights_dtype)
        out = torch.full(expected.shape, torch.nan, device=device)
        if self.is_scattered:
            weights, out = scattered(weights), scattered(out)
        problem = layer_problem(
            target,
            self.tokens,
            self.top_k,
            hidden=self.hidden,
            inner_dtype=self.dtype,
            weights_dtype=self.weights_dtype,
            out=Layout(out.stride(), alignment_of(out.data_ptr())),
            out_dtype=out.dtype,
        )
        launch = combine.build(problem, out.device)
        launch(y.to(device, self.dtype), positions.to(device, torch.int32), weights, out)
        assert torch.equal(out.cpu().double(), expected)


CASES = [
    SortCase(1, 8, 12, (0, 12)),
    SortCase(63, 8, 3, (1, 2)),  # all on one expert
    SortCase(5, 8, 3, (3, 9)),  # none is local
    SortCase(250, 8, 5, (0, 16), first=4),
    SortCase(77, 3, 5, (0, 16), first=4, dtype=torch.int64, is_scattered=True),
    SortCase(4100, 8, 2, (0, 64), first=7),  # in three parts
    CombineCase(1, 8, 2880),
    CombineCase(3, 8, 64),
    CombineCase(3, 19, 37, torch.float16, torch.bfloat16, is_scattered=True),
]
LARGE_CASES = [
    SortCase(4096, 8, 128, (0, 128)),
    SortCase(62_501, 8, 256, (0, 256)),
    SortCase(62_501, 8, 32, (0, 256), first=64),
    SortCase(5000, 8, 32, (5, 6)),
    CombineCase(300, 8, 2048),
]
