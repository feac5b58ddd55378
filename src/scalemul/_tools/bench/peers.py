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

from scalemul._qtensor import QTensor
from scalemul._tools.bench.contenders import Call, Contender


class Peer(Contender):
    module: str
    package: str
    formats: tuple[str, ...]

    def why_absent(self, format: str, device: torch.device) -> str | None:
        if importlib.util.find_spec(self.module) is None:
            return f"not installed (pip install {self.package})"
        if format not in self.formats:
            return f"not compared on {format}"
        if device.type != "cuda" or torch.version.hip:
            return "needs an NVIDIA GPU"
        return None

    def version(self) -> str:
        return getattr(importlib.import_module(self.module), "__version__", "unknown")


class Humming(Peer):
    name, label = "humming", "Humming"
    module, package = "humming", "humming-kernels"
    formats = ("fp8_block",)

    def load(self, w: QTensor, tokens: Sequence[int]) -> Any:
        from humming.layer import HummingLayer

        schema = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        layer = HummingLayer(*w.shape, schema, torch_dtype=torch.bfloat16).cuda(w.device)
        layer.load_from_tensors({"weight": w.data, "weight_scale_inv": w.scale})
        layer.transform()
        # Given a table of configurations, Humming compiles them side by side. That only saves
        # time: what fails here is compiled again by its first call, and reported there.
        with contextlib.suppress(Exception):
            from humming.kernel.humming import HummingKernel

            table = [(0, 1 << 30, c) for m in tokens for c in self._configs(layer, m).values()]
            HummingKernel.prepare_kernels(layer.humming_config.to_str(), None, json.dumps(table))
        return layer

    def calls(self, weight: Any, x: Tensor) -> dict[str, Call]:
        def call(config: str, layer: Any) -> Tensor:
            return layer(x, tuning_config=config)

        configs = self._configs(weight, len(x))
        return {name: functools.partial(call, json.dumps(c)) for name, c in configs.items()}

    @staticmethod
    def _configs(layer: Any, m: int) -> dict[str, dict[str, Any]]:
        """Humming's own choice for `m`, without and with programmatic dependent launch."""
        from humming.tune import get_heuristics_config

        chosen = get_heuristics_config(layer.humming_config, shape_m=m)
        return {"PDL off": chosen | {"use_pdl": False}, "PDL on": chosen | {"use_pdl": True}}


PEERS: list[Peer] = [Humming()]
