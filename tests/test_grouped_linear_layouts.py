"""`grouped_linear` on views, and on more than 2^31 elements."""

import pytest
import torch

import scalemul as sm
from expert_oracle import assert_grouped, make_offsets, make_stack
from expert_routes import (
    CPU,
    DECODE,
    FORCED,
    PLAIN,
    TILED,
    TRITON,
    E,
    K,
    N,
    every_kernel,
    over,
    rebuilt,
)
from oracle import assert_same_bits, make_tensor, values_of
from routes import amid_nan, assert_only_nan_around


@every_kernel
def test_aligned_views_of_every_operand(route):
    x, w, offsets = route.operands()
    viewed = rebuilt(w, data=amid_nan(w.data), scale=amid_nan(w.scale, margin=1, step=2))
    out = amid_nan(x.new_full((len(x), N), torch.nan))
    assert route.grouped(amid_nan(x), viewed, amid_nan(offsets, 1, 3), out=out) is out
    assert_grouped(out, x, w, offsets, act=route.act)
    assert_only_nan_around(out)


VIEWS = {
    "an odd offset": lambda t: amid_nan(t, margin=1),
    "a step": lambda t: amid_nan(t, margin=1, step=2),
    "a transpose": lambda t: t.mT.contiguous().mT,
}


@over([CPU, CPU.but("fp8_block", "fp8_group"), PLAIN])
@pytest.mark.parametrize("view", VIEWS)
def test_views_that_are_not_aligned(route, view):
    x, w, offsets = route.operands()
    out, w = VIEWS[view](x.new_full((len(x), N), torch.nan)), rebuilt(w, data=VIEWS[view](w.data))
    route.check_grouped(VIEWS[view](x), w, offsets, out=out)
    assert_only_nan_around(out)


@every_kernel
def test_one_row_and_one_expert_expanded(route):
    x, w, offsets = route.operands()
    with route.unless_refused():
        route.check_grouped(x[:1].expand_as(x), w, offsets)
    with route.unless_refused():
        route.check_grouped(x, rebuilt(w, data=w.data[:1].expand(E, -1, -1)), offsets)


@over([*FORCED, *(route.but("nvfp4") for route in (CPU, TRITON, DECODE, TILED))])
@pytest.mark.parametrize("start", [128, 192], ids=["with a block", "inside a block"])
def test_a_shard_of_a_stack(route, start):
    x, _, offsets = route.operands()
    whole = make_stack(E + 3, N + 192, K + 192, route.name, route.device)
    w = whole.narrow(0, 2, E).narrow(1, start, N).narrow(2, start, K)
    assert torch.equal(values_of(w), values_of(whole)[2:-1, start:, start:][:, :N, :K])
    with route.unless_refused():
        route.check_grouped(x, w, offsets)


@over([CPU, CPU.but("bf16"), CPU.but("mxfp4"), PLAIN])
def test_the_transpose_of_a_stack(route):
    """As an input gradient needs."""
    x, _, offsets = route.operands()
    stored = make_stack(E, K, N, route.name, route.device)
    route.check_grouped(x, stored.mT if route.name == "bf16" else stored.T, offsets)


@over(route.but("nvfp4") for route in (CPU, TRITON, DECODE, TILED))
def test_one_global_scale_or_a_view_of_many(route):
    x, w, offsets = route.operands()
    for whole in (2e-3, amid_nan(w.global_scale, 1, 3), w.global_scale[3].expand(E)):
        route.check_grouped(x, rebuilt(w, global_scale=whole), offsets)


@over([CPU.but("fp8_tensor"), DECODE.but("fp8_tensor")])
def test_one_tensor_scale_for_the_stack(route):
    x, w, offsets = route.operands()
    route.check_grouped(x, rebuilt(w, scale=w.scale[2, 0, 0]), offsets)


@every_kernel
def test_out_may_be_x(route):
    x, w, offsets = route.operands(n=K)
    expected = route.check_grouped(x, w, offsets)
    assert_same_bits(route.grouped(x, w, offsets, out=x), expected)


@pytest.fixture
def gpu():
    """Each test here tries the kernels in turn, so that parallel runs hold few such tensors."""
    yield "cuda"
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_stack_of_over_2_to_the_31_elements(gpu):
    side, experts = 2048, 2**31 // 2048**2 + 2
    ends = make_stack(2, side, side, "fp8_block", gpu)
    codes = torch.zeros(experts, side, side, dtype=torch.uint8, device=gpu)
    scale = ends.scale.new_ones(experts, 16, 16)
    codes[[0, -1]], scale[[0, -1]] = ends.data.view(torch.uint8), ends.scale
    w = sm.QTensor(codes.view(ends.data.dtype), scale, "fp8_block")
    for route in FORCED[1:]:
        counts = [3, *[0] * (experts - 2), 130]
        x = make_tensor((sum(counts), side), gpu)
        y = route.grouped(x, w, make_offsets(counts, gpu))
        assert_grouped(y, x, ends, make_offsets([3, 130], gpu), act=route.act)


@pytest.mark.gpu
def test_x_and_out_of_over_2_to_the_31_elements(gpu):
    side = 512
    w, rows = make_stack(3, side, side, "fp8_block", gpu), 2**31 // side + 70
    x = torch.zeros(rows + 9, side, dtype=torch.bfloat16, device=gpu)
    x[:70], x[-79:] = make_tensor((70, side), gpu), make_tensor((79, side), gpu, seed=2)
    out, offsets = torch.empty_like(x), make_offsets([70, rows - 140, 70], gpu)
    for route in (route for route in FORCED[1:] if route.is_prefill):
        route.grouped(x, w, offsets, out=out.fill_(torch.nan))
        for part, counts in ((slice(70), [70, 0, 0]), (slice(-79, None), [0, 0, 70])):
            assert_grouped(out[part], x[part], w, make_offsets(counts, gpu), act=route.act)
        assert [float(end) for end in out[70:-79].aminmax()] == [0, 0], route
