"""What selection does inside batch_invariant, for any card."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import scalemul as sm
from configured import CARDS
from oracle import make_tensor, make_weight
from scalemul._kernels.triton import arithmetic

TOKENS = (1, 2, 9, 16, 17, 33, 64, 100, 129, 500, 4096, 100_000)
PAIRS = [("bf16", "fp8_block"), ("bf16", "nvfp4"), ("fp8_group", "fp8_block"), ("mxfp8", "mxfp4")]
ONE_TOKEN = {"target": "sm_90", "a": "bf16", "b": "fp8_block", "m": 1, "n": 4096, "k": 4096}


def chosen():
    return sm.select_kernel("matmul", **ONE_TOKEN).kernel


def invariant_plans(op="matmul", **call):
    with sm.batch_invariant():
        return [sm.select_kernel(op, m=m, **call) for m in TOKENS]


@given(
    n=st.integers(1, 40_000),
    k=st.integers(1, 600).map(lambda steps: 32 * steps),
    pair=st.sampled_from(PAIRS),
    card=st.sampled_from(CARDS),
)
def test_on_hopper_k_is_split_alike_for_every_m(n, k, pair, card):
    plans = invariant_plans(target=card, a=pair[0], b=pair[1], n=n, k=k)
    configs = [getattr(plan.config, "config", plan.config) for plan in plans]
    assert len({plan.kernel for plan in plans}) == len({config.splits for config in configs}) == 1
    assert plans[0].kernel.startswith("cuda_")


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_100", "sm_120", "gfx942", "gfx950"])
@pytest.mark.parametrize(
    ("a", "b"), [*PAIRS, ("bf16", "bf16"), ("fp16", "mxfp4"), ("fp32", "int8_group")]
)
def test_on_other_cards_the_sums_are_alike_for_every_m(target, a, b):
    def sums_of(plan):
        config, step = plan.config, arithmetic.scaled_at(plan.problem, "b")
        return plan.kernel, config.tile_k, config.splits, plan.instruction, step

    plans = invariant_plans(target=target, a=a, b=b, n=4096, k=4096)
    assert len(set(map(sums_of, plans))) == 1
    if target in ("sm_100", "gfx942", "gfx950"):
        assert len({plan.config for plan in plans}) == 1


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx950"])
@pytest.mark.parametrize("act", [None, "fp8_group", "auto"])
def test_a_layer_keeps_its_kernel_and_formats(target, act):
    layer = {"a": "bf16", "b": "fp8_block", "n": 768, "k": 2048, "experts": 128, "top_k": 8}
    plans = invariant_plans("moe", target=target, act=act, **layer)
    assert len({(plan.kernel, plan.problem.signature) for plan in plans}) == 1


def test_auto_decides_as_for_a_long_prompt():
    plans = invariant_plans(target="sm_90", a="bf16", b="fp8_block", n=4096, k=4096, act="auto")
    assert {plan.problem.signature["a"].name for plan in plans} == {"fp8_group"}


def test_explain_gives_the_reason():
    with sm.batch_invariant():
        explanation = sm.explain("matmul", **ONE_TOKEN)
        assert explanation.kernel == "cuda_tiled"
        assert explanation.rejected["cuda_decode"] == "is not batch-invariant"
        with pytest.raises(sm.NoKernelFoundError, match="cuda_decode: is not batch-invariant"):
            sm.select_kernel("matmul", kernel="cuda_decode", **ONE_TOKEN)


@pytest.mark.parametrize(
    ("fields", "runs"),
    [
        ({}, False),
        ({"batch_invariant": True}, True),
        ({"batch_invariant": True, "traits": {"max_m": 8}}, False),
    ],
)
def test_a_plugin_runs_only_if_it_promises(scratch_registry, fields, runs):
    signatures = sm.format_signatures(a="bf16", b="fp8_block")
    register = sm.register_kernel(name="sevens", op="matmul", signatures=signatures, **fields)
    register(lambda a, b, bias, out: out.fill_(7))
    x, w = make_tensor((3, 128)), make_weight(16, 128)
    assert (sm.linear(x, w) == 7).all()
    with sm.batch_invariant():
        assert (sm.linear(x, w) == 7).all() == runs
    assert (sm.linear(x, w) == 7).all()


def test_scopes_nest_and_end_on_an_error():
    scope = sm.batch_invariant()
    with scope:
        with scope, sm.batch_invariant(False):
            assert chosen() == "cuda_decode"
        assert chosen() == "cuda_tiled"
    with pytest.raises(KeyError), scope:
        raise KeyError
    assert chosen() == "cuda_decode"
    with pytest.raises(sm.FormatError, match="enabled is 'no'"):
        sm.batch_invariant("no")


def test_other_threads_and_tasks_are_left_alone():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(chosen).result()  # the thread exists before the scope does
        with sm.batch_invariant():
            assert pool.submit(chosen).result() == "cuda_decode"

    async def task(enabled):
        with sm.batch_invariant(enabled):
            await asyncio.sleep(0)
            return chosen()

    async def both():
        return await asyncio.gather(task(True), task(False))

    assert asyncio.run(both()) == ["cuda_tiled", "cuda_decode"]


def test_warmup_compiles_for_it():
    model = sm.quantize_model(torch.nn.Sequential(torch.nn.Linear(128, 16)), "fp8_block")
    with sm.batch_invariant():
        assert [plan.problem.batch_invariant for plan in sm.warmup(model, tokens=[3])] == [True]


def test_neither_a_rows_place_in_a_block_nor_the_output_sways_the_choice():
    w = make_weight(128, 256)
    x, dense = make_weight(256, 256), make_tensor((64, 256))
    with sm.batch_invariant():
        slices = (x, x.narrow(0, 7, 1), x.narrow(0, 16, 1))
        kernels = {sm.select_kernel("matmul", target="sm_90", a=a, b=w.T).kernel for a in slices}
        turned = dense.new_empty(128, 64).T
        plan = sm.select_kernel("matmul", target="sm_90", a=dense, b=w.T, out=turned)
    assert (kernels, plan.kernel) == ({"triton"}, "cuda_tiled")
