"""Checks that every rank runs together: `parallel_worker.py FOLDER RANKS BACKEND DEVICE`.

It forks the ranks, which meet through a file in FOLDER and print the checks that they pass.
"""

import copy
import datetime
import itertools
import os
import pickle
import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.parallel import parallelize_module

import scalemul as sm
from expert_oracle import assert_moe, make_matrix, make_moe
from oracle import assert_product, assert_same_bits, make_tensor, make_weight, values_of
from preparing import is_prepared, reading_kernel
from replay import captured
from scalemul._selection import registry
from scalemul.nn import (
    ColwiseParallel,
    ExpertParallel,
    RowwiseParallel,
    _parallel_act,
    _parallel_modules,
)

FIXTURE = Path(__file__).parent / "fixtures" / "sharded_linear_v1.safetensors"
FORMATS = [
    *(f"{element}_{unit}" for element in ("fp8", "int8") for unit in ("tensor", "row", "group")),
    *("fp8_block", "int8_block", "e5m2_block", "mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4"),
]
ACTS = [
    *("fp8_tensor", "fp8_row", "fp8_group", "fp8_block", "int8_row", "int8_group"),
    *("e4m3fnuz[row]", "e5m2[column]", "e4m3[16x256]", "mxfp8", "mxfp4", "nvfp4"),
]
# With 2, 3 or 4 ranks the first is cut inside every kind of block, and the second between them.
CUT_K, ALIGNED_K = 600, 1536

# A backend and a device. On a GPU gloo can only be counted on to reduce and to broadcast.
CPU, SHARED_GPU, NCCL = ("gloo", "cpu"), ("gloo", "cuda"), ("nccl", "cuda")
CHECKS = {CPU: [], SHARED_GPU: [], NCCL: []}


def check(*worlds):
    def register(function):
        for world in worlds:
            CHECKS[world].append(function)
        return function

    return register


def few_on_a_gpu(names, mesh):
    """There each format compiles kernels of its own."""
    few = ("fp8_row", "fp8_block", "nvfp4")
    return [name for name in names if mesh.device_type == "cpu" or name in few]


def layer_of(weight, bias=True, act=None, input_scale=None, dtype=torch.bfloat16):
    n, k = weight.shape
    layer = sm.nn.QuantLinear(k, n, bias, format=weight.format, act=act, dtype=dtype)
    layer.weight, layer.input_scale = weight, input_scale
    if bias:
        layer.bias.data = make_tensor(n, dtype=dtype, seed=5) * 4
    return layer


def sharded(module, mesh, style, **options):
    return parallelize_module(copy.deepcopy(module), mesh, style, **options)


def own(t, mesh, dim=-1):
    return t.chunk(mesh.size(), dim)[mesh.get_local_rank()]


def own_rows(q, mesh):
    rows = own(torch.arange(q.shape[0]), mesh)
    return q.narrow(0, int(rows[0]), len(rows))


def spiky(shape, device):
    """Peaks differ by far between neighbouring runs of columns, and so between the ranks."""
    rows, columns = torch.arange(shape[-2])[:, None], torch.arange(shape[-1])
    sizes = 2.0 ** ((columns // 20 * 3 + rows * 2) % 7 + (columns * 2 // shape[-1] + rows) % 2 * 3)
    return (make_tensor(shape) * sizes / 64).bfloat16().to(device)


def on_device(layer, mesh):
    return copy.deepcopy(layer).to(mesh.device_type)


def assert_owns_its_memory(module, mesh):
    for t in (*module.buffers(), *module.parameters()):
        assert t.device.type == mesh.device_type
        assert t.untyped_storage().nbytes() == t.nbytes


@check(CPU, SHARED_GPU)
def shards_are_exact_in_every_format(mesh):
    for name in few_on_a_gpu(FORMATS, mesh):
        weight = make_matrix(203, CUT_K, name)
        layer, x = layer_of(weight), make_tensor((2, 3, CUT_K), mesh.device_type)
        column, row = (
            sharded(layer, mesh, style()) for style in (ColwiseParallel, RowwiseParallel)
        )
        weight, bias = weight.to(mesh.device_type), layer.bias.to(mesh.device_type)
        for shard, dim in ((column, 0), (row, 1)):
            assert torch.equal(values_of(shard.weight), own(values_of(weight), mesh, dim)), name
            assert_owns_its_memory(shard, mesh)
            assert isinstance(shard, sm.nn.QuantLinear)
            assert shard._shard is not None
        with torch.inference_mode():
            assert_product(column(x), x, own_rows(weight, mesh), own(bias, mesh))
            assert_product(row(own(x, mesh)), x, weight, bias)
            assert row(own(x[:, :0], mesh)).shape == (2, 0, 203)


@check(CPU)
def a_weight_that_is_already_a_view_shards_exactly(mesh):
    weight = make_weight(300, 700).narrow(0, 70, 200).narrow(1, 50, CUT_K)
    for style, dim in ((ColwiseParallel, 0), (RowwiseParallel, 1)):
        shard = sharded(layer_of(weight), mesh, style())
        assert torch.equal(values_of(shard.weight).cpu(), own(values_of(weight), mesh, dim))


@check(CPU)
def partial_sums_are_rounded_once(mesh):
    """The ranks' parts and the bias nearly cancel, so one rounded to BF16 would lose the sum."""
    codes = torch.ones(16, 24).to(torch.float8_e4m3fn)
    layer = layer_of(sm.QTensor(codes, torch.ones(1, 1), "fp8_block"))
    layer.bias.data.fill_(-1024)
    x = torch.zeros(1, 24, dtype=torch.bfloat16, device=mesh.device_type)
    x[0, :2], x[0, -2:] = torch.tensor([2048, 1]), torch.tensor([-1024, 0.25])
    y = sharded(layer, mesh, RowwiseParallel())(own(x, mesh))
    assert (y.dtype, y.tolist()) == (torch.bfloat16, [[1.25] * 16])


def assert_quantizes_as_the_whole(layer, mesh, x, codes):
    """An identity weight gives back the quantized activations, and any other their product."""
    k = x.shape[-1]
    identity = sm.QTensor(torch.eye(k).to(torch.float8_e4m3fn), torch.ones(()), "fp8_tensor")
    probe = layer_of(identity, False, layer.act, layer.input_scale)
    with torch.no_grad():
        seen = sharded(probe, mesh, RowwiseParallel(), src_data_rank=None)(own(x.float(), mesh))
        y = sharded(layer, mesh, RowwiseParallel())(own(x, mesh))
        columns = sharded(layer, mesh, ColwiseParallel())(x)
    torch.testing.assert_close(
        seen.double(), values_of(codes), rtol=2e-3 if x.is_cuda else 1e-6, atol=0
    )
    weight, bias = layer.weight.to(x.device), layer.bias.to(x.device)
    assert_product(y, codes, weight, bias)
    assert_product(columns, codes, own_rows(weight, mesh), own(bias, mesh))


@check(CPU, SHARED_GPU)
def activations_get_the_codes_of_the_whole_layer(mesh):
    cases = [(CUT_K, act) for act in few_on_a_gpu(ACTS, mesh)]
    if mesh.device_type == "cpu":
        cases += itertools.product((24, ALIGNED_K), ("fp8_group", "nvfp4"))
    for k, act in cases:
        x = spiky((19, k), mesh.device_type)
        layer = layer_of(make_weight(40, k), act=act)
        assert_quantizes_as_the_whole(layer, mesh, x, sm.quantize(x, act))


@check(CPU)
def static_scales_are_kept(mesh):
    x, weight = spiky((5, CUT_K), mesh.device_type), make_weight(40, CUT_K)
    for act, name, scale in (("fp8_tensor", "scale", 0.02), ("nvfp4", "global_scale", 0.003)):
        layer = layer_of(weight, act=act, input_scale=scale)
        assert_quantizes_as_the_whole(layer, mesh, x, sm.quantize(x, act, **{name: scale}))


@check(CPU)
def a_nan_spoils_only_its_row(mesh):
    x = spiky((6, CUT_K), mesh.device_type)
    x[1, 0], x[2, CUT_K // 2], x[4, -1] = torch.nan, torch.inf, -torch.inf
    for act in (None, "fp8_tensor", "fp8_row", "fp8_block", "nvfp4"):
        layer = layer_of(make_weight(40, CUT_K), act=act)
        with torch.no_grad():
            y = sharded(layer, mesh, RowwiseParallel())(own(x, mesh))
            whole = on_device(layer, mesh)(x)
        assert not y[[1, 2, 4]].isfinite().any()
        assert (y - whole)[[0, 3, 5]].float().norm() < 5e-3 * whole[[0, 3, 5]].float().norm()


def as_on_an_h100():
    registry.forget_choices()
    return mock.patch.object(_parallel_act, "as_target", return_value=sm.Target("sm_90"))


@check(CPU)
def auto_decides_as_the_whole_layer_does(mesh):
    """Half of this weight is too small to repay quantizing at any of these M."""
    n, k, asked = 4096, 2112, []
    layer = sm.nn.QuantLinear(k, n, False, act="auto", dtype=torch.bfloat16)

    def record(x, w, bias, act=None, out_dtype=torch.bfloat16):
        asked.append(isinstance(x, sm.QTensor) or act is not None)
        return torch.zeros(x.shape[0], w.shape[0], dtype=out_dtype, device=x.device)

    with as_on_an_h100(), mock.patch.object(_parallel_modules, "linear", record):
        column, row = (
            sharded(layer, mesh, style()) for style in (ColwiseParallel, RowwiseParallel)
        )
        assert not is_prepared(column.weight)
        for m, quantizes in ((184, False), (185, True)):
            x = make_tensor((m, k), mesh.device_type)
            whole = sm.explain(
                "matmul", a=x, b=layer.weight.to(x.device).T, act="auto", target="sm_90"
            )
            assert (whole.kernel == "cuda_tiled8") == quantizes
            column(x), row(own(x, mesh))
            assert asked[-2:] == [quantizes] * 2
    registry.forget_choices()


@check(SHARED_GPU, NCCL)
def the_tuned_kernels_multiply_shards_that_start_inside_a_block(mesh):
    weight = make_weight(4224, 2112)
    layer = layer_of(weight, act="auto")
    column, row = (sharded(layer, mesh, style()) for style in (ColwiseParallel, RowwiseParallel))
    weight, bias = weight.to("cuda"), layer.bias.to("cuda")
    for m in (3, 100, 200):
        x = spiky((m, 2112), "cuda")
        whole = sm.explain("matmul", a=x, b=weight.T, act="auto")
        codes = x if whole.problem.signature["a"].scale is None else sm.quantize(x, "fp8_group")
        with torch.inference_mode():
            assert_product(column(x), codes, own_rows(weight, mesh), own(bias, mesh))
            assert_product(row(own(x, mesh)), codes, weight, bias)


@check(CPU)
def shards_keep_the_tuned_kernels(mesh):
    ranks, seen = mesh.size(), []

    def record(x, w, bias, act=None, out_dtype=torch.bfloat16):
        options = {"target": "sm_90", "act": act, "out_dtype": out_dtype}
        seen.append(sm.explain("matmul", a=x, b=w.T, **options).kernel)
        return torch.zeros(x.shape[0], w.shape[0], dtype=out_dtype)

    for n, k, style in (
        (192, 256, ColwiseParallel),
        (72, 256, ColwiseParallel),
        (64, 288, RowwiseParallel),
    ):
        shard = sharded(layer_of(make_weight(n * ranks, k * ranks), False), mesh, style())
        starts_off_a_tile = n * mesh.get_local_rank() % 16
        assert str(shard.weight.format) == ("fp8_group" if starts_off_a_tile else "fp8_block")
        with mock.patch.object(_parallel_modules, "linear", record):
            for m, shard.act in ((1, None), (300, None), (300, "fp8_group")):
                shard(make_tensor((m, shard.in_features)))
        assert seen[-3:] == ["cuda_decode", "cuda_tiled", "cuda_tiled8"]


@check(CPU)
def prepared_layers_shard_into_prepared_ones(mesh):
    weight, x = make_matrix(192, 384, "mxfp4"), make_tensor((3, 384))
    state = copy.copy(registry._state)
    state.kernels = dict(state.kernels)
    with mock.patch.object(registry, "_state", state):
        sm.register_kernel(reading_kernel())
        layer = layer_of(weight)
        row = sharded(layer, mesh, RowwiseParallel())
        assert is_prepared(layer.weight)
        assert is_prepared(row.weight)
        assert_owns_its_memory(row, mesh)
        row.load_state_dict(row.state_dict())
        assert_product(row(own(x, mesh)), x, weight, layer.bias)
    registry.forget_choices()


@check(CPU, NCCL)
def layouts_follow_torch(mesh):
    """Neither the 11 tokens nor the features divide among the ranks."""
    weight, x = make_weight(203, 301), make_tensor((2, 11, 301), mesh.device_type)
    layer = layer_of(weight)
    weight, bias = weight.to(x.device), layer.bias.to(x.device)

    def local(t, layout):
        return own(t, mesh, layout.dim) if isinstance(layout, Shard) else t

    for style in (ColwiseParallel, RowwiseParallel):
        for given, wanted in (
            (Replicate(), Replicate()),
            (Shard(1), Shard(-1)),
            (Shard(-1), Shard(1)),
            (Shard(2), Shard(-2)),
        ):
            layouts = {"input_layouts": given, "output_layouts": wanted}
            with torch.inference_mode():
                y = sharded(layer, mesh, style(**layouts))(local(x, given))
            shard = sharded(layer, mesh, style(**layouts, use_local_output=False))
            whole = shard(distribute_tensor(x, mesh, [Shard(1)]))
            assert (type(y), type(whole), whole.dtype) == (torch.Tensor, DTensor, x.dtype)
            assert_product(whole.full_tensor(), x, weight, bias)
            torch.testing.assert_close(y, local(whole.full_tensor(), wanted))
            assert_same_bits(whole.to_local(), y)


def assert_near(actual, exact):
    assert actual.shape == exact.shape
    assert (actual.double() - exact).norm() < (2e-3 if exact.is_cuda else 1e-5) * exact.norm()


def assert_gradients(mesh, layout, act=None, input_scale=None, prepare=lambda model: model):
    """Through two layers with nothing between, so that `act` changes no gradient."""
    weights = make_weight(CUT_K, 70), make_weight(50, CUT_K, seed=1)
    layers = [layer_of(w, True, act, input_scale, torch.float32) for w in weights]
    plan = {"0": ColwiseParallel(input_layouts=layout), "1": RowwiseParallel(output_layouts=layout)}
    model = sharded(torch.nn.Sequential(*layers), mesh, plan)
    x, grad = (make_tensor((12, size), mesh.device_type, torch.float32) for size in (70, 50))
    first, second = (values_of(w).to(x.device) for w in weights)
    local = (lambda t: own(t, mesh, 0)) if isinstance(layout, Shard) else (lambda t: t)
    x = local(x).clone().requires_grad_()
    prepare(model)(x).backward(local(grad))
    inner = grad.double() @ second
    assert_near(x.grad, local(inner @ first))
    assert_near(model[0].bias.grad, own(inner.sum(0), mesh))
    assert_near(model[1].bias.grad, grad.double().sum(0))


@check(CPU, SHARED_GPU)
def gradients_reach_the_input_and_every_bias(mesh):
    for act, scale in ((None, None), ("fp8_group", None), ("fp8_tensor", 0.02)):
        assert_gradients(mesh, Replicate(), act, scale)


@check(CPU)
def gradients_pass_through_sequence_parallelism(mesh):
    assert_gradients(mesh, Shard(0))


def compiled(model, mesh):
    torch.compiler.reset()
    # Inductor needs a C++ compiler on a CPU, which a test cannot count on.
    backend = "aot_eager" if mesh.device_type == "cpu" else "inductor"
    return torch.compile(model, fullgraph=True, dynamic=True, backend=backend)


@check(CPU, NCCL)
def it_compiles_once_for_every_m(mesh):
    layers = layer_of(make_weight(CUT_K, 70)), layer_of(make_weight(50, CUT_K))
    layers[0].act, layers[1].act = "auto", "nvfp4" if mesh.device_type == "cpu" else "fp8_row"
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    model = sharded(torch.nn.Sequential(*layers), mesh, plan)
    fast = compiled(model, mesh)
    for index, m in enumerate((5, 19)):
        x = make_tensor((m, 70), mesh.device_type)
        with (
            torch.no_grad(),
            torch.compiler.set_stance("fail_on_recompile" if index else "default"),
        ):
            torch.testing.assert_close(fast(x), model(x))


@check(NCCL)
def a_cuda_graph_replays_the_collectives(mesh):
    layer = layer_of(make_weight(192, 576), act="fp8_row")
    row, x = sharded(layer, mesh, RowwiseParallel()), make_tensor((5, 576), "cuda")
    with torch.no_grad():
        row(own(x, mesh))
        torch.cuda.synchronize()
        replay = captured("cuda", lambda: row(own(x, mesh)))
        x.copy_(spiky((5, 576), "cuda"))
        assert_product(replay(), sm.quantize(x, "fp8_row"), layer.weight.to("cuda"), row.bias)


@check(CPU)
def autocast_sets_the_dtype(mesh):
    layer = layer_of(make_weight(40, CUT_K), dtype=torch.float32)
    x = make_tensor((3, CUT_K), mesh.device_type, torch.float32)
    with torch.autocast(mesh.device_type, torch.bfloat16):
        y = sharded(layer, mesh, RowwiseParallel())(own(x, mesh))
    assert y.dtype == torch.bfloat16
    assert_product(y, x.bfloat16(), layer.weight.to(x.device), layer.bias.to(x.device))


@check(CPU, NCCL)
def dense_layers_go_to_the_styles_of_torch(mesh):
    torch.manual_seed(0)
    sizes = (30, 203), (203, 40), (40, 31)
    model = torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))
    sm.quantize_model(model, "fp8_block", skip=["1", "2"])
    x = make_tensor((3, 30), mesh.device_type, torch.float32)
    exact = x.double()
    for layer in on_device(model, mesh):
        exact = exact @ values_of(layer.weight).T + layer.bias.double()
    gathered = ColwiseParallel(output_layouts=Replicate())
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel(), "2": gathered}
    parallelize_module(parallelize_module(model, mesh, plan), mesh, plan)
    assert all(isinstance(layer.weight, DTensor) and layer._shard for layer in model[1:])
    with torch.no_grad():
        assert (model(x) - exact).norm() < 2e-3 * exact.norm()


@check(CPU, SHARED_GPU, NCCL)
def the_source_rank_gives_the_values(mesh):
    rank, last = mesh.get_local_rank(), mesh.size() - 1

    def of_rank(rank):
        layer = layer_of(make_matrix(40, 96, "nvfp4", seed=rank), True, "nvfp4", 1.0 + rank)
        layer.bias.data += rank
        return layer

    for options, source in (
        ({}, 0),
        ({"src_data_rank": last}, last),
        ({"src_data_rank": None}, rank),
    ):
        shard, whole = (
            sharded(of_rank(rank), mesh, ColwiseParallel(), **options).cpu(),
            of_rank(source),
        )
        assert torch.equal(values_of(shard.weight), own(values_of(whole.weight), mesh, 0))
        assert torch.equal(shard.bias, own(whole.bias, mesh))
        assert shard.input_scale == 1 + source


@check(CPU)
def a_slice_of_a_larger_mesh_works(mesh):
    ranks = mesh.size()
    layer = layer_of(make_weight(40, CUT_K))
    for width in {ranks, 2 if ranks == 4 else 1}:
        grid = init_device_mesh("cpu", (ranks // width, width), mesh_dim_names=("dp", "tp"))
        x = make_tensor((3, CUT_K), seed=grid["dp"].get_local_rank())
        row = sharded(layer, grid["tp"], RowwiseParallel())
        assert_product(row(own(x, grid["tp"])), x, layer.weight, layer.bias)
    with pytest.raises(sm.FormatError, match="expected one dimension"):
        sharded(layer, grid, RowwiseParallel())


@check(CPU)
def hooks_and_shared_layers_survive(mesh):
    weight, x = make_weight(40, CUT_K), make_tensor((3, CUT_K), mesh.device_type)
    layer = layer_of(weight)
    bias = layer.bias
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    handle = layer.register_forward_hook(lambda _, inputs, y: -y)
    model = torch.nn.Sequential(torch.nn.Sequential(layer), torch.nn.Sequential(layer))
    parallelize_module(model, mesh, {"*.0": RowwiseParallel()})
    assert (model[1][0], bias.shape, bias.device.type) == (layer, (40,), "cpu")
    operands = 2 * x, weight.to(x.device), bias.to(x.device)
    assert_product(-layer(own(x, mesh)), *operands)
    handle.remove()
    assert_product(copy.deepcopy(layer)(own(x, mesh)), *operands)
    for style in (ColwiseParallel(), RowwiseParallel(output_layouts=Shard(0))):
        with pytest.raises(sm.FormatError, match="already sharded by RowwiseParallel"):
            parallelize_module(layer, mesh, style)


def experts_of(call):
    biases = {"gate_up_bias": call.gate_up_bias, "down_bias": call.down_bias}
    return sm.nn.QuantExperts(call.w_gate_up, call.w_down, act=call.act, **biases).cpu()


@check(CPU, SHARED_GPU)
def experts_shard_across_the_ranks(mesh):
    for name, options in (
        ("fp8_block", {"biased": True}),
        ("fp8_block", {"act": "fp8_group", "routing": "skewed"}),
        ("mxfp4", {"routing": "one"}),
        ("nvfp4", {}),
    ):
        call = make_moe(name, 13, mesh.device_type, hidden=192, inner=128, **options)
        shard = sharded(experts_of(call), mesh, ExpertParallel())
        assert shard.down.weight.shape[0] - 5 // mesh.size() in (0, 1)
        assert_owns_its_memory(shard, mesh)
        with torch.inference_mode():
            assert_moe(shard(call.x, call.ids, call.weights), call)
    assert (shard.num_experts, shard._shard is not None) == (5, True)
    if mesh.device_type == "cpu":
        with pytest.raises(sm.FormatError, match="ids"):
            shard(call.x, call.ids + 4, call.weights)


@check(CPU)
def experts_keep_their_static_scales(mesh):
    call = make_moe("fp8_tensor", 13, mesh.device_type, hidden=64, inner=32, act="fp8_tensor")
    layer = experts_of(call)
    layer.gate_up.input_scale = 0.004 * 1.7 ** torch.arange(5)
    layer.down.input_scale = 0.3 / 1.7 ** torch.arange(5)
    inputs = call.x, call.ids, call.weights
    with torch.no_grad():
        y, whole = sharded(layer, mesh, ExpertParallel())(*inputs), on_device(layer, mesh)(*inputs)
    torch.testing.assert_close(y, whole)


@check(CPU)
def experts_take_sharded_tokens(mesh):
    call = make_moe("fp8_block", 13, mesh.device_type, hidden=64, inner=32)
    style = ExpertParallel(input_layouts=Shard(0), output_layouts=Shard(0), use_local_output=False)
    inputs = (own(t, mesh, 0) for t in (call.x, call.ids, call.weights))
    assert_moe(sharded(experts_of(call), mesh, style)(*inputs).full_tensor(), call)


def small_model(seed, mesh=None):
    experts = experts_of(make_moe("mxfp4", hidden=32, inner=32, biased=True, seed=seed))
    layers = {
        "up": layer_of(make_weight(200, 24, seed=seed), True, "fp8_tensor", 0.5 + seed),
        "down": layer_of(make_matrix(8, 120, "nvfp4", seed=seed)),
        "experts": experts,
    }
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel(), "experts": ExpertParallel()}
    model = torch.nn.ModuleDict(layers)
    return model if mesh is None else parallelize_module(model, mesh, plan)


def assert_same_state(actual, expected):
    actual, expected = actual.state_dict(), expected.state_dict()
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[key], expected[key]) for key in expected)


@check(CPU)
def a_state_dict_loads_only_on_its_own_rank(mesh):
    model, other, states = small_model(0, mesh), small_model(1, mesh), [None] * mesh.size()
    dist.all_gather_object(states, model.state_dict())
    for wrong in (states[mesh.get_local_rank() - 1], small_model(0).state_dict()):
        for name in model:
            entries = {key: value for key, value in wrong.items() if key.startswith(name)}
            with pytest.raises(sm.CheckpointError, match="not of this rank's shard"):
                other.load_state_dict(entries, strict=False)
    assert_same_state(other, small_model(1, mesh))
    with pytest.raises(RuntimeError, match="Missing key"):
        small_model(0).load_state_dict(model.state_dict())
    with pytest.raises(sm.ScalemulError, match="cannot be pickled"):
        pickle.dumps(model)
    other.load_state_dict(model.state_dict())
    assert_same_state(other, model)

    empty = parallelize_module(small_model(1).down.to("meta"), mesh, RowwiseParallel())
    assert empty.weight.device.type == "meta"
    empty.load_state_dict(model.down.state_dict(), assign=True)
    assert_same_state(empty, model.down)


@check(CPU)
def distributed_checkpoint_keeps_every_shard(mesh):
    folder, model, other = Path(sys.argv[1]) / "dcp", small_model(0, mesh), small_model(1, mesh)
    dcp.save(model.state_dict(), checkpoint_id=folder)
    dcp.load(state := other.state_dict(), checkpoint_id=folder)
    other.load_state_dict(state)
    assert_same_state(other, model)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load(small_model(0).state_dict(), checkpoint_id=folder)


@check(CPU)
def version_1_still_loads(mesh):
    """It holds the state dicts of two ranks, for a weight whose row r is all r - 4."""
    if mesh.size() != 2:
        return
    shard = parallelize_module(sm.nn.QuantLinear(6, 9), mesh, ColwiseParallel())
    name = ("rows_0_to_5_of_9.", "rows_5_to_9_of_9.")[mesh.get_local_rank()]
    stored = safetensors.torch.load_file(FIXTURE)
    shard.load_state_dict({key: t for key, t in stored.items() if key.startswith(name)})
    assert torch.equal(shard(torch.ones(6)), own(6 * (torch.arange(9.0) - 4) + 0.5, mesh))


@check(CPU)
def bad_input_is_refused_and_changes_nothing(mesh):
    class Scaled(sm.nn.QuantLinear):
        def forward(self, input):
            return 2 * super().forward(input)

    odd, layer = 21 * mesh.size() // 2 * 2, layer_of(make_weight(40, 24))  # chunks of 21
    one = make_moe("fp8_row", experts=1, top_k=1, hidden=16, inner=16)
    for module, style, message in (
        (layer_of(make_matrix(8, odd, "mxfp4")), RowwiseParallel(), "weight would be cut at"),
        (layer_of(make_weight(8, odd), act="nvfp4"), RowwiseParallel(), "x would be cut at"),
        (layer_of(make_weight(1, 24)), ColwiseParallel(), "has 1 rows"),
        (experts_of(one), ExpertParallel(), "has 1 experts"),
        (layer, ExpertParallel(), "is a QuantLinear; expected a QuantExperts"),
        (torch.nn.ReLU(), ColwiseParallel(), "is a ReLU; expected a QuantLinear"),
        (Scaled(24, 40), ColwiseParallel(), "code of its own"),
        (layer, RowwiseParallel(output_layouts=Partial()), "output_layouts is Partial"),
    ):
        before = copy.deepcopy(module)
        with pytest.raises(sm.FormatError, match=message):
            parallelize_module(module, mesh, style)
        assert type(module) is type(before)
        assert_same_state(module, before)
    for style in (parallel.ColwiseParallel(), parallel.RowwiseParallel()):
        with pytest.raises(NotImplementedError):
            parallelize_module(layer, mesh, style)
    with pytest.raises(sm.FormatError, match="src_data_rank is 9"):
        parallelize_module(layer, mesh, ColwiseParallel(), src_data_rank=9)

    x = make_tensor((1 + mesh.get_local_rank(), 24))
    for style, message in (
        (RowwiseParallel(), "this rank's chunk of 24"),
        (ColwiseParallel(input_layouts=Shard(0)), "as torch.chunk gives"),
        (ColwiseParallel(output_layouts=Shard(2)), "expected one of 2 dimensions"),
    ):
        with pytest.raises(sm.FormatError, match=message):
            sharded(layer, mesh, style)(x)


def run_rank(rank, folder, ranks, backend, device):
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
    store, timeout = dist.FileStore(f"{folder}/store", ranks), datetime.timedelta(seconds=240)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    # init_device_mesh would give a GPU's tensors to NCCL, which cannot share a card.
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    for each in CHECKS[backend, device]:
        each(mesh)
        os.write(1, f"{each.__name__}\n".encode())  # one write, so that lines do not mix
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, ranks, backend, device = sys.argv[1:]
    if device == "cpu":
        import torch._dynamo  # once for all the ranks

    torch.multiprocessing.start_processes(
        run_rank,
        (folder, int(ranks), backend, device),
        int(ranks),
        start_method="fork" if device == "cpu" else "spawn",
    )
