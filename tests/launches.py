"""Builds a GPU's kernel with no GPU and no compiler, and says what it would launch."""

import contextlib
import ctypes
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import torch

from scalemul._kernels.cuda import product
from scalemul._kernels.quantize import bound
from scalemul._kernels.triton import compiler


@contextlib.contextmanager
def recorded_builds(target):
    """Gives `cuda`, with each Launcher's arguments, and `triton`, with each variant."""
    found = SimpleNamespace(cuda=[], triton=[], device=torch.device("cuda", 0))

    def launcher(source, device, arguments, fill, **launch):
        found.cuda.append(SimpleNamespace(source=source, arguments=arguments, **launch))
        return lambda *operands: None

    def loaded(variant, device):
        found.triton.append(variant)
        return defaultdict(lambda: None)

    driver = SimpleNamespace(
        Launcher=launcher,
        TensorMap=lambda *shape, **options: SimpleNamespace(bytes=ctypes.create_string_buffer(128)),
        TENSOR_MAP_BYTES=128,
        on_device=lambda index: contextlib.nullcontext(),
    )
    with (
        mock.patch.object(product, "load_driver", return_value=driver),
        mock.patch.object(compiler, "loaded", loaded),
        mock.patch.object(bound, "as_target", return_value=target),
    ):
        yield found
