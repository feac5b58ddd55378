"""A run's report as text."""

from collections.abc import Iterator, Sequence

from scalemul._tools.bench.figures import BANDS, band_of
from scalemul._tools.bench.invariance import cost_cells, cost_table
from scalemul._tools.bench.products.losses import CLOSE_TO_PEER, FEW_TOKENS
from scalemul._tools.bench.products.report import (
    Case,
    Comparison,
    Findings,
    Report,
    case_name,
    operands_name,
    rivals_of,
    spaced_cases,
    subjects,
)
from scalemul._tools.bench.report import Result
from scalemul._tools.bench.settings import STANDARD_TOKENS
from scalemul._tools.bench.tables import (
    CLOCKS,
    band_mean,
    fault_lines,
    figure,
    library_list,
    reasons,
    stop_lines,
)
from scalemul._tools.columns import aligned

SPACED = "with a small kernel before each call"
_STANDARD = ", on the standard cases"
FEWEST_LOSSES = 10  # rows, where fewer cases than that are behind a peer


def tables(report: Report) -> str:
    sections = [
        _heading(report),
        *(_cases(report, name) for name in subjects(report["contenders"])),
        *(_losses(report, found, how) for how, found in findings_of(report).items()),
        *(_summary(report, *each) for each in summaries_of(report).items()),
        cost_table(cost_rows(report)),
        _memory(report),
        _host_times(report),
        notes(report),
    ]
    return "\n\n".join(filter(None, sections))


def findings_of(report: Report) -> dict[str, Findings]:
    """By the words that tell them apart in a title."""
    found: dict[str, Findings] = {"": report}
    return found | ({f", {SPACED}": report["spaced"]} if "spaced" in report else {})


def summaries_of(report: Report) -> dict[str, list[Comparison]]:
    """Likewise."""
    summaries = {}
    for how, found in findings_of(report).items():
        if "standard_summary" in found:
            summaries[_STANDARD + how] = found["standard_summary"]
        summaries[", on all cases" * ("standard_summary" in found) + how] = found["summary"]
    return summaries


def _heading(report: Report) -> str:
    return (
        f"{report['device']}; {library_list(report)}\n"
        f"{operands_name(report)}, timed by {CLOCKS[report['clock']]}. "
        "A ratio is the rival's time over ours: above 1, scalemul is faster."
    )


def _cases(report: Report, name: str) -> str:
    entries = report["contenders"]
    rivals = {rival: entries[rival]["label"] for rival in rivals_of(entries, name)}
    header = ["NxK", "M", "kernel", "µs", "TB/s", "TFLOP/s", "of limit"]
    header += [cell for label in rivals.values() for cell in (f"{label} µs", "ratio")]
    rows = [header, *(_case_row(case, name, rivals) for case in report["cases"])]
    title = entries[name]["label"]
    if "spaced" in report:
        title += f". Right of the bar, {SPACED}: its own time, then those of the pairs"
        header += ["|", "small µs", "pair µs", *header[7:]]
        for row, case in zip(rows[1:], report["cases"], strict=True):
            (pairs,) = spaced_cases([case])
            ours = pairs["results"][name]
            pair = figure(ours.get("us"), ".1f", ours["status"])
            row.extend(["|", f"{case['spacer_us']:.1f}", pair, *_rival_cells(pairs, name, rivals)])
    return f"{title}\n{aligned(rows, left=(0, 2))}"


def _case_row(case: Case, name: str, rivals: dict[str, str]) -> list[str]:
    ours = case["results"][name]
    kernel = ours.get("kernel", ours["status"]) + (f" on {ours['act']}" if "act" in ours else "")
    kernel += ", prepared" * ours.get("is_prepared", False)
    row = [f"{case['n']}x{case['k']}", str(case["m"]), kernel]
    row += [figure(ours.get("us"), ".1f"), figure(ours.get("tb_per_s"), ".3f")]
    row += [figure(ours.get("tflop_per_s"), ".2f"), figure(ours.get("share_of_limit"), ".0%")]
    return row + _rival_cells(case, name, rivals)


def _rival_cells(case: Case, name: str, rivals: dict[str, str]) -> list[str]:
    ours, row = case["results"][name], []
    for rival in rivals:
        theirs = case["results"][rival]
        row.append(figure(theirs.get("us"), ".1f", theirs["status"]))
        row.append(figure(ours.get("ratios", {}).get(rival), ".2f"))
    return row


def _losses(report: Report, findings: Findings, how: str) -> str:
    if "losses" not in findings:
        return ""
    known = [
        loss for loss in findings["losses"]["cases"] if "peer" in loss or "share_of_limit" in loss
    ]
    behind = sum(loss.get("us_over_peer", 0) > 0 for loss in known)
    rows = [["NxK", "M", "kernel", "µs", "best peer", "ratio", "µs lost", "of limit", "µs over"]]
    for loss in known[: max(behind, FEWEST_LOSSES)]:
        peer = report["contenders"][loss["peer"]]["label"] if "peer" in loss else "-"
        rows.append([f"{loss['n']}x{loss['k']}", str(loss["m"]), loss["kernel"]])
        rows[-1] += [f"{loss['us']:.1f}", peer, figure(loss.get("ratio"), ".2f")]
        rows[-1] += [figure(loss.get("us_over_peer"), ".1f")]
        rows[-1] += [
            figure(loss.get("share_of_limit"), ".0%"),
            figure(loss.get("us_over_limit"), ".1f"),
        ]
    table = f"The most time lost{how}\n{aligned(rows, left=(0, 2, 4))}" if known else ""
    return "\n".join(filter(None, [table, shortfalls(findings, how)]))


def shortfalls(findings: Findings, how: str) -> str:
    if "losses" not in findings:
        return ""
    counts = {
        f"under {CLOSE_TO_PEER} of the best peer": findings["losses"]["under_peer"],
        f"with M <= {FEW_TOKENS} slower than BF16": findings["losses"]["under_dense"],
    }
    parts = [f"{count} of {of} {what}" for what, (count, of) in counts.items() if of]
    return f"Cases that fall short{how}: {'; '.join(parts)}" if parts else ""


def _summary(report: Report, which: str, summary: list[Comparison]) -> str:
    if not summary:
        return ""
    tokens = sorted({case["m"] for case in report["cases"]})
    if which.startswith(_STANDARD):
        tokens = [m for m in tokens if m in STANDARD_TOKENS]
    members = {band: [m for m in tokens if band_of(m) == band] for band in BANDS}
    spans = {
        band: f"{band} M={ms[0]}" + f"..{ms[-1]}" * (len(ms) > 1)
        for band, ms in members.items()
        if ms
    }
    rows = [["", "against", *spans.values(), "worst case"]]
    for comparison in summary:
        sides, worst = (comparison["contender"], comparison["against"]), comparison["worst"]
        rows.append(
            [
                *(report["contenders"][name]["label"] for name in sides),
                *(band_mean(comparison["bands"].get(band)) for band in spans),
                f"{worst['ratio']:.2f} at {case_name(worst)}",
            ]
        )
    return f"Geometric means of the ratios{which}\n" + aligned(rows, left=(0, 1, len(spans) + 2))


def cost_rows(report: Report) -> list[list[str]]:
    return [
        [
            operands_name(report) + ", spaced" * bool(how),
            *cost_cells(cost["bands"], cost["worst"]["ratio"], case_name(cost["worst"])),
        ]
        for how, findings in findings_of(report).items()
        if (cost := findings.get("invariance"))
    ]


def _memory(report: Report) -> str:
    rows = []
    for name, entry in report["contenders"].items():
        results = [(case, case["results"].get(name)) for case in report["cases"]]
        rows += memory_rows(entry["label"], [(case, r) for case, r in results if r])
    return memory_table(rows)


def memory_rows(label: str, results: Sequence[tuple[Case, Result]]) -> list[list[str]]:
    """One, for the weight that holds most beyond its packed size; or none."""
    counted = [(case, result) for case, result in results if "held_bytes" in result]
    if not counted:
        return []
    case, result = max(counted, key=lambda pair: pair[1]["held_bytes"] / pair[1]["packed_bytes"])
    held, packed, n, k = result["held_bytes"], result["packed_bytes"], case["n"], case["k"]
    figures = f"{held:,}", f"{packed:,}", f"{held / packed:.2%}", f"{8 * held / (n * k):.2f}"
    return [[label, f"{n}x{k}", *figures]]


def memory_table(rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    header = ["", "NxK", "bytes held", "packed", "of packed", "bits a value"]
    table = aligned([header, *rows], left=(0, 1))
    return f"Memory for a weight, at the shape where it is furthest above the packed size\n{table}"


def _host_times(report: Report) -> str:
    rows = [
        [report["contenders"][name]["label"], result["kernel"], f"{result['host_us']:.1f} µs"]
        for case in report["cases"]
        for name, result in case["results"].items()
        if "host_us" in result
    ]
    if not rows:
        return ""
    title = f"Host time of one eager call ({case_name(report['cases'][0])})"
    return f"{title}\n{aligned(rows, left=(0, 1))}"


def notes(report: Report) -> str:
    entries = report["contenders"]
    lines = [
        f"{entry['label']}: {entry['absent']}" for entry in entries.values() if entry["absent"]
    ]
    return "\n".join(lines + fault_lines(_faults(report)) + stop_lines(report))


def _faults(report: Report) -> Iterator[tuple[str, str, str]]:
    for case in report["cases"]:
        for name, result in case["results"].items():
            label = report["contenders"][name]["label"]
            found = [*reasons(label, result)]
            if "spaced" in result:
                found += reasons(f"{label}, spaced", result["spaced"])
            yield from ((whose, reason, case_name(case)) for whose, reason in found)
