"""Grouped products that take the Triton kernels down each of their paths, on any device."""

import math
from dataclasses import dataclass, replace

import torch

import scalemul as sm
from expert_oracle import (
    activated,
    assert_grouped,
    assert_grouped_k,
    assert_moe,
    expert_values,
    make_moe,
    spans_of,
)
from oracle import assert_same_bits, make_tensor, values_of
from portable_cases import operand
from scalemul._formats.tensor_format import as_format
from scalemul._kernels.quantize import bound
from scalemul._ops.grouped_problem import grouped_problem_of
from scalemul._ops.moe_problem import MoeOperands, moe_problem_of
from scalemul._qtensor import assemble
from scalemul._selection.expert_problems import Activation
from scalemul._selection.plan import plan_for
from scalemul._selection.problem import Layout


def stack_of(text, experts, n, k, device):
    """As `operand`, with a global scale for each expert."""
    each = [operand(text, n, k, device, seed) for seed in range(2, 2 + experts)]

    def stacked(parts):
        dtype = parts[0].dtype  # CUDA cannot stack every type of byte
        parts = [t.view(torch.uint8) if dtype.itemsize == 1 else t for t in parts]
        whole = torch.stack([t.T for t in parts]).mT if "|" in text else torch.stack(parts)
        return whole.view(dtype)

    if isinstance(first := each[0], torch.Tensor):
        return stacked(each)
    whole = None if first.global_scale is None else torch.stack([q.global_scale for q in each])
    data, scale = stacked([q.data for q in each]), stacked([q.scale for q in each])
    return assemble(data, scale, first.format, first._offset, whole)


def _with_nan(t, rows, columns):
    """In all of a Tensor's values there, and in the FP8 codes of a QTensor's."""
    data = t if isinstance(t, torch.Tensor) else t.data
    if data.is_floating_point():
        data = data.clone()
        data[rows, columns] = math.nan
    if isinstance(t, torch.Tensor):
        return data
    return assemble(data, t.scale, t.format, t._offset, t.global_scale)


@dataclass(frozen=True)
class Rows:
    x: str
    w: str
    offsets: tuple[int, ...] = (5, 5, 38)
    m: int = 41
    n: int = 70
    k: int = 170
    kernel: str = "triton"
    is_redone: bool = False  # its scales send it to FP64

    def __str__(self):
        name = type(self).__name__
        return f"{name} {self.kernel}: {self.x} x {self.w}, {self.m}x{self.n}x{self.k}"

    def launch(self, target, x, w, offsets, bias, out, /, *sources, config=None, **fields):
        like = out if isinstance(out, torch.Tensor) else None
        problem = grouped_problem_of(x, w, offsets, bias, like, torch.float32, target)
        if like is not None:
            problem = replace(problem, out_dtype=out.dtype)
        plan = plan_for(replace(problem, **fields), self.kernel)
        multiply = plan.spec.build(plan.problem, config or plan.config, offsets.device)
        multiply(x, w, offsets, bias, out, *sources)
        return plan.config

    def operands(self, x_rows, w_rows, device):
        groups = len(self.offsets)
        bias = make_tensor((w_rows, groups), device, torch.float32, 2).T
        return (
            operand(self.x, x_rows, self.k, device, 1),
            stack_of(self.w, groups, w_rows, self.k, device),
            torch.tensor(self.offsets, dtype=torch.int32, device=device),
            None if self.is_redone else bias,
        )

    def check(self, target, device):
        x, w, offsets, bias = self.operands(self.m, self.n, device)
        unused = slice(spans_of(offsets, self.m)[-1].stop, None)
        y = torch.full((self.m + 1, self.n + 1), math.nan, device=device)
        self.launch(target, _with_nan(x, unused, slice(None)), w, offsets, bias, y[:-1, :-1])
        assert_grouped(y[:-1, :-1], x, w, offsets, bias)
        assert y[-1].isnan().all()
        assert y[:, -1].isnan().all()


@dataclass(frozen=True)
class Columns(Rows):
    offsets: tuple[int, ...] = (3, 3, 10, 331)
    m: int = 18
    k: int = 400

    def check(self, target, device):
        x, w = (
            operand(self.x, self.m, self.k, device, 1),
            operand(self.w, self.n, self.k, device, 0),
        )
        offsets = torch.tensor(self.offsets, dtype=torch.int32, device=device)
        spans = spans_of(offsets, self.k)
        # NaN in the columns of no group, and in the first group's of the first row.
        unused = slice(spans[-1].stop, None)
        first = slice(0) if "mx" in self.x else spans[0]  # FP64 would then hide a leak
        poisoned = (_with_nan(_with_nan(t, 0, first), slice(None), unused) for t in (x, w))
        y = torch.full((len(spans), self.m, self.n), math.nan, device=device)
        self.launch(target, *poisoned, offsets, None, y)
        if first.stop:
            exact = values_of(x)[:, first] @ values_of(w)[:, first].T
            y[0, 0], y[0, :, 0] = exact[0], exact[:, 0]
        assert_grouped_k(y, x, w, offsets)


@dataclass(frozen=True)
class Gated(Rows):
    """The first product of a layer. `n` counts its results."""

    n: int = 37
    activation: str = "swiglu"
    act: str | None = None

    def __str__(self):
        return f"{super().__str__()}, {self.activation}, to {self.act}"

    def check(self, target, device):
        tokens, used = 14, self.offsets[-1]
        x, w, offsets, bias = self.operands(tokens, 2 * self.n, device)
        sources = (torch.arange(self.m, device=device, dtype=torch.int32) * 5 + 3) % tokens
        sources[used:] = 2**31 - 1
        call = target, x, w, offsets, bias
        fields = {
            "m": self.m,
            "source_rows": tokens,
            "activation": Activation(self.activation, alpha=1.5, limit=3.0),
            "out": Layout((self.n, 1)),
            "zeroes_rest": self.act is not None,
        }
        dtype = torch.float32 if self.act is None else torch.float16
        h = torch.full((self.m, self.n), math.nan, dtype=dtype, device=device)
        config = None
        if self.act is not None:  # another tile may sum by another instruction
            recipe = bound.activation_recipe(as_format(self.act))
            (q,) = bound.allocate(h, bound.storages_of(h.shape, recipe))
            fused = {"requantized": as_format(self.act), "zeroes_rest": False, "out_dtype": dtype}
            config = self.launch(*call, q, sources, **fields | fused)
        self.launch(*call, h, sources, config=config, **fields)
        assert h[used:].isnan().all() if self.act is None else not h[used:].any()
        for expert, rows in enumerate(spans_of(offsets, self.m)):
            own_bias = 0 if bias is None else bias[expert].double()
            inputs = values_of(x)[sources[rows]]
            self.assert_activated(h[rows], inputs, expert_values(w, expert), own_bias)
        if self.act is not None:
            expected = sm.quantize(h[:used].cpu(), self.act)
            assert_same_bits(q.data[:used], expected.data)
            assert_same_bits(q.scale[:used], expected.scale)

    def assert_activated(self, h, inputs, weights, bias):
        """No activation's slope passes 1.13. The sums may lose what `assert_product` says."""
        gate, up = (inputs @ weights.T + bias).chunk(2, 1)
        magnitude = (inputs.abs() @ weights.abs().T + abs(bias)).chunk(2, 1)
        is_coarse = h.is_cuda and self.x.startswith("e4m3") and self.w.startswith("e4m3")
        lost = (self.k + 16) * 2.0**-23 + 2.0**-9 * is_coarse
        bent, factor = activated(gate, up, self.activation, 1.5, 3.0)
        bent_doubt, up_doubt = 1.13 * lost * magnitude[0], lost * magnitude[1]
        doubt = bent_doubt * (factor.abs() + up_doubt) + bent.abs() * up_doubt
        kept = torch.finfo(h.dtype)
        doubt += ((bent * factor).abs() + doubt).clamp_min(kept.tiny) * kept.eps / 2
        assert ((h.double() - bent * factor).abs() <= doubt).all()


@dataclass(frozen=True)
class WholeLayer:
    w: str
    is_redone = False

    def check(self, target, device):
        sizes = {"experts": 3, "hidden": 48, "inner": 16}
        call = make_moe(self.w, 5, device, **sizes, dtype=torch.float16, biased=True)
        operands = MoeOperands(*(getattr(call, name) for name in MoeOperands._fields))
        out = torch.full_like(call.x, math.nan)
        plan = plan_for(moe_problem_of(operands, out, out.dtype, target), "triton")
        plan.spec.build(plan.problem, plan.config, out.device)(*operands, out)
        assert_moe(out, call)


_WILD = (7, -3, 2, 30, 2**31 - 1, 9)
_TINY = {"n": 10, "k": 12}
_FEW = {"offsets": (3, 3, 21), "m": 22, "is_redone": True, **_TINY}
_SCALED = {"kernel": "triton_scaled"}
CASES = [
    Rows("bf16", "bf16", _WILD),
    Rows("fp32", "fp32", (0, 0, 0, 1, 3, 3, 3, 3, 20), **_TINY),
    Rows("fp16", "e4m3_block @100,6", (0, 0)),
    Rows("e4m3_block @125,0", "e4m3_block"),
    Rows("int8_row", "int8_16"),
    Rows("e4m3_column", "int8_group .T", kernel="triton_dequant", k=40),
    Rows("bf16", "nvfp4 @1,6"),
    Rows("mxfp4 .T @30,0", "mxfp4 .T @2,0", m=42, k=40),
    Rows("mxfp8", "mxfp4 zeros", **_SCALED),
    Rows("bf16 ^100", "mxfp4 ^-123 @1,30", **_FEW),
    Columns("bf16 |", "bf16 |", (*_WILD[:4], 9), k=100),
    Columns("fp16", "fp16 |", _WILD),
    Columns("e4m3_group @0,70", "e4m3_block @3,6"),
    Columns("e4m3_group .T", "e4m3_group .T", (3, 3, 70), k=80, kernel="triton_dequant"),
    Columns("mxfp4 @0,6", "nvfp4 |", (3, 3, 10, 141), k=170),
    Columns("mxfp8", "mxfp4", **_SCALED),
    Columns("mxfp8 ^137 .T", "mxfp4 ^-123", (3, 3, 9), m=6, is_redone=True, **_TINY),
    Gated("bf16", "bf16 |", activation="geglu"),
    Gated("bf16", "mxfp4 .T @30,0", k=40, activation="geglu_tanh"),
    Gated("e4m3_group", "e4m3_block", (0, 19), 19, 150, act="fp8_group"),
    Gated("int8_group", "int8_row", (3, 9), 11, 100, act="int8_group", activation="clamped_swiglu"),
    Gated("mxfp4", "nvfp4", n=38, k=40, act="mxfp4"),
    Gated("mxfp8", "mxfp8", act="mxfp8", **_SCALED),
    Gated("bf16 ^113", "mxfp4 ^-113", activation="clamped_swiglu", **_FEW),
    WholeLayer("fp8_block"),
]
