"""The tools' capture of a CUDA graph."""

import gc

import pytest
import torch

from scalemul._tools.capturing import capturing

pytestmark = pytest.mark.gpu


def test_an_older_graph_in_a_cycle_is_not_freed_during_a_capture():
    x, older = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    x += 1
    with capturing(older):
        x += 1
    cycle = [older]
    cycle.append(cycle)
    gc.collect()
    with capturing(graph := torch.cuda.CUDAGraph()):
        del older, cycle
        containers = [[] for _ in range(3_000_000)]  # enough to bring on a full collection
        x += 2
    del containers
    graph.replay()
    assert x.item() == 3
    assert gc.isenabled()


def test_a_failed_capture_restores_the_stream_and_the_collector():
    stream, x = torch.cuda.current_stream(), torch.zeros(1, device="cuda")
    with pytest.raises(ZeroDivisionError), capturing(torch.cuda.CUDAGraph()):
        x.add_(1).mul_(1 / 0)
    assert gc.isenabled()
    assert torch.cuda.current_stream() == stream
