"""What a plan can know of a product's groups, whose sizes only the device sees.

A plain product counts as one group that holds every row.
"""

from scalemul._formats.blocks import ceil_div
from scalemul._formats.tensor_format import TensorFormat, block_of, long_axis
from scalemul._selection.expert_problems import GROUPED, GROUPED_K, GroupedProblem
from scalemul._selection.problem import Problem

MANY_TOKENS = 1 << 20


def is_gated(problem: Problem) -> bool:
    return isinstance(problem, GroupedProblem) and problem.activation is not None


def requantized(problem: Problem) -> TensorFormat | None:
    return problem.requantized if isinstance(problem, GroupedProblem) else None


def is_picked(problem: Problem, role: str) -> bool:
    """Whether a tile's rows may lie anywhere in the operand, and so in its blocks and bytes."""
    return problem.op == GROUPED if role == "a" else is_gated(problem)


def is_trimmed(problem: Problem, role: str) -> bool:
    """Whether a group may begin inside one of the operand's wide loads, or inside a byte."""
    format = problem.signature[role]
    is_packed = format.element == "e2m1" and long_axis(format) == -1
    return problem.op == GROUPED_K and (is_packed or getattr(problem, role).strides[1] == 1)


def _busy_groups(problem: Problem) -> int:
    if not isinstance(problem, GroupedProblem):
        return 1
    return min(problem.groups, problem.m) if problem.op == GROUPED else problem.groups


def tokens_per_group(problem: Problem) -> int:
    """Routing is uneven, and a group that overflows its tile reads its weights twice."""
    if problem.op != GROUPED:
        return problem.m
    return min(problem.m, ceil_div(5 * problem.m, 4 * _busy_groups(problem)))


def deciding_tokens(problem: Problem) -> int:
    """What a choice that changes a sum's bits goes by."""
    return MANY_TOKENS if problem.batch_invariant else tokens_per_group(problem)


def likely_tiles(problem: Problem, tokens: int, rows: int) -> int:
    down = ceil_div(tokens_per_group(problem), tokens)
    return _busy_groups(problem) * down * ceil_div(problem.n, rows)


def most_tiles(problem: GroupedProblem, tokens: int, rows: int) -> int:
    """Whatever the offsets. Each group may end in a tile of one token, and so may the rest."""
    if problem.op == GROUPED_K:
        return likely_tiles(problem, tokens, rows)
    groups = min(problem.groups + problem.zeroes_rest, problem.m)
    return (problem.m + groups * (tokens - 1)) // tokens * ceil_div(problem.n, rows)


def splittable_k(problem: Problem) -> int:
    """A grouped product is never split: its groups give the card tiles enough."""
    return 0 if isinstance(problem, GroupedProblem) or problem.batch_invariant else problem.k


def fewest_rows(problem: Problem) -> int:
    """A tile that quantizes its results holds whole blocks of them."""
    format = requantized(problem)
    return 1 if format is None else block_of(format)[1] * (1 + is_gated(problem))
