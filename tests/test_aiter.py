"""scalemul.compat.aiter, called as AITER's users call it."""

import copy
import gc
import inspect
import math
import re
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

import scalemul as sm
from oracle import (
    CODE_DTYPES,
    FP8_DTYPES,
    VALUES,
    assert_product,
    assert_same_bits,
    block_format,
    make_tensor,
    make_weight,
)
from routes import K, N, amid_nan, assert_only_nan_around
from scalemul.compat.aiter import (
    _finite,
    _weight,
    gemm_a16w8_blockscale,
    gemm_a16w8_blockscale_preshuffle,
    shuffle_weight,
)

M = 13
FP32 = torch.float32
HINTS = {
    "BLOCK_SIZE_M": 32,
    "BLOCK_SIZE_N": 64,
    "BLOCK_SIZE_K": 256,
    "GROUP_SIZE_M": 1,
    "num_warps": 4,
    "num_stages": 2,
    "waves_per_eu": 2,
    "matrix_instr_nonkdim": 16,
    "cache_modifier": ".cg",
}


class Plain:
    gemm = staticmethod(gemm_a16w8_blockscale)

    @staticmethod
    def stored(data):
        return data


class Preshuffled:
    gemm = staticmethod(gemm_a16w8_blockscale_preshuffle)

    @staticmethod
    def stored(data):
        return shuffle_weight(data).reshape(len(data) // 16, 16 * data.shape[1])


both = pytest.mark.parametrize("entry", [Plain, Preshuffled])


def call(entry, x, w, **options):
    return entry.gemm(x, entry.stored(w.data), w.scale, **options)


def in_groups(x, element="e4m3"):
    return sm.quantize(x, block_format(1, 128, element))


def with_blocks(n, k, rows, columns, device="cpu"):
    """Codes, scales for blocks of any size, and the same values with a scale for each element."""
    data = make_weight(n, k, device).data
    scale = make_weight(math.ceil(n / rows), math.ceil(k / columns), device, block=(1, 1)).scale
    spread = scale[torch.arange(n) // rows][:, torch.arange(k) // columns]
    return data, scale, sm.QTensor(data, spread, block_format(1, 1))


@both
def test_the_arguments_are_aiter_s(entry):
    parameters = inspect.signature(entry.gemm).parameters
    assert " ".join(parameters) == "x w w_scale dtype y prequant config skip_reduce"
    defaults = [parameter.default for parameter in parameters.values()]
    assert defaults[3:] == [torch.bfloat16, None, False, None, False]


def test_shuffling_follows_the_formula(device):
    stack = torch.randint(-128, 128, (2, 96, 48), dtype=torch.int8).to(device).mT
    n, k = torch.meshgrid(torch.arange(48), torch.arange(96), indexing="ij")
    shuffled = shuffle_weight(stack.view(torch.float8_e4m3fn), layout=(16, 16))
    assert (shuffled.shape, shuffled.dtype) == (stack.shape, torch.float8_e4m3fn)
    bands = shuffled.view(torch.int8).view(2, 3, 16 * 96)
    assert torch.equal(bands[:, n // 16, k // 16 * 256 + n % 16 * 16 + k % 16], stack)


@both
@pytest.mark.parametrize("prequant", [False, True])
@pytest.mark.parametrize("element", CODE_DTYPES)
def test_every_element(entry, element, prequant, device):
    x, w = make_tensor((M, K), device), make_weight(N, K, device, element=element)
    y = call(entry, x, w, prequant=prequant)
    assert y.dtype == torch.bfloat16
    assert_product(y, in_groups(x, element) if prequant else x, w)


SIDES = st.sampled_from([1, 2, 8, 16, 64, 128, 256, 512, 2048])


@settings(max_examples=50)
@given(st.integers(1, 36), st.integers(1, 36), SIDES, SIDES, st.booleans(), st.booleans())
def test_blocks_of_any_size(bands, steps, rows, columns, is_shuffled, prequant):
    entry, x = Preshuffled if is_shuffled else Plain, make_tensor((3, 32 * steps))
    data, scale, w = with_blocks(16 * bands, 32 * steps, rows, columns)
    y = entry.gemm(x, entry.stored(data), scale, FP32, prequant=prequant)
    assert_product(y, in_groups(x) if prequant else x, w)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 5, 2), (2, 129, 257)])
@pytest.mark.parametrize("side", [2, 128])
def test_ragged_edges(m, n, k, side):
    x, (data, scale, w) = make_tensor((m, k)), with_blocks(n, k, side, side)
    assert_product(gemm_a16w8_blockscale(x, data, scale, FP32), x, w)


@pytest.mark.parametrize(
    ("rows", "columns", "plain", "with_prequant"),
    [
        (1024, 1024, "fp8_tensor", "fp8_block"),
        (1, 1024, "fp8_row", "fp8_group"),
        (32, 1024, "fp8_row", "fp8_group"),
        (128, 1024, "fp8_block", "fp8_block"),
        (1024, 128, "fp8_block", "fp8_block"),
        (512, 256, "fp8_block", "fp8_block"),
        (4, 512, "fp8_group", "fp8_group"),
        (64, 128, "fp8_group", "fp8_group"),
        (512, 64, "e4m3[256x64]", "e4m3[256x64]"),
        (16, 8, "e4m3[16x1]", "e4m3[16x1]"),
    ],
)
def test_blocks_become_a_tuned_format_if_one_divides_them(rows, columns, plain, with_prequant):
    data = torch.zeros(1024, 1024, dtype=torch.float8_e4m3fn)
    scale = torch.ones(1024 // rows, 1024 // columns)
    found = [
        _weight.wrap(data, scale, False, prequant)[0].format.name for prequant in (False, True)
    ]
    assert found == [plain, with_prequant]


@both
def test_scales_of_any_type_and_stride(entry, device):
    x, data = make_tensor((M, K), device), entry.stored(make_weight(N, K, device).data)
    exponents = torch.arange(10, device=device).view(2, 5) - 12
    scale = (2.0 ** exponents.cpu()).to(device)
    expected, as_bytes = entry.gemm(x, data, scale), (exponents + 127).to(torch.uint8)
    for other in (
        *(scale.to(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float64)),
        as_bytes,
        as_bytes.view(torch.float8_e8m0fnu),
        scale.T.contiguous().T,
        amid_nan(scale, 1, 2),
        torch.nn.Parameter(scale),
        torch._neg_view(-scale),
    ):
        assert_same_bits(entry.gemm(x, data, other), expected)


def test_new_scales_are_seen_however_they_are_written():
    x, (data, scale, _) = make_tensor((M, K)), with_blocks(N, K, 64, 256)
    scale = scale.bfloat16()
    before = gemm_a16w8_blockscale(x, data, scale)
    scale.data.mul_(2)
    assert_same_bits(gemm_a16w8_blockscale(x, data, scale), before * 2)


@both
def test_dtype_and_y(entry, device):
    x, w = make_tensor((M, K), device, torch.float16), make_weight(N, K, device)
    for dtype in (torch.float16, None):
        y = call(entry, x, w, dtype=dtype)
        assert y.dtype == (dtype or FP32)
        assert_product(y, x, w)
    y = amid_nan(torch.zeros(M, N, device=device))
    assert call(entry, x, w, y=y) is y  # and its dtype wins
    assert_product(y, x, w)
    assert_only_nan_around(y)


@both
def test_views(entry):
    x, w = make_tensor((K, M)).T, make_weight(N, K)
    assert_product(entry.gemm(x, amid_nan(entry.stored(w.data)), w.scale), x, w)


@pytest.mark.parametrize(("margin", "step"), [(1, 1), (16, 2)])
def test_tiles_that_cannot_be_read_in_place_are_copied_with_a_warning(margin, step):
    x, w = make_tensor((M, K)), make_weight(N, K)
    data = amid_nan(Preshuffled.stored(w.data), margin, step)
    with pytest.warns(RuntimeWarning, match="each call copies it"):
        assert_product(Preshuffled.gemm(x, data, w.scale), x, w)


@both
@pytest.mark.parametrize(("m", "n", "k"), [(0, 32, 64), (3, 0, 64), (3, 32, 0)])
def test_nothing_to_do(entry, m, n, k):
    x, w = make_tensor((m, k)), make_weight(n, k)
    assert torch.equal(call(entry, x, w), torch.zeros(m, n))
    sums = call(entry, x, w, config={"NUM_KSPLIT": 2}, skip_reduce=True)
    assert torch.equal(sums, torch.zeros(2, m, n))


@both
@pytest.mark.parametrize("prequant", [False, True])
@pytest.mark.parametrize(("k", "splits", "span"), [(640, 4, 256), (4160, 8, 640), (128, 8, 128)])
def test_every_partial_sum_is_written_and_none_reads_past_k(
    entry, k, splits, span, prequant, device
):
    x, w = amid_nan(make_tensor((M, k), device)), make_weight(N, k, device)
    data, y = amid_nan(entry.stored(w.data)), torch.zeros(M, N, device=device)
    torch.full((splits, M, N), torch.nan, device=device)  # for the allocator to hand out again
    config = HINTS | {"NUM_KSPLIT": splits}
    sums = entry.gemm(x, data, w.scale, y=y, prequant=prequant, config=config, skip_reduce=True)
    assert (sums.shape, sums.dtype) == ((splits, M, N), FP32)
    seen = in_groups(x) if prequant else x
    for index, start in enumerate(range(0, k, span)):
        length = min(span, k - start)
        assert_product(sums[index], seen.narrow(1, start, length), w.narrow(1, start, length))
    assert not sums[math.ceil(k / span) :].any()
    assert not y.any()


@both
@pytest.mark.parametrize("side", [32, 64, 256, 1024])
def test_tiles_and_splits_need_not_match_the_blocks(entry, side, device):
    x, (data, scale, w) = make_tensor((M, K), device), with_blocks(N, K, side, side, device)
    config = HINTS | {"BLOCK_SIZE_K": 128, "NUM_KSPLIT": 5}
    before = copy.deepcopy(config)
    assert_product(entry.gemm(x, entry.stored(data), scale, FP32, config=config), x, w)
    sums = entry.gemm(x, entry.stored(data), scale, config=config, skip_reduce=True)
    assert_product(sums.sum(0), x, w)
    assert config == before


@pytest.mark.parametrize("config", [None, HINTS, {"NUM_KSPLIT": 1}])
def test_skip_reduce_with_nothing_to_reduce(config):
    x, w = make_tensor((M, K)), make_weight(N, K)
    assert_same_bits(call(Plain, x, w, config=config, skip_reduce=True), call(Plain, x, w))


@both
@pytest.mark.parametrize("prequant", [False, True])
def test_a_nan_stays_in_its_row(entry, prequant, device):
    x, w = make_tensor((M, K), device), make_weight(N, K, device)
    x[2, 7], x[5, 300] = torch.nan, torch.inf
    finite = call(entry, x, w, prequant=prequant).isfinite()
    assert finite.sum(1).tolist() == [0 if row in (2, 5) else N for row in range(M)]


def test_autocast_and_autograd_change_no_value():
    x, w = make_tensor((M, K), dtype=torch.float16), make_weight(N, K)
    expected = call(Plain, x, w, dtype=FP32)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(call(Plain, x, w, dtype=FP32), expected)
    y = gemm_a16w8_blockscale(x.requires_grad_(), torch.nn.Parameter(w.data), w.scale, FP32)
    assert_same_bits(y.detach(), expected)


@pytest.fixture
def scans(monkeypatch):
    """Grows by one each time that a weight is read for its codes."""
    shapes, scan = [], _finite._check_codes
    monkeypatch.setattr(_finite, "_check_codes", lambda w, e: shapes.append(w.shape) or scan(w, e))
    return shapes


@both
@pytest.mark.parametrize("element", FP8_DTYPES)
def test_a_code_that_is_not_finite_is_refused_even_after_a_good_call(entry, element):
    x, w = make_tensor((M, K)), make_weight(N, K, element=element)
    data = entry.stored(w.data)
    entry.gemm(x, data, w.scale)
    data.view(torch.uint8)[-1, -1] = int((~VALUES[element].isfinite()).nonzero()[0])
    for _ in range(2):
        with pytest.raises(sm.FormatError, match=r"w holds NaN.* in 1 of its elements"):
            entry.gemm(x, data, w.scale)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_weight_is_read_once_and_not_kept_alive(mode, scans, device):
    x, w = make_tensor((M, K), device), make_weight(N, K, device)
    with mode():
        experts = shuffle_weight(torch.stack([w.data.view(torch.uint8)] * 2)).view(w.data.dtype)
        for index in (0, 1, 0, 1):
            y = Preshuffled.gemm(x, experts[index].reshape(N // 16, -1), w.scale.clone())
            assert_product(y, x, w)
    assert len(scans) == 2
    storage = weakref.ref(experts.untyped_storage())
    del experts
    assert storage() is None


def test_a_new_weight_at_an_old_address_is_read():
    x, memory, scale = make_tensor((M, 32)), bytearray(16 * 32), torch.ones(1, 1)

    def multiply():
        data = torch.frombuffer(memory, dtype=torch.float8_e4m3fn).view(16, 32)
        return gemm_a16w8_blockscale(x, data, scale)

    assert not multiply().any()
    memory[5] = 0x7F
    with pytest.raises(sm.FormatError, match="w holds NaN"):
        multiply()


def test_compiled_code_has_one_graph_and_reads_the_weight_once(scans, device):
    w, graphs = make_weight(N, K, device), []
    shuffled = shuffle_weight(w.data)

    def layer(x, data, shuffled, scale, y):
        bands, config = shuffled.reshape(N // 16, -1), HINTS | {"NUM_KSPLIT": 2}
        sums = Preshuffled.gemm(x, bands, scale, prequant=True, config=config, skip_reduce=True)
        return gemm_a16w8_blockscale(x, data, scale, y=y), sums

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for m in (M, 7):
        x, y = make_tensor((m, K), device), torch.empty(m, N, device=device)
        result, sums = compiled(x, w.data, shuffled, w.scale, y)
        assert result is y
        assert_product(y, x, w)
        assert_product(sums.sum(0), in_groups(x), w)
    assert (len(graphs), len(scans)) == (1, 2)
    w.data.view(torch.uint8)[0, 0] = 0x7F
    with pytest.raises(sm.FormatError, match="w holds NaN"):
        compiled(x, w.data, shuffled, w.scale, y)


@both
@pytest.mark.parametrize(
    "mode", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"]
)
def test_tensors_with_no_values(entry, mode):
    with mode():
        data = entry.stored(torch.empty(N, K, dtype=torch.float8_e4m3fn))
        y = entry.gemm(torch.empty(M, K), data, torch.empty(2, 5))
    assert (y.shape, y.dtype) == ((M, N), torch.bfloat16)


X, W = make_tensor((M, K)), make_weight(N, K)
SPLIT = {"config": {"NUM_KSPLIT": 2}, "skip_reduce": True}


@both
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[:, :512]}, r"x has shape \[13, 512\]; expected \[M, 576\], since w has"),
        ({"x": X.repeat(1, 2), **SPLIT}, r"x has shape \[13, 1152\]; expected \[M, 576\]"),
        ({"x": X[None]}, r"x has shape \[1, 13, 576\]"),
        ({"x": X.double()}, "x has dtype torch.float64"),
        ({"x": X.to("meta")}, "w is on cpu; expected meta, where x is"),
        ({"w": W}, "w is a QTensor; expected a torch.Tensor"),
        ({"w": W.data.view(torch.uint8)}, "w has dtype torch.uint8; expected one of torch.float8"),
        ({"w": W.data[None]}, r"w has shape \[1, 192, 576\]"),
        ({"w_scale": None}, "w_scale is a NoneType"),
        ({"w_scale": W.scale.T}, r"w_scale has shape \[5, 2\]; .* N = 192, K = 576"),
        ({"w_scale": torch.ones(2, 0)}, r"w_scale has shape \[2, 0\]"),
        ({"w_scale": torch.ones(N)}, r"w_scale has shape \[192\]"),
        ({"w_scale": W.scale.int()}, "w_scale has dtype torch.int32"),
        ({"w_scale": W.scale.to("meta")}, "w_scale is on meta; expected cpu"),
        ({"w_scale": W.scale.to_sparse()}, "w_scale is a torch.sparse_coo tensor"),
        ({"dtype": torch.int8}, r"the result \(dtype\) has dtype torch.int8"),
        ({"y": torch.empty(N, M)}, r"y has shape \[192, 13\]; expected \[13, 192\]"),
        ({"y": torch.empty(M, N).long()}, "y has dtype torch.int64"),
        ({"y": torch.empty(M, N, device="meta")}, "y is on meta"),
        ({"y": torch.empty(N).expand(M, N)}, r"^y has strides \[0, 1\]"),
        ({"y": []}, "y is a list"),
        ({"config": "fast"}, "config is a str; expected a dict"),
        ({"config": {"NUM_KSPLIT": 0}}, r"config\['NUM_KSPLIT'\] is 0"),
    ],
)
def test_bad_input(entry, changes, message):
    with pytest.raises(sm.FormatError, match=message):
        entry.gemm(**{"x": X, "w": entry.stored(W.data), "w_scale": W.scale} | changes)


@pytest.mark.parametrize("k", [K, 512])
def test_a_shuffled_weight_that_was_not_reshaped(k):
    x, w = make_tensor((M, k)), make_weight(N, k)
    with pytest.raises(sm.FormatError, match=r"\[N / 16, 16 K\]"):
        gemm_a16w8_blockscale_preshuffle(x, shuffle_weight(w.data), w.scale)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((W.data[:24],), "N a multiple of 16 and K of 32"),
        ((W.data[:, :48],), r"w has shape \[192, 48\]"),
        ((X,), "w has dtype torch.bfloat16; expected an 8-bit one"),
        ((W.data, (32, 16)), r"layout is \(32, 16\); expected \(16, 16\)"),
    ],
)
def test_what_cannot_be_shuffled(arguments, message):
    with pytest.raises(sm.FormatError, match=message):
        shuffle_weight(*arguments)


def test_the_example_in_the_docs():
    page, names = (Path(__file__).parents[1] / "docs" / "aiter.md").read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert_product(names["y"], names["x"], names["q"])
    assert_product(names["sums"].sum(0), names["x"], names["q"])


@pytest.mark.gpu
@both
@pytest.mark.parametrize("element", ["e4m3", "int8"])
@pytest.mark.parametrize(
    ("m", "prequant", "kernel"),
    [(M, False, "cuda_decode"), (70, False, "cuda_tiled"), (70, True, "cuda_tiled8")],
)
def test_a_call_is_a_tuned_kernel_with_no_copy_and_no_wait(entry, element, m, prequant, kernel):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    x, w = make_tensor((m, 2048), "cuda"), make_weight(2048, 2048, "cuda", element=element)
    data = entry.stored(w.data)
    with sm.kernel_override(kernel):
        expected = entry.gemm(x, data, w.scale, prequant=prequant)
    assert_product(expected, in_groups(x, element) if prequant else x, w)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y = entry.gemm(x, data.view(data.shape), w.scale, prequant=prequant)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < data.nbytes // 4
    assert any(event.name.startswith(f"scalemul::{kernel} ") for event in profile.events())
    assert_same_bits(y, expected)


@pytest.mark.gpu
@both
@pytest.mark.parametrize("is_known", [True, False])
def test_graph_capture(entry, is_known, scans, recwarn):
    x, w = make_tensor((M, K), "cuda"), make_weight(N, K, "cuda")
    data, graph = entry.stored(w.data), torch.cuda.CUDAGraph()
    entry.gemm(x, data if is_known else data.clone(), w.scale)
    with torch.cuda.graph(graph):
        y = entry.gemm(x, data, w.scale)
    assert any("every replay" in str(each.message) for each in recwarn) != is_known
    x.copy_(make_tensor((M, K), seed=2))
    w.scale.mul_(3)
    graph.replay()
    assert_product(y, x, w)
    entry.gemm(x, data, w.scale)  # a capture proves nothing about the codes
    assert len(scans) == (1 if is_known else 3)
