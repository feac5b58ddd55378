"""`nn.Linear`: its three products, its parameters, and bad input."""

import copy
import pickle
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import scalemul as sm
from expert_routes import nan_in_new_memory
from oracle import assert_same_bits
from routes import amid_nan
from training import (
    BF16,
    RECIPES,
    K,
    N,
    assert_passes,
    every_recipe,
    make_batch,
    make_layer,
    passes,
    saved_bytes,
)


@every_recipe
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, N, K), (17, N, K), (384, N, K), (301, 131, 259), (3, 5, 2)]
)
def test_the_three_products(recipe, m, n, k, device):
    layer = make_layer(recipe, device, n=n, k=k)
    x, dy = make_batch(layer, m)
    with nan_in_new_memory():
        found = passes(layer, x, dy)
    assert_passes(layer, x, dy, found)


@every_recipe
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes(recipe, dtype, device):
    layer = make_layer(recipe, device, dtype=dtype, bias=False)
    x, dy = make_batch(layer, 384)
    found = passes(layer, x, dy)
    assert {t.dtype for t in found} == {dtype}
    assert_passes(layer, x, dy, found)


@settings(max_examples=25)
@given(
    recipe=st.sampled_from(list(RECIPES)),
    leading=st.lists(st.integers(1, 7), max_size=3),
    n=st.integers(1, 150),
    k=st.integers(1, 150),
)
def test_any_shape(recipe, leading, n, k):
    layer = make_layer(recipe, "cpu", n=n, k=k, dtype=torch.float32)
    x, dy = (t.view(*leading, -1) for t in make_batch(layer, torch.Size(leading).numel()))
    found = passes(layer, x, dy)
    assert (found[0].shape, found[1].shape) == (dy.shape, x.shape)
    assert_passes(layer, x, dy, found)


@pytest.mark.parametrize("recipe", ["fp8_tensor", "fp8_row"])
def test_views(recipe, device):
    layer = make_layer(recipe, device)
    x, dy = make_batch(layer, 150)
    x, dy = x.detach().T.contiguous().T.requires_grad_(), amid_nan(dy, margin=1, step=2)
    assert_passes(layer, x, dy, passes(layer, x, dy))
    dy = dy[0, 0].expand(dy.shape)  # as from sum()
    assert_passes(layer, x, dy, passes(layer, x, dy))


@every_recipe
@pytest.mark.parametrize("shape", [(0, K), (2, 0, K)])
def test_no_tokens(recipe, shape, device):
    layer = make_layer(recipe, device)
    x = torch.empty(shape, dtype=BF16, device=device, requires_grad=True)
    with nan_in_new_memory():
        y, dx, dw, db = passes(layer, x, x.new_empty(*shape[:-1], N))
    assert (y.shape, dx.shape, dw.shape) == ((*shape[:-1], N), shape, (N, K))
    assert not dw.any()
    assert not db.any()


@every_recipe
def test_a_gradient_of_zeros(recipe, device):
    layer = make_layer(recipe, device)
    x, dy = make_batch(layer, 384)
    assert not any(t.any() for t in passes(layer, x, torch.zeros_like(dy))[1:])


@every_recipe
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_stays_so(recipe, bad, device):
    layer = make_layer(recipe, device)
    x, dy = make_batch(layer, 384)
    dy[200, 131] = bad
    _, dx, dw, db = passes(layer, x, dy)
    assert not torch.cat([dx[200], dw[131], db[131:132]]).isfinite().any()


@every_recipe
@pytest.mark.parametrize("m", [17, 384])
def test_an_input_that_is_not_finite_spoils_its_own_row_and_column(recipe, m, device):
    layer = make_layer(recipe, device)
    x, dy = make_batch(layer, m)
    x.data[m - 2, 200], x.data[3, 5] = torch.inf, torch.nan
    y, dx, dw, _ = passes(layer, x, dy)
    assert (~y.isfinite()).sum(1).tolist() == [N * (row in (3, m - 2)) for row in range(m)]
    assert (~dw.isfinite()).sum(0).tolist() == [N * (column in (5, 200)) for column in range(K)]
    assert dx.isfinite().all()


@every_recipe
def test_a_weight_that_is_not_finite_shows(recipe, device):
    layer = make_layer(recipe, device)
    layer.weight.data[7, 200] = torch.inf
    y, dx, *_ = passes(layer, *make_batch(layer, 17))
    assert not torch.cat([y[:, 7], dx[:, 200]]).isfinite().any()


@pytest.mark.parametrize("frozen", ["x", "weight", "x weight"])
def test_only_the_gradients_that_are_needed(frozen, device):
    layer = make_layer("fp8_block", device)
    x, dy = make_batch(layer, 384)
    tensors = {"x": x, "weight": layer.weight, "bias": layer.bias}
    expected = dict(zip(tensors, passes(layer, x, dy)[1:], strict=True))
    for name in frozen.split():
        tensors.pop(name).requires_grad_(False)
    assert (saved_bytes(layer, x) == 0) == ("weight" in frozen)
    layer(x).backward(dy)
    for name, t in tensors.items():
        assert_same_bits(t.grad, expected[name])


@every_recipe
def test_it_saves_the_quantized_input(recipe, device):
    layer = make_layer(recipe, device)
    x, _ = make_batch(layer, 384)
    assert x.nbytes / 2 < saved_bytes(layer, x) <= 0.55 * x.nbytes


@every_recipe
def test_each_product_goes_through_selection(recipe, scratch_registry):
    seen = []

    def build(problem, config, device):
        seen.append((problem.m, problem.n, problem.k, problem.signature["a"].element))
        return lambda a, b, bias, out: out.copy_(a.dequantize() @ b.dequantize().T)

    names = ["fp8_tensor", "e5m2[tensor]", "fp8_row", "fp8_group", "fp8_block", "mxfp8"]
    signatures = sm.format_signatures(a=names, b=names)
    sm.register_kernel(sm.KernelSpec(name="spy", op="matmul", signatures=signatures, build=build))
    layer = make_layer(recipe, "cpu", bias=False)
    passes(layer, *make_batch(layer, 64))
    gradient = "e5m2" if recipe == "fp8_tensor" else "e4m3"
    assert seen == [(64, N, K, "e4m3"), (64, K, N, gradient), (N, K, 64, gradient)]


@pytest.mark.gpu
@every_recipe
def test_ragged_sizes_keep_the_tuned_kernels(recipe):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("they are for sm_90")
    layer = make_layer(recipe, "cuda", n=131, k=259)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        passes(layer, *make_batch(layer, 301))
    labels = [re.match(r"scalemul::([a-z]\w+) ", event.name) for event in profile.events()]
    tuned = "cuda_widened" if recipe == "mxfp8" else "cuda_tiled8"
    assert [label[1] for label in labels if label] == [tuned] * 3


def test_it_has_the_parameters_of_torchs_layer():
    ours = sm.nn.Linear(K, N, recipe="fp8_row")
    torch.manual_seed(0)
    theirs = torch.nn.Linear(K, N)
    assert isinstance(ours, torch.nn.Linear)
    assert type(ours.weight) is torch.nn.Parameter
    x, dy = make_batch(ours, 17)
    expected = passes(ours, x, dy)
    assert list(ours.state_dict()) == ["weight", "bias"]
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert repr(ours) == f"Linear(in_features={K}, out_features={N}, bias=True, recipe=fp8_row)"

    loaded = sm.nn.Linear(K, N, device="meta", recipe="fp8_row")
    assert loaded(x.to("meta")).shape == dy.shape
    loaded.load_state_dict(theirs.state_dict(), assign=True)
    for twin in (loaded, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        torch.testing.assert_close(passes(twin, x, dy), expected, rtol=0, atol=0)


def test_the_recipe_can_change():
    layer = make_layer("fp8_tensor", "cpu")
    x, dy = make_batch(layer, 17)
    for layer.recipe in RECIPES:
        assert_passes(layer, x, dy, passes(layer, x, dy))


@pytest.mark.parametrize("recipe", ["fp8", "mxfp4", None, ["fp8_row"]])
def test_an_unknown_recipe_lists_the_valid_ones(recipe):
    message = re.escape(f"recipe is {recipe!r}; expected one of {', '.join(RECIPES)}")
    with pytest.raises(sm.FormatError, match=message):
        sm.nn.Linear(4, 4, recipe=recipe)
    with pytest.raises(sm.FormatError, match=message):
        sm.nn.GroupedLinear(2, 4, 4).recipe = recipe


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 5), r"the input has shape \[2, 5\]; expected \[..., 4\]"),
        (torch.ones(()), r"the input has shape \[\]"),
        (torch.ones(4, dtype=BF16), "the input has dtype torch.bfloat16; expected torch.float32"),
        (torch.ones(4).double(), "the input has dtype torch.float64"),
        (torch.ones(4, device="meta"), "the input is on meta; expected cpu"),
        ([1.0] * 4, "the input is a list"),
    ],
)
def test_bad_input(x, message):
    with pytest.raises(sm.FormatError, match=message):
        sm.nn.Linear(4, 3)(x)


def test_derivatives_that_it_lacks_raise():
    layer = make_layer("fp8_row", "cpu")
    x, dy = make_batch(layer, 17)
    (dx,) = torch.autograd.grad(layer(x), x, dy, create_graph=True)
    with pytest.raises(sm.ScalemulError, match="no second derivative"):
        dx.sum().backward()
    (dw,) = torch.autograd.grad(layer(x), layer.weight, dy, create_graph=True)
    with pytest.raises(sm.ScalemulError, match="no second derivative"):
        dw.sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(sm.FormatError, match="tangent"):
        layer(torch.autograd.forward_ad.make_dual(x, x))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(sm.FormatError, match="tangent"):
        layer(x).backward(torch.autograd.forward_ad.make_dual(dy, dy))
