"""What the tuned kernels share: their demands on a problem, and how it is put to their source."""

import importlib
from typing import Any

import torch

from scalemul._errors import KernelLoadError
from scalemul._formats.blocks import WHOLE, block_count
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.tensor_format import TensorFormat, block_of, is_microscaled, values_per_byte
from scalemul._kernels.cuda.compiler import Source
from scalemul._qtensor import PREPARED
from scalemul._selection.expert_problems import GROUPED_K
from scalemul._selection.problem import Problem
from scalemul._targets import Target
from scalemul._targets.table import GPUS
from scalemul._targets.target import why_too_old

SCALE_BLOCK = 128
BYTE_SCALE_K = 32  # what a lane takes at once of a weight with byte scales
MAX_EXTENT = 2**31 - 2**16  # rows and columns are 32-bit, with room for a tile past the end
# Asked of L2 while the previous kernel ends. Much more slows that kernel by what it gains here.
PREFETCH_BYTES = 5 << 20

C_TYPES = {torch.bfloat16: "Bf16", torch.float16: "Fp16", torch.float32: "Fp32"}
BIAS_TYPES = {None: 0, torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}

TRAITS = {
    "backends": "cuda",
    "k_multiple": 16,
    "contiguous_rows": True,
    "alignment": 16,
    "block_offset_multiple": 16,
}


def why_not_built_for(target: Target) -> str | None:
    if target.name not in GPUS:
        return f"is not built for {target}, which is not in the table of targets"
    return why_too_old(target, "cuda", GPUS[target.name].first_cuda)


def rejects(problem: Problem) -> str | None:
    if reason := why_not_built_for(problem.target):
        return reason
    if max(problem.m, problem.n, problem.k) > MAX_EXTENT:
        return f"M, N and K must be at most {MAX_EXTENT}"
    x = problem.signature["a"]
    if problem.batch_invariant and x.scale and block_of(x)[0] not in (1, WHOLE):
        return f"is not batch-invariant on {x}, whose rows may start anywhere in a scale block"
    if is_microscaled(w := problem.signature["b"]):
        if problem.k % BYTE_SCALE_K:
            return f"K is {problem.k}, and with {w} it needs a multiple of {BYTE_SCALE_K}"
        if offset := problem.b.block_offset[1]:
            return f"b starts {offset} into a scale block along K, and with {w} it needs 0"
    if len(offsets := k_offsets(problem)) > 1:
        return "a and b start {} and {} into their scale blocks along K".format(*sorted(offsets))
    return None


def reads_packing(problem: Problem, role: str) -> bool:
    """8-bit activations would need their K in a prepared weight's order."""
    is_as_prepared = problem.b.packing == PREPARED and problem.b.strides[1] == 1
    return role == "b" and is_as_prepared and problem.signature["a"].scale is None


def is_prepared(problem: Problem) -> bool:
    return problem.b.packing == PREPARED


def lies_in_tiles(problem: Problem) -> bool:
    return problem.b.is_tiled or is_prepared(problem)


def codes_per_byte(problem: Problem) -> int:
    return values_per_byte(problem.signature["b"])


def is_scaled_along_k(format: TensorFormat) -> bool:
    return format.scale is not None and format.scale.block[1] is not None


def k_offsets(problem: Problem) -> set[int]:
    roles = (role for role, format in problem.signature.roles if is_scaled_along_k(format))
    return {getattr(problem, role).block_offset[1] for role in roles} or {0}


def k_blocks(problem: Problem) -> int:
    return block_count(problem.k, SCALE_BLOCK, *k_offsets(problem))


def load_driver() -> Any:
    try:
        return importlib.import_module("scalemul._kernels.cuda.driver")
    except ImportError as error:
        raise KernelLoadError(f"cuda-bindings is missing ({error})") from error


def byte_scale_type(format: TensorFormat) -> str:
    """Of byte_scales.cuh, for a config.cuh that names its Codes."""
    assert format.scale is not None
    return f"{format.scale.element.capitalize()}<Codes>"


def codes_type(format: TensorFormat, widened_to: torch.dtype) -> str:
    """The C++ type that widens this format's codes by moving their bits."""
    if format.element == "e2m1":
        return f"E2m1<{C_TYPES[widened_to]}, W_IS_PREPARED>"
    if (fp8 := FP8_ELEMENTS.get(format.element)) is None:
        return f"Int8<{C_TYPES[widened_to]}>"
    return f"Fp8<{C_TYPES[widened_to]}, {fp8.mantissa_bits}, {fp8.bias}>"


def architecture_of(target: Target) -> str:
    """wgmma is only in the code that is compiled for that one card, as sm_90a is."""
    return target.name + "a" * ("wgmma" in target.features)


def source_for(name: str, problem: Problem, constants: dict[str, int], *lines: str) -> Source:
    x, w, target = problem.signature["a"], problem.signature["b"], problem.target
    constants = {
        "X_BYTES": x.dtype.itemsize,
        "W_PER_BYTE": codes_per_byte(problem),
        "W_IS_TILED": lies_in_tiles(problem),
        "W_IS_PREPARED": is_prepared(problem),
        **dict.fromkeys(("IS_GATHERED", "GATE_SIDE", "ACTIVATION"), 0),
        "IS_RAGGED_K": problem.op == GROUPED_K,
    } | constants
    config = [
        f"#define IS_GROUPED {constants.pop('IS_GROUPED', False):d}",
        f"using Output = {C_TYPES[problem.out_dtype]};",
        *(f"constexpr int {constant} = {int(value)};" for constant, value in constants.items()),
        *lines,
    ]
    tile = f"{constants['TOKENS']}x{constants['ROWS']}"
    return Source(
        name,
        "\n".join(config) + "\n",
        entry_point=f"scalemul_{name}_{x.element}_{w.element}_{tile}",
        architecture=architecture_of(target),
    )
