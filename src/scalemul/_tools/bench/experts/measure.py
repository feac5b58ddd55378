"""One expert suite: each layer, op, token count and routing in turn."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from scalemul._tools.bench.case import noted
from scalemul._tools.bench.experts import figures
from scalemul._tools.bench.experts.contender import ExpertContender
from scalemul._tools.bench.experts.lineup import ExpertLineup, expert_bytes
from scalemul._tools.bench.experts.oracles import Oracles
from scalemul._tools.bench.experts.race import race
from scalemul._tools.bench.experts.report import ExpertCase, ExpertEntry, ExpertReport
from scalemul._tools.bench.experts.settings import Layer
from scalemul._tools.bench.experts.workload import Workload, random_stacks
from scalemul._tools.bench.report import Result, header
from scalemul._tools.device import device_name, on_device
from scalemul._tools.errors import describe


def empty_report(lineup: ExpertLineup) -> ExpertReport:
    device = lineup.settings.device
    return ExpertReport(
        **header(device, lineup.libraries),
        suite=lineup.settings.suite,
        absent=lineup.absent,
        cases=[],
        summary=[],
        shares=[],
        stopped=None,
    )


def measure_experts(lineup: ExpertLineup, report: ExpertReport) -> Iterator[ExpertReport]:
    """Gives `report` whenever it has gained a case, or the reason why it will gain no more."""
    try:
        with on_device(lineup.settings.device):
            for layer in lineup.settings.layers:
                for case in _cases(lineup, layer):
                    report["cases"].append(case)
                    report["summary"] = figures.summarize(report["cases"])
                    report["shares"] = figures.memory_shares(report["cases"])
                    if lineup.settings.invariant:
                        report["invariance"] = figures.invariance_costs(report["cases"])
                    yield report
    except Exception as error:
        # After a fault on the device no later call can work, but the cases so far stand.
        report["stopped"] = describe(error)
        yield report


def _cases(lineup: ExpertLineup, layer: Layer) -> Iterator[ExpertCase]:
    settings = lineup.settings
    stacks = functools.cache(lambda format: random_stacks(layer, format, settings.device))
    for op, contenders in lineup.by_op(layer).items():
        copies: dict[ExpertContender, list[Any]] = {}
        unloaded: dict[ExpertContender, dict[str, Result]] = {each: {} for each in contenders}
        for each in contenders:
            with noted(each.label, unloaded[each], settings.device):
                copies[each] = [each.load(stacks(each.format_in(layer))) if each.products else []]
        for tokens, routing in itertools.product(settings.tokens, settings.routings):
            work = lineup.workload(op, layer, tokens, routing)
            faults = {c: unloaded[c] or lineup.failures[c, layer, tokens] for c in contenders}
            yield _case(op, work, race(work, Oracles(work, stacks), copies, faults))


def _case(op: str, work: Workload, results: dict[ExpertContender, Result]) -> ExpertCase:
    for contender, result in results.items():
        if result["status"] == "ok":
            if contender.act:
                result["act"] = contender.act.name
            weight_bytes = work.active * expert_bytes(contender, work.layer)
            figures.add_rates(result, op, work, weight_bytes, device_name(work.device))
    case = ExpertCase(
        op=op,
        layer=str(work.layer),
        tokens=work.tokens,
        routing=work.routing,
        active_experts=work.active,
        turns=len(work.turns),
        contenders={
            c.name: ExpertEntry(label=c.label, role=c.role, act=c.act.name if c.act else None)
            for c in results
        },
        results={contender.name: result for contender, result in results.items()},
    )
    figures.add_ratios(case)
    return case
