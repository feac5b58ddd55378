"""Compiles a kernel with NVRTC. It needs no GPU."""

import functools
import hashlib
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

from scalemul._errors import KernelLoadError
from scalemul._kernels.cuda import cubin_cache

OPTIONS = (b"-std=c++17", b"--ptxas-options=-v")


@dataclass(frozen=True)
class Source:
    """One variant of a kernel: a file in csrc/, and the text of the config.cuh that it includes."""

    name: str
    config: str
    entry_point: str
    architecture: str


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes
    report: str  # of registers and spills


@functools.cache
def _files() -> dict[bytes, bytes]:
    folder = resources.files(__package__) / "csrc"
    return dict(sorted((file.name.encode(), file.read_bytes()) for file in folder.iterdir()))


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, OSError, RuntimeError) as error:
        raise KernelLoadError(f"NVRTC or cuda-bindings is missing ({error})") from error
    return nvrtc


def compile_source(source: Source) -> Compiled:
    nvrtc = _nvrtc()
    options = [*OPTIONS, f"-arch={source.architecture}".encode()]
    options.append(f"-DKERNEL_NAME={source.entry_point}".encode())
    headers = _files() | {b"config.cuh": source.config.encode()}
    main = f"{source.name}.cu".encode()
    body = headers.pop(main)
    _, program = nvrtc.nvrtcCreateProgram(
        body, main, len(headers), list(headers.values()), list(headers)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.decode(errors="replace").rstrip("\0")
        if status:
            raise KernelLoadError(f"NVRTC could not compile {source.name}.cu: {report}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
        return Compiled(bytes(cubin), bytes(ptx), report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cubin_for(source: Source) -> bytes:
    """The cubin from the disk cache, compiled first if it is not there."""
    inputs = source, _files(), OPTIONS, _nvrtc().nvrtcVersion()[1:]
    key = f"{source.name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"
    cubin = cubin_cache.load(key)
    if cubin is None:
        cubin = compile_source(source).cubin
        cubin_cache.store(key, cubin)
    return cubin
