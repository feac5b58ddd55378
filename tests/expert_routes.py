"""The ways that a grouped product or an expert layer can go, and operands that suit each.

A GPU compiles for each kernel, format, dtype, activation, bias and tile, and a layer is two
products. So tests keep to one shape, BF16 and no bias, unless that is what they are about.
"""

import contextlib
import warnings
from dataclasses import dataclass, replace

import pytest
import torch

import scalemul as sm
from expert_oracle import (
    assert_grouped,
    assert_moe,
    make_moe,
    make_offsets,
    make_stack,
)
from microscaling import STORED, in_layout
from oracle import make_tensor

E, N, K = 5, 320, 352  # both sides end inside a block
UNUSED = 3  # rows past the last offset


@dataclass(frozen=True)
class Route:
    """Tests hold stacks as stored, for the oracle. A call puts them in the route's layout."""

    device: str
    kernel: str | None  # None is the plain call
    is_prefill: bool  # or it has few enough rows for cuda_decode
    name: str = "fp8_block"
    act: str | None = None
    layout: str = STORED

    def __str__(self):
        size = "prefill" if self.is_prefill else "decode"
        parts = self.device, self.kernel or "plain", size, self.act or "dense", self.name
        return "-".join(parts) + (self.layout != STORED) * f"-{self.layout}"

    def but(self, name, act=None, layout=STORED):
        return replace(self, name=name, act=act, layout=layout)

    @property
    def is_tuned(self):
        return (self.kernel or "").startswith("cuda_")

    @property
    def counts(self):
        """One group spans tiles, and groups are empty in the middle and at the end."""
        return [5, 0, 130, 162, 0] if self.is_prefill else [5, 0, 19, 1, 0]

    @property
    def tokens(self):
        return 150 if self.is_prefill else 17

    def operands(self, counts=None, *, n=N, k=K, unused=UNUSED, dtype=torch.bfloat16):
        counts = self.counts if counts is None else counts
        x = make_tensor((sum(counts) + unused, k), self.device, dtype)
        w = make_stack(len(counts), n, k, self.name, self.device)
        return x, w, make_offsets(counts, self.device)

    def grouped(self, x, w, offsets, bias=None, **options):
        options = {"act": self.act, "kernel": self.kernel} | options
        with self._skipping_other_cards():
            return sm.grouped_linear(x, self.laid_out(w), offsets, bias, **options)

    def check_grouped(self, x, w, offsets, bias=None, **options):
        y = self.grouped(x, w, offsets, bias, **options)
        assert_grouped(y, x, w, offsets, bias, act=options.get("act", self.act))
        return y

    def layer(self, tokens=None, **options):
        tokens = self.tokens if tokens is None else tokens
        return make_moe(self.name, tokens, self.device, **{"act": self.act} | options)

    def moe(self, call, **options):
        stacks = {name: self.laid_out(getattr(call, name)) for name in ("w_gate_up", "w_down")}
        with self._skipping_other_cards():
            return call.run(kernel=self.kernel, **stacks, **options)

    def check_moe(self, call, **options):
        out = self.moe(call, **options)
        assert_moe(out, call)
        return out

    def laid_out(self, w):
        return w if self.layout == STORED else in_layout(w, self.layout)

    @contextlib.contextmanager
    def unless_refused(self):
        """For a case that a tuned kernel need not take. If it does, it must be right."""
        try:
            yield
        except sm.NoKernelFoundError as error:
            if not self.is_tuned or "could not load" in str(error):
                raise

    @contextlib.contextmanager
    def _skipping_other_cards(self):
        """On Hopper a refusal fails the test, so that no kernel can pass by skipping."""
        try:
            yield
        except sm.NoKernelFoundError as error:
            is_elsewhere = self.is_tuned and torch.cuda.get_device_capability() != (9, 0)
            if not is_elsewhere or "could not load" in str(error):
                raise
            pytest.skip(str(error))


def over(routes):
    marks = {"cpu": (), "cuda": pytest.mark.gpu}
    cases = [pytest.param(r, id=str(r), marks=marks[r.device]) for r in dict.fromkeys(routes)]
    return pytest.mark.parametrize("route", cases)


CPU = Route("cpu", None, False)
REFERENCE, PLAIN = Route("cuda", "reference", False), Route("cuda", None, True)
TRITON, DECODE = Route("cuda", "triton", True), Route("cuda", "cuda_decode", False)
TILED = Route("cuda", "cuda_tiled", True)
TILED8 = Route("cuda", "cuda_tiled8", True, act="fp8_group")

# For what does not depend on the format: each kernel, with activations dense and quantized.
DENSE_KERNELS = [CPU, PLAIN, REFERENCE, TRITON, DECODE, TILED]
QUANTIZING_KERNELS = [*(r.but("fp8_block", "fp8_group") for r in (CPU, TRITON, DECODE)), TILED8]
KERNELS = DENSE_KERNELS + QUANTIZING_KERNELS
every_kernel = over(KERNELS)
every_gpu_kernel = over(route for route in KERNELS if route.device == "cuda")
# For options that compile a kernel of their own.
FORCED = [CPU, TRITON, DECODE, TILED, TILED8]

FP32_SCALED = [f"{e}_{g}" for e in ("fp8", "int8") for g in ("tensor", "row", "group", "block")]
BYTE_SCALED = ["mxfp8", "mxfp4", "nvfp4"]
WEIGHTS = ["bf16", *FP32_SCALED, *BYTE_SCALED]
# Each weight format, with an `act` for it.
PAIRS = {
    "fp8_tensor": "fp8_tensor",
    "fp8_row": "fp8_row",
    "fp8_group": "fp8_group",
    "fp8_block": "fp8_group",
    "int8_tensor": "int8_tensor",
    "int8_row": "int8_row",
    "int8_group": "int8_group",
    "int8_block": "int8_block",
    "mxfp8": "mxfp8",
    "mxfp4": "mxfp8",
    "nvfp4": "nvfp4",
}


def weight_only(route, *names, layout=STORED):
    return [route.but(name, layout=layout) for name in names]


def paired(route, *names):
    return [route.but(name, PAIRS[name]) for name in names]


# A GPU runs every format on some kernel, and each kernel on every way that it applies scales.
WEIGHT_ONLY = [
    *weight_only(CPU, *WEIGHTS),
    *weight_only(TRITON, "bf16", "fp8_block", "int8_row", "mxfp4", "nvfp4"),
    *weight_only(DECODE, "fp8_block", "fp8_tensor", "int8_group", "mxfp8", "mxfp4", "nvfp4"),
    *weight_only(TILED, "fp8_block", "fp8_group", "fp8_row", "int8_tensor", "mxfp4", "nvfp4"),
    *weight_only(PLAIN, "int8_block"),
]
QUANTIZING = [
    *paired(CPU, *PAIRS),
    CPU.but("mxfp4", "mxfp4"),
    *paired(TRITON, "fp8_block", "int8_tensor", "mxfp8", "mxfp4", "nvfp4"),
    *paired(DECODE, "fp8_block", "int8_block", "fp8_row"),
    *paired(TILED8, "fp8_block", "fp8_group", "fp8_tensor", "int8_row", "int8_group"),
]
REPACKED = [
    *weight_only(CPU, "fp8_block", "int8_row", *BYTE_SCALED, layout="prepared"),
    *weight_only(CPU, "nvfp4", layout="swizzled"),
    *weight_only(DECODE, "fp8_block", "mxfp4", layout="prepared"),
    *weight_only(TILED, "mxfp4", "nvfp4", layout="prepared"),
    # These do not read the layout, so they get a standard copy.
    *weight_only(TRITON, "mxfp4", layout="prepared"),
    *weight_only(DECODE, "mxfp4", layout="swizzled"),
    TILED8.but("fp8_block", "fp8_group", "prepared"),
]


def rebuilt(w, **parts):
    parts = {"data": w.data, "scale": w.scale, "global_scale": w.global_scale} | parts
    return sm.QTensor(format=w.format, **parts)


@contextlib.contextmanager
def nan_in_new_memory():
    """As if freed memory held NaN, and the largest integer. PyTorch fills it so in this mode."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public one imports Inductor
    try:
        assert torch.empty(1).isnan().all()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?i).*deterministic")
            yield
    finally:
        torch._C._set_deterministic_algorithms(False)


@contextlib.contextmanager
def no_synchronizing():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
