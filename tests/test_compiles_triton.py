"""The Triton kernels compile, with no GPU, for each target that they claim, and as planned.

`make test-all` runs this file under the oldest Triton that is supported and under the newest.
"""

import re

import pytest
import torch

import scalemul as sm
from assembly import assert_runs_only
from oracle import CODE_DTYPES, make_tensor, make_weight
from preshuffling import preshuffled
from scalemul._formats.tensor_format import is_microscaled
from scalemul._kernels.triton import compiler, grouped_variants, matmul
from scalemul._ops.matmul_problem import problem_of
from scalemul._selection.described_experts import described_grouped, described_moe
from scalemul._selection.plan import plan_for
from scalemul._targets.table import GPUS
from spreading import case

triton = pytest.importorskip("triton")
tl = triton.language

# Each step's choices of `a` and `b`. A "*" stands for "fnuz" on the card whose own FP8 that is.
STEPS = {
    "dense": ["fp16 fp16", "bf16 bf16"],
    "fp8 weight": [
        "bf16 e4m3[128x128]",
        "fp16 e5m2fnuz[row]",
        "bf16 e5m2fnuz[1x128]",
        "fp16 e4m3fnuz[16x16]",
        "bf16 e5m2[tensor]",
    ],
    "int8 weight": ["bf16 int8_row", "fp16 int8_block"],
    "fp8": [
        "e4m3*[1x128] e4m3*[128x128]",
        "e5m2*[row] e4m3*[row]",
        "e4m3*[1x128] e5m2*[1x128]",
        "e5m2*[tensor] e5m2*[tensor]",
    ],
    "int8": ["int8_row int8_row", "int8_group int8_block", "int8_tensor int8[1x32]"],
    "emulated": ["int8_group e5m2[row]", "e4m3fnuz[row] e4m3[128x128]", "e4m3[1x16] e4m3[row]"],
    "quantized a": ["e4m3[1x128] bf16", "int8_row fp16"],
    "dequant": [
        "bf16 e4m3[128x1]",
        "fp16 int8[column]",
        "e5m2[128x1] e4m3[1x128]",
        "int8[1x1] e4m3[column]",
    ],
    "fp32": ["fp32 e5m2fnuz[128x128]", "fp32 fp32", "int8_group fp32", "fp32 e4m3[column]"],
}
# The tile of 16 tokens compiles fastest, and with many rows it takes the newest instruction.
SHAPES = {
    "split": {"m": 1, "n": 256},
    "decode": {"m": 16},
    "prompt": {"m": 4096},
    "short": {"m": 9, "k": 64, "out_dtype": torch.float32},
    "input gradient": {"m": 16, "layout": "input_gradient"},
    "few": {"m": 32, "k": 1008},
    "weight gradient": {"m": 16, "layout": "weight_gradient"},
    "batch": {"m": 64},
    "one": {"m": 1, "k": 512, "out_dtype": torch.float16},
}
# These compile as sm_80, sm_100 and sm_120 do, but for the instructions that 8-bit pairs get.
TWINS, TWINS_STEPS = ("sm_86", "sm_103", "sm_121"), ("fp8 weight", "fp8", "int8")
# Each other target meets every step and every shape. The spread has a third of its steps, and
# always "dequant", which is a kernel of its own.
CASES = [
    case(
        target,
        choices[row % len(choices)],
        list(SHAPES)[(row + column) % len(SHAPES)],
        is_taken=step == "dequant" or (row - column) % 3 == 0,
    )
    for row, target in enumerate(GPUS)
    for column, (step, choices) in enumerate(STEPS.items())
    if target not in TWINS or step in TWINS_STEPS
]
# What the compilers get wrong or lack, and samples of the cards that have no row.
CASES += [
    ("sm_90", "e4m3[row] e4m3[row]", "split"),
    ("sm_90", "bf16 e4m3[128x128]", "prompt"),
    ("sm_100", "int8_row int8_row", "decode"),
    ("sm_100", "fp32 fp32", "decode"),
    ("sm_103", "int8_row int8_row", "decode"),
    ("gfx942", "e4m3fnuz[row] e5m2fnuz[row]", "decode"),
    ("gfx950", "e4m3[row] e5m2[row]", "decode"),
    ("gfx950", "e4m3[1x64] e5m2[row]", "decode"),
    ("sm_75", "fp16 e4m3[16x16]", "decode"),
    ("sm_75", "fp16 int8[column]", "decode"),
    ("sm_87", "int8_group int8_block", "decode"),
    ("gfx90a", "fp16 e5m2fnuz[128x128]", "decode"),
    ("gfx90a", "int8_row int8_row", "decode"),
    ("gfx1100", "bf16 e4m3[column]", "decode"),
    ("gfx1100", "int8_row int8_row", "decode"),
    ("gfx1201", "e4m3[1x128] e4m3[128x128]", "decode"),
    ("gfx1201", "e4m3[row] e5m2[row]", "decode"),
]


def card(name):
    """With this Triton, on which some plans depend."""
    return sm.Target(name, triton=triton.__version__)


def plan_of(target, pair, **options):
    a, b = pair.replace("*", "fnuz" * (target == "gfx942")).split()
    kernel = "triton_dequant" if re.search(r"x1]|column", pair) else "triton"
    call = {"a": a, "b": b, "n": 28672, "k": 4096, "kernel": kernel} | options
    return sm.select_kernel("matmul", target=card(target), **call)


def assembly_of(kernel):
    return kernel.asm["amdgcn" if "amdgcn" in kernel.asm else "ptx"]


def assert_compiles_as_planned(plan, config=None):
    problem, config = plan.problem, config or plan.config
    variants = matmul.variants_for(problem, config)
    product, *adder = map(compiler.compile_variant, variants)
    assert len(adder) == (config.splits > 1)
    assert product.name.startswith(f"scalemul_{plan.kernel}_{problem.signature['a'].element}_")
    assert product.metadata.shared <= problem.target.shared_memory
    assert_runs_only(plan.spec.instruction(problem, config), assembly_of(product))
    return product


@pytest.mark.parametrize(("target", "pair", "shape"), CASES)
def test_the_chosen_tile(target, pair, shape):
    assert_compiles_as_planned(plan_of(target, pair, **SHAPES[shape]))


@pytest.mark.parametrize(
    ("m", "tile"),
    [(1, (16, 64)), (64, (64, 64)), (256, (128, 64)), (512, (128, 128)), (4096, (256, 128))],
)
def test_invariant_dense_tiles_on_hopper(m, tile):
    with sm.batch_invariant():
        plan = plan_of("sm_90", "bf16 bf16", m=m, n=4096, out_dtype=torch.float32)
    assert (plan.config.tokens, plan.config.rows) == tile
    assert_compiles_as_planned(plan)


# Each target gets one of the ways in which `triton` takes byte scales.
@pytest.mark.parametrize(
    ("target", "pair", "shape"),
    [
        ("sm_80", "bf16 mxfp4", "prompt"),
        ("sm_86", "mxfp8 mxfp8_e5m2", "weight gradient"),
        ("sm_89", "fp16 mxfp8", "batch"),
        ("sm_90", "bf16 e2m1[32x1:e8m0]", "input gradient"),
        ("sm_100", "fp16 nvfp4", "few"),
        ("sm_103", "fp8_group mxfp4", "split"),
        ("sm_120", "mxfp4 fp16", "one"),
        ("sm_121", "nvfp4 fp32", "short"),
        ("gfx942", "mxfp8 mxfp4", "decode"),
        ("gfx950", "nvfp4 nvfp4", "decode"),
    ],
)
def test_byte_scales(target, pair, shape):
    assert_compiles_as_planned(plan_of(target, pair, kernel="triton", **SHAPES[shape]))


@pytest.mark.parametrize(
    ("target", "pair", "layout"),
    [
        ("sm_100", "mxfp8_e5m2 mxfp8", "input_gradient"),
        ("sm_100", "nvfp4 nvfp4", "forward"),
        ("sm_103", "mxfp8 mxfp4", "forward"),
        ("sm_120", "mxfp8 mxfp4", "forward"),
        ("sm_120", "nvfp4 nvfp4", "forward"),
        ("sm_121", "mxfp8 mxfp8", "weight_gradient"),
        ("gfx950", "mxfp8 mxfp4", "forward"),
    ],
)
def test_the_block_scaled_instruction_is_in_the_assembly(target, pair, layout):
    sizes = {"m": 32, "layout": layout}
    if not sm.supports("matmul", target=card(target), a="mxfp8", b="mxfp8", kernel="triton_scaled"):
        assert target == "sm_121"
        pytest.skip("this Triton has no block-scaled instruction for sm_121")
    plan = plan_of(target, pair, kernel="triton_scaled", **sizes)
    assert plan.instruction.scale == ("e4m3" if "nvfp4" in pair else "e8m0")
    assert_compiles_as_planned(plan)


def test_triton_s_own_emulation_of_the_block_scaled_dot():
    plan = plan_of("sm_90", "mxfp8 mxfp4", kernel="triton_scaled", m=32)
    assert (plan.instruction.a, plan.instruction.scale) == ("bf16", None)
    assert_compiles_as_planned(plan)


@pytest.mark.parametrize(
    ("target", "element", "x_offset"),
    [("sm_80", "e5m2", 7), ("sm_90", "e4m3", 39), ("sm_120", "int8", 7), ("gfx942", "int8", 5)],
)
def test_views_that_start_inside_a_block(target, element, x_offset):
    x = make_weight(9, 400, block=(1, 128), element=element).narrow(1, x_offset, 298)
    w = make_weight(200, 600, element=element).narrow(0, 3, 150).narrow(1, 7, 298)
    out = torch.empty(9, 300)[:, ::2]
    problem = problem_of(x, w, make_tensor(150), out, out.dtype, card(target))
    assert_compiles_as_planned(plan_for(problem, None))


@pytest.mark.parametrize("target", ["sm_89", "sm_90", "gfx950"])
def test_a_preshuffled_weight_is_read_16_bytes_at_a_time(target):
    x, w = make_tensor((16, 512)), preshuffled(make_weight(256, 512))
    plan = plan_for(problem_of(x, w, None, None, x.dtype, card(target)), "triton")
    assembly = assembly_of(assert_compiles_as_planned(plan))
    assert not re.search(r"ld\.global\S*\.[bus](8|16)\b|_load_[us](byte|short)", assembly)


@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
def test_fp8_products_are_summed_afresh_for_each_tile(target):
    """With one scale for all of K, Triton would gladly keep the sums in the tensor cores."""
    plan = plan_of(target, "fp8_tensor fp8_tensor", m=16, out_dtype=torch.float32)
    ir = assert_compiles_as_planned(plan).asm["ttir"]
    (start,) = re.findall(r"tt\.dot %\w+, %\w+, (%\w+)", ir)
    assert f"{start} = arith.constant dense<0.0" in ir
    assert plan.config.tile_k == 64


@pytest.mark.parametrize(
    ("target", "family", "pair", "m"),
    [
        ("sm_90", "mma", "bf16 e4m3[128x128]", 4096),
        ("sm_100", "mma", "e4m3[row] e5m2[row]", 16),
        ("sm_90", "wgmma", "int8_row int8_row", 1),
        ("sm_100", "tcgen05", "bf16 e4m3[128x128]", 1),
    ],
)
def test_a_forced_instruction_is_the_only_one(target, family, pair, m):
    plan = plan_of(
        target, pair, m=m, n=28672 if family == "mma" else 256, k=512, instruction=family
    )
    assert plan.instruction.family == family
    assert plan.config.tokens <= 64  # two warps spill with more
    assert_compiles_as_planned(plan)


@pytest.mark.parametrize(
    ("target", "pair"),
    [
        ("sm_86", "bf16 fp8_block"),
        ("sm_90", "int8_group fp8_block"),
        ("sm_100", "bf16 fp8_block"),
        ("gfx942", "bf16 fp8_block"),
        ("gfx950", "fp8_group fp8_block"),
    ],
)
def test_the_largest_tile_that_tuning_may_pick(target, pair):
    plan = plan_of(target, pair, m=4096)
    configs = plan.spec.candidates(plan.problem)
    largest = max(configs, key=lambda c: c.stages * c.tile_k * (2 * c.tokens + c.rows))
    assert_compiles_as_planned(plan, largest)


def assert_grouped_compiles_as_planned(plan):
    kernel = compiler.compile_variant(grouped_variants.variant_for(plan.problem, plan.config))
    assembly = assembly_of(kernel)
    assert kernel.metadata.shared <= plan.problem.target.shared_memory
    assert_runs_only(plan.instruction, assembly)
    assert (plan.instruction.scale is not None) == (plan.kernel == "triton_scaled")
    if "early_start" in plan.problem.target.features:  # the kernel before may be writing offsets
        before, _ = assembly.split("griddepcontrol.wait")
        assert not re.search(r"(ld|st)\.global|cp\.async", before)
    return assembly


# Each target gets a gathered and gated product, and the other schedules take turns.
@pytest.mark.parametrize(
    ("target", "a", "b", "m", "activation", "kernel"),
    [
        ("sm_80", "int8_group", "int8_block", 16, "swiglu", "triton"),
        ("sm_86", "fp16", "e4m3[128x1]", 1, "geglu_tanh", "triton_dequant"),
        ("sm_89", "fp8_group", "fp8_block", 1024, "swiglu", "triton"),
        ("sm_90", "bf16", "bf16", 4096, "swiglu", "triton"),
        ("sm_100", "mxfp8", "mxfp8", 16, "swiglu", "triton_scaled"),
        ("sm_103", "fp16", "fp16", 16, "geglu", "triton"),
        ("sm_120", "mxfp8", "mxfp8", 16, "swiglu", "triton_scaled"),
        ("sm_121", "bf16", "mxfp4", 1, "clamped_swiglu", "triton"),
        ("gfx942", "fp8_group", "fp8_block", 16, "geglu", "triton"),
        ("gfx950", "mxfp8", "mxfp8", 16, "swiglu", "triton_scaled"),
    ],
)
def test_a_layer_s_first_product(target, a, b, m, activation, kernel):
    sizes = {"m": m, "n": 768, "k": 2048, "groups": 128, "top_k": 8}
    problem = described_moe(card(target), a=a, b=b, activation=activation, **sizes)
    plan = plan_for(problem, kernel).config.first
    assert (plan.problem.requantized is not None) == ("group" in a or "mx" in a)
    assert_grouped_compiles_as_planned(plan)


@pytest.mark.parametrize(
    ("target", "op", "pair", "layout", "kernel"),
    [
        ("sm_90", "grouped_linear", "bf16 bf16", "input_gradient", "triton"),
        ("sm_90", "grouped_linear_k", "bf16 bf16", "weight_gradient", "triton"),
        ("sm_90", "grouped_linear_k", "fp8_group fp8_group", "forward", "triton"),
        ("sm_120", "grouped_linear_k", "mxfp8 mxfp8", "forward", "triton_scaled"),
        ("gfx942", "grouped_linear_k", "fp16 fp16", "input_gradient", "triton"),
    ],
)
def test_a_grouped_product_loads_its_tiles_ahead_and_wide(target, op, pair, layout, kernel):
    a, b = pair.split()
    sizes = {"m": 32, "n": 2048, "k": 2048, "groups": 32}
    problem = described_grouped(op, card(target), a=a, b=b, layout=layout, **sizes)
    assembly = assert_grouped_compiles_as_planned(plan_for(problem, kernel))
    assert re.search(r"cp\.async\.cg|_load_dwordx4", assembly)
    if not any(map(is_microscaled, dict(problem.signature.roles).values())):
        assert not re.search(r"ld\.global\S*\.b(8|16)\b|_load_[us](byte|short)", assembly)


@triton.jit
def one_tile(a, b, out, rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr):
    m, n, k = tl.arange(0, rows)[:, None], tl.arange(0, columns)[None, :], tl.arange(0, depth)
    product = tl.dot(tl.load(a + m * depth + k[None, :]), tl.load(b + n * depth + k[:, None]))
    tl.store(out + m * columns + n, product)


@pytest.mark.parametrize(
    ("target", "a", "b", "tile"),
    [
        ("sm_90", "e4m3", "e5m2", (128, 64, 64)),
        ("sm_100", "e5m2", "e4m3", (128, 128, 64)),
        ("gfx942", "e4m3fnuz", "e5m2fnuz", (16, 16, 64)),
        ("gfx942", "e5m2fnuz", "e4m3fnuz", (64, 64, 64)),
        ("gfx942", "e4m3", "e4m3", (64, 64, 64)),
        ("gfx950", "e4m3", "e5m2", (16, 16, 128)),
        ("gfx950", "e4m3", "e4m3", (64, 64, 64)),
        ("gfx950", "e5m2", "e5m2", (64, 64, 32)),
    ],
)
def test_the_rules_for_fp8_by_fp8_are_the_compiler_s(target, a, b, tile):
    pointers = (compiler.pointer(t, 16) for t in (CODE_DTYPES[a], CODE_DTYPES[b], torch.float32))
    options = (("num_warps", 4), ("enable_fp_fusion", True))
    variant = compiler.Variant(one_tile, sm.Target(target), (*pointers, *tile), options)
    inferred = sm.infer_instruction(target, a, b, tile=tile, warps=4)
    assert_runs_only(inferred, assembly_of(compiler.compile_variant(variant)))
