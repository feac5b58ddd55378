"""Inside batch_invariant, a row's bits depend on neither M nor the other rows."""

import pytest
import torch

import scalemul as sm
from expert_oracle import assert_moe, make_matrix, make_moe, make_offsets, make_stack
from oracle import assert_product, assert_same_bits, make_tensor
from routes import with_parts

# A batch is cut into pieces of these sizes. On a GPU they reach every width of tile.
PIECES = {"cpu": (1, 2, 7, 17, 33), "cuda": (1, 2, 8, 16, 17, 33, 48, 64, 100, 128, 200, 500, 1000)}
SHAPES = {"cpu": (72, 640), "cuda": (2176, 3072)}


@pytest.fixture(autouse=True)
def _invariant():
    with sm.batch_invariant():
        yield


def pieces_of(device):
    start = 0
    for size in PIECES[device]:
        yield start, size
        start += size


def batch_size(device):
    return sum(PIECES[device])


def by_pieces(run, x, device):
    return torch.cat([run(x.narrow(0, start, size)) for start, size in pieces_of(device)])


def assert_invariant(run, x, device):
    whole = run(x)
    assert_same_bits(by_pieces(run, x, device), whole)
    return whole


# Rounding to 16 bits hides nearly every change in the order of a sum, so FP32 is the sharper test.
@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        *(("bf16", b) for b in ("bf16", "fp8_block", "int8_group", "fp8_row", "mxfp4", "nvfp4")),
        ("fp16", "mxfp8"),
        ("fp8_group", "fp8_block"),
        ("fp8_row", "fp8_row"),
        ("int8_row", "int8_row"),
        ("mxfp8", "mxfp4"),
    ],
)
def test_linear(device, a, b, out_dtype):
    n, k = SHAPES[device]
    x, w = make_matrix(batch_size(device), k, a, device, 1), make_matrix(n, k, b, device)
    bias = make_tensor((n,), device, seed=2)
    held = sm.prepare(w) if b in ("fp8_block", "nvfp4") and a == "bf16" else w
    y = assert_invariant(lambda x: sm.linear(x, held, bias, out_dtype=out_dtype), x, device)
    assert_product(y[-48:], x.narrow(0, len(y) - 48, 48), w, bias)


@pytest.mark.gpu
def test_outside_it_the_bits_do_change():
    x = make_tensor((batch_size("cuda"), 3072), "cuda")
    w = make_matrix(2176, 3072, "fp8_block", "cuda")
    with sm.batch_invariant(False), pytest.raises(AssertionError):
        assert_invariant(lambda x: sm.linear(x, w, out_dtype=torch.float32), x, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("b", ["fp8_block", "mxfp4"])
@pytest.mark.parametrize(("n", "k"), [(576, 1536), (1280, 8192), (4096, 4096), (2880, 2880)])
def test_weights_whose_k_is_split_in_other_ways(n, k, b):
    x, w = make_tensor((batch_size("cuda"), k), "cuda"), make_matrix(n, k, b, "cuda")
    for act in (None, "fp8_group") if b == "fp8_block" else (None,):
        assert_invariant(lambda x, act=act: sm.linear(x, w, act=act), x, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("a", "b", "instruction"),
    [
        ("bf16", "fp8_block", None),
        ("bf16", "fp8_block", "mma"),
        ("fp8_group", "fp8_block", None),
        ("bf16", "mxfp4", None),
        ("fp16", "mxfp4", None),
    ],
)
def test_the_portable_kernel(a, b, instruction):
    x, w = make_matrix(batch_size("cuda"), 1024, a, "cuda", 1), make_matrix(1152, 1024, b, "cuda")
    options = {"kernel": "triton", "instruction": instruction, "out_dtype": torch.float32}
    assert_product(assert_invariant(lambda x: sm.linear(x, w, **options), x, "cuda"), x, w)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_dense_tiles_of_every_size_and_length(dtype):
    """K ends inside the short tiles' last step, and in the other half of the long ones'."""
    x, w = (
        make_tensor((rows, 1064), "cuda", seed=rows).to(dtype)
        for rows in (batch_size("cuda"), 4104)
    )
    y = assert_invariant(lambda x: sm.linear(x, w, out_dtype=torch.float32), x, "cuda")
    assert_product(y, x, w)


def test_mx_scales_that_lie_far_apart(device):
    n, k = SHAPES[device]
    x, w = make_tensor((batch_size(device), k), device), make_matrix(n, k, "mxfp4", device)
    exponents = torch.randint(90, 140, w.scale.shape, dtype=torch.uint8, device=device)
    w = with_parts(w, scale=exponents.view(w.scale.dtype))
    assert_invariant(lambda x: sm.linear(x, w, out_dtype=torch.float32), x, device)


@pytest.mark.parametrize("act", ["fp8_group", "fp8_row", "mxfp8", "auto"])
def test_quantizing_on_the_fly(device, act):
    n, k = SHAPES[device]
    x = make_tensor((batch_size(device), k), device)
    w = make_matrix(n, k, "mxfp8" if act == "mxfp8" else "fp8_block", device)
    assert_invariant(lambda x: sm.linear(x, w, act=act), x, device)


@pytest.mark.parametrize("a", ["bf16", "fp8_row"])
def test_strides_and_addresses_do_not_count(device, a):
    n, k, m = *SHAPES[device], batch_size(device)
    x, w = make_matrix(m, k, a, device, 1), make_matrix(n, k, "fp8_row", device)
    expected = sm.linear(x, w, out_dtype=torch.float32)
    data = x if a == "bf16" else x.data
    for strided in (data.T.contiguous().T, data.new_empty(m, k + 3)[:, 1:-2].copy_(data)):
        moved = strided if a == "bf16" else with_parts(x, data=strided)
        y = assert_invariant(lambda x: sm.linear(x, w, out_dtype=torch.float32), moved, device)
        assert_same_bits(y, expected)
    assert_same_bits(sm.linear(x, w, out=expected.new_empty(n, m).T).contiguous(), expected)


def test_a_row_is_left_alone_by_nan_and_huge_neighbours(device):
    n, k = SHAPES[device]
    x, w = make_tensor((40, k), device), make_matrix(n, k, "fp8_block", device)
    wild = x.clone()
    wild[::4], wild[2::4] = torch.nan, x[2::4] * 1e30
    for act in (None, "fp8_group"):
        assert_same_bits(sm.linear(wild, w, act=act)[1::2], sm.linear(x, w, act=act)[1::2])


@pytest.mark.parametrize(
    ("name", "act", "kernel"),
    [
        ("fp8_block", None, None),
        ("fp8_block", "fp8_group", None),
        ("int8_row", "int8_row", None),
        ("mxfp4", None, None),
        ("bf16", None, None),
        pytest.param("fp8_block", "fp8_group", "triton", marks=pytest.mark.gpu),
    ],
)
def test_moe(device, name, act, kernel):
    if kernel and device == "cpu":
        pytest.skip("Triton needs a GPU")
    sizes = {"hidden": 2048, "inner": 2048} if device == "cuda" else {"hidden": 128, "inner": 40}
    call = make_moe(name, batch_size(device), device, experts=4, biased=True, act=act, **sizes)

    def part(start, size):
        rows = slice(start, start + size)
        return call.but(x=call.x[rows], weights=call.weights[rows], ids=call.ids[rows])

    whole = call.run(kernel=kernel)
    pieces = [part(*piece).run(kernel=kernel) for piece in pieces_of(device)]
    assert_same_bits(torch.cat(pieces), whole)
    assert_moe(whole[:10], part(0, 10))


def test_the_rows_of_grouped_linear(device):
    n, k = SHAPES[device]
    x, w = make_tensor((batch_size(device), k), device), make_stack(2, n, k, "fp8_block", device)
    assert_invariant(
        lambda x: sm.grouped_linear(x, w, make_offsets([0, len(x)], device)), x, device
    )


def test_compiled_code_obeys_it(device):
    n, k = SHAPES[device]
    x, w = make_tensor((5, k), device), make_matrix(n, k, "fp8_block", device)
    compiled = torch.compile(sm.linear, fullgraph=True, backend="aot_eager")
    with sm.batch_invariant(False):
        compiled(x, w, act="fp8_tensor")
    with pytest.raises(sm.FormatError, match="several rows"):
        compiled(x, w, act="fp8_tensor")
    expected = sm.linear(x.repeat(60, 1), w, out_dtype=torch.float32)[:5]
    assert_same_bits(compiled(x, w, out_dtype=torch.float32), expected)


@pytest.mark.parametrize("act", ["fp8_tensor", "fp8_block", "nvfp4"])
def test_scales_that_rows_share_are_refused(act):
    call = make_moe("fp8_block", act=act)
    with pytest.raises(sm.FormatError, match=f"act is {act}, whose scales depend on several rows"):
        call.run()
    with pytest.raises(sm.FormatError, match="several rows"):
        sm.linear(call.x, make_matrix(16, 384, "fp8_block"), act=act)


def test_the_layout_of_a_grouped_output_does_not_count(device):
    n, k = SHAPES[device]
    x, w = make_tensor((40, k), device), make_stack(2, n, k, "fp8_block", device)
    offsets = make_offsets([9, 31], device)
    for out in (x.new_empty(40, n + 4)[:, :n], x.new_empty(n, 40).T):
        assert sm.grouped_linear(x, w, offsets, out=out) is out
        assert_same_bits(out.contiguous(), sm.grouped_linear(x, w, offsets))


def test_experts_that_run_as_grouped_products(device):
    stacks = (make_stack(4, *shape, "fp8_row", device) for shape in ((2816, 128), (128, 1408)))
    layer = sm.nn.QuantExperts(*stacks, dtype=torch.float32, activation="geglu")
    layer.gate_up.act = "fp8_row"
    assert "runs as grouped_linear" in repr(layer)
    x = make_tensor((25, 128), device, torch.float32) / 4
    weights, ids = torch.rand(25, 4, device=device).topk(3)
    alone = [layer(x[i : i + 1], ids[i : i + 1], weights[i : i + 1]) for i in range(25)]
    assert_same_bits(torch.cat(alone), layer(x, ids, weights))
