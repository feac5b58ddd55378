"""`nn.GroupedLinear`: its three products, with group sizes that only the device knows."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import scalemul as sm
from expert_oracle import assert_grouped, assert_grouped_k, make_offsets, spans_of
from expert_routes import nan_in_new_memory, no_synchronizing
from oracle import assert_same_bits
from replay import captured
from training import K, N, every_recipe, make_batch, make_layer, operands, passes, saved_bytes

COUNTS = [5, 0, 130, 162, 0]


def assert_grouped_passes(layer, x, dy, offsets, found):
    (y, dx, dw, db), spans = found, spans_of(offsets, len(x))
    x, dy = x.detach().clone(), dy.clone()
    x[spans[-1].stop :], dy[spans[-1].stop :] = 0, 0
    forward, for_x, for_weight = operands(layer.recipe, x, layer.weight, dy)
    assert_grouped(y, *forward, offsets, layer.bias)
    assert_grouped(dx, *for_x, offsets)
    assert_grouped_k(dw, *for_weight, offsets)
    assert_grouped_k(db[:, None], torch.ones_like(dy[:, :1].T), dy.T, offsets)


@every_recipe
@pytest.mark.parametrize(
    ("counts", "unused", "n", "k"),
    [(COUNTS, 7, N, K), ([0, 1, 0], 0, N, K), ([16, 1], 0, 37, 131), ([0, 0], 17, N, K)],
    ids=str,
)
def test_the_three_products(recipe, counts, unused, n, k, device):
    layer = make_layer(recipe, device, groups=len(counts), n=n, k=k)
    (x, dy), offsets = make_batch(layer, sum(counts) + unused), make_offsets(counts, device)
    for t in (x.data, dy):  # what lies past the last group sways nothing
        t[sum(counts) :: 2], t[sum(counts) + 1 :: 2] = torch.nan, 1e30
    with nan_in_new_memory():
        found = passes(layer, x, dy, offsets)
    assert_grouped_passes(layer, x, dy, offsets, found)


@every_recipe
def test_an_empty_group_gets_zeros_even_beside_a_nan(recipe, device):
    layer = make_layer(recipe, device, groups=len(COUNTS))
    (x, dy), offsets = make_batch(layer, 304), make_offsets(COUNTS, device)
    dy[5, 9] = torch.nan
    _, dx, dw, db = passes(layer, x, dy, offsets)
    assert not torch.cat([dx[5], dw[2, 9], db[2, 9:10]]).isfinite().any()
    assert not dw[[1, 4]].any()
    assert not db[[1, 4]].any()


@every_recipe
def test_no_tokens(recipe, device):
    layer = make_layer(recipe, device, groups=2)
    with nan_in_new_memory():
        y, dx, dw, db = passes(layer, *make_batch(layer, 0), make_offsets([0, 0], device))
    assert (y.shape, dx.shape) == ((0, N), (0, K))
    assert_same_bits(dw, torch.zeros_like(layer.weight))
    assert_same_bits(db, torch.zeros_like(layer.bias))


def test_any_offsets_and_a_transposed_input(device):
    layer = make_layer("fp8_block", device, groups=5)
    x, dy = make_batch(layer, 304)
    x = x.detach().T.contiguous().T.requires_grad_()

    @settings(max_examples=10)
    @given(st.lists(st.integers(0, 304), min_size=5, max_size=5).map(sorted))
    def check(ends):
        offsets = torch.tensor(ends, dtype=torch.int32, device=device)
        assert_grouped_passes(layer, x, dy, offsets, passes(layer, x, dy, offsets))

    check()


@every_recipe
def test_it_saves_the_quantized_input(recipe):
    layer = make_layer(recipe, "cpu", groups=5)
    x, _ = make_batch(layer, 384)
    assert x.nbytes / 2 < saved_bytes(layer, x, make_offsets(COUNTS, "cpu")) <= 0.55 * x.nbytes


@pytest.mark.gpu
@every_recipe
def test_the_host_reads_nothing_and_a_graph_replays_with_any_offsets(recipe):
    layer = make_layer(recipe, "cuda", groups=5)
    (x, dy), offsets = make_batch(layer, 304), make_offsets(COUNTS, "cuda")
    with no_synchronizing():
        first, second = (passes(layer, x, dy, offsets) for _ in range(2))
    replay = captured("cuda", lambda: passes(layer, x, dy, offsets))
    for again in (second, replay()):
        torch.testing.assert_close(again, first, rtol=0, atol=0)
    for ends in ([0, 0, 0, 0, 304], [200, 4, 250, -3, 100], [-(2**31), 9, 2**31 - 1, 5, 10**6]):
        offsets.copy_(torch.tensor(ends))
        assert_grouped_passes(layer, x, dy, offsets, replay())


def test_its_parameters():
    layer = sm.nn.GroupedLinear(3, 400, 50, recipe="mxfp8", cache_weight=False)
    shapes = {name: t.shape for name, t in layer.state_dict().items()}
    assert shapes == {"weight": (3, 50, 400), "bias": (3, 50)}
    assert all(0.045 < t.abs().max() <= 0.05 for t in layer.parameters())
    assert repr(layer) == (
        "GroupedLinear(groups=3, in_features=400, out_features=50, bias=True, recipe=mxfp8, "
        "cache_weight=False)"
    )
    assert sm.nn.GroupedLinear(3, 4, 5, bias=False).bias is None
    with pytest.raises(sm.FormatError, match="groups is 0; expected a size of 1 or more"):
        sm.nn.GroupedLinear(0, 4, 5)


@pytest.mark.parametrize(
    ("shape", "offsets", "message"),
    [
        (
            (2, 3, 4),
            torch.tensor([1, 2]).int(),
            r"the input has shape \[2, 3, 4\]; expected \[M, 4",
        ),
        ((3, 4), torch.tensor([1, 2]), "offsets has dtype torch.int64; expected torch.int32"),
        ((3, 4), torch.tensor([1, 2, 3]).int(), r"offsets has shape \[3\]; expected \[2\]"),
        ((3, 4), torch.tensor([2, 1]).int(), r"offsets\[1\] is 1; expected 2 to 3"),
        ((3, 4), [1, 2], "offsets is a list"),
        ((3, 4), None, "offsets is"),
    ],
)
def test_bad_input(shape, offsets, message):
    with pytest.raises(sm.FormatError, match=message):
        sm.nn.GroupedLinear(2, 4, 5)(torch.ones(shape), offsets)


def test_a_weight_that_is_no_stack():
    layer = sm.nn.GroupedLinear(2, 4, 5, bias=False)
    layer.weight = torch.nn.Parameter(layer.weight[0])
    with pytest.raises(sm.FormatError, match=r"the weight has shape \[5, 4\]; expected \[groups"):
        layer(torch.ones(3, 4), torch.tensor([1, 3]).int())
