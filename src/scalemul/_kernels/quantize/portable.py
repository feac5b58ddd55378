"""Builds and launches the Triton quantizer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from scalemul._kernels.quantize.recipe import UNCONTROLLED, Controls, Launch, Request
from scalemul._kernels.triton import compiler
from scalemul._kernels.triton.demands import check_triton_version, importing_triton
from scalemul._qtensor import QTensor
from scalemul._targets import Target


def build(request: Request, target: Target, index: int) -> Launch:
    check_triton_version(target)
    with importing_triton():
        from scalemul._kernels.quantize.passes import jobs_for
    jobs = [
        (
            job.results,
            job.peaks,
            torch.Tensor.new_zeros if job.zeroes_peaks else torch.Tensor.new_empty,
            [
                (compiler.loaded(each.variant, index)[each.grid], each.arguments)
                for each in job.passes
            ],
        )
        for job in jobs_for(request, target)
    ]

    def launch(
        t: Tensor,
        given: Sequence[Tensor],
        results: Sequence[QTensor],
        controls: Controls = UNCONTROLLED,
    ) -> None:
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return launch(t, given, results, controls)
        (is_needed, end), stream = controls, torch._C._cuda_getCurrentRawStream(index)
        source = (
            t.data_ptr(),
            None if is_needed is None else is_needed.data_ptr(),
            None if end is None else end.data_ptr(),
        )
        for positions, peak_count, new, passes in jobs:
            peaks = new(t, (peak_count,), dtype=torch.float32) if peak_count else None
            buffers: tuple[tuple[int, ...], ...] = ()
            for at in positions:
                q, origin = results[at], given[at] if given else peaks
                start = 0 if origin is None else origin.data_ptr()
                parts: tuple[int, ...] = q.data.data_ptr(), q.scale.data_ptr(), start
                if q.global_scale is not None:
                    parts += (q.global_scale.data_ptr(),)
                buffers += (parts,)
            for kernel, arguments in passes:
                kernel(source, buffers, *arguments, stream=stream)
        return None

    return launch
