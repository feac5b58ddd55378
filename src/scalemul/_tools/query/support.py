"""`scalemul support`: selection's answer for the signatures that models run, or for named ones."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

from scalemul._formats.signature import FormatSignature
from scalemul._ops.queries import ROUND_SIZE, problem_asked
from scalemul._selection.plan import candidates_for
from scalemul._selection.problem import LAYOUTS, fewest_tokens
from scalemul._selection.support import Support, support_for
from scalemul._targets import Target
from scalemul._tools.bench.chatter import stdout_to_stderr
from scalemul._tools.query.names import ops_named, signature_record
from scalemul._tools.query.support_rows import named_signatures, usual_signatures
from scalemul._tools.query.support_table import TOKENS, Answers, tables


def support(
    targets: Sequence[Target],
    *,
    op: str | None,
    kernel: str | None,
    a: Sequence[str],
    b: Sequence[str],
    as_json: bool,
) -> None:
    answers: dict[str, dict[Target, Answers]] = {}
    with stdout_to_stderr():  # plugins may print
        for name in ops_named(op):
            usual = usual_signatures(candidates_for(name, kernel), every_weight=as_json)
            answers[name] = {
                target: _answers(
                    name, target, named_signatures(a, b, target) if a or b else usual, kernel
                )
                for target in targets
            }
    if as_json:
        # There are thousands, so each gets one line.
        print("[", ",\n".join(map(json.dumps, _records(answers))), "]", sep="\n")
    else:
        print("\n\n".join(tables(name, by_target) for name, by_target in answers.items()))


def _answers(
    op: str, target: Target, signatures: Sequence[FormatSignature], kernel: str | None
) -> Answers:
    return {
        (signature, layout): tuple(
            _ask(op, target, signature, layout, m, kernel) for m in TOKENS.values()
        )
        for signature in signatures
        for layout in LAYOUTS
    }


def _ask(
    op: str, target: Target, signature: FormatSignature, layout: str, m: int, kernel: str | None
) -> Support:
    """As `sm.supports` answers, but deaf to overrides, which say nothing about a card."""
    m = max(m, fewest_tokens(signature["a"]))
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
