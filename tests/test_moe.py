"""`moe` against a plain loop over the experts: formats, activations, shapes and values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import scalemul as sm
from expert_oracle import ACTIVATIONS, ROUTINGS, assert_moe, make_moe, make_stack
from expert_routes import (
    CPU,
    DECODE,
    FORCED,
    PAIRS,
    PLAIN,
    QUANTIZING,
    QUANTIZING_KERNELS,
    REPACKED,
    TILED,
    TILED8,
    TRITON,
    WEIGHT_ONLY,
    WEIGHTS,
    E,
    every_kernel,
    nan_in_new_memory,
    over,
    rebuilt,
)
from oracle import assert_same_bits, make_tensor
from routes import amid_nan, assert_only_nan_around


@over(WEIGHT_ONLY + REPACKED)
def test_every_weight_format(route):
    assert route.check_moe(route.layer()).dtype == torch.bfloat16


@over(QUANTIZING)
def test_act_meets_the_contract_where_h_cannot_round_another_way(route):
    call = route.layer(one_hot=True)
    assert assert_moe(route.moe(call), call) >= 0.5


@over(QUANTIZING)
def test_act_on_random_tokens_stays_well_under_the_noise_of_quantizing(route):
    route.check_moe(route.layer())


@over([*QUANTIZING_KERNELS, CPU.but("int8_row", "int8_row"), CPU.but("nvfp4", "nvfp4")])
def test_x_that_is_quantized_already_gives_the_bits_of_act(route):
    call = route.layer()
    out = route.check_moe(call.but(x=sm.quantize(call.x, route.act), act=None))
    assert_same_bits(out, route.moe(call))


@over([CPU, TRITON, DECODE, TILED])
@pytest.mark.parametrize("activation", ["geglu", "geglu_tanh"])
def test_geglu_in_fp16(route, activation):
    """In BF16 the two forms differ by less than the contract."""
    route.check_moe(route.layer(activation=activation, dtype=torch.float16))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("act", [None, "int8_group"])
def test_every_activation_in_fp32_with_biases(activation, act):
    options = {"activation": activation, "dtype": torch.float32, "biased": True}
    CPU.check_moe(make_moe("int8_block", act=act, one_hot=act is not None, **options))


def gpt_oss(route):
    """As its 2880 do, both sizes end half way through a run of 128, if the format lets them."""
    sizes = {"experts": 9, "top_k": 4, "hidden": 320, "inner": 192 if route.act is None else 256}
    return route.layer(activation="clamped_swiglu", biased=True, **sizes)


@over([*(route.but("mxfp4") for route in (CPU, TRITON, DECODE, TILED)), TILED8])
def test_the_layer_of_gpt_oss(route):
    call = gpt_oss(route)
    call = call.but(x=call.x * 4)  # so that many values are clamped
    out = route.check_moe(call)
    assert_same_bits(route.moe(call.but(alpha=1.702, limit=7.0)), out)
    route.check_moe(call.but(alpha=0.8, limit=2.5))


@pytest.mark.parametrize("missing", ["gate_up_bias", "down_bias"])
def test_one_bias_without_the_other(missing):
    CPU.check_moe(CPU.layer(biased=True).but(**{missing: None}))


@every_kernel
@pytest.mark.parametrize(("hidden", "inner"), [(416, 160), (128, 32), (4160, 128)])
def test_sizes_that_end_inside_a_block(route, hidden, inner):
    """With I = 160, the first rows of up share their scales with the last of gate."""
    with route.unless_refused():
        route.check_moe(route.layer(hidden=hidden, inner=inner))


@over([CPU, TRITON])
@pytest.mark.parametrize(("tokens", "hidden", "inner"), [(1, 1, 1), (3, 5, 2), (9, 131, 67)])
def test_sizes_that_fit_no_tile(route, tokens, hidden, inner):
    route.check_moe(route.layer(tokens, hidden=hidden, inner=inner, dtype=torch.float32))


@over([CPU, PLAIN])
def test_the_type_of_the_result_and_of_the_routing(route):
    call = route.layer()
    out = route.check_moe(call, out_dtype=torch.float32)
    assert_same_bits(out.bfloat16(), route.moe(call))  # the same sum, but not rounded
    route.check_moe(call.but(weights=call.weights.bfloat16(), ids=call.ids.long()))


@over([CPU, CPU.but("fp8_block", "fp8_group"), DECODE])
def test_leading_dimensions(route):
    call = route.layer(18)
    batched = {name: getattr(call, name).unflatten(0, (2, 9)) for name in ("x", "weights", "ids")}
    assert_same_bits(route.moe(call.but(**batched)), route.check_moe(call).unflatten(0, (2, 9)))
    route.check_moe(call.but(x=call.x[4], weights=call.weights[4], ids=call.ids[4]))


@every_kernel
def test_aligned_views_of_every_operand(route):
    call = route.layer()
    views = {
        name: rebuilt(w, data=amid_nan(w.data), scale=amid_nan(w.scale, margin=1, step=2))
        for name, w in (("w_gate_up", call.w_gate_up), ("w_down", call.w_down))
    }
    views |= {"weights": amid_nan(call.weights, 1, 2), "ids": call.ids.T.contiguous().T}
    out = amid_nan(torch.full_like(call.x, torch.nan))
    assert route.moe(call.but(x=amid_nan(call.x), **views), out=out) is out
    assert_moe(out, call)
    assert_only_nan_around(out)


@over([CPU, CPU.but("bf16"), PLAIN])
def test_views_that_are_not_aligned(route):
    call = route.layer(biased=True)
    names = "x", "gate_up_bias", "down_bias"
    views = {name: amid_nan(getattr(call, name), margin=1, step=2) for name in names}
    if route.name == "bf16":  # transformers holds its experts as [E, K, N]
        views |= {name: getattr(call, name).mT.contiguous().mT for name in ("w_gate_up", "w_down")}
    out = torch.full_like(call.x, torch.nan).T.contiguous().T
    route.check_moe(call.but(weights=call.weights[:1].expand_as(call.weights), **views), out=out)


@over(FORCED)
def test_stacks_that_start_inside_a_block(route):
    call = route.layer()
    (_, hidden, inner), shards = call.w_down.shape, {}
    for name, n, k in (("w_gate_up", 2 * inner, hidden), ("w_down", hidden, inner)):
        whole = make_stack(E + 1, n + 64, k + 64, route.name, route.device)
        shards[name] = whole.narrow(0, 1, E).narrow(1, 64, n).narrow(2, 64, k)
    with route.unless_refused():
        route.check_moe(call.but(**shards))


@every_kernel
def test_out_may_be_x(route):
    call = route.layer()
    expected = route.moe(call)
    assert_same_bits(route.moe(call, out=call.x), expected)


@over([CPU, CPU.but("fp8_block", "fp8_group"), TRITON, TILED])
def test_nothing_to_do(route):
    call = route.layer(biased=True)
    for shape in ((0,), (2, 0)):
        parts = {name: getattr(call, name)[:0] for name in ("x", "weights", "ids")}
        empty = call.but(**{name: t.reshape(*shape, t.shape[1]) for name, t in parts.items()})
        assert route.moe(empty).shape == empty.x.shape
    with nan_in_new_memory():
        no_choices = route.moe(call.but(weights=call.weights[:, :0], ids=call.ids[:, :0]))
    assert_same_bits(no_choices, torch.zeros_like(call.x))


@every_kernel
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_token_that_is_not_finite_leaves_the_others_alone(route, poison):
    assert_poison_stays_in_its_row(route, route.layer(), poison)


@over(route.but("mxfp4") for route in (CPU, TRITON, DECODE, TILED))
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_the_clamps_do_not_hide_a_nan(route, poison):
    assert_poison_stays_in_its_row(route, gpt_oss(route), poison)


def assert_poison_stays_in_its_row(route, call, poison):
    clean = route.moe(call)
    for row, column in ((0, 0), (7, 200), (-1, -1)):
        x = call.x.clone()
        x[row, column] = poison
        out = route.moe(call.but(x=x))
        assert not out[row].isfinite().any()
        out[row] = clean[row]
        assert_same_bits(out, clean)


@over([*(CPU.but(name, name) for name in ("fp8_tensor", "nvfp4")), TRITON.but("nvfp4", "nvfp4")])
def test_a_nan_token_spoils_no_scale_that_tokens_share(route):
    call = route.layer()
    call.x[3] = 0
    clean = route.moe(call)
    call.x[3] = torch.nan
    out = route.moe(call)
    assert out[3].isnan().all()
    out[3] = clean[3]
    assert_same_bits(out, clean)


@every_kernel
def test_a_token_or_an_expert_of_zeros_gives_exact_zeros(route):
    call = route.layer()
    dense = call.w_gate_up.dequantize()
    call.x[::3] = dense[2] = 0
    call.ids[1] = 2
    out = route.check_moe(call.but(w_gate_up=sm.quantize(dense, route.name)))
    assert not out[::3].any()
    assert not out[1].any()


@every_kernel
def test_gates_far_past_the_range_of_exp(route):
    call = route.layer()
    gate_up, down = call.w_gate_up, call.w_down
    gate_up, down = (rebuilt(w, scale=w.scale * 2.0**e) for w, e in ((gate_up, 20), (down, -30)))
    route.check_moe(call.but(w_gate_up=gate_up, w_down=down))


@over([CPU, TRITON, DECODE, TILED])
def test_gate_and_up_may_pass_the_range_of_fp16(route):
    call = route.layer(activation="geglu", dtype=torch.float16)
    scale = call.w_gate_up.scale.clone()
    scale[:, :2] *= 2.0**17
    scale[:, 2:] *= 2.0**-17
    route.check_moe(call.but(w_gate_up=rebuilt(call.w_gate_up, scale=scale)))


@given(
    name=st.sampled_from(WEIGHTS),
    tokens=st.integers(1, 12),
    sizes=st.tuples(*[st.integers(8, 80).map(lambda half: 2 * half)] * 2),
    experts=st.integers(3, 6),
    top_k=st.integers(1, 3),
    routing=st.sampled_from(ROUTINGS),
    activation=st.sampled_from(ACTIVATIONS),
    biased=st.booleans(),
    quantizes=st.booleans(),
)
def test_any_layer(name, tokens, sizes, quantizes, **options):
    """In FP32, since among so few values three roundings to BF16 need not average out."""
    options |= {"act": PAIRS.get(name) if quantizes else None, "dtype": torch.float32}
    name = "fp32" if name == "bf16" else name
    CPU.check_moe(make_moe(name, tokens, hidden=sizes[0], inner=sizes[1], **options))


WRONG = {
    "h is not quantized": lambda call: call.but(
        x=sm.quantize(call.x, call.act).dequantize(), act=None
    ),
    "another activation": lambda call: call.but(activation="geglu"),
    "weights change places": lambda call: call.but(weights=call.weights.flip(1)),
    "a slight bias": lambda call: call.but(down_bias=make_tensor((E, 384)) / 4),
}


@pytest.mark.parametrize("fault", WRONG)
@pytest.mark.parametrize("one_hot", [False, True])
def test_the_oracle_catches(fault, one_hot):
    call = make_moe("int8_block", act="int8_group", one_hot=one_hot)
    out = WRONG[fault](call).run(out_dtype=torch.bfloat16)
    with pytest.raises(AssertionError):
        assert_moe(out, call)
