"""`rope`: the rotation, the write to the caches, and every way to call it."""

import itertools
import math
import random
import re

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad

import scalemul as sm
from oracle import assert_same_bits, make_tensor
from quantizing import near_ties
from replay import captured
from rotating import (
    BF16,
    FP32,
    LARGE_ROPES,
    ROPES,
    Rope,
    assert_rope,
    assert_rotated,
    parts_of,
)
from scalemul._kernels.attention import rope
from scalemul._ops.overlap import footprint_of, share_a_byte
from scalemul._qtensor import assemble
from scalemul._targets.table import GPUS

SMALL = {"tokens": 5, "dim": 16, "width": 16}


@pytest.mark.parametrize("case", ROPES, ids=range(len(ROPES)))
def test_it_matches_the_definition(case, device):
    assert_rope(case.arguments(device))


@pytest.mark.gpu
@pytest.mark.parametrize("case", LARGE_ROPES, ids=range(len(LARGE_ROPES)))
def test_larger_cases(case):
    with sm.kernel_override("triton"):
        assert_rope(case.arguments("cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("choice", [0, -1])
def test_other_configurations(choice, scratch_registry):
    spec, configure = rope.SPEC, lambda problem: rope.SPEC.candidates(problem)[choice]
    options = {"op": spec.op, "signatures": spec.signatures, "build": spec.build}
    sm.register_kernel(sm.KernelSpec(name="other", configure=configure, **options))
    with sm.kernel_override("other"):
        assert_rope(Rope("row", inplace=True, tokens=150).arguments("cuda"))


def test_a_quarter_turn_in_each_style():
    x, at = torch.tensor([[[1.0, 2, 3, 4, 5]]]), torch.tensor([0])
    table = torch.tensor([[0.0, 0, 1, 1]])
    assert sm.rope(at, x, x, table)[0].tolist() == [[[-3, -4, 1, 2, 5]]]
    assert sm.rope(at, x, x, table, style="interleaved")[1].tolist() == [[[-2, 1, -4, 3, 5]]]


def test_codes_near_ties_are_those_of_quantize(device):
    ties = near_ties("e4m3", 12)
    case = Rope("row", dtype=FP32, tokens=6, dim=ties.shape[1], width=0)
    arguments = case.arguments(device)
    arguments["k"].copy_(ties.view(6, 2, -1))
    assert_rope(arguments)
    expected = sm.quantize(arguments["k"], arguments["k_cache"].format)
    for part, rows in zip(parts_of(arguments["k_cache"]), parts_of(expected), strict=True):
        held = part.view(torch.uint8).flatten(0, 1)[arguments["slots"]]
        assert_same_bits(held, rows.view(torch.uint8))


def test_a_static_scale_that_cannot_divide(device):
    arguments = Rope("matrices", **SMALL).arguments(device)
    scales = torch.tensor([0, -1, math.nan, math.inf, 2.0**-140], device=device)
    arguments["k_cache"].scale.view(-1)[arguments["slots"]] = scales
    assert_rope(arguments)


@pytest.mark.parametrize("cache", ["dense", "row"])
def test_no_slot_in_range(cache, device):
    arguments = Rope(cache, **SMALL).arguments(device)
    assert_rope(arguments | {"slots": torch.full((5,), -1, device=device)})
    assert_rope(arguments | {n: arguments[n].narrow(0, 0, 0) for n in ("k_cache", "v_cache")})


def test_a_shared_slot_harms_no_other(device):
    arguments = Rope("dense", **SMALL).arguments(device)
    expected = arguments["v_cache"].flatten(0, 1).clone()
    sm.rope(**arguments | {"slots": torch.tensor([0, 7, 0, 2, 0], device=device)})
    found, v = arguments["v_cache"].flatten(0, 1), arguments["v"]
    expected[7], expected[2] = v[1], v[3]
    assert_same_bits(found[1:], expected[1:])
    assert (found[0] == v[::2]).any(0).all()


@pytest.mark.parametrize("inplace", [False, True])
def test_no_tokens(inplace, device):
    assert_rope(Rope("row", inplace=inplace, **SMALL | {"tokens": 0}).arguments(device))


def test_inputs_that_are_only_read_may_be_expanded(device):
    arguments = Rope("dense", **SMALL).arguments(device)
    names = "positions", "q", "k", "cos_sin", "v"
    assert_rope(arguments | {n: arguments[n][:1].expand_as(arguments[n]) for n in names})


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["row", "dense"])
def test_a_cache_of_more_than_2_to_the_31_elements(cache):
    """Both caches are halves of each page of one tensor, whose last pages are written."""
    arguments, pages = Rope(cache, is_hard=True, **SMALL).arguments("cuda"), 2**31 // 256 + 3
    small = arguments["k_cache"], arguments["v_cache"]
    wholes = [t.new_empty(pages, 2, *t.shape[1:]) for t in parts_of(small[0])]
    large = [[whole[:, i] for whole in wholes] for i in range(2)]
    caches = [assemble(*each, small[0].format) if cache == "row" else each[0] for each in large]
    slots = arguments["slots"]
    far = {"k_cache": caches[0], "v_cache": caches[1], "slots": slots + 4 * (pages - 3)}
    sm.rope(**arguments | far, kernel="triton")
    assert_rope(arguments)
    for found, expected in zip(
        [*large[0], *large[1]], [*parts_of(small[0]), *parts_of(small[1])], strict=True
    ):
        assert_same_bits(
            *(t[-3:].view(torch.uint8).flatten(0, 1)[slots] for t in (found, expected))
        )


@pytest.mark.gpu
def test_queries_and_a_table_that_span_more_than_2_to_the_31():
    memory = torch.empty(2**31 + 1024, dtype=BF16, device="cuda")
    q = memory.as_strided((3, 2, 16), (2**30, 16, 1)).copy_(make_tensor((3, 2, 16)))
    table = memory.as_strided((3, 16), (2**30, 1), 512).copy_(make_tensor((3, 16), seed=2))
    at, old = torch.tensor([2, 0, 2], dtype=torch.int32, device="cuda"), q.clone()
    sm.rope(at, q, old.clone(), table, inplace=True, kernel="triton")
    assert_rotated(q, old, at, table)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["triton", "reference"])
@pytest.mark.parametrize("cache", ["row", "tensor"])
def test_a_graph_replays_with_new_positions_and_slots(cache, kernel):
    arguments = Rope(cache).arguments("cuda")
    replay = captured("cuda", lambda: sm.rope(**arguments, kernel=kernel))
    for name in ("positions", "slots", "k", "v"):
        arguments[name].copy_(arguments[name].roll(3, 0))
    assert_rope(arguments, lambda **given: replay())


@pytest.mark.parametrize("cache", ["dense", "row", "tensor"])
@pytest.mark.parametrize("inplace", [False, True])
def test_what_is_written_gets_a_new_version(cache, inplace, device, scratch_registry):
    """The stand-in writes nothing through PyTorch, as a GPU's kernel does not."""
    build, signatures = lambda *plan: lambda *operands: None, rope.SPEC.signatures
    sm.register_kernel(sm.KernelSpec(name="idle", op="rope", signatures=signatures, build=build))
    arguments = Rope(cache, inplace=inplace, view="steps", **SMALL).arguments(device)
    tensors = [
        t for name in ("q", "k", "v", "k_cache", "v_cache") for t in parts_of(arguments[name])
    ]
    before = [t._version for t in tensors]
    sm.rope(**arguments)
    in_cache = [True] if cache == "dense" else [True, cache == "row"]
    changed = [t._version > old for t, old in zip(tensors, before, strict=True)]
    assert changed == [inplace, inplace, False, *in_cache, *in_cache]


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", ["q", "k", "v", "cos_sin"])
def test_a_backward_pass_is_refused(name, inplace):
    arguments = Rope("row", inplace=inplace, view="reversed", **SMALL).arguments("cpu")
    arguments[name] = arguments[name].clone().requires_grad_() * 1
    assert_rope(arguments)
    for result in sm.rope(**arguments):
        with pytest.raises(sm.ScalemulError, match="needs a gradient, and rope has none"):
            result.sum().backward(retain_graph=True)


def test_a_tangent_is_refused():
    arguments = Rope(**SMALL).arguments("cpu")
    with forward_ad.dual_level(), pytest.raises(sm.FormatError, match="k has a forward-mode"):
        sm.rope(**arguments | {"k": forward_ad.make_dual(*torch.ones(2, 5, 2, 16, dtype=BF16))})


def test_tensors_without_memory():
    def call(device):
        q, at = (
            torch.empty(3, 4, 8, device=device),
            torch.empty(3, dtype=torch.int32, device=device),
        )
        return sm.rope(at, q, q[:, :2], q[0])

    with FakeTensorMode():
        fake = call("cpu")
    for q, k in (fake, call("meta")):
        assert (q.shape, k.shape, k.is_contiguous()) == ((3, 4, 8), (3, 2, 8), True)


def with_scale(cache, scale):
    return sm.QTensor(cache.data, scale, cache.format)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"k": a["q"], "v": None, "k_cache": None}, "q overlaps k"),
        (lambda a: {"k": a["q"][:, 1:]}, "q overlaps k"),
        (lambda a: {"v": a["k"]}, "k overlaps v"),
        (lambda a: {"q": a["q"][:1].expand(5, -1, -1)}, "q has strides [0, 16, 1]"),
        (lambda a: {"v_cache": a["k_cache"]}, "k_cache overlaps v_cache"),
        (
            lambda a: {"v_cache": with_scale(a["v_cache"], a["k_cache"].scale)},
            "k_cache.scale overlaps v_cache.scale",
        ),
        (
            lambda a: {"k_cache": with_scale(a["k_cache"], torch.ones(()).expand(3, 4, 2, 1))},
            "k_cache.scale has strides [0, 0, 0, 0]",
        ),
    ],
)
def test_what_is_written_must_overlap_nothing(change, message):
    arguments = Rope("row", inplace=True, **SMALL).arguments("cpu")
    sm.rope(**arguments)  # a call that was remembered must not let other addresses through
    with pytest.raises(sm.FormatError, match=re.escape(message)):
        sm.rope(**arguments | change(arguments))


def test_overlap_is_found_exactly():
    choose, memory, verdicts = random.Random(0).choice, torch.empty(4096, dtype=torch.uint8), set()

    def view():
        sizes, strides = ([choose(range(*ends)) for _ in range(3)] for ends in ((1, 4), (25,)))
        t = memory.view(choose((torch.uint8, BF16, FP32))).as_strided(
            sizes, strides, choose(range(30))
        )
        steps = [
            range(0, size * step or 1, step or 1) for size, step in zip(sizes, strides, strict=True)
        ]
        starts = (t.data_ptr() + sum(at) * t.itemsize for at in itertools.product(*steps))
        return t, {start + byte for start in starts for byte in range(t.itemsize)}

    for _ in range(300):
        (a, a_bytes), (b, b_bytes) = view(), view()
        found = share_a_byte(footprint_of(a), footprint_of(b), b.data_ptr() - a.data_ptr())
        assert found == bool(a_bytes & b_bytes)
        verdicts.add(found)
    assert verdicts == {False, True}


def zeros(*shape, dtype=BF16, **options):
    return torch.zeros(shape, dtype=dtype, **options)


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": [1.0]}, "q is a list"),
        ({"q": zeros(5, 48)}, "q has shape [5, 48]; expected [tokens, heads, dim]"),
        ({"k": None}, "k is a NoneType"),
        ({"k": zeros(4, 2, 16)}, "k has 4 tokens; expected 5"),
        ({"k": zeros(5, 2, 8)}, "k has a head size of 8"),
        ({"k": zeros(5, 2, 16, dtype=FP32)}, "k has dtype torch.float32"),
        ({"k": zeros(5, 2, 16).to_sparse()}, "k is a torch.sparse_coo tensor"),
        ({"positions": zeros(5)}, "positions has dtype torch.bfloat16"),
        ({"positions": torch.arange(6)}, "positions has 6 tokens"),
        ({"positions": torch.arange(5)[None]}, "positions has shape [1, 5]"),
        ({"cos_sin": zeros(9, 15)}, "cos_sin has shape [9, 15]"),
        ({"cos_sin": zeros(9, 18)}, "an even width of at most the head size, 16"),
        ({"cos_sin": zeros(0, 16)}, "cos_sin has shape [0, 16]"),
        ({"cos_sin": zeros(16)}, "cos_sin has shape [16]"),
        ({"cos_sin": zeros(9, 16).double()}, "cos_sin has dtype torch.float64"),
        ({"cos_sin": zeros(9, 16, device="meta")}, "cos_sin is on meta"),
        ({"style": "gptj"}, "style is 'gptj'; expected one of neox, interleaved"),
        ({"style": ["neox"]}, "style is ['neox']"),
        ({"inplace": 0}, "inplace is 0; expected True or False"),
        ({"v_cache": None}, "v_cache is None; expected all of v, k_cache, v_cache, slots, or none"),
        ({"v": zeros(5, 1, 16)}, "v has shape [5, 1, 16]; expected [5, 2, 16]"),
        (dict.fromkeys(("k_cache", "v_cache"), zeros(3, 4, 1, 16)), "k_cache has 1 heads"),
        ({"k_cache": zeros(3, 4, 2, 16, dtype=FP32)}, "k_cache has dtype torch.float32"),
        ({"slots": torch.arange(4)}, "slots has 4 tokens"),
        ({"slots": torch.arange(5, device="meta")}, "slots is on meta"),
        ({"kernel": 3}, "kernel is 3"),
    ],
)
def test_bad_input(change, message, needs_grad):
    arguments = Rope("dense", **SMALL).arguments("cpu")
    arguments["v"] = arguments["v"].clone().requires_grad_(needs_grad)
    sm.rope(**arguments)  # a call that was remembered must not let an equal value through
    with pytest.raises(sm.FormatError, match=re.escape(message)):
        sm.rope(**arguments | change)


def test_a_kernel_that_cannot_run_is_refused():
    with pytest.raises(sm.NoKernelFoundError, match="expected one of triton, reference"):
        sm.rope(**Rope(tokens=0).arguments("cpu"), kernel="fastest")
    with pytest.raises(sm.NoKernelFoundError, match="needs a GPU"):
        sm.rope(**Rope(**SMALL).arguments("cpu"), kernel="triton")


@pytest.mark.parametrize("target", [*GPUS, "cpu"])
def test_what_each_target_runs(target):
    def kernel(kv, **sizes):
        return sm.select_kernel("rope", target=target, q="fp16", kv=kv, **{"m": 9} | sizes).kernel

    kernels = {kernel(kv) for kv in ("fp16", "fp8_row", "fp8_tensor")}
    assert kernels == {"reference" if target == "cpu" else "triton"}
    assert kernel("fp16", head_dim=8192) == kernel("fp16", m=2**31) == "reference"
    assert not sm.supports("rope", target=target, q="fp16", kv="bf16")
    assert not sm.supports("rope", target=target, q="fp16", kv="int8_row")


def test_a_description_gives_the_problem_of_the_call():
    q, k, at = zeros(5, 32, 128), zeros(5, 8, 128), torch.arange(5)
    caches = {name: sm.quantize(zeros(2, 16, 8, 128), "fp8_row") for name in ("k_cache", "v_cache")}
    call = {"q": q, "kv": k, "positions": at, "cos_sin": torch.zeros(9, 64), "style": "interleaved"}
    described = {"q": "bf16", "m": 5, "width": 64, "style": "interleaved", "target": "cpu"}
    for kv, write in (("bf16", {}), ("fp8_row", {"v": k, "slots": at, **caches})):
        expected = sm.select_kernel("rope", **call, **write).problem
        assert sm.select_kernel("rope", kv=kv, **described).problem == expected
    with pytest.raises(sm.FormatError, match="width is 7"):
        sm.select_kernel("rope", kv="bf16", **described | {"width": 7})
    with pytest.raises(sm.FormatError, match="positions is missing"):
        sm.select_kernel("rope", q=q, kv=k)
