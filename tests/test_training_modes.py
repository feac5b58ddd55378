"""The training layers under autocast, GradScaler, checkpointing and torch.compile."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import scalemul as sm
from expert_oracle import make_offsets
from scalemul._ops import matmul_eager, quantize_eager
from training import BF16, K, N, assert_passes, every_recipe, make_batch, make_layer, passes

FP32 = torch.float32


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@every_recipe
@pytest.mark.parametrize(("x_dtype", "dtype"), [(FP32, BF16), (BF16, BF16), (FP32, torch.float16)])
def test_autocast_quantizes_the_wide_parameter(recipe, x_dtype, dtype, device):
    layer = make_layer(recipe, device, dtype=FP32)
    x, dy = make_batch(layer, 384, x_dtype)
    with torch.autocast(device, dtype):
        found = passes(layer, x, dy.to(dtype))
    assert [t.dtype for t in found] == [dtype, x_dtype, FP32, FP32]
    assert_passes(layer, x, dy.to(dtype), found)


@every_recipe
def test_grad_scaler_skips_the_steps_that_overflow(recipe, device):
    model = torch.nn.Sequential(
        *(make_layer(recipe, device, n=K, dtype=FP32, bias=False) for _ in range(2))
    )
    x, _ = make_batch(model[0], 384)
    before = [p.detach().clone() for p in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-30)
    for overflows in (True, False):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        assert [p.grad.isfinite().all() for p in model.parameters()] == [not overflows] * 2
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2.0**10
        assert list(map(torch.equal, model.parameters(), before)) == [overflows] * 2


@every_recipe
def test_checkpointing_changes_no_bit(recipe, device):
    layer = make_layer(recipe, device)
    x, dy = make_batch(layer, 17)

    def block(x):
        return layer(x * 2).relu_()

    found = passes(layer, x, dy, call=lambda x: checkpoint(block, x, use_reentrant=False))
    assert_same(found, passes(layer, x, dy, call=block))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_zeros_with_no_memory_reach_no_kernel(is_frozen, device, monkeypatch):
    """The gradient of `sgn` is such a tensor. Only a GPU would fault on its address."""
    layer = make_layer("fp8_row", device)
    x, _ = make_batch(layer, 17)
    y = sm.linear(x, sm.quantize(layer.weight.detach(), "fp8_row")) if is_frozen else layer(x)
    module, name = (matmul_eager, "multiply") if is_frozen else (quantize_eager, "run")
    launch, addresses = getattr(module, name), []
    monkeypatch.setattr(
        module, name, lambda t, *rest: addresses.append(t.data_ptr()) or launch(t, *rest)
    )
    y.sgn().sum().backward()
    if is_frozen:  # as in a user's own backward pass
        assert not sm.linear(
            torch._efficientzerotensor(3, K, device=device), x.detach().float()
        ).any()
    assert min(addresses) > 0
    assert not x.grad.any()


def test_enable_grad_records_nothing_in_inference_mode():
    layer = make_layer("fp8_row", "cpu")
    x, _ = make_batch(layer, 17)
    for call in (layer, lambda x: sm.linear(x, layer.weight)):
        with torch.inference_mode(), torch.enable_grad():
            y = call(x)
        assert not y.requires_grad
        assert_same(y, call(x))


def test_vmap_trains_a_stack_of_layers():
    layer = make_layer("fp8_row", "cpu", bias=False)
    x, dy = make_batch(layer, 17)
    weights = torch.stack([-layer.weight, layer.weight]).detach().requires_grad_()
    y = torch.vmap(lambda w: torch.func.functional_call(layer, {"weight": w}, x))(weights)[1]
    dx, dw = torch.autograd.grad(y, (x, weights), dy)
    assert_passes(layer, x, dy, (y.detach(), dx, dw[1]))


def compiled(function, device, **options):
    """Inductor needs a C++ compiler on a CPU, which a test cannot count on."""
    torch.compiler.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@every_recipe
def test_one_graph_serves_every_token_count_and_sees_updates(recipe, device):
    layer = make_layer(recipe, device, bias=False)

    def block(x):
        return layer(x * 2) * 4

    fast = compiled(block, device, dynamic=True)
    for index, m in enumerate((67, 128, 150)):  # a single block of 128 would get its own graph
        x, dy = (t.detach().view(2, m, -1).clone() for t in make_batch(layer, 2 * m))
        x.requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            for _ in range(2):  # the second finds the weight quantized
                assert_same(passes(layer, x, dy, call=fast), passes(layer, x, dy, call=block))
        layer.weight.data.mul_(1.5)


@pytest.mark.parametrize("recipe", ["fp8_block", "mxfp8"])
def test_a_compiled_grouped_layer_with_autocast_and_a_checkpoint(recipe, device):
    layer = make_layer(recipe, device, groups=3, dtype=FP32)
    (x, dy), offsets = make_batch(layer, 150), make_offsets([5, 0, 140], device)

    def block(x, offsets):
        with torch.autocast(device, BF16):
            return checkpoint(layer, x, offsets, use_reentrant=False)

    found = passes(layer, x, dy.bfloat16(), offsets, call=compiled(block, device))
    assert_same(found, passes(layer, x, dy.bfloat16(), offsets, call=block))


@pytest.mark.gpu
def test_compiled_into_cuda_graphs():
    layer = make_layer("fp8_block", "cuda", bias=False)
    x, dy = make_batch(layer, 384)
    fast = compiled(layer, "cuda", mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_passes(layer, x, dy, passes(layer, x, dy, call=fast))
        layer.weight.data.mul_(1.5)


@every_recipe
@pytest.mark.parametrize("groups", [None, 3])
def test_the_ops_keep_to_their_schemas_and_fakes(recipe, groups, device):
    layer = make_layer(recipe, device, groups=groups)
    (x, dy), offsets = make_batch(layer, 17), groups and make_offsets([5, 0, 12], device)
    x, weight, checks = x.detach(), layer.weight.detach(), ("test_schema", "test_faketensor")
    arguments = x, weight, None, offsets, recipe, BF16, True, True, True
    torch.library.opcheck(torch.ops.scalemul._train_forward, arguments, test_utils=checks)
    _, *saved = torch.ops.scalemul._train_forward(*arguments)
    arguments = dy, *saved, weight, offsets, recipe, True
    torch.library.opcheck(torch.ops.scalemul._train_backward, arguments, test_utils=checks)


def test_a_program_that_was_exported_without_gradients_refuses_them():
    layer, x = sm.nn.Linear(K, N), torch.ones(3, K)
    with torch.no_grad():
        program = torch.export.export(layer, (x,)).module()
    assert_same(program(x), layer(x))
    with pytest.raises(sm.ScalemulError, match="kept no input"):
        program(x).sum().backward()
