"""A launch that goes wrong leaves the kernel usable."""

from unittest import mock

import pytest
import torch

import scalemul as sm
from oracle import assert_product
from routes import Route

pytestmark = pytest.mark.gpu
DECODE = Route("cuda", "cuda_decode", 5)


def test_an_interrupted_call_can_be_made_again():
    x, w = DECODE.operands()
    DECODE.linear(x, w)
    with (
        mock.patch("cuda.bindings.driver.cuLaunchKernelEx", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        DECODE.linear(x, w)
    assert_product(DECODE.linear(x, w), x, w)


@pytest.mark.usefixtures("scratch_registry")
def test_running_out_of_memory_does_not_retire_a_kernel():
    x, w = DECODE.operands()
    DECODE.linear(x[:1], w)
    from scalemul._kernels.cuda import driver

    refusal = driver.driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
    with (
        mock.patch.object(driver, "_function", driver._function.__wrapped__),  # nothing is loaded
        mock.patch("cuda.bindings.driver.cuModuleLoadData", return_value=refusal),
        pytest.raises(torch.OutOfMemoryError, match="loading decode"),
    ):
        sm.linear(x, w)
    assert sm.explain("matmul", a=x, b=w.T).kernel == "cuda_decode"
    assert_product(sm.linear(x, w), x, w)
