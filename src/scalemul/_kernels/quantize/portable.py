"""Builds and launches the Triton quantizer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from scalemul._errors import KernelLoadError
from scalemul._kernels.quantize.recipe import Launch, Request
from scalemul._kernels.triton import compiler
from scalemul._qtensor import QTensor
from scalemul._targets import Target
from scalemul._targets.target import why_too_old


def build(request: Request, target: Target, index: int) -> Launch:
    if reason := why_too_old(target, "triton", (3, 6)):
        raise KernelLoadError(reason)
    try:
        from scalemul._kernels.quantize.passes import jobs_for
    except ImportError as error:
        raise KernelLoadError(f"Triton cannot be imported ({error})") from error
    jobs = [
        (
            job.results,
            job.peaks,
            [
                (compiler.loaded(each.variant, index)[each.grid], each.arguments)
                for each in job.passes
            ],
        )
        for job in jobs_for(request, target)
    ]

    def launch(t: Tensor, given: Sequence[Tensor], results: Sequence[QTensor]) -> None:
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return launch(t, given, results)
        address, stream = t.data_ptr(), torch._C._cuda_getCurrentRawStream(index)
        for positions, peak_count, passes in jobs:
            peaks = t.new_empty(peak_count, dtype=torch.float32) if peak_count else None
            buffers: tuple[tuple[int, ...], ...] = ()
            for at in positions:
                q, origin = results[at], given[at] if given else peaks
                start = 0 if origin is None else origin.data_ptr()
                parts: tuple[int, ...] = q.data.data_ptr(), q.scale.data_ptr(), start
                if q.global_scale is not None:
                    parts += (q.global_scale.data_ptr(),)
                buffers += (parts,)
            for kernel, arguments in passes:
                kernel(address, buffers, *arguments, stream=stream)
        return None

    return launch
