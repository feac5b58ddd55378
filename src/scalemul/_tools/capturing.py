"""Captures a CUDA graph for the tools."""

import contextlib
import gc
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def capturing(
    graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream | None = None
) -> Iterator[None]:
    """The cycle collector is held off: if it freed an older graph, that would end the capture."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        # A capture that fails leaves its own stream set.
        stack.callback(torch.cuda.set_stream, torch.cuda.current_stream())
        with torch.cuda.graph(graph, stream=stream):
            yield
