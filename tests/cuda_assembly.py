"""Compiles a CUDA kernel with no GPU, and holds it to what was planned."""

import re

from assembly import assert_runs_only
from scalemul._kernels.cuda.compiler import compile_source

# The path for stray MX scales costs some variants a few registers' worth.
STRAYS_SPILL = 32


def checked_assembly(source, target, shared_bytes, most_spilled=0):
    cubin, ptx, report = compile_source(source)
    assert cubin.startswith(b"\x7fELF")
    assert f"'{source.entry_point}' for '{target}" in report
    (spilled,) = re.findall(r"(\d+) bytes spill stores", report)
    assert int(spilled) <= most_spilled, report
    # ptxas says so when it has to serialize wgmma or ignores setmaxnreg or the launch bounds.
    assert not re.search("warning|Performance Loss", report), report
    static_shared = sum(map(int, re.findall(r"(\d+) bytes smem", report)))
    assert 0 < static_shared + shared_bytes <= target.shared_memory
    assert (b"griddepcontrol.wait" in ptx) == ("early_start" in target.features)
    return ptx.decode()


def assert_cuda_compiles(source, problem, instruction, shared_bytes, most_spilled=0):
    assembly = checked_assembly(source, problem.target, shared_bytes, most_spilled)
    if instruction.family == "wgmma" and problem.signature["b"].scale.element == "e8m0":
        assembly, strays = re.subn(r"\bmma\.sync\.aligned\.m16n8k16\S*", "", assembly)
        assert strays  # which multiply the blocks whose scales are far from their row's
    # A grouped kernel has a loop for each of several widths, and reports the widest.
    if instruction.family == "wgmma" and problem.op != "matmul":
        widest = instruction.shape[1]
        assert max(map(int, re.findall(r"\.m64n(\d+)k", assembly))) == widest
        assembly = re.sub(r"\.m64n\d+k", f".m64n{widest}k", assembly)
    assert_runs_only(instruction, assembly)
