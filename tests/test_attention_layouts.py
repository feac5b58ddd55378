"""Attention over views, offsets past 32 bits, and the memory that long sequences need."""

import pytest
import torch

import scalemul as sm
from attention_calls import (
    CROSS,
    DECODE,
    EXTEND,
    PREFILL,
    codes_of,
    ends_of,
    inside_nan,
    mapped,
    swapped,
)
from attention_oracle import assert_attention
from attention_routes import PACKED, ROUTES, every_gpu_kernel, every_kernel, having, thinned
from expert_routes import over
from test_linear_large import peak_bytes


def halves(k, v, dim):
    """Views of one tensor that holds both, with its 2 at `dim`."""
    if isinstance(k, torch.Tensor):
        return torch.stack([k, v], dim).unbind(dim)
    parts = zip(halves(codes_of(k), codes_of(v), dim), halves(k.scale, v.scale, dim), strict=True)
    return [sm.QTensor(codes.view(k.data.dtype), scale, k.format) for codes, scale in parts]


@over(having(PACKED, PREFILL))
def test_slices_of_a_fused_qkv(route):
    call = route.call()
    q, k, v = torch.cat([call.q, call.k, call.v], 1).split([8, 2, 2], 1)
    route.check(call.but(q=q, k=k, v=v))


@every_gpu_kernel
@pytest.mark.parametrize("dim", [1, -2])
def test_k_and_v_as_halves_of_one_tensor(route, dim):
    call = route.call()
    k, v = halves(call.k, call.v, dim)
    route.check(call.but(k=k, v=v))


VIEWS = {
    "head_major": lambda t: swapped(t, -3, -2),
    "padded": lambda t: inside_nan(t, 16, 16),
    "odd_offset": lambda t: inside_nan(t, 1, 2),
    "stepped": lambda t: inside_nan(t, 0, step=2),
}


@every_gpu_kernel
@pytest.mark.parametrize("view", VIEWS)
def test_views(route, view):
    call, view = route.call(), VIEWS[view]
    route.check(call.but(q=view(call.q), k=mapped(call.k, view), v=mapped(call.v, view)), call)


@every_kernel
def test_each_operand_lies_its_own_way(route):
    call = route.call()
    route.check(call)  # what is remembered of this call must not serve the next ones
    for k, v in (("head_major", "padded"), ("padded", "odd_offset")):
        route.check(call.but(k=mapped(call.k, VIEWS[k]), v=mapped(call.v, VIEWS[v])), call)
    route.check(call.but(q=inside_nan(call.q, 3, 5)), call)


@every_kernel
def test_expanded_and_negated_views(route):
    call = route.call()
    k = mapped(call.k, lambda t: t[..., :1, :].expand_as(t))
    route.check(call.but(q=call.q[:1].expand_as(call.q), k=k))
    route.check(call.but(q=call.q._neg_view()))


@every_kernel
def test_strided_indices_and_sinks(route):
    call = route.call(sinks=True)
    indices = {name: getattr(call, name) for name in ("cu_q", "cu_k", "table", "lengths")}
    indices = {name: inside_nan(t, 1, step=3) for name, t in indices.items() if t is not None}
    route.check(call.but(**indices, sinks=inside_nan(call.options["sinks"], 1, step=3)), call)
    if call.table is not None:
        route.check(call.but(table=swapped(call.table, 0, 1)))
        route.check(
            call.but(
                table=call.table[-1:].expand_as(call.table),
                lengths=call.lengths[-1].expand_as(call.lengths),
            )
        )


@pytest.mark.gpu
def test_tokens_that_span_over_2_to_the_31_elements():
    """One test tries the kernels in turn, so that parallel runs hold few such tensors."""
    memory = torch.empty(2**31 + 2**27, dtype=torch.bfloat16, device="cuda")
    for route in (route for route in ROUTES if route.device == "cuda"):
        call = route.call([(1, 1)] * 64 + [(6, 6)] * (route.mode != DECODE))
        far = memory.as_strided(
            (len(call.q), 12, 128), (2**31 // (len(call.q) - 3) // 128 * 128, 128, 1)
        )
        views = dict(zip("qkv", far.split([8, 2, 2], 1), strict=True))
        names = "q" if route.op == "paged_attention" else "qkv"
        with route.unless_refused():
            route.check(call.but(**{n: views[n].copy_(getattr(call, n)) for n in names}), call)
    del memory, far, views
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_an_output_of_over_2_to_the_31_elements():
    for route in having(ROUTES, CROSS, EXTEND):
        if route.device == "cpu" or route.kernel == "reference":
            continue
        last, count = route.call([(0, 0), (70, 200)]), 2**31 // (8 * 128)
        q = last.q.new_zeros(count + 70, 8, 128)
        q[count:] = last.q
        with route.unless_refused():
            out, lse = route.run(last.but(q=q, cu_q=ends_of([count, 70], "cuda")))
            assert_attention((out[count:], lse[count:]), last)
            assert [float(end) for end in out[:count].aminmax()] == [0, 0], route
        q = out = None
    torch.cuda.empty_cache()


@over(thinned(having(ROUTES, CROSS, EXTEND)))
def test_memory_does_not_grow_with_the_square_of_the_length(route):
    length, heads = (3072, 1) if route.device == "cpu" else (32768, 2)
    call = route.call([(length, length)], kv_heads=heads, group=1 if heads == 1 else 4, dim=64)
    scores = call.q.shape[1] * length**2
    assert peak_bytes(route.device, lambda: route.run(call)) < scores  # a byte for each


@over(route for route in having(ROUTES, DECODE) if route.device == "cuda")
def test_decode_makes_no_copy_of_the_cache(route):
    call = route.call([(1, 8192)] * 128)
    assert peak_bytes(route.device, lambda: route.run(call)) < call.k.nbytes
