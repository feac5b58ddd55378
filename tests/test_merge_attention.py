"""`merge_attention`, against float64."""

import math
import re

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad

import scalemul as sm
from oracle import make_tensor
from replay import captured
from rotating import BF16, FP32, MERGES, Merge, assert_merged
from scalemul._targets.table import GPUS

NAMES = ("out_a", "lse_a", "out_b", "lse_b")
LEADING = [Merge((12, 128)), Merge((2, 3, 2, 128), view="reversed")]


@pytest.mark.parametrize("case", [*MERGES, *LEADING], ids=lambda case: str(case.shape))
def test_it_matches_the_definition(case, device):
    operands = case.operands(device)
    assert_merged(sm.merge_attention(*operands), *operands)


def test_two_halves_give_attention_over_all_the_keys(device):
    def attend(scores, values):
        return scores.softmax(-1) @ values, scores.logsumexp(-1)

    scores = make_tensor((300, 7, 40), dtype=torch.float64) * 3
    values = make_tensor((40, 64), dtype=torch.float64, seed=2)
    halves = *attend(scores[..., :9], values[:9]), *attend(scores[..., 9:], values[9:])
    results = sm.merge_attention(*(t.to(device, FP32) for t in halves))
    for found, expected in zip(results, attend(scores, values), strict=True):
        torch.testing.assert_close(found.cpu(), expected.float())


def test_an_empty_side_leaves_the_other_as_it_is(device):
    out, lse = make_tensor((9, 3, 64), device, FP32), make_tensor((9, 3), device, FP32) * 50
    empty = torch.full_like(out, math.nan), torch.full_like(lse, -math.inf)
    for results in (sm.merge_attention(out, lse, *empty), sm.merge_attention(*empty, out, lse)):
        assert torch.equal(results[0], out)
        assert torch.equal(results[1], lse)


@pytest.mark.parametrize("shape", [(0, 2, 8), (2, 0, 8), (2, 0, 3, 8)])
def test_no_rows(shape, device):
    side = torch.zeros(shape, device=device), torch.zeros(shape[:-1], device=device)
    assert [t.shape for t in sm.merge_attention(*side, *side)] == [shape, shape[:-1]]


@pytest.mark.gpu
def test_outputs_that_span_more_than_2_to_the_31():
    out_a, *rest = Merge((3, 3, 128)).operands("cuda")
    memory = torch.empty(2**31 + 1024, dtype=BF16, device="cuda")
    out_a = memory.as_strided(out_a.shape, (2**30, 128, 1)).copy_(out_a)
    assert_merged(sm.merge_attention(out_a, *rest, kernel="triton"), out_a, *rest)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["triton", "reference"])
def test_a_graph_replays_with_new_values(kernel):
    operands = MERGES[0].operands("cuda")
    replay = captured("cuda", lambda: sm.merge_attention(*operands, kernel=kernel))
    for t in operands:
        t.copy_(t.roll(3, 0))
    assert_merged(replay(), *operands)


def test_it_compiles_once_for_every_token_count(device):
    def join(out_a, *rest):
        out, lse = sm.merge_attention(-out_a, *rest)
        return -out, lse

    torch.compiler.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    fast = torch.compile(join, fullgraph=True, dynamic=True, backend=backend)
    for index, tokens in enumerate((13, 70)):
        out_a, *rest = Merge((tokens, 3, 128)).operands(device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            out, lse = fast(out_a, *rest)
        assert_merged((-out, lse), -out_a, *rest)


@pytest.mark.parametrize("name", NAMES)
def test_a_backward_pass_is_refused(name):
    operands = dict(zip(NAMES, MERGES[0].operands("cpu"), strict=True))
    operands[name].requires_grad_()
    results = sm.merge_attention(**operands)
    assert_merged(results, **operands)
    for result in results:
        with pytest.raises(sm.ScalemulError, match=f"{name} needs a gradient"):
            result.sum().backward()


def test_a_tangent_is_refused():
    out, lse, *rest = MERGES[0].operands("cpu")
    with forward_ad.dual_level(), pytest.raises(sm.FormatError, match="lse_a has a forward-mode"):
        sm.merge_attention(out, forward_ad.make_dual(lse, lse), *rest)


def test_tensors_without_memory():
    def call(device):
        side = torch.empty(3, 4, 8, dtype=BF16, device=device), torch.empty(3, 4, device=device)
        return sm.merge_attention(*side, *side)

    with FakeTensorMode():
        fake = call("cpu")
    for results in (fake, call("meta")):
        assert [(t.shape, t.dtype) for t in results] == [((3, 4, 8), BF16), ((3, 4), FP32)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"out_a": None}, "out_a is a NoneType"),
        ({"out_a": torch.zeros(8)}, "out_a has shape [8]; expected [..., heads, dim]"),
        ({"out_a": torch.zeros(3, 4, 8).double()}, "out_a has dtype torch.float64"),
        ({"out_b": torch.zeros(3, 4, 8).half()}, "out_b has dtype torch.float16"),
        ({"out_b": torch.zeros(1, 4, 8)}, "out_b has shape [1, 4, 8]; expected [3, 4, 8]"),
        ({"out_b": torch.zeros(3, 4, 8).to_sparse()}, "out_b is a torch.sparse_coo tensor"),
        ({"lse_a": torch.zeros(4, 3)}, "lse_a has shape [4, 3]; expected [3, 4]"),
        ({"lse_b": torch.zeros(3, 4).half()}, "lse_b has dtype torch.float16"),
        ({"lse_b": torch.zeros(3, 4, device="meta")}, "lse_b is on meta"),
        ({"kernel": 3}, "kernel is 3"),
    ],
)
def test_bad_input(change, message):
    operands = dict(zip(NAMES, (torch.zeros(3, 4, 8), torch.zeros(3, 4)) * 2, strict=True))
    sm.merge_attention(**operands)
    with pytest.raises(sm.FormatError, match=re.escape(message)):
        sm.merge_attention(**operands | change)


@pytest.mark.parametrize("target", [*GPUS, "cpu"])
def test_what_each_target_runs(target):
    def kernel(a, m):
        return sm.select_kernel("merge_attention", target=target, a=a, m=m).kernel

    kernels = {kernel(a, 9) for a in ("bf16", "fp16", "fp32")}
    assert kernels == {"reference" if target == "cpu" else "triton"}
    assert kernel("bf16", 2**31) == "reference"
    assert not sm.supports("merge_attention", target=target, a="fp8_row")


def test_a_description_gives_the_problem_of_the_call():
    described = sm.select_kernel(
        "merge_attention", target="cpu", a="fp32", m=6, heads=4, head_dim=8
    )
    assert (
        sm.select_kernel("merge_attention", a=torch.zeros(2, 3, 4, 8)).problem == described.problem
    )
