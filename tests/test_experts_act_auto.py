"""What `act="auto"` decides for the expert ops."""

from dataclasses import replace

import pytest

from expert_oracle import make_moe
from oracle import assert_same_bits
from scalemul._ops.act import ActChoice, choose_act
from scalemul._ops.act_auto import faster_format
from scalemul._qtensor import PREPARED
from scalemul._selection.described_experts import described_grouped, described_moe
from scalemul._selection.problem import Layout, with_packing
from scalemul._targets import as_target

FORMATS = {"target": as_target("sm_90"), "a": "bf16", "b": "fp8_block"}


def layer(m, groups=128, k=2048, n=768):
    return described_moe(**FORMATS, m=m, n=n, k=k, groups=groups, top_k=8)


def grouped(m, n=4096):
    return described_grouped("grouped_linear", **FORMATS, m=m, n=n, k=7168, groups=32)


@pytest.mark.parametrize("problem", [layer(1024), layer(256, 32, 7168, 2048), grouped(2048)])
def test_it_quantizes_from_64_rows_for_each_expert(problem):
    assert str(faster_format(problem)) == "fp8_group"
    assert "each expert are 63" in faster_format(replace(problem, m=problem.m - 1))


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (layer(1024, 8, 256, 128), "too small"),
        (grouped(4096, n=512), "too small"),
        (replace(layer(4096), down=Layout((1, 2048))), "not contiguous along K"),
        (replace(grouped(4096), op="grouped_linear_k"), "the groups cut K"),
    ],
)
def test_it_says_why_it_does_not(problem, reason):
    assert reason in faster_format(problem)


def test_a_layer_then_quantizes_the_input_of_both_products():
    format = faster_format(layer(4096))
    problem = ActChoice(layer(4096), format).problem
    assert problem.signature["a"] == problem.act == format


@pytest.mark.parametrize("weight", ["b", "down"])
def test_either_prepared_weight_keeps_a_layer_s_activations(weight):
    assert choose_act(layer(4096), "auto", None).format is not None
    choice = choose_act(with_packing(layer(4096), PREPARED, weight), "auto", None)
    assert choice.format is None
    assert "out of its prepared layout" in choice.reason


def test_the_cpu_keeps_its_activations():
    call = make_moe("e4m3_block", 130, experts=2, hidden=128, inner=128)
    assert_same_bits(call.run(act="auto"), call.run())
