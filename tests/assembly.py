"""Reads the matrix instructions out of PTX and AMDGCN."""

import dataclasses
import re

_MMA = r"\b(wgmma|mma)\.[\w.]*?\.m(\d+)n(\d+)k(\d+)[\w.]*?\.[fs]32\.(\w+)\.(\w+)"
_SCALED_MMA = r"\bmma\.\S*?\.m(\d+)n(\d+)k(\d+)\S*block_scale\S*?\.f32\.(\w+)\.(\w+)\.f32\.u(\w+)"
_AMD = r"\bv_(mfma|wmma)(_scale)?_[fi]32_(\d+)x(\d+)x(\d+)_?(\w+)(.*)"
_TCGEN05 = r"tcgen05\.mma\.\S*kind::(\w+)\S* +\[[^\]]*\], [^,]*, [^,]*, (%r\d+|\d+)"
_TCGEN05_TYPES = {
    "f16": ("f16", "bf16"),
    "f8f6f4": ("e4m3", "e5m2"),
    "mxf8f6f4": ("e4m3", "e5m2", "", "", "", "e2m1"),
    "mxf4": ("", "e2m1"),
    "mxf4nvf4": ("", "e2m1"),
    "i8": ("u8", "s8"),
    "tf32": ("", "", "tf32"),
}
_AMD_TYPES = {"0": "fp8", "1": "bf8", "4": "fp4"}
_ANY = r"\bw?g?mma\.(?:mma_async|sync)|tcgen05\.mma|\bv_(?:mfma|wmma)"


def instructions_in(assembly):
    """Each distinct one as (family, (m, n, k), a, b, the type of its block scales)."""
    assembly = re.sub("//.*", "", assembly)
    found = [
        *((family, (m, n, k), a, b, None) for family, m, n, k, a, b in re.findall(_MMA, assembly)),
        *(("mma", fields[:3], *fields[3:]) for fields in re.findall(_SCALED_MMA, assembly)),
        *(_amd(*fields) for fields in re.findall(_AMD, assembly)),
        *(_tcgen05(*fields, assembly) for fields in re.findall(_TCGEN05, assembly)),
    ]
    assert len(found) == len(re.findall(_ANY, assembly)), "an instruction was not understood"
    return {(family, tuple(map(int, shape)), *types) for family, shape, *types in found}


def assert_runs_only(instruction, assembly):
    fields = instruction and dataclasses.astuple(instruction)
    found = instructions_in(assembly)
    # Triton computes an mfma's tile transposed, which swaps the operands.
    if instruction and instruction.family == "mfma" and found != {fields}:
        fields = (*fields[:2], instruction.b, instruction.a, instruction.scale)
    assert found == ({fields} if instruction else set())


def _amd(family, is_scaled, m, n, k, types, operands):
    if types == "f8f6f4":  # the types are modifiers, and 0 is left out
        given = dict(re.findall(r"(cbsz|blgp):(\d)", operands))
        types = "_".join(_AMD_TYPES[given.get(name, "0")] for name in ("cbsz", "blgp"))
    has_scales = is_scaled and re.match(r"[^,]*(,[^,]*){3}, v\d+, v\d+", operands)  # not constants
    names = types.removesuffix("_1k").split("_")
    return family, (m, n, k), names[0], names[-1], "e8m0" if has_scales else None


def _tcgen05(kind, descriptor, assembly):
    """Its shape and types are fields of the instruction descriptor."""
    if descriptor.startswith("%"):
        (descriptor,) = re.findall(rf"mov\.[bu]32\s+{descriptor}, (\d+);", assembly)
    bits, types = int(descriptor), _TCGEN05_TYPES[kind]
    depth = {"f16": 16, "tf32": 8, "mxf4": 64, "mxf4nvf4": 64}.get(kind, 32)
    shape = (bits >> 24 & 31) * 16, (bits >> 17 & 63) * 8, depth
    scale = ("e4m3", "e8m0")[bits >> 23 & 1] if kind.startswith("mx") else None
    return "tcgen05", shape, types[bits >> 7 & 7], types[bits >> 10 & 7], scale
