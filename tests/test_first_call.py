"""A process's first call needs no warm-up."""

import pytest

from fresh_process import capture_first, compile_first, output_of, start


def test_torch_compile_as_the_first_call_makes_one_graph(device):
    process = start(compile_first, device, TORCHINDUCTOR_COMPILE_THREADS="1")
    assert output_of(process) == ["13", "2", "17", "70", "300"]


@pytest.mark.gpu
def test_graph_capture_as_the_first_call():
    assert output_of(start(capture_first, "cuda")) == ["5", "70", "70"]
