"""`scalemul support`: selection's answer for every signature that a kernel claims."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

from scalemul._formats.signature import FormatSignature
from scalemul._ops.queries import ROUND_SIZE, problem_asked
from scalemul._selection.plan import candidates_for
from scalemul._selection.problem import LAYOUTS
from scalemul._selection.support import Support, support_for
from scalemul._targets import Target
from scalemul._tools.bench.chatter import stdout_to_stderr
from scalemul._tools.query.grouping import in_order
from scalemul._tools.query.names import ops_named, signature_record
from scalemul._tools.query.support_table import TOKENS, Answers, tables


def support(
    targets: Sequence[Target], *, op: str | None, kernel: str | None, as_json: bool
) -> None:
    with stdout_to_stderr():  # plugins may print
        answers = {name: _answers_by_target(name, targets, kernel) for name in ops_named(op)}
    if as_json:
        # There are thousands, so each gets one line.
        print("[", ",\n".join(map(json.dumps, _records(answers))), "]", sep="\n")
    else:
        print("\n\n".join(tables(name, by_target) for name, by_target in answers.items()))


def _answers_by_target(
    op: str, targets: Sequence[Target], kernel: str | None
) -> dict[Target, Answers]:
    specs = candidates_for(op, kernel)
    signatures = in_order({signature for spec in specs for signature in spec.signatures})
    return {
        target: {
            (signature, layout): tuple(
                _ask(op, target, signature, layout, m, kernel) for m in TOKENS.values()
            )
            for signature in signatures
            for layout in LAYOUTS
        }
        for target in targets
    }


def _ask(
    op: str, target: Target, signature: FormatSignature, layout: str, m: int, kernel: str | None
) -> Support:
    """As `sm.supports` answers, but deaf to overrides, which say nothing about a card."""
    call: dict[str, Any] = {"m": m, "n": ROUND_SIZE, "k": ROUND_SIZE, **dict(signature.roles)}
    return support_for([problem_asked(op, target=target, layout=layout, **call)], kernel)


def _records(answers: dict[str, dict[Target, Answers]]) -> Iterator[dict[str, Any]]:
    for op, by_target in answers.items():
        for target, by_call in by_target.items():
            for (signature, layout), supports in by_call.items():
                yield {
                    "op": op,
                    "target": target.name,
                    "signature": signature_record(signature),
                    "layout": layout,
                } | {
                    name: {"m": m, "supported": bool(answer)} | dataclasses.asdict(answer)
                    for (name, m), answer in zip(TOKENS.items(), supports, strict=True)
                }
