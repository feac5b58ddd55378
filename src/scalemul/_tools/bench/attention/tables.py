"""The suite's report as text. Columns have fixed widths, so a case prints when it ends."""

from collections.abc import Iterator

from scalemul._tools.bench.attention.cases import HEADS, KV_HEADS, PAGE_SIZE
from scalemul._tools.bench.attention.report import FASTEST, AttentionCase, AttentionReport
from scalemul._tools.bench.tables import figure, library_list, stop_lines

CLOCKS = {"cuda_graph": "CUDA graphs over rotating operands", "wall": "the wall clock"}
_ROW = "  {:<19} {:<10} {:<18} {:>8} {:>6} {:>7} {:>5}  {:>8} {:>5}  {}"
_HEADER = (
    "case",
    "k and v",
    "kernel",
    "µs",
    "TB/s",
    "TFLOP/s",
    "limit",
    "rival µs",
    "ratio",
    "rival",
)


def attention_tables(report: AttentionReport) -> str:
    return "\n".join(report_lines(report))


def report_lines(report: AttentionReport) -> list[str]:
    """Another case only adds lines at the end."""
    lines = [
        f"{report['device']}; {library_list(report)}",
        f"BF16 queries, {HEADS} heads over {KV_HEADS}, and shuffled pages of {PAGE_SIZE}.",
        f"Timed by {CLOCKS[report['clock']]}. A ratio is the fastest rival's µs over ours.",
        "",
        _ROW.format(*_HEADER),
    ]
    for case in report["cases"]:
        lines += [_row(case, name) for name in case["ours"]]
        lines += [f"    {note}" for note in _notes(case)]
    return lines + stop_lines(report, "")


def _row(case: AttentionCase, name: str) -> str:
    ours, (format, _, forced) = case["results"][name], name.partition(":")
    kernel = f"{forced}, forced" if forced else ours.get("kernel", "")
    row = [case["name"], format, kernel, figure(ours.get("us"), ".1f", ours["status"])]
    row += [figure(ours.get("tb_per_s"), ".3f"), figure(ours.get("tflop_per_s") or None, ".1f")]
    row.append(figure(ours.get("share_of_limit"), ".0%"))
    if not (ratios := ours.get("ratios")):
        return _ROW.format(*row, "-", "-", "").rstrip()
    rival = next(rival for rival, ratio in ratios.items() if ratio == ratios[FASTEST])
    theirs = case["results"][rival]
    which = theirs["kernel"] if rival.startswith("copy") else f"{rival}, {theirs['kernel']}"
    return _ROW.format(*row, f"{theirs['us']:.1f}", f"{ratios[FASTEST]:.2f}", which)


def _notes(case: AttentionCase) -> Iterator[str]:
    """Each backend's best, and every fault."""
    results = case["results"]
    bests = [
        f"{name} {figure(result.get('us'), '.1f', result['status'].replace('skipped', 'refuses'))}"
        for name, result in results.items()
        if name not in case["ours"] and not name.startswith("copy")
    ]
    if bests:
        yield ", ".join(bests)
    for name, result in results.items():
        if "reason" in result and (name in case["ours"] or result["status"] != "skipped"):
            yield f"{name}: {result['reason']}"
