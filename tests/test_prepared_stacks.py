"""A stack of experts in the prepared layout, and as the arguments of an op."""

import copy
import pickle
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import expert_oracle
import scalemul as sm
from oracle import assert_same_bits, make_tensor, values_of
from preparing import (
    PREPARABLE,
    assert_same_parts,
    is_prepared,
    laid_out,
    make_stored,
    reading_kernel,
)
from scalemul._errors import KernelLoadError
from scalemul._ops.op_arguments import arguments_of, operand_of, rows_of, transposed_arguments
from scalemul._qtensor import check_intact, grid, matrix_at
from scalemul._qtensor.repacked import prepared

E, N, K = 3, 144, 288
FORMATS = [*PREPARABLE, "e4m3_tensor", "int8_group"]


def make_stack(name, device="cpu", seed=0, n=N):
    return expert_oracle.make_stack(E, n, K, name, device, seed)


def experts_of(w):
    each = [None] * E if w.global_scale is None else w.global_scale
    return [sm.QTensor(w.data[g], w.scale[g], w.format, global_scale=each[g]) for g in range(E)]


@pytest.mark.parametrize("name", FORMATS)
def test_each_expert_lies_as_a_prepared_weight_does(device, name):
    w = make_stack(name, device)
    p, experts = prepared(w), experts_of(w)
    check_intact(p, "w")
    for g, expert in enumerate(experts):
        for actual, expected in zip(matrix_at(p, g)._parts, prepared(expert)._parts, strict=True):
            assert_same_bits(actual, expected)
            assert actual.stride() == expected.stride()
    assert torch.equal(p.dequantize(torch.float64), torch.stack(list(map(values_of, experts))))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, layout) for name in FORMATS for layout in ("linear", "prepared")),
        ("mxfp4", "swizzled"),
        ("nvfp4", "swizzled"),
    ],
)
def test_a_stack_passes_through_the_arguments_of_an_op(name, layout):
    stored = make_stack(name)
    w, experts = laid_out(stored, layout), experts_of(stored)
    arguments = arguments_of(w)
    for given, expected in (
        (arguments, w),
        (arguments_of(w.T), w.T),
        (transposed_arguments(arguments), w.T),
    ):
        again = operand_of(*given)
        assert again._key == expected._key
        assert_same_parts(again, expected)
        assert rows_of(given.data, given.blocks, given.kind) == expected.shape[1]
    assert is_prepared(matrix_at(w, 1)) == (layout == "prepared")
    assert torch.equal(matrix_at(w.T, 1).dequantize(torch.float64), values_of(experts[1]).T)


@pytest.mark.parametrize("name", FORMATS)
def test_it_gives_back_what_the_stored_stack_does(name):
    p = prepared(w := make_stack(name))
    assert (p.device, p.nbytes, p.scale_layout) == (w.device, w.nbytes, "linear")
    for view, stays_prepared in (
        (lambda q: q.T, True),
        (lambda q: q.T.narrow(-3, -2, 1), True),
        (lambda q: q.narrow(0, 1, 0), True),
        (copy.copy, True),
        (lambda q: copy.deepcopy(q.narrow(0, 1, 2)), True),
        (lambda q: tree_map(torch.clone, q.T), True),
        (lambda q: q.narrow(1, 130, 7), False),
        (lambda q: q.narrow(2, 6, 70).narrow(0, 1, 2), False),
        (lambda q: q.T.to("cpu"), False),
        (lambda q: pickle.loads(pickle.dumps(q.narrow(0, 1, 2))), False),
    ):
        actual = view(p)
        check_intact(actual, "w")
        assert is_prepared(actual) == stays_prepared
        assert_same_parts(actual, view(w))


@pytest.mark.parametrize("name", ["e4m3_block", "mxfp4"])
def test_any_strides_are_packed(name):
    w = make_stack(name)
    interleaved = tree_map(lambda t: t.transpose(0, 1).contiguous().transpose(0, 1), w)
    repeated = tree_map(lambda t: t[:1].expand_as(t), w)
    for given in (interleaved, repeated, w.narrow(1, 128, 16).narrow(2, 128, 64)):
        assert_same_parts(prepared(given), given)


@pytest.mark.parametrize("name", ["e4m3_block", "int8_row", "nvfp4"])
def test_writes_into_some_experts_or_rows_reach_the_stack(name):
    w, new = make_stack(name), make_stack(name, seed=1)
    p = prepared(w)
    for view in (lambda q: q.narrow(0, 1, 1), lambda q: q.T.narrow(2, 128, 16)):
        for q in (p, w):
            view(q).data.copy_(view(new).data), view(q).scale.copy_(view(new).scale)
        assert_same_parts(p, w)
    for part, whole in zip(p.narrow(0, 2, 1)._parts, p._parts, strict=True):
        assert part.data_ptr() == whole[2].data_ptr()


def test_experts_may_share_a_global_scale():
    each = make_stack("nvfp4")
    w = sm.QTensor(each.data, each.scale, "nvfp4", global_scale=0.25)
    assert_same_parts(prepared(w).narrow(0, 1, 2), w.narrow(0, 1, 2))
    assert torch.equal(matrix_at(prepared(w), 2).dequantize(), w.dequantize()[2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 2, 2), "expected a range within 3"),
        ((3, 0, 1), "dim is 3; expected -3 to 2"),
        ((0.0, 0, 1), "dim is 0.0; expected an int"),
    ],
)
def test_a_bad_range_is_refused(arguments, message):
    with pytest.raises(sm.FormatError, match=message):
        prepared(make_stack("int8_row")).narrow(*arguments)


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("mxfp4", 0, lambda t: t[:, 1:], "x.data has shape .* expected a contiguous"),
        ("mxfp4", 1, lambda t: t[1:], r"x.scale has shape \[2, 9, 9, 16\]"),
        ("e4m3_block", 1, lambda t: t[0], r"x.scale has shape \[2, 3\]; expected \[3, 2, 3\]"),
        ("nvfp4", 2, lambda t: t[1:], r"x.global_scale has shape \[2\]; expected \[\] or \[3\]"),
    ],
)
def test_parts_that_a_pytree_map_has_broken_are_refused(name, part, change, message):
    p = prepared(make_stack(name))
    broken = tree_map(lambda t: change(t) if t is p._parts[part] else t, p)
    with pytest.raises(sm.FormatError, match=message):
        sm.linear(broken, make_tensor((16, K), "cpu"))


@pytest.mark.parametrize(
    ("name", "n"),
    [("e4m3_block", 128), ("e4m3_block", N), ("int8_group", N), ("mxfp4", N), ("nvfp4", N)],
)
def test_as_activations_it_gives_the_bits_of_the_stored_stack(name, n):
    x, w, across = make_stack(name, n=n), make_stored(16, K, name), make_tensor((16, n), "cpu")
    p, expected = prepared(x), sm.linear(x, w)
    for _ in range(2):  # the second call takes the cached launch
        assert_same_bits(sm.linear(p, w), expected)
    assert_same_bits(sm.linear(p.T, across), sm.linear(x.T, across))


@pytest.mark.gpu
def test_as_activations_it_gives_those_bits_on_a_gpu():
    x, w = make_stack("mxfp4", "cuda"), make_stored(16, K, "mxfp4", "cuda")
    assert_same_bits(sm.linear(prepared(x), w), sm.linear(x, w))


@pytest.mark.parametrize("name", ["e4m3_block", "nvfp4"])
def test_compiled_code_takes_a_range_of_experts(name):
    def multiply(x, w):
        return sm.linear(x.narrow(0, 1, 2), w)

    x, w = make_stack(name), make_tensor((16, K), "cpu")
    torch.compiler.reset()
    compiled = torch.compile(multiply, fullgraph=True, backend="eager")
    assert_same_bits(compiled(prepared(x), w), multiply(x, w))


class Allocations(TorchDispatchMode):
    """The bytes of each storage that an operation makes."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            given = [t.untyped_storage() for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
            if not any(result.untyped_storage() is storage for storage in given):
                self.sizes.append(result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("name", ["int8_group", "mxfp4"])
def test_repacking_makes_no_temporary_larger_than_a_slice(monkeypatch, name):
    w = make_stack(name, n=48)
    limit = 32 * w.data.shape[-1]
    monkeypatch.setattr(grid, "SLICE_ELEMENTS", limit)
    with Allocations() as allocations:
        again = prepared(w).to("cpu")
    assert [size for size in allocations.sizes if size > limit] == [w.data.nbytes] * 2
    assert_same_parts(again, w)


@pytest.mark.gpu
def test_a_stack_above_2_to_the_31_bytes():
    data = torch.empty(9, 2**14, 2**14, dtype=torch.int8, device="cuda").random_(-128, 128)
    w = sm.QTensor(data, torch.rand(9, 2**14, device="cuda"), "int8_row")
    p = prepared(w)
    assert torch.equal(p.narrow(0, 8, 1)._held[0][0], prepared(matrix_at(w, 8))._held[0])
    assert all(map(torch.equal, p.to("cuda").data, data))


def grouped_reader(**changes):
    def launch(a, b, offsets, bias, out):
        raise AssertionError("`prepare` builds a kernel, and never launches it")

    return reading_kernel(**{"op": "grouped_linear", "build": lambda *_: launch} | changes)


@pytest.fixture
def stack_preparing_device(preparing_device):
    if preparing_device == "cpu":
        sm.register_kernel(grouped_reader())
    return preparing_device


@pytest.mark.parametrize("name", ["e4m3_block", "nvfp4"])
def test_prepare_repacks_a_stack_and_keeps_no_second_copy(stack_preparing_device, name):
    w, source = (make_stack(name, stack_preparing_device) for _ in range(2))
    memory = [weakref.ref(part.untyped_storage()) for part in source._parts]
    p = sm.prepare(source)
    del source
    assert all(each() is None for each in memory)
    assert is_prepared(p)
    assert sm.prepare(p) is p
    assert_same_parts(p, w)
    assert is_prepared(sm.prepare(w.narrow(0, 1, 1)))
    for q in (w.narrow(0, 0, 0), w.narrow(1, 0, 24), w.narrow(2, 8, 64), w.to("meta")):
        assert sm.prepare(q) is q
    with sm.kernel_override("reference"):
        assert sm.prepare(w) is w


def test_a_stack_is_prepared_only_if_every_grouped_product_would_read_it(scratch_registry):
    def fail_to_load(*_):
        raise KernelLoadError("no compiler")

    w = make_stack("mxfp4")
    sm.register_kernel(reading_kernel())
    assert sm.prepare(w) is w
    sm.register_kernel(grouped_reader(name="few", traits={"max_m": 8192}, priority=250))
    assert sm.prepare(w) is w
    sm.register_kernel(grouped_reader(name="broken", build=fail_to_load))
    with pytest.warns(RuntimeWarning, match="cannot load broken"):
        assert sm.prepare(w) is w
    sm.register_kernel(grouped_reader())
    assert is_prepared(sm.prepare(w))
    assert is_prepared(sm.prepare(w, act="auto"))
    assert is_prepared(sm.prepare(w.with_scale_layout("swizzled")))
    assert sm.prepare(w, act="mxfp8") is w
