"""Who takes part in a run, and whether they fit in memory."""

from dataclasses import dataclass, field

from scalemul._formats.tensor_format import TensorFormat
from scalemul._tools.bench.accuracy import SAMPLED_ROWS
from scalemul._tools.bench.products.aiter_calls import AiterCall
from scalemul._tools.bench.products.contenders import (
    AsStored,
    Contender,
    Dense,
    Invariant,
    OtherFormat,
    Scalemul,
)
from scalemul._tools.bench.products.peers import PEERS
from scalemul._tools.bench.products.race import MAX_KEPT_EXACT
from scalemul._tools.bench.products.report import Entry
from scalemul._tools.bench.products.settings import BOTH, STORED, Settings
from scalemul._tools.bench.products.torch_rivals import torch_rivals
from scalemul._tools.bench.report import Result
from scalemul._tools.bench.settings import check_fits
from scalemul._tools.bench.timing import copy_count
from scalemul._tools.bench.weight_bytes import packed_bytes
from scalemul._tools.versions import library_versions


@dataclass(frozen=True)
class Lineup:
    settings: Settings
    contenders: list[Contender]  # that are present
    entries: dict[str, Entry]
    libraries: dict[str, str]
    # By (M, N, K) and name, those that failed when they were compiled ahead.
    failures: dict[tuple[int, int, int], dict[str, Result]] = field(default_factory=dict)


def line_up(settings: Settings) -> Lineup:
    present, libraries = _built_in(settings), library_versions(settings.device)
    entries = {contender.name: _entry(contender) for contender in present}
    for peer in filter(None, (peer.entered(settings) for peer in PEERS if settings.with_peers)):
        if (absent := peer.admit(settings.format.name, settings.device, libraries)) is None:
            present.append(peer)
        entries[peer.name] = Entry(label=peer.label, ours=False, absent=absent)
    _check_memory(settings, len(present))
    return Lineup(settings, present, entries, libraries)


def _entry(contender: Contender) -> Entry:
    entry = Entry(label=contender.label, ours=contender.ours, absent=None)
    if contender.is_baseline:
        entry["is_baseline"] = True
    if contender.dense:
        entry["is_dense"] = True
    if contender.format:
        entry["format"] = contender.format.name
    return entry


def _built_in(settings: Settings) -> list[Contender]:
    act, given, dense = settings.act, None, Dense(settings.device)
    if settings.through_aiter:
        return [AiterCall(is_shuffled=False), AiterCall(is_shuffled=True), dense]
    if settings.product_only:
        assert isinstance(act, TensorFormat)
        act, given = None, act
    prepares = settings.layout != STORED
    ours = [Scalemul(kernel, act, given, prepares) for kernel in (None, *settings.kernels)]
    if settings.invariant:
        ours.append(Invariant(act, given, prepares))
    if settings.layout == BOTH:
        ours.append(AsStored(act, given))
    ours += [OtherFormat(format, act, given, prepares) for format in settings.against]
    return [*ours, dense, *(torch_rivals(given, settings.format) if given else ())]


def _check_memory(settings: Settings, contenders: int) -> None:
    m = settings.tokens[-1]
    for n, k in settings.shapes:
        sizes = [packed_bytes(format, n, k) for format in (settings.format, *settings.against)]
        one_each = max(sizes) * (contenders - 1) + 2 * n * k  # the last is the dense one's
        weights = one_each * (copy_count(min(sizes), settings.device) + 1)  # with the originals
        weights += 8 * min(n * k, MAX_KEPT_EXACT) * len(sizes)
        # X, an output for each graph, the eager one, and the oracle's rows in float64.
        rest = 2 * m * (k + n * (contenders + 3)) + 8 * min(m, SAMPLED_ROWS) * (k + 4 * n)
        if settings.act:  # each one's quantized X, the oracle's in float64, and 32-bit outputs
            rest += m * k * (contenders + 8) + 12 * m * n
        check_fits(f"shape {n}x{k} with {m} tokens", weights + rest, settings.device)
