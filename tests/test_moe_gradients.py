"""The backward passes of `moe` and `route`, against float64."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import scalemul as sm
from expert_oracle import ACTIVATIONS, DENSE, make_moe
from gradients import (
    EVERY_WEIGHT,
    assert_gradients,
    assert_only_views_of,
    compiled,
    exact_moe,
    gradients,
    learnt,
    saved_tensors,
    twins,
)
from oracle import assert_same_bits, make_tensor
from preparing import laid_out

FP32 = torch.float32
BF16_ERROR = 1e-2  # the gradient is rounded to BF16 five times on its way to x


def operands_of(call):
    return call.x, call.w_gate_up, call.w_down, call.weights, call.gate_up_bias, call.down_bias


def make_call(name, device="cpu", tokens=13, **options):
    sizes = {"experts": 3, "hidden": 160, "inner": 48, "dtype": DENSE.get(name, torch.bfloat16)}
    call = make_moe(name, tokens, device, **sizes | {"biased": True} | options)
    learnt(*operands_of(call))
    return call


def gradient_for(call):
    return make_tensor(call.x.shape, call.ids.device, seed=9)


def assert_moe_gradients(y, call, tolerance, **options):
    grad, leaves = gradient_for(call), twins(*operands_of(call))
    found = gradients(y, operands_of(call), grad, **options)
    assert_gradients(found, gradients(exact_moe(call, *leaves), leaves, grad), tolerance)
    return found


@pytest.mark.parametrize(("name", "layout"), EVERY_WEIGHT + [(name, None) for name in DENSE])
def test_every_format_keeps_only_its_inputs_and_repeats_its_bits(name, layout, device):
    sizes = {"hidden": 256, "inner": 256} if layout == "prepared" else {}
    held = call = make_call(name, device, routing="skewed", **sizes)
    if layout:
        held = call.but(**{w: laid_out(getattr(call, w), layout) for w in ("w_gate_up", "w_down")})
    with saved_tensors() as saved:
        y = held.run()
    assert_only_views_of(saved, *operands_of(held), call.ids)
    with torch.no_grad():
        assert_same_bits(y.detach(), held.run())
    found = assert_moe_gradients(
        y, call, BF16_ERROR if y.dtype == torch.bfloat16 else 2e-3, retain_graph=True
    )
    assert not found[-1][1].any()  # no token chose this expert
    again = gradients(y, operands_of(call), gradient_for(call))
    for first, second in zip(found, again, strict=True):
        assert_same_bits(second.contiguous(), first.contiguous())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_with_leading_dimensions(activation, device):
    options = {"alpha": 1.3, "limit": 0.7} if activation == "clamped_swiglu" else {}
    call = make_call("fp32", device, 12, activation=activation, routing="twice", **options)
    call = call.but(
        **{name: getattr(call, name).view(3, 4, -1) for name in ("x", "weights", "ids")}
    )
    assert_moe_gradients(call.run(), call, 1e-3)


@pytest.mark.parametrize("is_quantized", [False, True], ids=["act", "quantized x"])
@pytest.mark.parametrize("act", ["fp8_group", "fp8_block", "int8_tensor", "mxfp8", "nvfp4"])
def test_the_backward_pass_meets_the_codes_that_the_forward_did(act, is_quantized, device):
    """Tokens that go to no local expert hold the peaks, and so set any scale that rows share."""
    call = make_call("fp32", device, 150, act=act, local_experts=(2, 5))
    call.ids.add_(2)[::7] = 0
    call.x.detach()[::7] *= 1.37
    if is_quantized:
        call = call.but(x=sm.quantize(call.x.detach(), act), act=None)
    # A GPU's sums move some of h to the next code. Other scales would move all of it.
    assert_moe_gradients(call.run(), call, 2e-3 if device == "cpu" else 3e-2)


@pytest.mark.parametrize("act", ["auto", "fp8_group"])
def test_act_with_quantized_stacks(act, device):
    call = make_call("fp8_block", device, act=act)
    assert_moe_gradients(call.run(), call.but(act=None) if act == "auto" else call, 4e-2)


def test_tokens_whose_blocks_run_down_the_rows():
    call = make_call("mxfp8", tokens=40, dtype=FP32)
    x = sm.quantize(call.x.detach(), "mxfp8", dim=-2)
    y = call.run(x=x, out_dtype=FP32)
    (found,) = gradients(y, [call.weights], gradient_for(call))
    # The layer is linear in its weights.
    expected = (y.double() * gradient_for(call)).sum(1)
    assert_gradients([(found * call.weights).sum(1)], [expected], 1e-4)


def test_other_experts_slots_get_zeros_whatever_they_hold(device):
    call = make_call("mxfp4", device, local_experts=(4, 7))
    call.ids.add_(4)
    call.ids[0], call.ids[1, 0] = -1, 7
    call.x.detach()[0], call.weights.detach()[0], call.weights.detach()[1, 0] = [torch.nan] * 3
    x, weights, *_ = assert_moe_gradients(call.run(), call, BF16_ERROR)
    assert not torch.cat([x[0], weights[0], weights[1, :1]]).any()


@pytest.mark.parametrize(
    "name", ["x", "w_gate_up", "w_down", "weights", "gate_up_bias", "down_bias"]
)
def test_each_operand_alone(name):
    call = make_call("fp32")
    for t in operands_of(call):
        t.requires_grad_(t is getattr(call, name))
    assert len(assert_moe_gradients(call.run(), call, 1e-3)) == 1


@pytest.mark.parametrize("name", ["bf16", "nvfp4"])
def test_operands_that_were_made_in_inference_mode(name, device):
    with torch.inference_mode():
        call = make_call(name, device)
        logits, stacks = call.x[:, :3].detach().clone(), (call.w_gate_up, call.w_down)
        for t in learnt(*stacks, call.weights):
            t.requires_grad_(False)
    call = call.but(x=call.x.detach().clone().requires_grad_())
    assert len(assert_moe_gradients(call.run(), call, BF16_ERROR)) == 3
    bias = torch.zeros(3, device=device, requires_grad=True)
    assert_same_bits(sm.route(logits, 2, correction_bias=bias)[0].detach(), sm.route(logits, 2)[0])


@pytest.mark.parametrize("is_strict", [False, True])
def test_exported_experts_with_static_scales_keep_their_gradients(is_strict):
    call = make_call("fp8_tensor", biased=False)
    layer = sm.nn.QuantExperts(call.w_gate_up, call.w_down, act="fp8_tensor")
    layer.gate_up.input_scale = layer.down.input_scale = 0.25
    inputs, grad = (call.x, call.ids, call.weights), gradient_for(call)
    y = torch.export.export(layer, inputs, strict=is_strict).module()(*inputs)
    found, expected = (gradients(each, inputs, grad) for each in (y, layer(*inputs)))
    assert_gradients(found, twins(*expected), 5e-3)


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0)])
@pytest.mark.parametrize(("name", "act"), [("bf16", "fp8_tensor"), ("mxfp4", None)])
def test_no_tokens_or_no_choices_give_zero_gradients(name, act, tokens, top_k, device):
    call = make_call(name, device, tokens, top_k=top_k, act=act)
    call.run().sum().backward()
    for t in learnt(*operands_of(call)):
        assert_same_bits(t.grad.abs(), torch.zeros_like(t))


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_inf_or_nan_in_a_gradient_stays_visible_in_its_own_token(value, device):
    call = make_call("fp8_block", device, act="fp8_group")
    (grad := gradient_for(call))[5, 3] = value
    x, weights, *biases = gradients(call.run(), operands_of(call), grad)
    for one in (x, weights):
        assert (~one.isfinite()).any(1).nonzero().tolist() == [[5]]
    assert not any(one.isfinite().all() for one in biases)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_router_that_reads_x_under_autocast_and_checkpointing(is_reentrant, device):
    call, hooks = make_call("mxfp4", device, dtype=FP32), []
    call.x.register_hook(hooks.append)

    def layer(x):
        weights, ids = sm.route(3 * x[:, :3], 2)
        return call.run(x=x, weights=weights, ids=ids)

    with torch.autocast(device, torch.bfloat16):
        y = checkpoint(layer, call.x, use_reentrant=is_reentrant)
    y.backward(grad := gradient_for(call))
    assert (y.dtype, len(hooks)) == (torch.bfloat16, 1)
    x, gate_up, down, _, *biases = twins(*operands_of(call))
    weights, ids = (3 * x[:, :3]).softmax(1).topk(2)
    y = exact_moe(call.but(ids=ids), x, gate_up, down, weights, *biases)
    assert_gradients([call.x.grad], gradients(y, [x], grad), BF16_ERROR)


@pytest.mark.parametrize("name", ["fp32", "nvfp4"])
def test_second_derivatives_through_out(name):
    call = make_call(name, dtype=FP32)

    def of_a_penalty(y, leaves):
        (first,) = gradients(y, leaves[:1], gradient_for(call), create_graph=True)
        return gradients(first.square().sum(), leaves[:-1], torch.ones(()))

    found = of_a_penalty(call.run(out=torch.empty(13, 160)), operands_of(call))
    leaves = twins(*operands_of(call))
    assert_gradients(found, of_a_penalty(exact_moe(call, *leaves), leaves), 1e-4)


@pytest.mark.parametrize(("name", "act"), [("mxfp4", None), ("fp32", "fp8_tensor")])
def test_one_compiled_graph_serves_every_count_and_keeps_no_product(name, act, device):
    function = compiled(sm.moe, dynamic=True)
    for tokens, stance in ((13, "default"), (29, "fail_on_recompile")):
        call = make_call(name, device, tokens, act=act)
        with torch.compiler.set_stance(stance), saved_tensors() as saved:
            y = function(**vars(call))
        assert not any(t.shape[0] == 2 * tokens and t.shape[-1] >= 48 for t in saved if t.ndim == 2)
        assert_moe_gradients(y, call, BF16_ERROR if act is None else 3e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "act"), [("mxfp4", None), ("fp8_block", "fp8_tensor")])
def test_inductor_compiles_a_routed_layer_and_its_gradients(name, act):
    call = make_call(name, "cuda", 40, act=act)
    others = {key: each for key, each in vars(call).items() if key not in ("x", "weights", "ids")}

    def layer(x):
        weights, ids = sm.route(x[:, :3], 2, renormalize=True)
        return sm.moe(x, weights=weights, ids=ids, **others)

    leaves, grad = (call.x, call.gate_up_bias, call.down_bias), gradient_for(call)
    found = gradients(compiled(layer, "inductor")(call.x), leaves, grad)
    assert_gradients(found, twins(*gradients(layer(call.x), leaves, grad)), 2 * BF16_ERROR)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bf16", "mxfp4"])
def test_a_backward_pass_reads_nothing_on_the_host(name):
    call = make_call(name, "cuda")
    y, grad = call.run(), gradient_for(call)
    expected = gradients(y, operands_of(call), grad, retain_graph=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = gradients(y, operands_of(call), grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, found, expected))


def exact_weights(logits, ids, scoring, renormalize, scale):
    scores = logits.softmax(-1) if scoring == "softmax" else 1 / (1 + (-logits).exp())
    weights = scores.gather(-1, ids.long().cpu())
    return scale * (weights / weights.sum(-1, keepdim=True) if renormalize else weights)


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_route_passes_its_weights_gradient_to_the_logits(scoring, renormalize, is_grouped, device):
    dtype = torch.bfloat16 if is_grouped else FP32
    logits, bias = 3 * make_tensor((2, 7, 12), device, dtype), make_tensor(12, device, FP32, seed=2)
    logits[..., 5] = -torch.inf if scoring == "softmax" else -80
    learnt(logits, bias)
    choice = {"groups": 4, "top_groups": 2, "correction_bias": bias} if is_grouped else {}
    options = {"scoring": scoring, "renormalize": renormalize, "scale": 2.5}
    weights, ids = sm.route(logits, 3, **options, **choice)
    weights.backward(grad := make_tensor((2, 7, 3), device, FP32, seed=3))
    (twin,) = twins(logits)
    expected = gradients(exact_weights(twin, ids, **options), [twin], grad)
    assert_gradients([logits.grad], expected, 5e-3 if is_grouped else 1e-5)
    assert bias.grad is None  # it only sways the choice


def test_route_compiles_with_gradients_and_has_second_derivatives():
    function, options = compiled(sm.route, dynamic=True), ("softmax", True, 1.0)
    for tokens, run in ((5, function), (9, function), (0, sm.route), (4, sm.route)):
        (logits,) = learnt(make_tensor((tokens, 8), dtype=FP32))
        weights, ids = run(logits, 3, renormalize=True)
        (twin,), grad = twins(logits), make_tensor((tokens, 3), dtype=FP32, seed=2)
        found = gradients(weights, [logits], grad, create_graph=run is sm.route)
        expected = gradients(exact_weights(twin, ids, *options), [twin], grad, create_graph=True)
        assert_gradients(found, expected, 1e-5)
    grad = make_tensor((4, 8), dtype=FP32, seed=3)
    assert_gradients(
        gradients(found[0], [logits], grad), gradients(expected[0], [twin], grad), 1e-5
    )


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_route_hides_no_nan(scoring):
    logits, grad = make_tensor((4, 8), dtype=FP32), torch.ones(4, 2)
    logits[1, 6], grad[2, 0] = torch.nan, torch.inf
    (found,) = gradients(sm.route(*learnt(logits), 2, scoring=scoring)[0], [logits], grad)
    assert found.isfinite().all(1).tolist() == [True, False, False, True]
