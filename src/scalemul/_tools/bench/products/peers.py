"""Other libraries' kernels. They are timed if they are installed, and are never dependencies."""

import contextlib
import functools
import importlib
import importlib.util
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from scalemul._formats.tensor_format import TensorFormat, is_microscaled
from scalemul._qtensor import QTensor
from scalemul._tools.bench.products.contenders import Contender
from scalemul._tools.bench.products.rival_operands import (
    outer_major,
    padded_activations,
    padded_weight,
)
from scalemul._tools.bench.products.settings import Settings
from scalemul._tools.bench.timing import Call
from scalemul._tools.errors import describe


class Peer(Contender):
    module: str
    package: str
    formats: tuple[str, ...]

    def entered(self, settings: Settings) -> "Peer | None":
        """Itself as it takes part, or None if the run is not of its kind: here, weight-only."""
        return self if settings.act is None and not settings.through_aiter else None

    def why_absent(self, format: str, device: torch.device) -> str | None:
        if importlib.util.find_spec(self.module) is None:
            return f"not installed (pip install {self.package})"
        if format not in self.formats:
            return f"not compared on {format}"
        if device.type != "cuda" or torch.version.hip:
            return "needs an NVIDIA GPU"
        return None

    def admit(self, format: str, device: torch.device, libraries: dict[str, str]) -> str | None:
        """Imports it and adds its version to `libraries`, or says why it is absent."""
        if reason := self.why_absent(format, device):
            return reason
        try:
            module = importlib.import_module(self.module)
        except Exception as error:
            return f"failed to import: {describe(error)}"
        libraries[type(self).label] = getattr(module, "__version__", "unknown")
        return None


_E2M1, _E4M3 = {"dtype": "float4e2m1"}, {"dtype": "float8e4m3"}
_MX_SCALES = {"group_size": 32, "scale_dtype": "float8e8m0"}
HUMMING_SIDE = 128  # it refuses an N or K that is no multiple
HUMMING_SCHEMAS: dict[str, dict[str, Any]] = {
    "fp8_block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "mxfp8": {**_E4M3, **_MX_SCALES},
    "mxfp4": {**_E2M1, **_MX_SCALES},
    "nvfp4": {**_E2M1, "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}


class Humming(Peer):
    name, label = "humming", "Humming"
    module, package = "humming", "humming-kernels"
    formats = tuple(HUMMING_SCHEMAS)

    def load(self, w: QTensor, tokens: Sequence[int]) -> Any:
        from humming.layer import HummingLayer

        schema = dict(HUMMING_SCHEMAS[w.format.name])  # which Humming adds to
        rows, w = w.shape[0], padded_weight(w, HUMMING_SIDE)
        layer = HummingLayer(*w.shape, schema, torch_dtype=torch.bfloat16).cuda(w.device)
        layer.load_from_tensors(self.tensors(w))
        layer.transform()
        layer.unpadded_rows = rows
        # Given a table of configurations, Humming compiles them side by side. That only saves
        # time: what fails here is compiled again by its first call, and reported there.
        with contextlib.suppress(Exception):
            from humming.kernel.humming import HummingKernel

            table = [(0, 1 << 30, c) for m in tokens for c in self._configs(layer, m).values()]
            HummingKernel.prepare_kernels(layer.humming_config.to_str(), None, json.dumps(table))
        return layer

    def calls(self, weight: Any, x: Tensor) -> dict[str, Call]:
        def call(config: str, layer: Any) -> Tensor:
            y = layer(x, tuning_config=config)
            return y if y.shape[1] == rows else y[:, :rows]

        x, rows = pad(x, (0, -x.shape[1] % HUMMING_SIDE)), weight.unpadded_rows
        configs = self._configs(weight, len(x))
        return {name: functools.partial(call, json.dumps(c)) for name, c in configs.items()}

    @staticmethod
    def tensors(w: QTensor) -> dict[str, Tensor]:
        """The same codes and scales, under its names for them."""
        if not is_microscaled(w.format):
            return {"weight": w.data, "weight_scale_inv": w.scale}
        tensors = {"weight": w.data.view(torch.int32), "weight_scale": w.scale}
        if w.global_scale is not None:
            tensors["weight_scale_2"] = w.global_scale.expand(w.shape[:-2]).reshape(-1)
        return tensors

    @staticmethod
    def _configs(layer: Any, m: int) -> dict[str, dict[str, Any]]:
        """Humming's own choice for `m`, without and with programmatic dependent launch."""
        from humming.tune import get_heuristics_config

        chosen = get_heuristics_config(layer.humming_config, shape_m=m)
        return {"PDL off": chosen | {"use_pdl": False}, "PDL on": chosen | {"use_pdl": True}}


class DeepGemm(Peer):
    """With `fp8_group` weights this is its weight-gradient kernel, which adds to an FP32 Y."""

    name, label = "deepgemm", "DeepGEMM"
    module, package = "deep_gemm", "tokenspeed-deepgemm"
    formats = ("fp8_block", "fp8_group")

    def __init__(self, given: TensorFormat | None = None, accumulates: bool = False) -> None:
        self.given, self.accumulates = given, accumulates
        if accumulates:
            self.label, self.output_bytes = "DeepGEMM, adding to FP32", 8

    def entered(self, settings: Settings) -> Peer | None:
        act = settings.act
        if settings.product_only and isinstance(act, TensorFormat) and act.name == "fp8_group":
            return type(self)(act, accumulates=settings.format.name == "fp8_group")
        return None

    def why_absent(self, format: str, device: torch.device) -> str | None:
        if reason := super().why_absent(format, device):
            return reason
        is_hopper = torch.cuda.get_device_capability(device)[0] == 9
        return None if is_hopper else "takes FP32 scales only on Hopper"

    def load(self, w: QTensor, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        return w.data, self._aligned(w.scale) if self.accumulates else w.scale.contiguous()

    def calls(self, weight: Any, x: Tensor) -> dict[str, Call]:
        library = importlib.import_module(self.module)
        assert self.given
        # The weight-gradient kernel compiles only for tiles of 64 rows or more.
        xq = padded_activations(x, self.given, max(len(x), 64) if self.accumulates else len(x))
        a, shape = (xq.data, self._aligned(xq.scale)), (xq.shape[0], len(weight[0]))

        def way(pdl: bool) -> Call:
            y = x.new_zeros(shape, dtype=torch.float32 if self.accumulates else x.dtype)
            options = {"c": y, "recipe": (1, 1, 128)} if self.accumulates else {}
            rows = y[: len(x)]

            def call(b: tuple[Tensor, Tensor]) -> Tensor:
                library.set_pdl(pdl)
                library.fp8_gemm_nt(a, b, y, **options)
                return rows

            return call

        return {"PDL off": way(False), "PDL on": way(True)}

    def _aligned(self, scale: Tensor) -> Tensor:
        """Given any other layout, it would transpose the scales in each call."""
        library = importlib.import_module(self.module)
        return library.get_mn_major_tma_aligned_tensor(outer_major(scale))


PEERS: list[Peer] = [Humming(), DeepGemm()]
