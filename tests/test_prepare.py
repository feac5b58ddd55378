"""When `prepare` repacks a weight, and what the result gives back."""

import copy
import gc
import json
import pickle
import weakref
from pathlib import Path

import pytest
import safetensors
import torch
from torch.utils._pytree import tree_map

import scalemul as sm
from oracle import assert_product, assert_same_bits, make_tensor, values_of
from preparing import PREPARABLE, assert_same_parts, is_prepared, make_stored, reading_kernel
from routes import K, N
from scalemul._errors import KernelLoadError
from scalemul._ops.op_arguments import arguments_of, operand_of
from scalemul._qtensor.repacked import prepared

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("name", PREPARABLE)
def test_it_is_lossless_and_keeps_no_second_copy(preparing_device, name):
    w, x = make_stored(N, K, name, preparing_device), make_tensor((5, K), preparing_device)
    source = make_stored(N, K, name, preparing_device)
    memory = [weakref.ref(part.untyped_storage()) for part in (source.data, source.scale)]
    p = sm.prepare(source)
    del source
    assert [each() for each in memory] == [None, None]
    assert is_prepared(p)
    assert sm.prepare(p) is p
    assert (p.shape, p.device, p.nbytes, p.scale_layout) == (w.shape, w.device, w.nbytes, "linear")
    assert torch.equal(p.dequantize(torch.float64), values_of(w))
    for view in (lambda q: q, lambda q: q.T, lambda q: q.to("cpu"), lambda q: q.narrow(1, 6, 70)):
        assert_same_parts(view(p), view(w))
    assert not is_prepared(p.to(preparing_device))
    assert p.data.is_contiguous()
    assert p.scale.is_contiguous()
    assert not sm.select_kernel("matmul", a=x, b=p.T).restored
    assert_product(sm.linear(x, p), x, w)


def test_it_takes_swizzled_scales_and_any_strides(preparing_device):
    w = make_stored(N, K, "nvfp4", preparing_device)
    block = make_stored(K, N, "e4m3_block", preparing_device)
    for given, expected in (
        (w.with_scale_layout("swizzled"), w),
        (w.narrow(1, 64, 128), w.narrow(1, 64, 128)),
        (block.T, block.T),
        (prepared(block).T, block.T),
    ):
        p = sm.prepare(given)
        assert is_prepared(p)
        assert p is not given
        assert_same_parts(p, expected)


def test_a_square_weight_and_its_transpose_do_not_share_a_plan(preparing_device):
    w, x = make_stored(N, N, "e4m3_block", preparing_device), make_tensor((5, N), preparing_device)
    p = sm.prepare(w)
    assert p._key != p.T._key
    assert_product(sm.linear(x, p), x, w)
    assert_product(sm.matmul(x, p), x, w.T)


def test_what_the_layout_cannot_hold_is_returned_as_it_is(preparing_device):
    w = make_stored(N, K, "mxfp4", preparing_device)
    stacks = sm.QTensor(w.data[None, None], w.scale[None, None], w.format)
    views = w.narrow(0, 0, 24), w.narrow(1, 0, 48), w.narrow(1, 16, 64), w.narrow(0, 0, 0)
    for q in (*views, w.T, stacks, w.to("meta")):
        assert sm.prepare(q) is q


def test_act_and_an_override_have_a_say(preparing_device):
    w = make_stored(N, K, "e4m3_block", preparing_device)
    assert sm.prepare(w, act="fp8_group") is w
    assert is_prepared(sm.prepare(w, act="auto"))  # which never quantizes for so small a weight
    with sm.kernel_override("reference"):
        assert sm.prepare(w) is w


def fail_to_load(*_):
    raise KernelLoadError("no compiler")


def test_nothing_is_prepared_unless_every_product_would_read_it(scratch_registry):
    w = make_stored(N, K, "mxfp4")
    assert sm.prepare(w) is w
    sm.register_kernel(reading_kernel(name="few", traits={"max_m": 16}, priority=250))
    assert sm.prepare(w) is w
    sm.register_kernel(reading_kernel(name="broken", build=fail_to_load))
    with pytest.warns(RuntimeWarning, match="cannot load broken"):
        assert sm.prepare(w) is w
    sm.register_kernel(reading_kernel())
    assert is_prepared(sm.prepare(w))
    plugin = reading_kernel(name="plugin", priority=400, _reads_packing=lambda *_: False)
    sm.register_kernel(plugin)
    assert sm.prepare(w) is w


@pytest.mark.parametrize(
    ("w", "act", "message"),
    [
        (torch.zeros(16, 32), None, "w is a Tensor; expected a QTensor"),
        (make_stored(16, 32, "mxfp4"), "bf16", "act is 'bf16'"),
    ],
)
def test_bad_arguments(w, act, message):
    with pytest.raises(sm.FormatError, match=message):
        sm.prepare(w, act=act)


def as_bytes(t):
    return t.view(torch.uint8)


@pytest.mark.parametrize("name", ["e4m3_block", "nvfp4"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda t, new: t.copy_(new),
        lambda t, new: t.data.copy_(new),
        lambda t, new: as_bytes(t.detach()).__setitem__(..., as_bytes(new)),
        lambda t, new: [as_bytes(a).copy_(as_bytes(b)) for a, b in zip(t, new, strict=True)],
        lambda t, new: torch.add(as_bytes(new), 0, out=as_bytes(t)),
        lambda t, new: as_bytes(t).zero_().__ior__(as_bytes(new)),
        lambda t, new: torch._foreach_copy_([t], [new]),
    ],
)
def test_writes_into_its_parts_reach_the_weight(name, mode, write):
    p, new = prepared(make_stored(16, 256, name)), make_stored(16, 256, name, seed=1)
    with mode():
        write(p.data, new.data)
        write(p.T.scale.T, new.scale)
    assert_same_bits(p.to("cpu").data, new.data)
    assert_same_bits(p.to("cpu").scale, new.scale)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_one_call", [False, True])
def test_writes_into_separate_copies_all_arrive(mode, is_one_call):
    with mode():
        p = prepared(w := make_stored(48, 64, "mxfp4"))
        for q in (p, w):
            views = (
                [q.data[:16], q.data[8:32].t_()] if not is_one_call else [q.data[:8], q.data[8:]]
            )
            for some in [views] if is_one_call else [[view] for view in views]:
                torch._foreach_add_(some, 1)
    assert_same_parts(p, w)


@pytest.mark.parametrize("name", ["e4m3_block", "nvfp4"])
def test_a_shard_writes_through_and_is_an_ordinary_operand(device, name):
    w, new = (make_stored(N, K, name, device, seed) for seed in (0, 1))
    p, x = prepared(w), make_tensor((5, K), device)
    for q in (p, w):
        shard, source = q.narrow(0, 64, 96).T.narrow(1, 64, 32).T, new.narrow(0, 128, 32)
        shard.data.copy_(source.data), shard.scale.copy_(source.scale)
    assert_same_parts(p, w)
    shard, expected = p.narrow(0, 16, 64), w.narrow(0, 16, 64)
    torch.compiler.reset()
    for linear in (sm.linear, torch.compile(sm.linear, fullgraph=True, backend="aot_eager")):
        assert type(linear(x, shard)) is torch.Tensor
        assert_product(linear(x, shard), x, expected)
    assert_product(sm.matmul(x, shard.T), x, expected)
    assert_same_parts(tree_map(torch.clone, shard), expected)
    for same in (pickle.loads(pickle.dumps(shard)), copy.deepcopy(shard), sm.prepare(shard)):
        assert_same_parts(same, expected)


def test_a_copy_of_a_part_is_plain_and_a_read_leaves_nothing_behind():
    p = prepared(w := make_stored(16, 64, "mxfp4"))
    assert type(p.data.clone()) is type(p.data + 1) is torch.Tensor
    assert type(sm.QTensor(p.data, p.scale, p.format).data) is torch.Tensor
    p.data.clone().zero_()
    assert_same_parts(p, w)
    gc.disable()
    try:
        memory = weakref.ref(p.data[2:].untyped_storage())
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["e4m3_block", "mxfp4", "nvfp4"])
def test_the_layout_of_exported_programs_is_still_read_and_written(name):
    """Never regenerate the file. It has the op's arguments for "prepared-1", and their values."""
    with safetensors.safe_open(FIXTURES / "prepared_v1.safetensors", "pt") as file:
        stored = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 - no mapping
        blocks, kind = json.loads(file.metadata()[name])
    parts = stored[f"{name}.data"], stored[f"{name}.scale"]
    assert kind.endswith("prepared-1")
    p = operand_of(*parts, blocks, kind, stored.get(f"{name}.global_scale"))
    assert torch.equal(values_of(p.to("cpu")), stored[f"{name}.values"].double())
    again = arguments_of(prepared(p.to("cpu")))
    assert (again.blocks, again.kind) == (blocks, kind)
    for actual, expected in zip(again, parts, strict=False):
        assert_same_bits(actual, expected)
