"""warmup compiles what later calls need, in parallel, and runs nothing."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import scalemul as sm
from oracle import assert_product, make_tensor, make_weight
from routes import K, N
from scalemul._kernels.once import once
from scalemul._kernels.triton import compiler
from scalemul._selection import registry

CALL = {"a": "bf16", "b": "fp8_block", "n": N, "k": K}


@pytest.fixture
def builds(scratch_registry):
    """What a kernel that takes everything has built. Its configuration changes at M = 100."""
    built = []

    def build(problem, config, device):
        built.append((problem.m, problem.n, str(problem.signature["a"])))
        return lambda a, b, bias, out: out.fill_(7)

    signatures = sm.format_signatures(a=["bf16", "fp16", "fp8_group"], b="fp8_block")
    fields = {"signatures": signatures, "configure": lambda problem: problem.m < 100}
    sm.register_kernel(sm.KernelSpec(name="mine", op="matmul", build=build, **fields))
    return built


def model_on(device, dtype=torch.bfloat16):
    layers = torch.nn.Linear(K, N), torch.nn.Linear(N, K, bias=False), torch.nn.Linear(K, N)
    return sm.quantize_model(torch.nn.Sequential(*layers).to(device, dtype), "fp8_block")


def test_a_warmed_call_builds_nothing(builds, device):
    x, w, bias = make_tensor((5, K), device), make_weight(N, K, device), torch.zeros(N).to(device)
    calls = [CALL | {"m": 3}, {"a": x, "b": w.T, "bias": bias}, CALL | {"m": 3, "op": "matmul"}]
    assert [plan.kernel for plan in sm.warmup(calls, device=device)] == ["mine", "mine"]
    assert sorted(builds) == [(3, N, "bf16"), (5, N, "bf16")]
    sm.linear(x[:3], w), sm.linear(x, w, bias)
    assert len(builds) == 2


def test_a_model_for_given_token_counts(builds, device):
    model = model_on(device, torch.float16)
    sm.warmup(model, tokens=[1, 20])
    assert sorted(builds) == [(m, n, "fp16") for m in (1, 20) for n in (N, K)]
    model(make_tensor((2, 10, K), device, torch.float16))
    assert len(builds) == 4


def test_a_model_gets_each_configuration_once(builds):
    sm.warmup(model_on("cpu"), dtype=torch.float16)
    assert sorted(builds) == [(m, n, "fp16") for m in (1, 100) for n in (N, K)]


def test_act_warms_the_quantizer_and_the_product_that_follows_it(builds, monkeypatch):
    quantizers = []
    monkeypatch.setattr(
        "scalemul._warmup.activation_quantizer", lambda *call: quantizers.append(call)
    )
    model = model_on("cpu", torch.float16)
    model[0].act = "fp8_block"  # the last layer has this one's shape, and no act
    sm.warmup(model, tokens=3)
    sm.warmup(CALL | {"m": 4, "act": "fp8_group"}, device="cpu")
    warmed = [(3, N, "fp16"), (3, N, "fp8_group"), (3, K, "fp16"), (4, N, "fp8_group")]
    assert sorted(builds) == warmed
    assert [(x.m, x.k, x.signature["a"].dtype, str(format)) for x, format, _ in quantizers] == [
        (3, K, torch.float16, "fp8_block"),
        (4, K, torch.bfloat16, "fp8_group"),
    ]
    model(make_tensor((3, K), dtype=torch.float16))
    assert sorted(builds) == warmed


def test_a_static_scale_warms_what_its_layer_runs(builds, monkeypatch):
    monkeypatch.setattr("scalemul._ops.quantize_eager._calls", quantizers := {})
    monkeypatch.setattr("scalemul._warmup.activation_quantizer", None)
    signatures = sm.format_signatures(a="fp8_row", b="fp8_block")
    build = lambda problem, *_: (builds.append(problem.m), lambda *_: None)[1]  # noqa: E731
    sm.register_kernel(sm.KernelSpec(name="rows", op="matmul", signatures=signatures, build=build))
    model = model_on("cpu")[:1]
    model[0].act, model[0].input_scale = "fp8_tensor", 0.01
    quantizers.clear()
    sm.warmup(model, tokens=3)
    assert (builds, len(quantizers)) == ([3], 1)
    model(make_tensor((3, K)))
    assert (builds, len(quantizers)) == ([3], 1)


def test_experts_are_passed_over():
    stacks = (sm.quantize(torch.ones(2, rows, 32), "fp8_row") for rows in (64, 32))
    assert sm.warmup(sm.nn.QuantExperts(*stacks)) == []


def test_a_shapes_file(builds, tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k\n2,64,32\n")
    sm.warmup(tmp_path / "shapes.csv", device="cpu")
    assert builds == [(2, 64, "bf16")]


def test_builds_overlap(scratch_registry, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    meeting = threading.Barrier(2, timeout=30)
    signatures = sm.format_signatures(a="bf16", b="fp8_block")
    spec = sm.KernelSpec(
        name="k", op="matmul", signatures=signatures, build=lambda *_: (meeting.wait(), print)[1]
    )
    sm.register_kernel(spec)
    assert len(sm.warmup([CALL | {"m": 1}, CALL | {"m": 2}])) == 2


def test_threads_that_need_one_kernel_compile_it_once():
    compiled, start = [], threading.Barrier(4, timeout=30)
    compile_slowly = once(lambda key: (threading.Event().wait(0.05), compiled.append(key)))
    threads = [threading.Thread(target=lambda: (start.wait(), compile_slowly(1))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert compiled == [1]


def test_triton_kernels_compile_together_and_load_in_turn(monkeypatch):
    compiling, events = threading.Barrier(2, timeout=30), []

    class Kernel:
        def __init__(self, variant):
            compiling.wait()

        def __getitem__(self, grid):
            events.append("start")
            time.sleep(0.1)
            events.append("end")

    monkeypatch.setattr(compiler, "compile_variant", Kernel)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compiler.loaded, [object(), object()], [0, 0]))
    assert events == ["start", "end", "start", "end"]


def test_it_follows_an_override_and_refuses_before_it_builds(builds):
    with sm.kernel_override("reference"):
        assert sm.warmup(CALL | {"m": 1})[0].kernel == "reference"
    with pytest.raises(sm.NoKernelFoundError):
        sm.warmup([CALL | {"m": 1}, CALL | {"m": 1, "b": "fp16"}])
    assert builds == []


@pytest.mark.parametrize(
    ("problems", "options", "message"),
    [
        (torch.nn.Linear(2, 2), {}, "Linear has no QuantLinear"),
        (model_on("cpu"), {"tokens": [0]}, "tokens is 0"),
        (model_on("cpu"), {"dtype": torch.int8}, r"has dtype torch\.int8"),
        (model_on("cpu"), {"device": "cpu"}, "device is given beside a model"),
        ([(1, 2, 3)], {}, "problems holds a tuple"),
        (7, {}, "problems holds a int"),
        ([CALL], {}, "m is None"),
        ([CALL], {"tokens": 1}, "tokens or dtype is given beside problems"),
        ([CALL | {"m": 1}], {"device": "xla"}, "expected a device of this machine"),
        ([CALL | {"m": 1, "target": "sm_90"}], {}, "expected a device of this machine"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(problems, options, message):
    with pytest.raises(sm.FormatError, match=message):
        sm.warmup(problems, **options)


@pytest.mark.gpu
def test_no_token_count_compiles_after_it(monkeypatch):
    layers = torch.nn.ModuleList([torch.nn.Linear(K, 4096), torch.nn.Linear(K + 2, N)])
    model = sm.quantize_model(layers.to("cuda", torch.float16), "e5m2[128x128]")
    sm.warmup(model)
    for compiles in ("cuda.driver.cubin_for", "triton.compiler.compile_variant"):
        monkeypatch.setattr(f"scalemul._kernels.{compiles}", None)
    for layer in model:
        for m in (1, 9, 17, 65, 130, 777, 4095):
            x = make_tensor((m, layer.in_features), "cuda", torch.float16)
            assert_product(layer(x).detach(), x, layer.weight, layer.bias)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "act"), [("fp8_block", "auto"), ("int8_row", "int8_tensor")])
def test_no_token_count_compiles_after_it_with_act(monkeypatch, format, act):
    model = torch.nn.Sequential(torch.nn.Linear(2048, 4096, bias=False))
    sm.warmup(
        sm.quantize_model(model.to("cuda", torch.float16), format, act=act), dtype=torch.float16
    )
    xs = [make_tensor((m, 2048), "cuda", torch.float16) for m in (1, 9, 17, 130, 777, 4095)]
    with monkeypatch.context() as patch:
        for compiles in ("cuda.driver.cubin_for", "triton.compiler.compile_variant"):
            patch.setattr(f"scalemul._kernels.{compiles}", None)
        ys = [model(x) for x in xs]
    for x, y in zip(xs, ys, strict=True):
        chosen = sm.explain("matmul", a=x, b=model[0].weight.T, act=act).act
        assert_product(y, x if chosen is None else sm.quantize(x, chosen), model[0].weight)


@pytest.mark.gpu
def test_triton_kernels_loaded_together_keep_their_own_launchers(monkeypatch, scratch_registry):
    """The two have as many parameters, but only a block of 256 passes its shift at run time."""
    from triton.runtime import build

    load = build._load_module_from_path
    x = make_tensor((13, 576), "cuda")
    weights = [make_weight(192, 576, "cuda", block=(128, columns)) for columns in (128, 256)]
    calls = [{"a": x, "b": w.T, "kernel": "triton"} for w in weights]
    sm.warmup(calls)  # only launchers that were imported before share a module
    monkeypatch.setattr(build, "_load_module_from_path", lambda *a: (load(*a), time.sleep(1))[0])
    monkeypatch.setattr(compiler, "loaded", once(compiler.loaded.__wrapped__))
    registry.forget_choices()
    sm.warmup(calls)
    for w in weights:
        assert_product(sm.linear(x, w, kernel="triton"), x, w)
