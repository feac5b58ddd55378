"""The ways that attention can go: a device, a kind of call and each registered kernel.

A GPU compiles for each head size, dtype, cache format, group, page size and set of options, but
not for lengths or counts. So tests keep to `make_call`'s defaults, unless that is their subject.
"""

import contextlib
from dataclasses import dataclass, replace

import pytest
import torch

import scalemul as sm
from attention_calls import CROSS, DECODE, DENSE, EXTEND, OP_OF, PREFILL, ROW, make_call
from attention_oracle import assert_attention
from expert_routes import nan_in_new_memory, over
from scalemul._selection.registry import kernels_for

TAKE_EVERYTHING = (None, "reference", "triton")


@dataclass(frozen=True)
class Route:
    device: str
    mode: str
    kernel: str | None  # None is the plain call
    cache: str = DENSE

    def __str__(self):
        return f"{self.device}-{self.mode}-{self.kernel or 'plain'}-{self.cache}"

    @property
    def op(self):
        return OP_OF[self.mode]

    @property
    def sequences(self):
        """As (queries, keys). They end inside pages and tiles, and on a GPU span several."""
        if self.device == "cpu":
            return [(2, 2), (0, 0), (7, 45)]
        return [(6, 6), (0, 0), (1, 1), (7, 45), (150, 333), (3, 1300), (260, 260)]

    def call(self, sequences=None, **options):
        sequences = self.sequences if sequences is None else sequences
        return make_call(self.mode, sequences, self.device, **{"cache": self.cache} | options)

    def run(self, call, **options):
        """Skips, with the kernel's own reason, what a tuned kernel or a library does not take."""
        try:
            return call.run(kernel=self.kernel, **options)
        except sm.NoKernelFoundError as error:
            if self.kernel in TAKE_EVERYTHING or "could not load" in str(error):
                raise
            pytest.skip(str(error))

    def unless_refused(self):
        """For one of a test's many cases, which must not skip the rest."""
        return contextlib.suppress(pytest.skip.Exception)

    def check(self, call, expected=None, **allowances):
        """`expected` is a call with the same result, for where the oracle cannot take `call`."""
        with nan_in_new_memory():  # so that an output or a partial sum that is not written shows
            result = self.run(call)
        assert_attention(result, expected or call, **allowances)
        return result


def is_offered(target, mode, kernel, kv="bf16"):
    sizes = {"m": 4 if mode == DECODE else 1024, "sequences": 4, "length": 256}
    return sm.supports(OP_OF[mode], target=target, kernel=kernel, q="bf16", kv=kv, **sizes)


def _routes(device):
    return [
        Route(device, mode, spec.name)
        for mode, op in OP_OF.items()
        for spec in kernels_for(op)
        if is_offered(device, mode, spec.name)
    ]


def having(routes, *modes):
    return [route for route in routes if route.mode in modes]


def with_caches(routes, *caches):
    """The paged ones, with each of these formats."""
    return [replace(r, cache=cache) for r in having(routes, DECODE, EXTEND) for cache in caches]


def thinned(routes):
    """For a CPU's time, it gets one plain call of each op. Its other routes share their code."""
    routes, kept = list(routes), ((CROSS, DENSE), (EXTEND, ROW))
    on_cpu = [r for r in routes if r.device == "cpu" and (r.mode, r.cache) in kept]
    return [replace(r, kernel=None) for r in on_cpu] + [r for r in routes if r.device != "cpu"]


# With no GPU its routes are left out, since skipping so many would take seconds.
GPUS = ["cuda"] if torch.cuda.is_available() else []
DENSE_ROUTES = [route for device in ("cpu", *GPUS) for route in _routes(device)]
ROUTES = DENSE_ROUTES + with_caches(DENSE_ROUTES, ROW)
PLAIN = [Route(device, mode, None) for device in GPUS for mode in OP_OF]
PLAIN += with_caches(PLAIN, ROW)
PACKED, PAGED = having(ROUTES, PREFILL, CROSS), having(ROUTES, DECODE, EXTEND)

every_route = over(ROUTES + PLAIN)
every_kernel = over(thinned(ROUTES))
# For what matters to a kernel's tiles, and not to PyTorch.
every_gpu_kernel = over(route for route in ROUTES if route.device == "cuda")
every_gpu_route = over(route for route in ROUTES + PLAIN if route.device == "cuda")
