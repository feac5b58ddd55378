"""What the expert suites are asked for, checked before anything is compiled or allocated."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from scalemul._errors import ScalemulError
from scalemul._formats.tensor_format import TensorFormat, as_format, check_even
from scalemul._selection.overrides import kernel_override
from scalemul._targets.fp8_types import format_on_device
from scalemul._tools.bench.settings import timed_device
from scalemul._tools.bench.weight_bytes import packed_bytes

LAYER_SUITE, OPS_SUITE = EXPERT_SUITES = "experts", "expert-ops"
EVEN, SKEWED = ROUTINGS = "even", "skewed"
DEFAULT_FORMAT = "fp8_block"

Sizes = tuple[int, int, int, int]  # experts, top-k, hidden, intermediate
STANDARD_LAYERS: dict[Sizes, str] = {
    (128, 8, 2048, 768): "fp8_block",
    (32, 8, 7168, 2048): "fp8_block",
    (32, 4, 2880, 2880): "mxfp4",
}
STANDARD_TOKENS = {LAYER_SUITE: (1, 16, 256, 4096), OPS_SUITE: (16, 4096)}
STANDARD_ROUTINGS = {LAYER_SUITE: ROUTINGS, OPS_SUITE: (EVEN,)}


@dataclass(frozen=True)
class Layer:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    format: TensorFormat

    @property
    def matrices(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """One expert's (N, K): gate and up, then down."""
        return (2 * self.intermediate, self.hidden), (self.hidden, self.intermediate)

    def __str__(self) -> str:
        return f"{self.experts}x{self.top_k}x{self.hidden}x{self.intermediate}:{self.format}"


def matrix_bytes(format: TensorFormat, n: int, k: int) -> int:
    return packed_bytes(format, n, k) if format.scale else 2 * n * k


@dataclass(frozen=True)
class ExpertSettings:
    suite: str
    layers: list[Layer]
    tokens: list[int]  # ascending
    routings: list[str]
    kernels: list[str]
    against: list[TensorFormat]  # formats in which scalemul is its own rival
    with_peers: bool
    device: torch.device
    invariant: bool = False  # the layer is also timed inside `batch_invariant()`


def checked_expert_settings(
    suite: str,
    layers: Sequence[tuple[Sizes, str | None]] = (),
    format: str | None = None,
    tokens: Sequence[int] = (),
    routings: Sequence[str] = (),
    kernels: Sequence[str] = (),
    against: Sequence[str] = (),
    with_peers: bool = True,
    device: str | None = None,
    invariant: bool = False,
) -> ExpertSettings:
    """A layer has its own format, or else `format`, or else its standard one."""
    if (against or invariant) and suite != LAYER_SUITE:
        option = "--against" if against else "--invariant"
        raise ScalemulError(f"{option} is given with {suite}; expected --suite {LAYER_SUITE}")
    for kernel in kernels:
        kernel_override(kernel)  # which refuses an unknown name
    where = timed_device(device)
    chosen = [
        Layer(*sizes, _format(own or format or STANDARD_LAYERS.get(sizes, DEFAULT_FORMAT), where))
        for sizes, own in layers or [(sizes, None) for sizes in STANDARD_LAYERS]
    ]
    rivals = [_format(name, where) for name in against]
    for layer in chosen:
        if layer.top_k > layer.experts:
            raise ScalemulError(
                f"--layer {layer} has a top-k of {layer.top_k}; expected at most its "
                f"{layer.experts} experts"
            )
        for each in (layer.format, *rivals):
            for shape in layer.matrices:
                check_even(shape, each, "--layer")
    return ExpertSettings(
        suite,
        list(dict.fromkeys(chosen)),
        sorted(set(tokens or STANDARD_TOKENS[suite])),
        list(dict.fromkeys(routings or STANDARD_ROUTINGS[suite])),
        list(dict.fromkeys(kernels)),
        list(dict.fromkeys(rivals)),
        with_peers,
        where,
        invariant,
    )


def _format(name: str, device: torch.device) -> TensorFormat:
    return as_format(name) if name == "bf16" else format_on_device(name, device)
