"""The Triton kernel compiles, with no GPU, for each target that it claims, and as planned.

`make test` runs this file under the oldest Triton that is supported and under the newest.
"""

import pytest
import torch

import scalemul as sm
from assembly import assert_runs_only, instructions_in
from oracle import FP8_DTYPES, make_tensor, make_weight
from scalemul._kernels.triton import compiler, matmul
from scalemul._targets.table import GPUS

triton = pytest.importorskip("triton")
tl = triton.language

UNLISTED = ["sm_75", "sm_87", "gfx90a", "gfx1100", "gfx1201"]


def call(m, a, b, n=4096, k=4096, **more):
    return {
        "a": a,
        "b": b if a == b or "[" in b else f"{b}[128x128]",
        "m": m,
        "n": n,
        "k": k,
    } | more


def ragged(element):
    x, w = make_tensor((70, 600), dtype=torch.float16), make_weight(200, 600, element=element)
    w = w.narrow(0, 3, 150).narrow(1, 7, 298)
    return {"a": x[:, 5::2], "b": w.T, "bias": make_tensor(150)}


# Between them: every tile that is chosen, and every element in each type of activations.
CASES = {
    "split": call(1, "bf16", "e4m3", n=256),
    "decode": call(16, "fp16", "e5m2fnuz", n=28672),
    "few": call(32, "bf16", "e5m2fnuz", n=28672),
    "batch": call(64, "fp16", "e4m3fnuz", n=28672),
    "prompt": call(4096, "bf16", "e5m2"),
    "gradient": call(4096, "bf16", "e4m3fnuz", layout="input_gradient"),
    "ragged": ragged("e5m2"),
    "small blocks": call(20, "fp16", "e4m3[16x16]", n=48, k=64),
    "fp32": call(4096, "fp32", "e5m2fnuz"),
    "fp32 decode": call(1, "fp32", "e4m3", k=512),
    "dense": call(4096, "fp16", "fp16", layout="weight_gradient"),
    "dense fp32": call(4096, "fp32", "fp32"),
}


def assembly_of(kernel):
    return kernel.asm["amdgcn" if "amdgcn" in kernel.asm else "ptx"]


def assert_compiles_as_planned(problem, config):
    variants = matmul.variants_for(problem, config)
    product, *adder = map(compiler.compile_variant, variants)
    assert len(adder) == (config.splits > 1)
    assert product.name.startswith(f"scalemul_triton_{problem.signature['a']}_")
    assert product.metadata.shared <= problem.target.shared_memory
    assert_runs_only(matmul.SPEC.instruction(problem, config), assembly_of(product))


@pytest.mark.parametrize(
    ("target", "case"),
    [
        *((target, case) for target in GPUS for case in CASES),
        *((target, case) for target in UNLISTED for case in ("decode", "batch", "fp32")),
    ],
)
def test_the_chosen_tile(target, case):
    plan = sm.select_kernel("matmul", target=target, kernel="triton", **CASES[case])
    assert_compiles_as_planned(plan.problem, plan.config)


@pytest.mark.parametrize(
    ("target", "family", "m"),
    [
        *((target, "mma", m) for target in ("sm_90", "sm_100") for m in (16, 64, 4096)),
        ("sm_90", "wgmma", 1),
        ("sm_100", "tcgen05", 1),
    ],
)
def test_a_forced_instruction_is_the_only_one(target, family, m):
    forced = call(m, "bf16", "e4m3", n=28672 if family == "mma" else 256, instruction=family)
    plan = sm.select_kernel("matmul", target=target, kernel="triton", **forced)
    assert plan.instruction.family == family
    assert_compiles_as_planned(plan.problem, plan.config)


@pytest.mark.parametrize("target", ["sm_86", "sm_90", "sm_100", "gfx942", "gfx950"])
def test_the_largest_tile_that_tuning_may_pick(target):
    problem = sm.select_kernel("matmul", target=target, **CASES["prompt"]).problem
    configs = matmul.SPEC.candidates(problem)
    largest = max(configs, key=lambda c: c.stages * c.tile_k * (2 * c.tokens + c.rows))
    assert_compiles_as_planned(problem, largest)


@triton.jit
def one_tile(a, b, out, rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr):
    m, n, k = tl.arange(0, rows)[:, None], tl.arange(0, columns)[None, :], tl.arange(0, depth)
    product = tl.dot(tl.load(a + m * depth + k[None, :]), tl.load(b + n * depth + k[:, None]))
    tl.store(out + m * columns + n, product)


@pytest.mark.parametrize(
    ("target", "a", "b", "tile"),
    [
        ("sm_89", "e4m3", "e5m2", (64, 64, 64)),
        ("sm_90", "e4m3", "e5m2", (128, 64, 64)),
        ("sm_100", "e5m2", "e4m3", (128, 128, 64)),
        ("sm_120", "e4m3", "e4m3", (64, 64, 64)),
        ("gfx942", "e4m3fnuz", "e5m2fnuz", (16, 16, 64)),
        ("gfx942", "e5m2fnuz", "e4m3fnuz", (64, 64, 64)),
        ("gfx942", "e4m3", "e4m3", (64, 64, 64)),
        ("gfx950", "e4m3", "e5m2", (16, 16, 128)),
        ("gfx950", "e4m3", "e4m3", (64, 64, 64)),
        ("gfx950", "e5m2", "e5m2", (64, 64, 32)),
        ("gfx1201", "e4m3", "e4m3", (64, 64, 64)),
    ],
)
def test_the_rules_for_fp8_by_fp8_are_the_compiler_s(target, a, b, tile):
    names = dict(zip(FP8_DTYPES, ["*fp8e4nv", "*fp8e5", "*fp8e4b8", "*fp8e5b16"], strict=True))
    pointers = (compiler.Value(name, True) for name in (names[a], names[b], "*fp32"))
    options = (("num_warps", 4), ("enable_fp_fusion", True))
    variant = compiler.Variant(one_tile, sm.Target(target), (*pointers, *tile), options)
    inferred = sm.infer_instruction(target, a, b, tile=tile, warps=4)
    (found,) = instructions_in(assembly_of(compiler.compile_variant(variant)))
    # On AMD some releases compute the tile transposed, which swaps the operands.
    orders = [(inferred.a, inferred.b), *[(inferred.b, inferred.a)] * target.startswith("gfx")]
    assert found in [(inferred.family, inferred.shape, *order) for order in orders]
