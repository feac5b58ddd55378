"""`moe` under any routing, and with only some of the experts."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from expert_oracle import ROUTINGS, assert_moe
from expert_routes import (
    CPU,
    DECODE,
    DENSE_KERNELS,
    KERNELS,
    TILED,
    TILED8,
    TRITON,
    E,
    every_gpu_kernel,
    every_kernel,
    nan_in_new_memory,
    over,
    rebuilt,
)
from oracle import assert_same_bits
from routes import amid_nan, assert_only_nan_around

SMALL = {"hidden": 128, "inner": 128}


@every_kernel
@pytest.mark.parametrize("routing", ROUTINGS)
def test_every_routing_with_nan_in_new_memory(route, routing):
    call = route.layer(routing=routing)
    with nan_in_new_memory():
        out = route.moe(call)
    assert_moe(out, call)


@every_kernel
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (8, 8), (130, 6)])
def test_any_number_of_experts_and_choices(route, experts, top_k):
    tokens = route.tokens if route.is_prefill else min(17, 8 * experts // top_k)
    route.check_moe(route.layer(tokens, experts=experts, top_k=top_k, **SMALL))


@every_kernel
def test_one_token(route):
    route.check_moe(route.layer(1, one_hot=route.act is not None))


@every_kernel
def test_nan_in_an_expert_that_no_token_chose(route):
    call = route.layer(routing="skewed")
    stacks = {name: getattr(call, name) for name in ("w_gate_up", "w_down")}
    clean = route.moe(call)
    for w in stacks.values():
        w.scale[1] = torch.nan
    assert_same_bits(route.moe(call), clean)


@over(DENSE_KERNELS)
def test_the_sum_takes_the_choices_in_order(route):
    """In FP32, a + big - big has lost a, and big - big + a has not."""
    call = route.layer(10, top_k=3)
    call.ids[:, 2] = call.ids[:, 1]
    call.weights[:] = call.weights.new_tensor([1, 2.0**60, -(2.0**60)])
    assert not route.moe(call).any()
    last = route.moe(call.but(weights=call.weights.flip(1), ids=call.ids.flip(1)))
    assert_moe(last, call.but(weights=call.weights[:, :1], ids=call.ids[:, :1]))


@over([CPU, CPU.but("fp8_block", "fp8_group"), DECODE])
def test_the_order_of_the_tokens_changes_no_bit(route):
    call = route.layer()
    order = torch.randperm(route.tokens).to(route.device)
    shuffled = call.but(x=call.x[order], weights=call.weights[order], ids=call.ids[order])
    assert_same_bits(route.moe(shuffled), route.moe(call)[order])


def part_of(call, start, stop):
    stacked = "w_gate_up", "w_down", "gate_up_bias", "down_bias"
    wholes = {name: getattr(call, name) for name in stacked if getattr(call, name) is not None}
    parts = {name: whole.narrow(0, start, stop - start) for name, whole in wholes.items()}
    return call.but(local_experts=range(start, stop), **parts)


@over([*KERNELS, *(route.but("nvfp4") for route in (CPU, TRITON, DECODE, TILED))])
def test_the_parts_of_a_layer_sum_to_the_whole(route):
    call = route.layer(experts=12, biased=route.device == "cpu", one_hot=route.act is not None)
    with nan_in_new_memory():
        outs = [
            route.moe(part_of(call, *ends), out_dtype=torch.float32) for ends in ((0, 5), (5, 12))
        ]
    assert_moe(outs[1], part_of(call, 5, 12))
    assert_moe(sum(outs), call)


@over(
    [
        *(CPU.but(name, name) for name in ("fp8_tensor", "int8_block", "nvfp4")),
        TRITON.but("nvfp4", "nvfp4"),
        TILED8.but("fp8_tensor", "fp8_tensor"),
    ]
)
def test_old_values_in_unused_rows_of_h_reach_no_shared_scale(route):
    call = route.layer(experts=2 * E, one_hot=True)
    part = part_of(call, E, 2 * E)
    loud = rebuilt(part.w_gate_up, data=call.w_gate_up.data[:E])
    route.moe(part.but(x=call.x * 1000, ids=call.ids % E + E, w_gate_up=loud))  # fills every row
    assert assert_moe(route.moe(part), part) >= 0.5


@every_kernel
def test_another_ranks_choice_adds_nothing_even_under_nan(route):
    part = part_of(route.layer(experts=2 * E), 3, 3 + E).but(local_experts=(3, 3 + E))
    clean, is_local = route.check_moe(part), (part.ids >= 3) & (part.ids < 3 + E)
    is_absent = ~is_local.any(1)
    assert is_absent.any()
    assert not clean[is_absent].any()
    part.x[is_absent] = torch.nan
    others = {
        "weights": part.weights.where(is_local, torch.nan),
        "ids": part.ids.where(is_local, -1),
    }
    assert_same_bits(route.moe(part.but(**others)), clean)


@every_kernel
def test_no_choice_is_local(route):
    call = route.layer()
    with nan_in_new_memory():
        outs = [route.moe(call.but(local_experts=range(E, 2 * E))), route.moe(part_of(call, 2, 2))]
    assert not any(out.any() for out in outs)


WILD = {
    torch.int32: [-1, E, 2**31 - 1, -(2**31), 256, 2**16 + 1],
    torch.int64: [-1, 2**32, 2**32 + 1, -(2**32) + 2, 2**63 - 1, -(2**63)],  # which must not wrap
}


def with_wild_ids(call, dtype):
    ids = call.ids.to(dtype)
    ids[2:8, 0] = ids[5:11, 1] = ids.new_tensor(WILD[dtype])
    return call.but(ids=ids)


@every_gpu_kernel
@pytest.mark.parametrize("dtype", WILD, ids=str)
def test_on_a_gpu_an_id_out_of_range_adds_nothing(route, dtype):
    call = with_wild_ids(route.layer(), dtype)
    out = route.check_moe(call, out=amid_nan(torch.full_like(call.x, torch.nan)))
    assert_only_nan_around(out)


@over([CPU, DECODE])
@pytest.mark.parametrize("dtype", WILD, ids=str)
def test_with_local_experts_no_id_is_out_of_range(route, dtype):
    route.check_moe(with_wild_ids(route.layer(local_experts=range(1, 1 + E)), dtype))


@over(route for route in KERNELS if route.kernel != "reference")
def test_any_ids_and_weights(route):
    call = route.layer(local_experts=range(2, 2 + E), one_hot=route.act is not None, **SMALL)

    @settings(max_examples=15)
    @given(st.lists(st.integers(0, E + 3), min_size=1, max_size=12), st.integers(0, 999))
    def check(popular, seed):
        generator = torch.Generator().manual_seed(seed)
        ids = torch.tensor(popular)[
            torch.randint(len(popular), call.ids.shape, generator=generator)
        ]
        weights = torch.rand(ids.shape, generator=generator).round(decimals=1) * (-1) ** seed
        route.check_moe(call.but(ids=ids.to(call.ids), weights=weights.to(route.device)))

    check()
