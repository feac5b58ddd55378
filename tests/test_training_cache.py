"""A weight is quantized once between updates, and is never stale after one."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from oracle import assert_same_bits
from replay import captured
from scalemul._ops import quantize_eager
from scalemul._training import weight_cache
from training import assert_passes, every_recipe, make_batch, make_layer, passes


@pytest.fixture
def quantized(monkeypatch):
    """For each new quantized copy of a parameter, a weak reference to its codes."""
    made, allocate = [], quantize_eager.allocate

    def recording(t, storages):
        results = allocate(t, storages)
        made.extend(weakref.ref(q.data) for q in results if t.shape == (160, 288))
        return results

    monkeypatch.setattr(quantize_eager, "allocate", recording)
    return made


@every_recipe
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_micro_batches_share_one_quantizing(recipe, reentrant, quantized, device):
    layer = make_layer(recipe, device)
    optimizer, (x, dy) = torch.optim.AdamW(layer.parameters(), fused=True), make_batch(layer, 17)
    for step in (1, 2):
        for _ in range(3):
            y = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
            y.backward(dy)
        assert len(quantized) == 2 * step  # a copy for each orientation
        optimizer.step()
        assert not any(codes() is not None for codes in quantized)


@every_recipe
def test_an_unchanged_weight_is_not_written_again(recipe, quantized, device):
    layer = make_layer(recipe, device, bias=False)
    x, dy = make_batch(layer, 17)
    layer(x)
    for codes in quantized:
        codes().view(torch.uint8).zero_()
    y, dx, _ = passes(layer, x, dy)
    assert not torch.cat([y, dx], 1).any()


def fused_step_on_one_value(layer):
    layer.weight.grad = torch.zeros_like(layer.weight)
    layer.weight.grad[1, 1] = -50
    torch.optim.SGD([layer.weight], lr=1, fused=True).step()


def compiled_step(layer):
    layer.weight.grad = torch.zeros_like(layer.weight)
    layer.weight.grad[1, 1] = -50
    step = torch.compile(torch.optim.SGD([layer.weight], lr=1).step, backend="eager")
    step()


def assign_data(layer):
    layer.weight.data = layer.weight.data * 3


def assign_parameter(layer):
    layer.weight = torch.nn.Parameter(layer.weight.detach() * 3)


UPDATES = {
    "fused": fused_step_on_one_value,
    "compiled": compiled_step,
    "one value in place": lambda layer: layer.weight.detach()[1, 1].fill_(50),
    "data in place": lambda layer: layer.weight.data.mul_(3),
    "one row of data": lambda layer: layer.weight.data[77].fill_(2),
    "one column of data": lambda layer: layer.weight.data[:, 200].fill_(2),
    "data": assign_data,
    "parameter": assign_parameter,
    "state dict": lambda layer: layer.load_state_dict({"weight": layer.weight * 3}),
    "dtype and back": lambda layer: layer.half().bfloat16(),
}


@pytest.mark.parametrize(
    ("recipe", "update"),
    [
        *(("fp8_tensor", name) for name in UPDATES),
        *((recipe, "data in place") for recipe in ("fp8_row", "fp8_block", "mxfp8")),
    ],
)
def test_no_update_leaves_it_stale(recipe, update, device):
    layer = make_layer(recipe, device, bias=False)
    x, dy = make_batch(layer, 17)
    for _ in range(2):
        passes(layer, x, dy)
        UPDATES[update](layer)
        assert_passes(layer, x, dy, passes(layer, x, dy))


def test_a_write_and_its_undoing(device):
    layer = make_layer("fp8_row", device)
    x, _ = make_batch(layer, 17)
    before = layer(x)
    layer.weight.data.mul_(4)
    assert not torch.equal(layer(x), before)
    layer.weight.data.div_(4)
    assert_same_bits(layer(x), before)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_other_values_that_visit_between_the_two_passes(is_compiled, device):
    """As when a teacher's average is swapped in for one pass."""
    layer = make_layer("fp8_row", device)
    x, dy = make_batch(layer, 17)
    y = (torch.compile(layer, backend="aot_eager", fullgraph=True) if is_compiled else layer)(x)
    layer.weight.data.mul_(-2)
    with torch.no_grad():
        layer(x)
    layer.weight.data.div_(-2)
    assert_passes(layer, x, dy, (y.detach(), *torch.autograd.grad(y, (x, *layer.parameters()), dy)))


def test_a_backward_pass_trusts_the_sample_of_its_own_forward_pass():
    layer, before = make_layer("fp8_row", "cpu"), weight_cache.visits
    for count in (1, 2):
        passes(layer, *make_batch(layer, 17))
        assert weight_cache.visits == before + count


def test_the_sample_is_all_of_a_small_weight_and_meets_every_line_of_a_larger_one():
    cpu = torch.device("cpu")
    for shape in ((1, 1), (3, 5, 7), (64, 128)):
        found = weight_cache._sampled(torch.Size(shape), cpu)
        assert sorted(found.tolist()) == list(range(torch.Size(shape).numel()))
    found = weight_cache._sampled(torch.Size((8192, 4096)), cpu)
    assert (len((found // 4096).unique()), len((found % 4096).unique())) == (8192, 4096)


def test_the_hook_lets_a_whole_step_compile_once():
    layer = make_layer("fp8_tensor", "cpu")
    x, dy = make_batch(layer, 17)
    step = torch.compile(torch.optim.SGD(layer.parameters(), lr=1e-3).step, backend="eager")
    for index in range(3):
        layer(x).backward(dy)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            step()


def test_evaluating_and_training_in_turn(quantized, device):
    layer = make_layer("fp8_block", device).eval()
    x, dy = make_batch(layer, 17)
    with torch.inference_mode():
        first, second = layer(x), layer(x)
    assert len(quantized) == 1  # it needs one orientation
    found = passes(layer.train(), x, dy)
    for y in (first, second):
        assert_same_bits(y, found[0])
    with torch.inference_mode():
        layer(x)
    layer.weight.data.mul_(3)
    assert_passes(layer, x, dy, passes(layer, x, dy))
    with torch.inference_mode():  # which makes a weight that has no version
        assert make_layer("fp8_block", device)(x).isfinite().all()


@every_recipe
def test_without_the_cache_nothing_stays_and_the_bits_are_the_same(recipe, quantized, device):
    layer = make_layer(recipe, device, cache_weight=False)
    x, dy = make_batch(layer, 17)
    y = layer(x)
    assert [codes() for codes in quantized] == [None]
    found = y, *torch.autograd.grad(y, (x, *layer.parameters()), dy)
    layer.cache_weight = True
    torch.testing.assert_close(found, passes(layer, x, dy), rtol=0, atol=0)


def test_the_copies_end_with_their_weight(quantized, device):
    layer = make_layer("fp8_row", device)
    layer(make_batch(layer, 17)[0])
    assert all(codes() is not None for codes in quantized)
    del layer
    gc.collect()
    assert [codes() for codes in quantized] == [None, None]


def test_an_update_between_the_two_passes_raises_as_in_torch():
    layer = make_layer("fp8_row", "cpu")
    x, dy = make_batch(layer, 17)
    y = layer(x)
    layer.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(dy)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["fp8_tensor", "fp8_block"])
def test_a_graph_that_updates_the_weight(recipe):
    layer = make_layer(recipe, "cuda", bias=False)
    x, dy = make_batch(layer, 17)

    def step():
        layer.weight.data.mul_(1.5)
        return passes(layer, x, dy)

    step()
    replay = captured("cuda", step)
    for _ in range(2):
        assert_passes(layer, x, dy, replay())
        assert_passes(layer, x, dy, passes(layer, x, dy))
