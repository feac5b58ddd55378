"""The quantizers compile, with no GPU, for each target, to wide and exact instructions."""

import re

import pytest
import torch

import scalemul as sm
from scalemul._formats.tensor_format import as_format
from scalemul._kernels.quantize.recipe import Recipe, Request
from scalemul._kernels.triton import compiler
from scalemul._targets.table import GPUS
from scalemul._training.recipes import RECIPES, quantizing

passes = pytest.importorskip("scalemul._kernels.quantize.passes")

# Between them: every kernel, every encoder, and each way that a tile learns its scales.
CASES = {
    "sm_80": {"format": "e4m3[1x128]"},
    "sm_86": {"format": "int8[row]", "dtype": torch.float16},
    "sm_89": {"format": "e5m2fnuz[16x32]", "power_of_two": True},
    "sm_90": {"format": "e4m3[tensor]", "isolates_rows": True},
    "sm_100": {"format": "e5m2[1x128]", "dims": (-1, -2)},
    "sm_103": {"format": "e4m3[tensor]", "is_static": True},
    "sm_120": {"format": "e4m3[column]", "dtype": torch.float32},
    "sm_121": {"format": "int8[1x128]"},
    "gfx942": {"format": "e4m3fnuz[1x128]"},
    "gfx950": {"format": "e5m2[row]", "is_static": True},
}

MICROSCALED_CASES = {
    "sm_80": {"format": "mxfp8"},
    "sm_86": {"format": "nvfp4", "is_static": True, "m": 1},
    "sm_89": {"format": "mxfp8_e5m2", "dtype": torch.float32},
    "sm_90": {"format": "nvfp4", "m": 4096},
    "sm_100": {"format": "mxfp8", "dims": (-1, -2), "is_swizzled": True},
    "sm_103": {"format": "mxfp4", "dims": (-2,)},
    "sm_120": {"format": "nvfp4", "is_static": True, "is_swizzled": True},
    "sm_121": {"format": "mxfp4", "dtype": torch.float16},
    "gfx942": {"format": "mxfp8"},
    "gfx950": {"format": "nvfp4", "is_static": True},
}


def passes_for(target, format, m=256, k=4096, dtype=torch.bfloat16, is_static=False, **options):
    recipe = Recipe(as_format(format), **options)
    request = Request(recipe, (1, m, k), (0, k, 1), dtype, 16, ((0, 0, 0),) * is_static)
    return [each for job in passes.jobs_for(request, sm.Target(target)) for each in job.passes]


@pytest.mark.parametrize("target", GPUS)
def test_each_target(target):
    case = CASES.get(target, {"format": "fp8_group"})
    *_, kernel = [compiler.compile_variant(each.variant) for each in passes_for(target, **case)]
    assert kernel.metadata.shared <= sm.Target(target).shared_memory
    if target.startswith("gfx"):
        assert re.search("(global|buffer)_load_dwordx4", kernel.asm["amdgcn"])
        assert ".amdhsa_float_denorm_mode_32 3" in kernel.asm["amdgcn"]  # subnormals are kept
        return
    ptx, features = kernel.asm["ptx"], sm.Target(target).features
    assert re.search(r"ld\.global\S*\.v[48]", ptx)
    assert re.search(r"st\.global\S*\.v[48]", ptx)
    inexact = set(re.findall(r"\S*(?:\.ftz|\.approx|div\.full)\S*", ptx))
    assert inexact == (set() if case.get("power_of_two") else {"rcp.approx.ftz.f32"})
    assert ("satfinite" in ptx) == ("e4m3" in features and "int8" not in case["format"])
    assert ("griddepcontrol.wait" in ptx) == ("early_start" in features)
    assert ptx.count("fma.rn.f32") < 400  # a layout that repeats the tile in each thread has more


@pytest.mark.parametrize("target", GPUS)
def test_each_target_with_scales_of_a_byte(target):
    case = MICROSCALED_CASES.get(target, {"format": "mxfp4"})
    last = passes_for(target, **case)[-1]
    kernel, features = compiler.compile_variant(last.variant), sm.Target(target).features
    assert kernel.metadata.shared <= 8192  # codes may pass through it, but the values may not
    if target.startswith("gfx"):
        assert re.search("(global|buffer)_load_dwordx4", kernel.asm["amdgcn"])
        assert ".amdhsa_float_denorm_mode_32 3" in kernel.asm["amdgcn"]
        return
    ptx, element = kernel.asm["ptx"], as_format(case["format"]).element
    assert re.search(r"ld\.global\S*\.v[48]", ptx)
    assert re.search(r"st\.global\S*\.v[248]", ptx)
    inexact = set(re.findall(r"\S*(?:\.ftz|\.approx|div\.full|div\.rn)\S*", ptx))
    assert inexact == ({"rcp.approx.ftz.f32"} if case["format"] == "nvfp4" else set())
    converts = ("nvfp4" if element == "e2m1" else element) in features
    assert (f"satfinite.{element}x2" in ptx) == converts
    assert ptx.count("rcp.approx") <= 5  # one for each block that a thread holds, and the tensor's
    # A thread holds neighbouring values: for both orientations half as many, so more must meet.
    assert ptx.count("shfl.sync") <= (72 if len(case.get("dims", ())) == 2 else 64)


@pytest.mark.parametrize(("nth", "target"), list(enumerate(GPUS)))
def test_each_target_for_training(nth, target):
    """The cards take turns at the recipes, with both orientations, padding and controls."""
    recipe = quantizing([*RECIPES][nth % 4], "activation", (-1, -2), torch.device("cpu"))
    request = Request(recipe, (1, 1001, 4096), (0, 4096, 1), torch.bfloat16, controls=(True, True))
    (job,) = passes.jobs_for(request, sm.Target(target))
    kernels = [compiler.compile_variant(each.variant) for each in job.passes]
    assert all(kernel.metadata.shared <= sm.Target(target).shared_memory for kernel in kernels)
    if target.startswith("sm_"):  # the padding keeps an odd count of rows from narrowing the stores
        assert not re.search(r"st\.global\S*\.b16", kernels[-1].asm["ptx"])
        assert len(re.findall(r"st\.global\S*\.b8", kernels[-1].asm["ptx"])) <= 4  # MX scales


@pytest.mark.parametrize(
    "format", ["fp8_tensor", "fp8_row", "fp8_group", "fp8_block", "mxfp8", "nvfp4"]
)
def test_a_few_kernels_serve_every_m(format):
    def variants(counts):
        options = {"isolates_rows": format in ("fp8_tensor", "fp8_block")}
        return {each.variant for m in counts for each in passes_for("sm_90", format, m, **options)}

    assert variants([*range(1, 40), 255, 257, 1000, 4096, 100_001]) == variants([1, 16, 256, 512])


@pytest.mark.parametrize(
    ("format", "dims", "count"),
    [
        ("fp8_group", (-1, -2), 1),
        ("fp8_block", (-1, -2), 1),
        ("fp8_row", (-1,), 1),
        ("fp8_row", (-1, -2), 2),
        ("fp8_tensor", (-1, -2), 2),
        ("mxfp4", (-1, -2), 1),
        ("nvfp4", (-1, -2), 2),
    ],
)
def test_how_often_the_tensor_is_read(format, dims, count):
    assert len(passes_for("sm_90", format, k=32768, dims=dims)) == count
