"""Calls with ever new shapes and addresses leave memory flat, and keep no operand alive."""

import ctypes
import gc
import platform
import sys
import weakref

import pytest
import torch

import scalemul as sm
from configured import H100
from expert_oracle import make_routing, make_stack
from launches import recorded_builds
from oracle import make_tensor, make_weight
from scalemul._errors import KernelLoadError
from scalemul._formats.tensor_format import as_format
from scalemul._kernels.quantize import bound, portable
from scalemul._kernels.quantize.recipe import Recipe, Request
from scalemul._ops import matmul_eager
from scalemul._selection import registry
from scalemul._selection.plan import MAX_CACHED_PLANS, launch_of
from scalemul.compat.aiter import gemm_a16w8_blockscale

K, MOST_TOKENS, EXPERTS, ADDRESSES = 128, 32, 4, 1009
ROUNDS, CALLS_FOR_A_SHAPE = 6, 5  # of the long form: 6 x 4096 x 5 calls of each of 9 ops


class Calls:
    """Shape i has a token count and a row stride that no other has, and needs no further kernel."""

    def __init__(self, device, shapes):
        size = MOST_TOKENS * self._stride(shapes) + 16 * ADDRESSES
        self.pool, self.count = make_tensor(size, device), 0
        self.codes = self.pool.to(torch.float8_e4m3fn)
        self.w = make_weight(K, K, device)
        self.stacks = [make_stack(EXPERTS, n, K, "fp8_block", device) for n in (2 * K, K)]
        self.routing = make_routing(MOST_TOKENS, EXPERTS, 1, device=device)
        self.counting = torch.arange(MOST_TOKENS + 1, dtype=torch.int32, device=device)
        self.ends = torch.stack([torch.zeros_like(self.counting), self.counting], 1)
        self.caches = make_tensor((2, 4, 16, 1, K), device)
        self.floats = make_tensor((MOST_TOKENS, K), device, torch.float32)

    @staticmethod
    def _stride(shape):
        return K + 16 * (shape // MOST_TOKENS)

    def rows(self, shape, pool=None):
        """At another address each time."""
        self.count += 1
        size, start = (1 + shape % MOST_TOKENS, K), 16 * (self.count % ADDRESSES)
        return (self.pool if pool is None else pool).as_strided(
            size, (self._stride(shape), 1), start
        )

    def linear(self, shape):
        return sm.linear(self.rows(shape), self.w, act="fp8_group" if shape % 2 else None)

    def aiter(self, shape):
        return gemm_a16w8_blockscale(self.rows(0), self.rows(shape, self.codes), self.w.scale)

    def grouped_linear(self, shape):
        x = self.rows(shape)
        return sm.grouped_linear(x, self.stacks[1], self.ends[len(x), 1:].expand(EXPERTS))

    def moe(self, shape):
        x = self.rows(shape)
        return sm.moe(x, *self.stacks, *(part[: len(x)] for part in self.routing))

    def route(self, shape):
        return sm.route(self.rows(shape), 2)[0]

    def quantize(self, shape):
        return sm.quantize(self.rows(shape), "fp8_group").data

    def attention(self, shape):
        q = self.rows(shape)[:, None]
        if shape % 2:
            return sm.attention(q, q, q, self.ends[len(q)])
        table, lengths = self.ends[: len(q), :1], self.counting[:1].expand(len(q))
        return sm.paged_attention(q, *self.caches, table, lengths)

    def merge_attention(self, shape):
        out = self.rows(shape)[:, None]
        lse = self.floats[: len(out), :1]
        return sm.merge_attention(out, lse, out, lse)[0]

    def rope(self, shape):
        q = self.rows(shape)[:, None]
        at, (k_cache, v_cache) = self.counting[: len(q)], self.caches
        return sm.rope(at, q, q, self.floats, v=q, k_cache=k_cache, v_cache=v_cache, slots=at)[0]

    def make(self, op, shapes, repeats=1):
        for shape in shapes:
            for _ in range(repeats):
                getattr(self, op)(shape)

    def tensors(self):
        parts = [part for q in (self.w, *self.stacks) for part in (q.data, q.scale)]
        own = [each for each in vars(self).values() if isinstance(each, torch.Tensor)]
        return [*parts, *own, *self.routing]


every_op = pytest.mark.parametrize(
    "op",
    [
        *("linear", "aiter", "grouped_linear", "moe", "route"),
        *("quantize", "attention", "merge_attention", "rope"),
    ],
)


def _our_modules():
    return [module for name, module in sys.modules.items() if name.startswith("scalemul.")]


def _python_blocks():
    gc.collect()
    sys._clear_type_cache()  # which keeps the names of attributes
    return sys.getallocatedblocks()


def _heap_bytes():
    """In use, by glibc's count, which also sees what the driver's bindings take."""
    fields = [(f"field{at}", ctypes.c_uint) for at in range(10)]
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = type("Mallinfo", (ctypes.Structure,), {"_fields_": fields})
    info = mallinfo()
    return info.field4 + info.field7  # hblkhd and uordblks


@pytest.fixture
def no_collector():
    """An operand in a cycle would live until the next collection."""
    gc.disable()
    yield
    gc.enable()


def _survivors(op, device):
    calls = Calls(device, 64)
    results = [getattr(calls, op)(shape) for shape in (38, 39, 39)]
    references = [weakref.ref(t.untyped_storage()) for t in (*calls.tensors(), *results)]
    del calls, results
    return [reference() for reference in references if reference() is not None]


@every_op
@pytest.mark.usefixtures("scratch_registry")
def test_no_call_keeps_an_operand_or_a_result_alive(op, device, request):
    _survivors(op, device)  # a first import or compile may leave cycles with the caller's frame
    registry.forget_choices()
    request.getfixturevalue("no_collector")
    assert _survivors(op, device) == []


def test_a_quantizer_that_cannot_load_keeps_no_operand_alive(monkeypatch):
    def fail(*arguments):
        raise KernelLoadError("no Triton")

    def build(t):
        request = Request(Recipe(as_format("fp8_row")), (1, 1, 1), (1, 1, 1), t.dtype)
        with pytest.warns(RuntimeWarning, match="cannot load its quantizer"):
            bound.build(request, t.device)
        return weakref.ref(t)

    monkeypatch.setattr(portable, "build", fail)
    monkeypatch.setattr(bound, "_load_failures", {})
    reference = build(make_tensor((1, 1)))
    gc.collect()
    assert reference() is None


SMALL_BOUND, QUICK_SHAPES = 8, 128


def _growth_for_each_shape(op, device, monkeypatch):
    """In Python's blocks. Dicts get a small bound, and what `lru_cache` bounds is emptied."""
    calls, bounded = Calls(device, 2 * QUICK_SHAPES), []
    for module in _our_modules():
        for name, value in list(vars(module).items()):
            if name in ("MAX_CACHED_PLANS", "MAX_VIEWS"):
                monkeypatch.setattr(module, name, SMALL_BOUND)
            if hasattr(value, "cache_info") and value.cache_info().maxsize is not None:
                bounded.append(value)
    counts = []
    for first in (0, QUICK_SHAPES):
        calls.make(op, range(first, first + QUICK_SHAPES))
        for cache in bounded:
            cache.cache_clear()
        counts.append(_python_blocks())
    return (counts[1] - counts[0]) / QUICK_SHAPES


@every_op
def test_new_shapes_leave_memory_flat(op, device, monkeypatch):
    assert _growth_for_each_shape(op, device, monkeypatch) < 0.5


def test_a_cache_with_no_bound_is_caught(monkeypatch):
    seen = []
    monkeypatch.setattr(matmul_eager, "capture", lambda problem: seen.append(hash(problem)))
    assert _growth_for_each_shape("linear", "cpu", monkeypatch) >= 0.5


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("matmul", {"a": "bf16", "b": "fp8_block"}),
        ("matmul", {"a": "fp8_group", "b": "fp8_block"}),
        ("matmul", {"a": "fp32", "b": "nvfp4"}),
        ("moe", {"a": "bf16", "b": "mxfp4", "experts": 8, "top_k": 2}),
    ],
)
def test_further_token_counts_load_no_further_kernels(op, call):
    """Loaded kernels are kept for good, since a graph may hold one, so their number must end."""

    def variants(counts):
        with recorded_builds(H100) as found:
            for m in counts:
                plan = sm.select_kernel(op, target=H100, m=m, n=4096, k=4096, **call)
                launch_of(plan, found.device)
        return {each.source for each in found.cuda} | set(found.triton)

    assert len(variants(round(1.04**power) + power for power in range(300))) <= 40


@every_op
@pytest.mark.exhaustive
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it asks glibc for the heap's size")
def test_a_million_calls_leave_memory_flat(op, device):
    """Each round overflows every bound, and ends with the caches as full as the last did."""
    calls, figures = Calls(device, ROUNDS * MAX_CACHED_PLANS), []
    for first in range(0, ROUNDS * MAX_CACHED_PLANS, MAX_CACHED_PLANS):
        calls.make(op, range(first, first + MAX_CACHED_PLANS), CALLS_FOR_A_SHAPE)
        torch.get_device_module(device).synchronize()
        on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
        figures.append((_python_blocks(), _heap_bytes(), on_gpu))
    print(op, "blocks, heap bytes and GPU bytes after each round:", figures)
    shapes = (ROUNDS - 3) * MAX_CACHED_PLANS
    blocks, heap, on_gpu = (
        last - third for third, last in zip(figures[2], figures[-1], strict=True)
    )
    assert blocks / shapes < 0.5
    assert heap / shapes < 64  # half of one tensor map
    assert on_gpu == 0
