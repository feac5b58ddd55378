"""`scalemul support`: selection's answer for the signatures that models run, or for named ones."""

import dataclasses
import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from scalemul._formats.signature import FormatSignature
from scalemul._ops.queries import sample_problem
from scalemul._selection import registry
from scalemul._selection.plan import candidates_for
from scalemul._selection.problem import OP_ROLES
from scalemul._selection.support import support_for
from scalemul._targets import Target
from scalemul._tools.chatter import stdout_to_stderr
from scalemul._tools.coverage import has_pairs
from scalemul._tools.query.names import layouts_of, ops_named, signature_record
from scalemul._tools.query.support_rows import main_signatures, named_signatures, usual_signatures
from scalemul._tools.query.support_table import TOKENS, Answers, summaries, tables
from scalemul._tools.query.version import VERSION


def support(
    targets: Sequence[Target],
    *,
    op: str | None,
    kernel: str | None,
    as_json: bool,
    **roles: Sequence[str],
) -> None:
    """With no op named, the first is shown in full, and the others in a summary."""
    names = {role: formats for role, formats in roles.items() if formats}
    answers: dict[str, dict[Target, Answers]] = {}
    with stdout_to_stderr():  # plugins may print
        ops = ops_named(op) if op is not None else _ops_with(kernel, names)
        for name in ops:
            is_brief = name != ops[0] and not as_json
            layouts = layouts_of(name)[: 1 if is_brief else None]
            specs = candidates_for(name, kernel)
            usual = [] if names or is_brief else usual_signatures(specs, every_weight=as_json)
            answers[name] = {}
            for target in targets:
                asked = named_signatures(name, names, target) if names else usual
                signatures = asked or main_signatures(specs, target)
                answers[name][target] = _answers(name, target, signatures, layouts, kernel)
    if as_json:
        # There are thousands, so each gets one line.
        print("[", ",\n".join(map(json.dumps, _records(answers))), "]", sep="\n")
    else:
        full = [tables(ops[0], answers.pop(ops[0]))] if has_pairs(ops[0]) else []
        print("\n\n".join(full + summaries(answers)))


def _ops_with(kernel: str | None, roles: Collection[str]) -> list[str]:
    """Those that have the kernel and the roles. If none has, any one will word the refusal."""
    ops = [op for op in ops_named(None) if set(roles) <= set(OP_ROLES[op])]
    having = {spec.op for spec in registry.all_kernels() if kernel in (None, spec.name)}
    return [op for op in ops if op in having] or (ops or ops_named(None))[:1]


def _answers(
    op: str,
    target: Target,
    signatures: Sequence[FormatSignature],
    layouts: Sequence[str | None],
    kernel: str | None,
) -> Answers:
    """As `sm.supports` answers, but deaf to overrides, which say nothing about a card."""
    return {
        (signature, layout): tuple(
            support_for([sample_problem(op, target, signature, layout, m)], kernel)
            for m in TOKENS.values()
        )
        for signature in signatures
        for layout in layouts
    }


def _records(answers: dict[str, dict[Target, Answers]]) -> Iterator[dict[str, Any]]:
    for op, by_target in answers.items():
        for target, by_call in by_target.items():
            for (signature, layout), supports in by_call.items():
                yield {
                    "version": VERSION,  # in each, since their readers expect a bare list
                    "op": op,
                    "target": target.name,
                    "signature": signature_record(signature),
                    "layout": layout,
                } | {
                    name: {"m": m, "supported": bool(answer)} | dataclasses.asdict(answer)
                    for (name, m), answer in zip(TOKENS.items(), supports, strict=True)
                }
