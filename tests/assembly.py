"""Reads the matrix instructions out of PTX and AMDGCN."""

import re

_MMA = r"\b(wgmma|mma)\.[\w.]*?\.m(\d+)n(\d+)k(\d+)[\w.]*?\.[fs]32\.(\w+)\.(\w+)"
_AMD = r"\bv_(mfma|wmma)_[fi]32_(\d+)x(\d+)x(\d+)_?(\w+)(.*)"
_TCGEN05 = r"tcgen05\.mma\.\S*kind::(\w+)\S* +\[[^\]]*\], [^,]*, [^,]*, (%r\d+|\d+)"
_TCGEN05_TYPES = {
    "f16": ("f16", "bf16"),
    "f8f6f4": ("e4m3", "e5m2"),
    "i8": ("u8", "s8"),
    "tf32": ("", "", "tf32"),
}
_ANY = r"\bw?g?mma\.(?:mma_async|sync)|tcgen05\.mma|\bv_(?:mfma|wmma)"


def instructions_in(assembly):
    """Each distinct one as (family, (m, n, k), a, b)."""
    assembly = re.sub("//.*", "", assembly)
    found = [
        *((family, (m, n, k), a, b) for family, m, n, k, a, b in re.findall(_MMA, assembly)),
        *(_amd(*fields) for fields in re.findall(_AMD, assembly)),
        *(_tcgen05(*fields, assembly) for fields in re.findall(_TCGEN05, assembly)),
    ]
    assert len(found) == len(re.findall(_ANY, assembly)), "an instruction was not understood"
    return {(family, tuple(map(int, shape)), a, b) for family, shape, a, b in found}


def assert_runs_only(instruction, assembly):
    fields = instruction and (instruction.family, instruction.shape, instruction.a, instruction.b)
    found = instructions_in(assembly)
    # Triton computes an mfma's tile transposed, which swaps the operands.
    if instruction and instruction.family == "mfma" and found != {fields}:
        fields = (*fields[:2], instruction.b, instruction.a)
    assert found == ({fields} if instruction else set())


def _amd(family, m, n, k, types, operands):
    if types == "f8f6f4":  # the types are modifiers, and 0 is left out
        types = "_".join("bf8" if f"{name}:1" in operands else "fp8" for name in ("cbsz", "blgp"))
    names = types.removesuffix("_1k").split("_")
    return family, (m, n, k), names[0], names[-1]


def _tcgen05(kind, descriptor, assembly):
    """Its shape and types are fields of the instruction descriptor."""
    if descriptor.startswith("%"):
        (descriptor,) = re.findall(rf"mov\.[bu]32\s+{descriptor}, (\d+);", assembly)
    bits, types = int(descriptor), _TCGEN05_TYPES[kind]
    shape = (bits >> 24 & 31) * 16, (bits >> 17 & 63) * 8, {"f16": 16, "tf32": 8}.get(kind, 32)
    return "tcgen05", shape, types[bits >> 7 & 7], types[bits >> 10 & 7]
