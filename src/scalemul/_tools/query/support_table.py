"""The answers of `scalemul support` as Markdown that also reads well in a terminal."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import GRANULARITIES, TensorFormat, is_microscaled
from scalemul._ops.queries import ROUND_SIZE
from scalemul._selection.problem import LAYOUTS
from scalemul._selection.support import Support
from scalemul._targets import Target
from scalemul._tools.query.grouping import (
    NO_SCALES,
    Row,
    b_element,
    element_and_block,
    merged,
    shortest_list,
)

TOKENS = {"few_tokens": 1, "many_tokens": ROUND_SIZE}
_GRANULARITY_OF = {block: name for name, block in GRANULARITIES.items()}

# For a signature and a layout, the answer at each of TOKENS.
Answers = Mapping[tuple[FormatSignature, str], tuple[Support, ...]]


def tables(op: str, by_target: Mapping[Target, Answers]) -> str:
    """Targets with the same answers share a table. MX and NVFP4 divide them otherwise."""
    names = defaultdict(list)
    for is_micro, title in enumerate((op, f"{op} with MX and NVFP4")):
        for target, answers in by_target.items():
            own = {call: each for call, each in answers.items() if _has_micro(call[0]) == is_micro}
            if own:
                names[title, _table(own)].append(target.name)
    return "\n\n".join(
        f"## {title} on {', '.join(targets)}\n\n{table}"
        for (title, table), targets in names.items()
    )


def _has_micro(signature: FormatSignature) -> bool:
    return any(is_microscaled(format) for _, format in signature.roles)


def _table(answers: Answers) -> str:
    values = {
        _row_of(signature, layout): tuple(_unsigned(each, signature) for each in supports)
        for (signature, layout), supports in answers.items()
    }
    reasons: list[str | None] = []
    rows = [
        [
            *map(", ".join, row[:-1]),
            shortest_list(row[-1], LAYOUTS),
            *(_cell(answer, reasons) for answer in supports),
        ]
        for row, supports in merged(values, axes=(3, 2, 1, 0)).items()
    ]
    header = ["a", "b", "Scales", "Layout", *(f"M = {m}" for m in TOKENS.values())]
    if all(_has_micro(signature) for signature, _ in answers) and not any(row[2] for row in rows):
        header, *rows = ([*row[:2], *row[3:]] for row in (header, *rows))  # the names say it all
    notes = "\n".join(f"{number}. {reason}" for number, reason in enumerate(reasons, 1))
    return f"{_markdown(header, rows)}\n\n{notes}".rstrip()


def _row_of(signature: FormatSignature, layout: str) -> Row:
    a, b = signature["a"], signature["b"]
    scales = " x ".join(filter(None, map(_scales_of, (a, b))))
    a_name = a.name if is_microscaled(a) else a.element
    b_name = b.name if is_microscaled(b) else b_element(a, b)
    return (a_name,), (b_name,), (scales,), (layout,)


def _scales_of(format: TensorFormat) -> str:
    if format.scale is None or is_microscaled(format):
        return NO_SCALES
    return _GRANULARITY_OF.get(format.scale.block) or element_and_block(format)[1]


def _unsigned(answer: Support, signature: FormatSignature) -> Support:
    """A reason that quotes its signature would keep its row from merging with any other."""
    if answer.reason is None:
        return answer
    return Support(reason=answer.reason.replace(str(signature), "these formats"))


def _cell(answer: Support, reasons: list[str | None]) -> str:
    """A no cites its reason by number, and adds it to `reasons` if it is new."""
    if answer:
        return f"{answer.kernel}, {'native' if answer.native else 'emulated'}"
    if answer.reason not in reasons:
        reasons.append(answer.reason)
    return f"no ({reasons.index(answer.reason) + 1})"


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
