"""Who takes part in an expert suite, in which cases, and whether they fit in memory."""

from collections import defaultdict
from dataclasses import dataclass, field

from scalemul._targets.fp8_types import format_on_device
from scalemul._tools.bench.experts.contender import ExpertContender
from scalemul._tools.bench.experts.deep_gemm_products import DeepGemmProducts
from scalemul._tools.bench.experts.grouped import Gradient, Rows, TorchGradient, TorchRows
from scalemul._tools.bench.experts.humming_products import HummingProducts
from scalemul._tools.bench.experts.layers import EagerLayer, InvariantMoe, Moe, MoeInOtherFormat
from scalemul._tools.bench.experts.peer import ProductPeer
from scalemul._tools.bench.experts.routers import EAGER, EagerRouter, Route
from scalemul._tools.bench.experts.settings import LAYER_SUITE, ExpertSettings, Layer, matrix_bytes
from scalemul._tools.bench.experts.workload import Workload
from scalemul._tools.bench.report import Result
from scalemul._tools.bench.settings import check_fits
from scalemul._tools.versions import library_versions

ACT = "fp8_group"
MOST_FORMS = 3  # of a contender, each with its own rows and outputs


@dataclass(frozen=True)
class ExpertLineup:
    settings: ExpertSettings
    contenders: list[ExpertContender]  # that are present
    absent: dict[str, str]  # why, by label
    libraries: dict[str, str]
    # By (contender, layer, tokens), the forms and ways that failed when they were compiled ahead.
    failures: dict[tuple[ExpertContender, Layer, int], dict[str, Result]] = field(
        default_factory=lambda: defaultdict(dict)
    )

    def by_op(self, layer: Layer) -> dict[str, list[ExpertContender]]:
        ops = defaultdict(list)
        for contender in self.contenders:
            if contender.enters(layer):
                ops[contender.op].append(contender)
        return ops

    def workload(self, op: str, layer: Layer, tokens: int, routing: str) -> Workload:
        """With enough turns for the contender whose experts are smallest."""
        least = min(expert_bytes(contender, layer) for contender in self.by_op(layer)[op])
        return Workload(layer, tokens, routing, least or None, self.settings.device)


def expert_bytes(contender: ExpertContender, layer: Layer) -> int:
    """What it reads of one expert."""
    matrices = layer.matrices[: contender.products]
    return sum(matrix_bytes(contender.format_in(layer), *shape) for shape in matrices)


def line_up_experts(settings: ExpertSettings) -> ExpertLineup:
    present, libraries, absent = _built_in(settings), library_versions(settings.device), {}
    for peer in _peers(settings):
        if reason := peer.library.admit(peer.formats[0], settings.device, libraries):
            absent[peer.library.label] = reason
        else:
            present.append(peer)
    lineup = ExpertLineup(settings, present, absent, libraries)
    for layer in settings.layers:
        _check_memory(lineup, layer)
    return lineup


def _built_in(settings: ExpertSettings) -> list[ExpertContender]:
    kernels = None, *settings.kernels
    if settings.suite == LAYER_SUITE:
        acts = None, format_on_device(ACT, settings.device)
        ours = [Moe(kernel, act) for kernel in kernels for act in acts]
        ours += map(InvariantMoe, acts if settings.invariant else ())
        return [*ours, *map(MoeInOtherFormat, settings.against), EagerLayer()]
    return [
        *(each for kernel in kernels for each in (Rows(kernel), Rows(kernel, None))),
        TorchRows(),
        *map(Gradient, kernels),
        TorchGradient(),
        *(router(op) for op in EAGER for router in (Route, EagerRouter)),
    ]


def _peers(settings: ExpertSettings) -> list[ProductPeer]:
    if settings.suite != LAYER_SUITE or not settings.with_peers:
        return []
    act = format_on_device(ACT, settings.device)
    peers = HummingProducts(), HummingProducts(act), DeepGemmProducts(act)
    return [peer for peer in peers if any(map(peer.enters, settings.layers))]


def _check_memory(lineup: ExpertLineup, layer: Layer) -> None:
    tokens, contenders = lineup.settings.tokens[-1], max(lineup.by_op(layer).values(), key=len)
    # Each one's weights, and the originals of one that repacks them.
    sizes = [layer.experts * expert_bytes(contender, layer) for contender in contenders]
    rows = 2 * tokens * layer.top_k * (2 * layer.hidden + 3 * layer.intermediate)
    needed = sum(sizes) + max(sizes) + rows * MOST_FORMS * len(contenders)
    check_fits(f"layer {layer} with {tokens} tokens", needed, lineup.settings.device)
