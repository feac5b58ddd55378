"""The GPU quantizers give the bits and the strides that a CPU gives."""

import pytest
import torch

import scalemul as sm
from oracle import VALUES, assert_same_bits, make_tensor
from quantizing import assert_quantizes, assert_same, hard_values, near_ties
from routes import amid_nan
from scalemul._errors import KernelLoadError
from scalemul._formats.tensor_format import as_format
from scalemul._kernels.quantize import portable, reference
from scalemul._kernels.quantize.recipe import Recipe, Request
from scalemul._kernels.triton import compiler
from scalemul._ops import quantize_eager
from scalemul._ops.quantize import quantize_activations

gpu = pytest.mark.gpu
BF16, FP16, FP32, BOTH = torch.bfloat16, torch.float16, torch.float32, (-1, -2)


def assert_as_on_a_cpu(t, format, scale=None, **options):
    static = scale.cuda() if isinstance(scale, torch.Tensor) else scale
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "_fill", None)  # so that it cannot stand in for a kernel
        found = sm.quantize(t, format, scale=static, **options)
    expected = sm.quantize(t.cpu(), format, scale=scale, **options)
    pairs = zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
    for pair in pairs:
        assert_same(*pair)


@gpu
@pytest.mark.parametrize(
    ("format", "dtype", "options"),
    [
        ("e4m3[1x128]", BF16, {}),
        ("e4m3[1x128]", BF16, {"dim": BOTH}),
        ("e5m2[1x128]", FP16, {"dim": -2, "power_of_two": True}),
        ("e4m3fnuz[128x128]", BF16, {"dim": BOTH}),
        ("int8[128x128]", FP32, {}),
        ("e5m2fnuz[row]", FP16, {}),
        ("int8[row]", BF16, {"dim": BOTH}),
        ("e4m3[column]", FP32, {"power_of_two": True}),
        ("e5m2[tensor]", BF16, {"dim": BOTH}),
        ("e4m3[16x32]", BF16, {}),
        ("e4m3[256x256]", BF16, {}),
        ("int8[1x1]", FP16, {}),
        ("e4m3fnuz[tensor]", BF16, {"scale": 0.003}),
        ("e4m3[column]", BF16, {"scale": torch.linspace(-0.1, 3, 592).expand(2, -1)}),
        ("e5m2[1x128]", FP32, {"scale": make_tensor((2, 304, 5)).exp(), "power_of_two": True}),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else str(value),
)
def test_each_kind_of_block(format, dtype, options):
    assert_as_on_a_cpu(hard_values((2, 304, 592), dtype).cuda(), format, **options)


VIEWS = {
    "odd": lambda t: amid_nan(t[0, :131, :259], margin=3),
    "steps": lambda t: amid_nan(t[0], step=2),
    "transposed": lambda t: t[1].T,
    "expanded": lambda t: t[0, 150].expand(40, -1),
    "scattered": lambda t: t.view(2, 2, 152, -1).transpose(0, 1),
}


@gpu
@pytest.mark.parametrize("format", ["e4m3[1x128]", "int8[row]"])
@pytest.mark.parametrize("view", VIEWS)
def test_views(view, format):
    assert_as_on_a_cpu(VIEWS[view](hard_values((2, 304, 592), BF16).cuda()), format)


@gpu
@pytest.mark.parametrize("columns", [1, 14336, 32768, 40000])
def test_long_and_short_rows(columns):
    x = hard_values((21, columns), BF16)
    assert_as_on_a_cpu(x.cuda(), "e4m3[row]")
    assert_same(*(quantize_activations(t, "e4m3[tensor]") for t in (x.cuda(), x)))


@gpu
@pytest.mark.parametrize("element", VALUES)
def test_the_encoder_of_cards_without_fp8(element, monkeypatch):
    from scalemul._kernels.quantize import passes

    encoder = passes._encoder
    monkeypatch.setattr(passes, "_encoder", lambda *a: encoder(*a[:2], sm.Target("sm_80")))
    monkeypatch.setattr(quantize_eager, "_calls", {})
    t = near_ties(element, 200).cuda()
    assert_quantizes(sm.quantize(t, f"{element}[row]"), t)


@gpu
def test_every_mantissa_of_a_peak_with_a_value_on_a_tie():
    peaks = (torch.arange(2**23, dtype=torch.int32, device="cuda") + 0x3F800000).view(FP32)
    scale = (peaks.double()[:, None] / 127).float()
    t = torch.cat(
        [peaks[:, None], scale * (torch.randint(127, (2**23, 15), device="cuda") + 0.5)], 1
    )
    q = sm.quantize(t, "int8_row")
    assert torch.equal(q.scale, scale)
    assert torch.equal(q.data, (t.double() / scale).float().round().to(torch.int8))


@gpu
@pytest.mark.parametrize("block", ["tensor", "row", "1x128", "128x128"])
def test_activations_in_a_graph_at_an_unseen_m(block, monkeypatch):
    format, k = f"e4m3[{block}]", 2048
    call = {"a": "bf16", "b": "fp8_row", "n": 64, "k": k, "act": format, "kernel": "reference"}
    sm.warmup([call | {"m": m} for m in (1, 16, 256, 512)])
    monkeypatch.setattr(compiler, "compile_variant", None)
    for m in (1, 7, 130, 301):
        x, graph = torch.zeros(m, k, dtype=BF16, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            q = quantize_activations(x, format)
        for values in (hard_values((m, k), BF16), make_tensor((m, k))):
            x.copy_(values)
            graph.replay()
            assert_same(q, quantize_activations(values, format))


@gpu
@pytest.mark.parametrize("format", ["e4m3[1x128]", "int8[tensor]"])
def test_over_two_to_the_31_elements(format):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    t = torch.zeros(2**17 + 128, 2**14, dtype=BF16, device="cuda")
    t[-128:] = last = make_tensor((128, 2**14), "cuda")
    pairs = sm.quantize(t, format, dim=BOTH), sm.quantize(last.cpu(), format, dim=BOTH)
    for q, expected in zip(*pairs, strict=True):
        assert_same_bits(q.narrow(0, 2**17, 128).data, expected.data)
        assert_same_bits(q.narrow(0, 2**17, 128).scale, expected.scale)
        assert not q.data[:128].view(torch.uint8).any()


def test_a_quantizer_that_cannot_load_warns_once_and_the_reference_runs(monkeypatch):
    def fail(*_):
        raise KernelLoadError("no compiler")

    monkeypatch.setattr(portable, "build", fail)
    monkeypatch.setattr(quantize_eager, "_load_failures", {})
    t, recipe = make_tensor((3, 200)), Recipe(as_format("fp8_group"))
    request = Request(recipe, (1, 3, 200), (0, 200, 1), t.dtype)
    with pytest.warns(RuntimeWarning, match="scalemul cannot load .*no compiler") as caught:
        launches = [quantize_eager.build(request, t.device) for _ in range(2)]
    assert len(caught) == 1
    for launch in launches:
        results = quantize_eager.allocate(t, quantize_eager.storages_of(t.shape, recipe))
        launch(t, (), results)
        assert_quantizes(results[0], t)
