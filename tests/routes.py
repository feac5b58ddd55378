"""The ways that a product can go: a device, a kernel and a token count that suits the kernel."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import Phase, settings

import scalemul as sm
from oracle import (
    CODE_DTYPES,
    FP8_DTYPES,
    GRANULARITIES,
    VALUES,
    block_format,
    finite_codes,
    make_tensor,
    make_weight,
)

# Both end inside a block. Most tests keep to them, since a new shape may cost a compile.
N, K = 192, 576
HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32]


@dataclass(frozen=True)
class Route:
    device: str
    kernel: str | None  # None is the plain call
    m: int

    def __str__(self):
        return f"{self.device}-{self.kernel or 'plain'}-m{self.m}"

    @property
    def is_tuned(self):
        return self.kernel in ("cuda_decode", "cuda_tiled", "cuda_tiled8")

    def operands(self, dtype=torch.bfloat16, n=N, k=K):
        return make_tensor((self.m, k), self.device, dtype), make_weight(n, k, self.device)

    def quantized(self, pair, n=N, k=K):
        """x and w in a pair of formats, such as "e4m3_group x e5m2_block"."""
        a, b = pair.split(" x ")
        return make_quantized(self.m, k, a, self.device, 1), make_quantized(n, k, b, self.device)

    def linear(self, x, w, bias=None, **options):
        """For a case that every kernel must take. It skips only where the kernel cannot run."""
        if self.is_tuned:
            a = "fp8_group" if self.kernel == "cuda_tiled8" else "bf16"
            plainest = {"a": a, "b": "fp8_block", "m": self.m, "n": 4096, "k": 4096}
            self._or_skip(sm.select_kernel, "matmul", target=self.device, **plainest)
        return sm.linear(x, w, bias, kernel=self.kernel, **options)

    def linear_or_skip(self, x, w, bias=None, **options):
        """For a case that a tuned kernel may reject, which skips with the kernel's reason."""
        return self._or_skip(sm.linear, x, w, bias, **options)

    def _or_skip(self, call, *arguments, **options):
        try:
            return call(*arguments, kernel=self.kernel, **options)
        except sm.NoKernelFoundError as error:
            reason = str(error).partition(f"\n  {self.kernel}: ")[2]
            if not reason or "could not load" in reason or self.kernel in ("triton", "reference"):
                raise
            pytest.skip(f"{self.kernel}: {reason}")

    def examples(self):
        """Hypothesis settings. Triton compiles for most new examples, so it gets few."""
        if self.device == "cpu":
            return settings()
        compiles_each = self.kernel in (None, "triton")
        return settings(max_examples=6 if compiles_each else 30, phases=[Phase.generate])


def make_quantized(rows, k, name, device="cpu", seed=0):
    """`name` is an element and a granularity, as in "e5m2_row"."""
    element, granularity = name.split("_")
    block = GRANULARITIES[granularity]
    return make_weight(rows, k, device, block=block, seed=seed, element=element)


def over(routes):
    marks = {"cpu": (), "cuda": pytest.mark.gpu}
    cases = [pytest.param(route, id=str(route), marks=marks[route.device]) for route in routes]
    return pytest.mark.parametrize("route", cases)


KERNELS = [
    Route("cpu", None, 13),
    Route("cpu", "reference", 70),
    Route("cuda", None, 70),
    Route("cuda", "cuda_decode", 13),
    Route("cuda", "cuda_tiled", 33),
    Route("cuda", "triton", 70),
    Route("cuda", "reference", 13),
]
every_kernel = over(KERNELS)  # for a test that chooses its own M
every_route = over([*KERNELS, Route("cuda", "cuda_decode", 1), Route("cuda", "cuda_tiled", 300)])
# For quantized activations.
KERNELS_8 = [
    Route("cpu", None, 13),
    Route("cuda", None, 70),
    Route("cuda", "cuda_decode", 13),
    Route("cuda", "cuda_tiled8", 300),
    Route("cuda", "triton", 70),
]
every_kernel_8 = over(KERNELS_8)
every_route_8 = over(
    [*KERNELS_8, Route("cuda", "cuda_decode", 1), Route("cuda", "cuda_tiled8", 33)]
)
# One pair for each way of scaling: inside the sum over K, or after it, in FP8 and in INT8.
BASIC_PAIRS = [
    "e4m3_group x e4m3_block",
    "e4m3_row x e4m3_row",
    "int8_group x int8_block",
    "int8_row x int8_row",
]
basic_pairs = pytest.mark.parametrize("pair", BASIC_PAIRS)
every_element = pytest.mark.parametrize("element", FP8_DTYPES)


def assert_every_code_is_exact(linear, m, dtype, element, device):
    """Each token picks out one column. 0x80 is -0 in the OCP types, and NaN in the fnuz ones."""
    finite = finite_codes(element)
    codes = finite[(torch.arange(256)[:, None] + 3 * torch.arange(K)) % len(finite)]
    data, scale = codes.view(CODE_DTYPES[element]).to(device), torch.ones(2, 5, device=device)
    w = sm.QTensor(data, scale, block_format(128, 128, element))
    for shift in range(4):  # every byte of a word
        columns = (torch.arange(m) * 41 + shift) % K
        y = linear(torch.eye(K, dtype=dtype)[columns].to(device), w)
        assert torch.equal(y.double().cpu(), VALUES[element][codes[:, columns].long()].T)


def with_parts(w, data=None, scale=None):
    return sm.QTensor(
        w.data if data is None else data, w.scale if scale is None else scale, w.format
    )


def amid_nan(t, margin=16, step=1):
    """A copy of `t` as a view of a larger tensor of NaN. A margin of 16 keeps it aligned."""
    bits = t.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[t.itemsize])
    whole = bits.new_full([size * step + 2 * margin for size in t.shape], -1)  # NaN in every float
    view = whole[tuple(slice(margin, margin + size * step, step) for size in t.shape)]
    return view.copy_(bits).view(t.dtype)


def assert_only_nan_around(view):
    """For a view from `amid_nan` that has since been filled with finite values."""
    whole = view.new_empty(0).set_(view.untyped_storage())
    assert int((~whole.isnan()).sum()) == view.numel()
