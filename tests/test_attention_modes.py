"""Attention in graphs, on streams, compiled, under autograd, and as selection describes it."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import scalemul as sm
from attention_calls import (
    CROSS,
    DECODE,
    DENSE,
    EXTEND,
    OP_OF,
    PREFILL,
    ROW,
    TENSOR,
    make_call,
    with_nan_around,
)
from attention_oracle import assert_attention
from attention_routes import PLAIN, Route, every_gpu_route, every_route, is_offered
from expert_routes import no_synchronizing, over
from oracle import assert_same_bits
from replay import captured
from scalemul._targets.table import GPUS

OPTIONS = {"window": 21, "logit_cap": 2.5, "sinks": True, "softmax_scale": 0.15}
both_ops = pytest.mark.parametrize(("mode", "cache"), [(CROSS, DENSE), (EXTEND, ROW)])


def tensors_of(call):
    return [t for t in tree_leaves(call.arguments) if isinstance(t, torch.Tensor)]


def fill(call, source):
    for ours, theirs in zip(tensors_of(call), tensors_of(source), strict=True):
        ours.copy_(theirs)


@every_gpu_route
@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
def test_a_graph_replays_with_new_lengths_and_tables(route, options):
    batches = [
        [(1, 1), (2, 2), (1, 3)],
        [(100, 2500), (0, 0), (3, 17)],
        [(0, 0)] * 3,
        [(300, 900), (129, 1000), (64, 1024)],
    ]
    room = {"tokens": 3001, "keys": 3001, "width": 200}
    calls = [route.call(batch, seed=seed, **room, **options) for seed, batch in enumerate(batches)]
    route.run(route.call(**options))  # neither a refusal nor cuBLAS's start may come in a capture
    static = route.call(batches[0], **room, **options)
    replay = captured("cuda", lambda: route.run(static))
    for call in calls:
        fill(static, with_nan_around(call))
        route.run(calls[1])  # the graph must not follow this call's addresses or share its memory
        assert_attention(replay(), call)


@every_gpu_route
def test_a_call_never_reads_a_device_value(route):
    call = route.call(sinks=True)
    with no_synchronizing():
        result = route.run(call)
    assert_attention(result, call)


@every_gpu_route
def test_a_side_stream(route):
    call, late = route.call(keys=3000), route.call(keys=3000, seed=1)
    expected, stream = route.check(call), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would read the old values
        fill(late, call)
        result = route.run(late)
    torch.cuda.synchronize()
    tree_map(assert_same_bits, result, expected)


@every_gpu_route
def test_two_streams_at_once_share_no_workspace(route):
    calls = [route.call([(40, 6000), (3, 50)], seed=seed) for seed in (0, 1)]
    expected, streams, results = (
        list(map(route.run, calls)),
        [torch.cuda.Stream() for _ in calls],
        [],
    )
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # so that both queues are full when they start
    for _ in range(10):
        for call, stream in zip(calls, streams, strict=True):
            with torch.cuda.stream(stream):
                results.append(route.run(call))
    torch.cuda.synchronize()
    tree_map(assert_same_bits, results, expected * 10)


@every_gpu_route
@pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "graph"])
def test_a_chain_of_dependent_calls(route, in_graph):
    """A kernel may start before the last has ended, and must not read its output until then."""
    call = route.call(softmax_scale=0.5)

    def chain(after_each=lambda: None):
        q = call.q
        for _ in range(6):
            q = route.run(call.but(q=q), return_lse=False)
            after_each()
        return q

    expected = chain(torch.cuda.synchronize)
    run = captured("cuda", chain) if in_graph else chain
    for _ in range(5):
        assert_same_bits(run(), expected)


@every_route
def test_the_same_bits_every_time(route):
    call = route.call(None if route.device == "cpu" else [(70, 9000), (2, 100), (300, 300)])
    first = route.run(call)
    for _ in range(1 if route.device == "cpu" else 10):
        tree_map(assert_same_bits, route.run(call), first)


@both_ops
def test_autocast_and_inference_mode_change_nothing(mode, cache, device):
    call = make_call(mode, [(5, 40)], device, cache=cache, dtype=torch.float16)
    with torch.autocast(device, torch.bfloat16), torch.inference_mode():
        result = call.run()
    tree_map(assert_same_bits, result, call.run())


@over([Route("cpu", CROSS, None), Route("cpu", EXTEND, None, ROW), *PLAIN])
def test_it_compiles_once_for_every_batch(route):
    function = getattr(sm, route.op)

    def layer(q, **rest):
        out, lse = function(q * 2, **rest, return_lse=True)
        return out * 2, lse

    torch.compiler.reset()
    backend = "aot_eager" if route.device == "cpu" else "inductor"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    # No two sizes of the first are equal, or the compiler would take them to be always so.
    batches = [(3, 45)] * 4 + [(1, 81)], [(9, 20)] * 3, [(20, 130), (0, 0), (5, 6), (1, 1)]
    for index, batch in enumerate(batches):
        call = route.call(batch, **OPTIONS)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            out, lse = compiled(**call.arguments)
        assert_attention((out / 2, lse), call.but(q=call.q * 2))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.calls += [(op, arguments, keywords)] * (op.namespace == "scalemul")
        return op(*arguments, **keywords or {})


@pytest.mark.parametrize(("mode", "cache"), [(CROSS, DENSE), (DECODE, DENSE), (EXTEND, ROW)])
@pytest.mark.parametrize("return_lse", [False, True])
def test_the_op_keeps_to_its_schema_and_its_fake(mode, cache, return_lse, device):
    call = make_call(mode, [(2, 5), (3, 20)], device, cache=cache, **OPTIONS)
    call = call.but(q=call.q.transpose(0, 1).contiguous().transpose(0, 1))
    with Recorder() as recorder:
        result = call.run(return_lse=return_lse)
    assert_attention(result, call)
    ((op, arguments, keywords),) = recorder.calls
    # The schema check compares inputs with allclose, which has no FP8 kernel.
    checks = ["test_faketensor", *["test_schema"] * (cache == DENSE)]
    torch.library.opcheck(op, arguments, keywords, test_utils=checks)


@pytest.mark.parametrize("mode", [PREFILL, DECODE])
@pytest.mark.parametrize("operand", ["q", "k", "v", "sinks"])
def test_the_forward_pass_works_and_the_backward_raises(mode, operand, device):
    call = make_call(mode, [(2, 5), (3, 20), (1, 0)], device, sinks=True)
    (vars(call) | call.options)[operand].requires_grad_()
    out, lse = call.run()
    assert_attention((out, lse), call)
    for result in (out, lse, call.run(return_lse=False)):
        with pytest.raises(sm.ScalemulError, match="gradient"):
            result.sum().backward(retain_graph=True)
    with torch.no_grad():
        assert not call.run(return_lse=False).requires_grad


def test_a_cache_that_was_quantized_from_activations_loses_no_gradient_silently():
    call = make_call(DECODE, [(1, 5)])
    k = sm.quantize(call.k.requires_grad_() * 2, "fp8_row")
    out = call.but(k=k, v=sm.quantize(call.v, "fp8_row")).run(return_lse=False)
    with pytest.raises(sm.ScalemulError, match="gradient"):
        out.sum().backward()


@pytest.mark.parametrize(("mode", "cache"), [(CROSS, DENSE), (DECODE, TENSOR), (EXTEND, ROW)])
def test_tensors_without_memory(mode, cache):
    call = make_call(mode, [(2, 5), (3, 20)], cache=cache, sinks=True)

    def run(convert):
        arguments = tree_map_only(torch.Tensor, convert, call.arguments)
        return getattr(sm, call.op)(**arguments, return_lse=True)

    with FakeTensorMode() as faking:
        fake = run(faking.from_tensor)
    for out, lse in (fake, run(lambda t: t.to("meta"))):
        assert (out.shape, out.dtype) == (call.q.shape, call.q.dtype)
        assert (lse.shape, lse.dtype) == (call.q.shape[:2], torch.float32)


@pytest.mark.parametrize("target", [*GPUS, "cpu"])
def test_every_target_runs_every_format(target):
    for op, caches in (("attention", []), ("paged_attention", ["fp8_row", "fp8_tensor"])):
        for q in ("bf16", "fp16", "fp32"):
            for kv in (q, *caches):
                chosen = sm.supports(op, target=target, q=q, kv=kv).kernel
                assert chosen is not None, (op, q, kv)
                assert chosen != "reference" or target == "cpu" or q == "fp32", (op, q, kv)
    assert not sm.supports("attention", target=target, q="bf16", kv="fp8_row")
    assert not sm.supports("paged_attention", target=target, q="bf16", kv="fp16")
    assert not sm.supports("paged_attention", target=target, q="bf16", kv="int8_row")


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("q", ["bf16", "fp16"])
def test_hopper_gets_the_tuned_kernels(q, head_dim):
    call = {"target": "sm_90", "q": q, "head_dim": head_dim}
    for kv in (q, "fp8_row", "fp8_tensor"):
        for sequences, length in ((32, 8192), (1, 65536)):
            batch = {"m": sequences, "sequences": sequences, "length": length}
            choice = sm.explain("paged_attention", kv=kv, **call, **batch)
            assert choice.kernel == "cuda_decode", choice
        choice = sm.explain("paged_attention", kv=kv, m=2048, sequences=4, length=8192, **call)
        assert choice.kernel == "cuda_tiled", choice
    choice = sm.explain("attention", kv=q, m=16384, sequences=4, length=4096, **call)
    assert choice.kernel == "cuda_tiled", choice
    assert {"triton", "reference"} <= set(choice.rejected)


@pytest.mark.parametrize(
    ("sequences", "queries", "length", "kernel"),
    [
        (1, 16, 32768, "triton"),
        (4, 4, 8192, "triton"),
        (4, 16, 8192, "triton"),
        (16, 4, 8192, "cuda_tiled"),
        (1, 128, 8192, "cuda_tiled"),
        (1, 64, 512, "cuda_tiled"),
    ],
)
def test_few_queries_over_many_keys_are_split(sequences, queries, length, kernel):
    batch = {"m": sequences * queries, "sequences": sequences, "length": length}
    choice = sm.explain("paged_attention", target="sm_90", q="bf16", kv="fp8_row", **batch)
    assert choice.kernel == kernel
    assert ("triton is faster at this size" in str(choice)) == (kernel == "triton")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "cache", "kernel"),
    [
        (PREFILL, DENSE, "cuda_tiled"),
        (CROSS, DENSE, "cuda_tiled"),
        *((DECODE, cache, "cuda_decode") for cache in (DENSE, ROW, TENSOR)),
        *((EXTEND, cache, "cuda_tiled") for cache in (DENSE, ROW, TENSOR)),
    ],
)
def test_a_plain_call_on_hopper_is_the_tuned_kernel_s(mode, cache, kernel):
    """Nor can that kernel then pass the other tests by refusing them."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    assert is_offered("cuda", mode, kernel), OP_OF[mode]
    for options in ({}, OPTIONS):
        call = Route("cuda", mode, None, cache).call(kv_heads=4, **options)
        tree_map(assert_same_bits, call.run(), call.run(kernel=kernel))


def test_numpy_options_are_refused_by_name_in_a_whole_graph():
    call = make_call(PREFILL, [(3, 3)], softmax_scale=1 / np.sqrt(64))
    assert_attention(call.run(), call)
    with pytest.raises(Exception, match="softmax_scale is no Python number"):
        torch.compile(sm.attention, fullgraph=True, backend="eager")(**call.arguments)


def test_a_symbolic_scale_can_be_exported():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, ends):
            return sm.attention(q, k, v, ends, softmax_scale=1 / q.shape[0], return_lse=True)

    call = make_call(PREFILL, [(5, 5)], softmax_scale=0.2)
    operands, tokens = (call.q, call.k, call.v, call.cu_q), {0: torch.export.Dim.AUTO}
    program = torch.export.export(Layer(), operands, dynamic_shapes=(*[tokens] * 3, None))
    assert_attention(program.module()(*operands), call)


@pytest.mark.parametrize("kernel", ["torch_sdpa", "reference"])
def test_scores_that_overflow_show(kernel):
    call = make_call(PREFILL, [(3, 3)])
    out, lse = call.but(q=call.q.abs() * 1e20, k=call.k.abs() * 1e20).run(kernel=kernel)
    assert out.isnan().all()
    assert lse.isnan().all()
