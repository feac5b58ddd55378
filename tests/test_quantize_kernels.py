"""The GPU quantizers give the bits and the strides that a CPU gives."""

import pytest
import torch

import scalemul as sm
from expert_routes import nan_in_new_memory
from oracle import MICROSCALED, VALUES, assert_same_bits, make_tensor
from quantizing import (
    assert_microscales,
    assert_quantizes,
    assert_same,
    hard_values,
    near_ties,
    nvfp4_ties,
    ties_in_blocks,
)
from routes import amid_nan
from scalemul._errors import KernelLoadError
from scalemul._formats.tensor_format import as_format
from scalemul._kernels.quantize import bound, portable, reference
from scalemul._kernels.quantize.recipe import Controls, Recipe, Request
from scalemul._kernels.triton import compiler
from scalemul._ops import quantize_eager
from scalemul._ops.quantize import quantize_activations
from scalemul._training.recipes import RECIPES, quantizing

gpu = pytest.mark.gpu
BF16, FP16, FP32, BOTH = torch.bfloat16, torch.float16, torch.float32, (-1, -2)


def assert_as_on_a_cpu(t, format, **options):
    static = {name: each.cuda() for name, each in options.items() if isinstance(each, torch.Tensor)}
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_fill", "_fill_microscaled"):  # so that they cannot stand in for a kernel
            patch.setattr(reference, name, None)
        found = sm.quantize(t, format, **options | static)
    expected = sm.quantize(t.cpu(), format, **options)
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
        ("e4m3[row]", FP32, {"dim": (-2, -1), "power_of_two": True}),
        ("e4m3[1x128]", FP16, {"dim": BOTH, "power_of_two": True}),
        ("e4m3[column]", FP32, {"power_of_two": True}),
        ("e5m2[tensor]", BF16, {"dim": BOTH}),
        ("e4m3[16x32]", BF16, {}),
        ("e4m3[256x256]", BF16, {}),
        ("int8[1x1]", FP16, {}),
        ("e4m3fnuz[tensor]", BF16, {"scale": 0.003}),
        ("e4m3[column]", BF16, {"scale": torch.linspace(-0.1, 3, 592).expand(2, -1)}),
        ("e5m2[1x128]", FP32, {"scale": make_tensor((2, 304, 5)).exp(), "power_of_two": True}),
        ("mxfp8", BF16, {}),
        ("mxfp8", BF16, {"dim": BOTH, "scale_layout": "swizzled"}),
        ("mxfp8_e5m2", FP32, {"dim": -2, "scale_rule": "floor"}),
        ("mxfp4", FP16, {"scale_rule": "floor", "scale_layout": "swizzled"}),
        ("mxfp4", BF16, {"dim": (-2, -1), "scale_rule": "even"}),
        ("nvfp4", BF16, {}),
        ("nvfp4", FP16, {"dim": BOTH, "scale_layout": "swizzled"}),
        ("nvfp4", FP32, {"global_scale": torch.tensor([1e-44, 3e38])}),
        ("nvfp4", BF16, {"dim": -2, "global_scale": 0.003}),
        ("e2m1[32x1:e8m0]", BF16, {}),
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
@pytest.mark.parametrize("view", VIEWS)
def test_views_with_scales_of_a_byte(view):
    t = VIEWS[view](hard_values((2, 304, 592), BF16).cuda())
    assert_as_on_a_cpu(t, "mxfp8" if view == "odd" else "nvfp4")


@gpu
@pytest.mark.parametrize(("name", "dim"), [("mxfp4", -1), ("nvfp4", BOTH)], ids=str)
def test_partial_blocks_and_padding_in_memory_that_was_used(name, dim, monkeypatch):
    allocate = quantize_eager.allocate

    def used(*arguments):
        results = allocate(*arguments)
        for part in (part for q in results for part in q._held):
            part.view(torch.uint8).fill_(0xA5)
        return results

    monkeypatch.setattr(quantize_eager, "allocate", used)
    for shape in ((2, 6), (134, 290)):
        t = amid_nan(hard_values(shape, BF16).cuda(), margin=3)
        assert_as_on_a_cpu(t, name, dim=dim, scale_layout="swizzled")


@gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("role", ["activation", "weight", "gradient"])
@pytest.mark.parametrize("shape", [(304, 592), (131, 259)])
def test_padding_and_an_end_on_the_device(recipe, role, shape):
    t, how = hard_values(shape, BF16), quantizing(recipe, role, BOTH, torch.device("cpu"))
    end = None if role == "weight" else torch.tensor(shape[0] - 9, dtype=torch.int32)
    if role == "gradient":  # or one NaN would be all that a tensor's scale shows
        t[: shape[0] - 9].nan_to_num_(0, 0, 0)
    expected = quantize_eager.run(t, how, (), Controls(end=end))
    with nan_in_new_memory():
        found = quantize_eager.run(t.cuda(), how, (), Controls(end=end and end.cuda()))
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


@gpu
@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
def test_every_bf16_under_every_kind_of_peak(name):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(BF16).view(-1, 8)
    peaks = values[:, -1:] * torch.tensor([0, 1, 1.3, 2.9, 7, 19, 300, 5e4], dtype=BF16)
    blocks = torch.cat([values[:, None].expand(-1, 8, -1), peaks[..., None].expand(-1, -1, 8)], 2)
    options = {"global_scale": 0.0123} if name == "nvfp4" else {}
    assert_as_on_a_cpu(blocks.repeat(1, 1, 2).flatten(1).cuda(), name, **options)


@gpu
@pytest.mark.parametrize("name", MICROSCALED)
def test_the_microscaled_encoders_of_other_cards(name, monkeypatch):
    from scalemul._kernels.quantize import passes

    encoder, whole = passes.encoder_of, 1.7e-3 if name == "nvfp4" else None
    monkeypatch.setattr(passes, "encoder_of", lambda *a: encoder(*a[:2], sm.Target("gfx942")))
    monkeypatch.setattr(quantize_eager, "_calls", {})
    t = nvfp4_ties(whole) if whole else ties_in_blocks(*MICROSCALED[name], torch.ones(1))
    assert_microscales(sm.quantize(t.cuda(), name, global_scale=whole), t.cuda(), given=whole)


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

    encoder = passes.encoder_of
    monkeypatch.setattr(passes, "encoder_of", lambda *a: encoder(*a[:2], sm.Target("sm_80")))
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
@pytest.mark.parametrize(
    "format", [*map("e4m3[{}]".format, ("tensor", "row", "1x128", "128x128")), "mxfp8", "nvfp4"]
)
def test_activations_in_a_graph_at_an_unseen_m(format, monkeypatch):
    k = 2048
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
@pytest.mark.parametrize("format", ["e4m3[1x128]", "int8[tensor]", "mxfp8", "nvfp4"])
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
    monkeypatch.setattr(bound, "_load_failures", {})
    t, recipe = make_tensor((3, 200)), Recipe(as_format("fp8_group"))
    request = Request(recipe, (1, 3, 200), (0, 200, 1), t.dtype)
    with pytest.warns(RuntimeWarning, match="scalemul cannot load .*no compiler") as caught:
        launches = [quantize_eager.build(request, t.device) for _ in range(2)]
    assert len(caught) == 1
    for launch in launches:
        results = quantize_eager.allocate(t, quantize_eager.storages_of(t.shape, recipe))
        launch(t, (), results)
        assert_quantizes(results[0], t)
