"""The expert ops under torch.compile, export, fake tensors, autograd and autocast."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map

import scalemul as sm
from expert_oracle import make_matrix, make_moe, make_offsets
from oracle import assert_same_bits, make_tensor
from preparing import laid_out

SMALL = {"experts": 3, "hidden": 64, "inner": 32}
GPT_OSS = {"activation": "clamped_swiglu", "alpha": 1.5, "limit": 3.0}


def small_moe(name, layout=None, tokens=13, device="cpu", **options):
    call = make_moe(name, tokens, device, biased=True, **SMALL, **options)
    if layout is None:
        return call
    return call.but(
        w_gate_up=laid_out(call.w_gate_up, layout), w_down=laid_out(call.w_down, layout)
    )


def all_three(arguments, offsets):
    x, w, bias = arguments["x"], arguments["w_gate_up"], arguments["gate_up_bias"]
    return (
        sm.moe(**arguments),
        sm.grouped_linear(x, w, offsets, bias, act=arguments["act"]),
        sm.grouped_linear(x.T, x.T, offsets, ragged="k"),
    )


def compiled(function, device="cpu"):
    """Inductor needs a C++ compiler on a CPU, which a test cannot count on."""
    torch.compiler.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [
        ("e4m3_block", None, {"act": "fp8_group", "local_experts": range(1, 4)}),
        ("nvfp4", "swizzled", {"local_experts": (2, 5)}),
        ("mxfp4", "prepared", GPT_OSS),
    ],
)
def test_one_graph_serves_any_tokens(device, name, layout, options):
    function = compiled(all_three, device)
    for tokens, stance in ((13, "default"), (9, "fail_on_recompile")):
        arguments = vars(small_moe(name, layout, tokens, device, **options))
        offsets = make_offsets([2, 0, tokens - 4], device)
        with torch.compiler.set_stance(stance):
            results = function(arguments, offsets)
        tree_map(assert_same_bits, results, all_three(arguments, offsets))


def test_a_batch_of_quantized_tokens_is_compiled_into_out():
    call = small_moe("nvfp4", tokens=12)
    weights, ids = call.weights.view(2, 6, 2), call.ids.view(2, 6, 2)
    call = call.but(x=sm.quantize(call.x.view(2, 6, -1), "nvfp4"), weights=weights, ids=ids)
    out = torch.empty(2, 6, 64)
    assert compiled(sm.moe)(**vars(call), out=out) is out
    assert_same_bits(out, call.run(out_dtype=torch.float32))


def test_compiled_code_obeys_an_override_and_checks_the_routing():
    call, function = small_moe("bf16"), compiled(sm.moe)
    function(**vars(call))
    with sm.kernel_override("torch_mm"), pytest.raises(sm.NoKernelFoundError, match="torch_mm"):
        function(**vars(call))
    with pytest.raises(sm.FormatError, match="ids holds"):
        function(**vars(call.but(ids=call.ids + 1)))


def test_an_exported_program_takes_new_routing():
    call = small_moe("mxfp4", "prepared", **GPT_OSS)

    class Experts(torch.nn.Module):
        def forward(self, x, ids):
            return call.run(x=x, ids=ids)

    program = torch.export.export(Experts(), (call.x, call.ids)).module()
    ids = call.ids.flip(0)
    assert_same_bits(program(call.x, ids), call.run(ids=ids))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_needs_no_bound_on_its_tokens(strict):
    call, offsets = small_moe("bf16"), make_offsets([2, 0, 4])
    gate_up, down = call.w_gate_up, call.w_down

    class Experts(torch.nn.Module):
        def forward(self, x):
            return (
                sm.moe(x, gate_up, down, *sm.route(x[:, :3], 2)),
                sm.grouped_linear(x, gate_up, offsets),
                sm.grouped_linear(x.T, x.T, offsets, ragged="k"),
            )

    shapes = ({0: torch.export.Dim("tokens")},)
    program = torch.export.export(Experts(), (call.x,), dynamic_shapes=shapes, strict=strict)
    run = program.module()
    tree_map(assert_same_bits, run(call.x[:7]), Experts()(call.x[:7]))
    with pytest.raises(sm.FormatError, match="at most 2147483647"):
        compiled(sm.grouped_linear)(call.x[:1].expand(2**31, -1), gate_up, offsets)


@pytest.mark.parametrize("kind", ["fake", "meta"])
@pytest.mark.parametrize(
    ("name", "layout"), [("fp16", None), ("mxfp4", "prepared"), ("nvfp4", "swizzled")]
)
def test_tensors_with_no_memory_give_the_shape(kind, name, layout):
    real = vars(small_moe(name, layout, dtype=torch.float16)), make_offsets([2, 0, 9])
    mode = FakeTensorMode()
    convert = mode.from_tensor if kind == "fake" else lambda t: t.to("meta")
    empty = tree_map(lambda t: convert(t) if isinstance(t, torch.Tensor) else t, real)
    with mode if kind == "fake" else torch.no_grad():
        results = all_three(*empty)
    for result, expected in zip(results, all_three(*real), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert result.is_meta == (kind == "meta")


def test_the_shape_of_a_4_bit_weight_gradient_is_that_of_its_values():
    x, w = make_matrix(32, 64, "mxfp4").T, make_matrix(32, 96, "mxfp4").T
    offsets = make_offsets([5, 20])
    with FakeTensorMode() as mode:
        fakes = tree_map(mode.from_tensor, (x, w, offsets))
        assert sm.grouped_linear(*fakes, ragged="k").shape == (2, 64, 96)


@pytest.mark.parametrize("name", ["fp32", "e4m3_block"])
def test_autocast_casts_as_for_linear_and_leaves_the_routing_weights(name):
    call, offsets = small_moe(name, dtype=torch.float32), make_offsets([2, 0, 9])
    cast = ["x", *(["w_gate_up", "w_down", "gate_up_bias", "down_bias"] if name == "fp32" else [])]
    by_hand = call.but(**{each: getattr(call, each).bfloat16() for each in cast})
    with torch.autocast("cpu", torch.bfloat16):
        results = [all_three(vars(each), offsets) for each in (call, by_hand)]
    for result in results:
        tree_map(assert_same_bits, result, all_three(vars(by_hand), offsets))


def test_a_forward_mode_tangent_is_refused():
    call = small_moe("bf16")
    with forward_ad.dual_level():
        weights = forward_ad.make_dual(call.weights, make_tensor((13, 2), dtype=torch.float32))
        with pytest.raises(sm.FormatError, match="weights has a forward-mode tangent"):
            call.run(weights=weights)
        x = forward_ad.make_dual(call.x, call.x)
        with pytest.raises(sm.FormatError, match="x has a forward-mode tangent"):
            sm.grouped_linear(x, call.w_gate_up, make_offsets([2, 0, 9]))
