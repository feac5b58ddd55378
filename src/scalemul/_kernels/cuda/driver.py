"""Loads and launches kernels through the CUDA driver. Import it only once there is a GPU to use."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from scalemul._errors import KernelLoadError, ScalemulError
from scalemul._kernels.cuda.compiler import Source, cubin_for
from scalemul._kernels.once import once
from scalemul._targets import as_target

TENSOR_MAP_BYTES = 128


def _checked(
    result: tuple[Any, ...], doing: str, error: type[ScalemulError] = KernelLoadError
) -> Any:
    """A KernelLoadError retires the kernel, which a passing lack of memory must not do."""
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"the GPU ran out of memory while scalemul was {doing}")
    if result[0]:
        raise error(f"the CUDA driver gave {result[0].name} while {doing}")
    return result[-1]


@functools.cache
def _context(device: int) -> Any:
    """The device's primary context, which is the one that PyTorch uses."""
    handle = _checked(driver.cuDeviceGet(device), "finding the device")
    return _checked(driver.cuDevicePrimaryCtxRetain(handle), "opening the device")


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """The thread may have another device current, or, if it is new, none."""
    _checked(driver.cuCtxPushCurrent(_context(device)), "switching to the device")
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


@once
def _function(source: Source, device: int) -> Any:
    cubin = cubin_for(source)
    attribute = driver.CUfunction_attribute
    with on_device(device):
        loaded = driver.cuModuleLoadData(cubin)
        if loaded[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            torch.cuda.empty_cache()  # PyTorch may be holding the whole card in reserve
            loaded = driver.cuModuleLoadData(cubin)
        module = _checked(loaded, f"loading {source.name}")
        found = driver.cuModuleGetFunction(module, source.entry_point.encode())
        function = _checked(found, "finding it")
        static = attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        limit = as_target(torch.device("cuda", device)).shared_memory
        limit -= _checked(driver.cuFuncGetAttribute(static, function), "sizing shared memory")
        dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, dynamic, limit), "sizing shared memory")
    return function


class TensorMap:
    """TMA's description of a tensor that is contiguous along its last dimension.

    `strides` are the others', in elements. A miss brings `fetched_bytes` into L2.

    It is encoded once and pointed at each call's tensor, so it keeps no tensor alive.
    """

    def __init__(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        itemsize: int,
        box: Sequence[int],
        is_swizzled: bool = True,
        fetched_bytes: int = 128,
    ) -> None:
        swizzle = f"{box[-1] * itemsize}B" if is_swizzled else "NONE"
        self._address = 1024  # any aligned address will do until the first call
        encoded = driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
            len(shape),
            self._address,
            [driver.cuuint64_t(size) for size in reversed(shape)],
            [driver.cuuint64_t(stride * itemsize) for stride in reversed(strides)],
            [driver.cuuint32_t(side) for side in reversed(box)],
            [driver.cuuint32_t(1)] * len(shape),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            getattr(
                driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{fetched_bytes}B"
            ),
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        # The driver asks for 64-byte alignment, which the bindings' own storage does not have.
        storage = ctypes.create_string_buffer(TENSOR_MAP_BYTES + 64)
        padding = -ctypes.addressof(storage) % 64
        self.bytes = (ctypes.c_char * TENSOR_MAP_BYTES).from_buffer(storage, padding)
        unaligned = _checked(encoded, "describing an operand for TMA", ScalemulError)
        ctypes.memmove(self.bytes, unaligned.getPtr(), TENSOR_MAP_BYTES)
        self._map = driver.CUtensorMap(_ptr=ctypes.addressof(self.bytes))

    def point_at(self, address: int) -> None:
        if address != self._address:
            moved = driver.cuTensorMapReplaceAddress(self._map, address)
            _checked(moved, "pointing TMA at an operand", ScalemulError)
            self._address = address


class Launcher:
    """One kernel with its grid, and its arguments in host memory.

    Calling it has `fill(*operands)` rewrite the arguments, which the driver copies as it launches.
    """

    def __init__(
        self,
        source: Source,
        device: int,
        arguments: Sequence[ctypes.Array[Any]],
        fill: Callable[..., object],
        grid: tuple[int, int],
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
        early_start: bool = True,
    ) -> None:
        self._function = _function(source, device)
        self._doing, self._device, self._fill = f"launching {source.name}", device, fill
        self._context = int(_context(device))
        self._lock = threading.Lock()
        self._arguments = arguments  # kept alive for the pointers below
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self._pointers_address = ctypes.addressof(self._pointers)
        self._config = _launch_config(grid, threads, shared_bytes, cluster, early_start)
        self._stream = 0

    def __call__(self, *operands: Any) -> None:
        if int(driver.cuCtxGetCurrent()[1]) == self._context:
            self._launch(operands)
        else:
            with on_device(self._device):
                self._launch(operands)

    def _launch(self, operands: tuple[Any, ...]) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        with self._lock:
            self._fill(*operands)
            if stream != self._stream:
                self._config.hStream = self._stream = stream
            result = driver.cuLaunchKernelEx(
                self._config, self._function, self._pointers_address, 0
            )
        if result[0]:
            _checked(result, self._doing, ScalemulError)


def _launch_config(
    grid: tuple[int, int], threads: int, shared_bytes: int, cluster: int, early_start: bool
) -> Any:
    kinds = driver.CUlaunchAttributeID
    attributes = []
    if early_start:
        overlap = driver.CUlaunchAttribute()
        overlap.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        attributes.append(overlap)
    if cluster > 1:
        clusters = driver.CUlaunchAttribute()
        clusters.id = kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = clusters.value.clusterDim
        size.x, size.y, size.z = 1, cluster, 1
        attributes.append(clusters)
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config
