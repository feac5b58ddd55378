"""Compiles a Triton kernel from a description of its arguments. It needs no GPU and no tensor.

So a plan compiles before its first call, and its launches skip Triton's binding of arguments.
"""

import textwrap
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from scalemul._errors import KernelLoadError
from scalemul._kernels.once import once
from scalemul._targets import Target

_TYPE_NAMES = {
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.float8_e4m3fnuz: "fp8e4b8",
    torch.float8_e5m2fnuz: "fp8e5b16",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
}
# Triton 3.6 imports every launcher into one module and then reads it from there. Two threads that
# load at once can thus end up with the same launcher, which passes one kernel the wrong arguments.
_loading = threading.Lock()


@dataclass(frozen=True)
class Value:
    """A run-time argument. Any other leaf of a kernel's arguments is a compile-time constant."""

    type: str
    is_multiple_of_16: bool = False


INT32, INT64, FLOAT = Value("i32"), Value("i64"), Value("fp32")


def pointer(dtype: torch.dtype, alignment: int = 1) -> Value:
    return Value(f"*{_TYPE_NAMES[dtype]}", alignment == 16)


def size(value: int) -> Value:
    return Value("i32" if value < 2**31 else "i64", value % 16 == 0)


def stride(value: int) -> Value | int:
    """Triton loads many elements at once only along a stride that it knows to be 1."""
    return 1 if value == 1 else size(value)


@dataclass(frozen=True)
class Variant:
    """One compiled form of `kernel`: an entry in `arguments` for each of its parameters."""

    kernel: Any
    target: Target
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]


def compile_variant(variant: Variant) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    leaves = dict(_leaves(variant.arguments))
    source = triton.compiler.ASTSource(
        variant.kernel,
        dict(zip(variant.kernel.arg_names, _types(variant.arguments), strict=True)),
        {path: leaf for path, leaf in leaves.items() if not isinstance(leaf, Value)},
        {
            path: [["tt.divisibility", 16]]
            for path, leaf in leaves.items()
            if isinstance(leaf, Value) and leaf.is_multiple_of_16
        },
    )
    target = variant.target
    architecture = target.name if target.backend == "hip" else int(target.name.removeprefix("sm_"))
    card = GPUTarget(target.backend, architecture, target.lanes)
    return _despite_the_cache(lambda: triton.compile(source, card, dict(variant.options)))


@once
def loaded(variant: Variant, device: int) -> Any:
    """It is kept for good, since Triton unloads a kernel that is freed, and a graph may hold it."""
    try:
        kernel = compile_variant(variant)
        with _loading, torch.cuda.device(device):
            _despite_the_cache(lambda: kernel[1, 1, 1])  # builds its launcher, and loads it
    except Exception as error:  # Triton's compilers and its driver share no base error
        if "out of memory" in str(error):  # which passes, and so must not retire the kernel
            raise torch.OutOfMemoryError(f"the GPU ran out of memory: {error}") from error
        raise KernelLoadError(f"Triton gave {_root_cause(error)}") from error
    return kernel


def _despite_the_cache(step: Callable[[], Any]) -> Any:
    """Triton's settings are the whole process's, so they change only once a write has failed."""
    try:
        return step()
    except OSError:
        from scalemul._kernels.triton.spare_cache import use_spare_cache

        use_spare_cache()
        return step()


def _root_cause(error: BaseException) -> str:
    """The outer errors only quote the source of each calling function."""
    while error.__cause__:
        error = error.__cause__
    return textwrap.shorten(f"{type(error).__name__}: {error}", 400)


def _leaves(arguments: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(arguments, tuple):
        for index, each in enumerate(arguments):
            yield from _leaves(each, (*path, index))
    else:
        yield path, arguments


def _types(arguments: Any) -> Any:
    if isinstance(arguments, tuple):
        return getattr(arguments, "_make", tuple)(map(_types, arguments))
    return arguments.type if isinstance(arguments, Value) else "constexpr"
