"""Bad input to `attention` and `paged_attention` is refused by name, or shows as NaN."""

import math

import pytest
import torch
from torch.autograd import forward_ad

import scalemul as sm
from attention_calls import CROSS, DECODE, EXTEND, PREFILL, ROW, TENSOR, int32, make_call
from attention_routes import ROUTES, having
from expert_routes import over

SEQUENCES = [(2, 5), (3, 4)]
CALLS = {mode: make_call(mode, SEQUENCES, dim=64) for mode in (CROSS, DECODE, EXTEND)}


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def fp8_cache(cache):
    return make_call(EXTEND, SEQUENCES, dim=64, cache=cache).k


def assert_refused(call, change, *named):
    """On the eager path, which must not trust the good call before it, and through the op."""
    function = getattr(sm, call.op)
    function(**call.arguments)
    for q in (call.q, call.q.clone().requires_grad_()):
        arguments = call.arguments | {"q": q}
        with pytest.raises(sm.FormatError, match="expected") as refusal:
            function(**arguments | change)
        assert all(name in str(refusal.value) for name in named), refusal.value


def cases(*rows):
    return pytest.mark.parametrize(("change", "named"), rows, ids=[row[1] for row in rows])


@pytest.mark.parametrize("mode", [CROSS, EXTEND])
@cases(
    ({"q": [1.0]}, "q is a list"),
    ({"q": zeros(5, 512)}, "q has shape [5, 512]"),
    ({"q": zeros(1, 5, 8, 64)}, "q has shape [1, 5, 8, 64]"),
    ({"q": zeros(5, 8, 64).double()}, "q has dtype torch.float64"),
    ({"q": zeros(5, 8, 64).half()}, "torch.float16"),
    ({"q": zeros(5, 8, 64).to_sparse()}, "q is a torch.sparse_coo tensor"),
    ({"q": sm.quantize(zeros(5, 8, 64), "fp8_row")}, "q is a QTensor"),
    ({"q": zeros(5, 7, 64)}, "7 heads"),
    ({"q": zeros(5, 1, 64)}, "1 head"),
    ({"q": zeros(5, 8, 128)}, "head size of 64"),
    ({"causal": 1}, "causal is 1"),
    ({"causal": None}, "causal is None"),
    ({"return_lse": 0}, "return_lse is 0"),
    ({"softmax_scale": math.nan}, "softmax_scale is nan"),
    ({"softmax_scale": -math.inf}, "softmax_scale is -inf"),
    ({"softmax_scale": 1e39}, "softmax_scale is 1e+39"),
    ({"softmax_scale": "1"}, "softmax_scale is '1'"),
    ({"softmax_scale": torch.ones(())}, "softmax_scale is"),
    ({"window": 0}, "window is 0"),
    ({"window": -1}, "window is -1"),
    ({"window": 2.0}, "window is 2.0"),
    ({"window": True}, "window is True"),
    ({"window": [4, 0]}, "window is [4, 0]"),
    ({"logit_cap": 0}, "logit_cap is 0"),
    ({"logit_cap": -1.0}, "logit_cap is -1.0"),
    ({"logit_cap": math.nan}, "logit_cap is nan"),
    ({"logit_cap": math.inf}, "logit_cap is inf"),
    ({"sinks": 1.0}, "sinks is a float"),
    ({"sinks": zeros(2)}, "sinks has shape [2]"),
    ({"sinks": zeros(1, 8)}, "sinks has shape [1, 8]"),
    ({"sinks": zeros(8).int()}, "sinks has dtype torch.int32"),
    ({"sinks": zeros(8).to("meta")}, "sinks is on meta"),
    ({"kernel": 3}, "kernel is 3"),
)
def test_bad_queries_and_options(mode, change, named):
    assert_refused(CALLS[mode], change, named)


@pytest.mark.parametrize("mode", [CROSS, EXTEND])
@pytest.mark.parametrize(("name", "good", "bad"), [("window", 1, True), ("window", 2, 2.0)])
def test_a_remembered_call_lets_no_equal_value_through(mode, name, good, bad):
    assert_refused(CALLS[mode].but(**{name: good}), {name: bad}, f"{name} is {bad}")


@cases(
    ({"k": None}, "k is a NoneType"),
    ({"k": zeros(9, 128)}, "k has shape [9, 128]"),
    ({"k": zeros(9, 2, 64).float()}, "k has dtype torch.float32"),
    ({"k": zeros(9, 2, 64).to("meta")}, "k is on meta"),
    ({"k": sm.quantize(zeros(9, 2, 64), "fp8_row")}, "k is a QTensor"),
    ({"k": zeros(9, 3, 64), "v": zeros(9, 3, 64)}, "8 heads"),
    ({"k": zeros(9, 0, 64), "v": zeros(9, 0, 64)}, "0"),
    ({"v": zeros(8, 2, 64)}, "v has shape [8, 2, 64]"),
    ({"v": zeros(9, 4, 64)}, "v has shape [9, 4, 64]"),
    ({"v": zeros(9, 2, 128)}, "v has a head size of 128"),
    ({"cu_seqlens": [0, 2, 5]}, "cu_seqlens is a list"),
    ({"cu_seqlens": None}, "cu_seqlens is a NoneType"),
    ({"cu_seqlens": torch.tensor([0, 2, 5])}, "cu_seqlens has dtype torch.int64"),
    ({"cu_seqlens": int32([[0, 2, 5]])}, "cu_seqlens has shape [1, 3]"),
    ({"cu_seqlens": int32([]), "cu_seqlens_k": int32([])}, "cu_seqlens is empty"),
    ({"cu_seqlens": int32([0, 2, 5], "meta")}, "cu_seqlens is on meta"),
    ({"cu_seqlens_k": int32([0, 9])}, "cu_seqlens_k has 2 entries"),
    ({"cu_seqlens_k": torch.tensor([0, 5, 9])}, "cu_seqlens_k has dtype torch.int64"),
)
def test_bad_packed_operands(change, named):
    assert_refused(CALLS[CROSS], change, named)


@cases(
    ({"k_cache": None}, "k_cache is a NoneType"),
    ({"k_cache": zeros(64, 2, 64)}, "k_cache has shape [64, 2, 64]"),
    ({"k_cache": zeros(4, 16, 2, 64).to("meta")}, "k_cache is on meta"),
    ({"k_cache": zeros(4, 16, 2, 64).half()}, "k_cache has dtype torch.float16"),
    ({"k_cache": fp8_cache(ROW).data}, "QTensor"),
    ({"k_cache": sm.quantize(zeros(4, 16, 2, 64), "int8_row")}, "k_cache is QTensor(int8_row"),
    ({"k_cache": sm.quantize(zeros(4, 16, 2, 64), "mxfp8")}, "k_cache is QTensor(mxfp8"),
    ({"k_cache": fp8_cache(ROW)}, "v_cache is bf16"),
    ({"k_cache": fp8_cache(ROW), "v_cache": fp8_cache(TENSOR)}, "v_cache is fp8_tensor"),
    ({"k_cache": fp8_cache(ROW), "v_cache": fp8_cache("e4m3fnuz_row")}, "fnuz"),
    ({"v_cache": zeros(5, 16, 2, 64)}, "v_cache has shape [5, 16, 2, 64]"),
    (dict.fromkeys(("k_cache", "v_cache"), zeros(4, 16, 3, 64)), "8 heads"),
    (dict.fromkeys(("k_cache", "v_cache"), zeros(4, 0, 2, 64)), "page_size of 0"),
    ({"page_table": [[0], [1]]}, "page_table is a list"),
    ({"page_table": int32([0, 1])}, "page_table has shape [2]"),
    ({"page_table": int32([[0], [1], [2]])}, "page_table"),
    ({"page_table": torch.tensor([[0], [1]])}, "page_table has dtype torch.int64"),
    ({"page_table": int32([[0], [1]], "meta")}, "page_table is on meta"),
    ({"cache_seqlens": 5}, "cache_seqlens is a"),
    ({"cache_seqlens": int32([5])}, "cache_seqlens"),
    ({"cache_seqlens": int32([[5, 4]])}, "cache_seqlens has shape [1, 2]"),
    ({"cache_seqlens": torch.tensor([5, 4])}, "cache_seqlens has dtype torch.int64"),
    ({"cu_seqlens_q": int32([0, 2])}, "cu_seqlens_q has 2 entries"),
    ({"cu_seqlens_q": torch.tensor([0, 1, 2])}, "cu_seqlens_q has dtype torch.int64"),
    ({"cu_seqlens_q": None, "q": zeros(3, 8, 64)}, "3"),
)
def test_bad_paged_operands(change, named):
    assert_refused(CALLS[EXTEND], change, named)


@pytest.mark.parametrize("mode", CALLS)
@pytest.mark.parametrize("dim", [0, 32, 96, 512])
def test_an_unsupported_head_size(mode, dim):
    with pytest.raises(sm.ScalemulError, match=rf"head size.* {dim}\b.*64.*128.*256"):
        make_call(mode, SEQUENCES, dim=dim).run()


def test_a_cache_whose_parts_were_swapped():
    cache = torch.utils._pytree.tree_map(lambda t: t[:2] if t.itemsize == 4 else t, fp8_cache(ROW))
    assert_refused(CALLS[DECODE], {"k_cache": cache, "v_cache": fp8_cache(ROW)}, "k_cache.scale")


BAD_ENDS = {
    "late start": lambda ends, rows: [1, *ends[1:]],
    "negative start": lambda ends, rows: [-1, *ends[1:]],
    "falling": lambda ends, rows: [*ends[:-2], ends[-3] - 1, ends[-1]],
    "past the end": lambda ends, rows: [*ends[:-1], rows + 1],
    "far past the end": lambda ends, rows: [*ends[:-1], 2**31 - 1],
    "wrapping round": lambda ends, rows: [*ends[:-3], 2**31 - 1, -(2**31), -1],
}


@over(route for route in having(ROUTES, PREFILL, CROSS, EXTEND))
@pytest.mark.parametrize("fault", BAD_ENDS)
def test_bad_cu_seqlens(route, fault):
    """A kernel must look at all of them, and not only at those of a block's own sequence."""
    for count in (4,) if route.device == "cpu" else (4, 1100):
        call = route.call([(3, 5)] * count)
        for field, name, t in (("cu_q", "cu_seqlens", call.q), ("cu_k", "cu_seqlens_k", call.k)):
            if (ends := getattr(call, field)) is None:
                continue
            bad = call.but(**{field: int32(BAD_ENDS[fault](ends.tolist(), len(t)), route.device)})
            if route.device == "cpu":
                with pytest.raises(sm.FormatError, match=name):
                    route.run(bad)
            else:
                for result in route.run(bad):
                    tokens = (~result.isnan()).nonzero()[:, 0].unique().tolist()
                    assert not tokens, f"under a bad {name}, these are not NaN"
        if route.device == "cuda":  # nothing of the bad call may linger
            route.check(call)


def test_one_cu_seqlens_must_fit_the_keys_too():
    call = make_call(PREFILL, SEQUENCES, dim=64)
    with pytest.raises(sm.FormatError, match="cu_seqlens"):
        call.but(k=call.k[:-1], v=call.v[:-1]).run()


@pytest.mark.parametrize("mode", CALLS)
def test_a_kernel_that_cannot_run_is_refused(mode):
    with pytest.raises(sm.NoKernelFoundError, match=r"fastest.*reference"):
        make_call(mode, [], dim=64).run(kernel="fastest")
    with sm.kernel_override("triton"), pytest.raises(sm.NoKernelFoundError, match="triton"):
        CALLS[mode].run()


@pytest.mark.parametrize("mode", [CROSS, EXTEND])
@pytest.mark.parametrize("operand", ["q", "v"])
def test_a_tangent_is_refused(mode, operand):
    t = getattr(CALLS[mode], operand)
    with forward_ad.dual_level(), pytest.raises(sm.FormatError, match="forward-mode"):
        CALLS[mode].but(**{operand: forward_ad.make_dual(t, t)}).run()
