"""kernel_override and SCALEMUL_KERNEL."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import scalemul as sm
from oracle import assert_product, make_tensor, make_weight
from routes import K, N

X, W = make_tensor((3, K)), make_weight(N, K)


@pytest.fixture(autouse=True)
def _kernels_that_sign_their_work(scratch_registry):
    for name, mark in (("ones", 1), ("twos", 2)):
        sm.register_kernel(
            name=name,
            op="matmul",
            signatures=sm.format_signatures(a="bf16", b="fp8_block"),
            traits={"max_m": 8},
            priority=-1,
        )(lambda a, b, bias, out, mark=mark: out.fill_(mark))


def who_ran(linear=sm.linear, **options):
    return {1: "ones", 2: "twos"}.get(linear(X, W, **options)[0, 0].item(), "reference")


def test_the_nearest_request_wins(monkeypatch):
    assert who_ran() == "reference"
    monkeypatch.setenv("SCALEMUL_KERNEL", "ones")
    assert who_ran() == "ones"
    with sm.kernel_override("twos"):
        assert (who_ran(), who_ran(kernel="reference")) == ("twos", "reference")
        with sm.kernel_override(None):
            assert who_ran() == "reference"
        assert who_ran() == "twos"
    assert who_ran() == "ones"
    monkeypatch.setenv("SCALEMUL_KERNEL", "")
    assert who_ran() == "reference"


def test_it_ends_with_an_error_too():
    with pytest.raises(KeyError), sm.kernel_override("ones"):
        raise KeyError
    assert who_ran() == "reference"


def test_one_can_be_entered_again_and_is_no_decorator():
    override = sm.kernel_override("ones")
    with override:
        with override:
            assert who_ran() == "ones"
        assert who_ran() == "ones"
    assert who_ran() == "reference"
    with pytest.raises(TypeError, match="not callable"):
        override(asyncio.sleep)


def test_another_thread_is_left_alone():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with sm.kernel_override("ones"):
            assert (pool.submit(who_ran).result(), who_ran()) == ("reference", "ones")


def test_each_task_keeps_its_own():
    async def task(kernel):
        with sm.kernel_override(kernel):
            await asyncio.sleep(0)
            return who_ran()

    async def both():
        return await asyncio.gather(task("ones"), task("twos"))

    assert asyncio.run(both()) == ["ones", "twos"]


def test_an_override_is_still_checked(monkeypatch):
    monkeypatch.setenv("SCALEMUL_KERNEL", "ones")
    with pytest.raises(sm.NoKernelFoundError, match=r"SCALEMUL_KERNEL asking for ones\n.*M is 9"):
        sm.linear(make_tensor((9, K)), W)
    refusal = "kernel_override asking for twos\n.*does not take a=fp16"
    with sm.kernel_override("twos"), pytest.raises(sm.NoKernelFoundError, match=refusal):
        sm.linear(X.half(), W)


def test_an_unknown_name_lists_the_kernels(monkeypatch):
    with pytest.raises(sm.NoKernelFoundError, match=r"kernel is 'fast'; expected one of .*twos"):
        sm.kernel_override("fast").__enter__()
    monkeypatch.setenv("SCALEMUL_KERNEL", "fast")
    with pytest.raises(sm.NoKernelFoundError, match="SCALEMUL_KERNEL is 'fast'; expected one of"):
        sm.linear(X, W)


def test_queries_answer_as_the_call_would():
    with sm.kernel_override("ones"):
        choice = sm.explain("matmul", a=X, b=W.T)
        assert not sm.supports("matmul", a=X.half(), b=W.T)
    assert choice.kernel == "ones"
    assert choice.rejected["reference"] == "could run, but ones was asked for by kernel_override"


def test_compiled_code_obeys_it_without_compiling_again():
    compiled = torch.compile(sm.linear, fullgraph=True, backend="aot_eager")
    assert who_ran(compiled) == "reference"
    with torch.compiler.set_stance("fail_on_recompile"), sm.kernel_override("ones"):
        assert who_ran(compiled) == "ones"


def test_gradients_choose_for_themselves():
    x, grad = X.clone().requires_grad_(), make_tensor((3, N), seed=4)
    with sm.kernel_override("ones"):
        y = sm.linear(x, W)
        y.backward(grad)
    assert (y == 1).all()
    assert_product(x.grad, grad, W.T)


def test_a_program_exported_before_instructions_existed_still_runs():
    y = torch.ops.scalemul._linear(X, W.data, W.scale, [128, 128, 0, 0], None, X.dtype, None)
    assert_product(y, X, W)
