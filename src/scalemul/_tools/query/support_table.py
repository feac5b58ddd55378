"""The answers of `scalemul support` as Markdown that also reads well in a terminal."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import (
    GRANULARITIES,
    NAMED_FORMATS,
    TensorFormat,
    is_microscaled,
    spelled_out,
)
from scalemul._ops.queries import ROUND_SIZE
from scalemul._selection.layout_names import LAYOUTS
from scalemul._selection.problem import OP_ROLES
from scalemul._selection.support import Support
from scalemul._targets import Target
from scalemul._targets.fp8_types import format_on
from scalemul._tools.query.grouping import (
    NO_SCALES,
    Row,
    b_element,
    element_and_block,
    merged,
    shortest_list,
)
from scalemul._tools.query.names import layouts_of

TOKENS = {"few_tokens": 1, "many_tokens": ROUND_SIZE}
_FEW_TARGETS = 4
_GRANULARITY_OF = {block: name for name, block in GRANULARITIES.items()}

# For a signature and a layout, the answer at each of TOKENS.
Answers = Mapping[tuple[FormatSignature, str | None], tuple[Support, ...]]


def tables(op: str, by_target: Mapping[Target, Answers]) -> str:
    """Targets with the same answers share a table. MX and NVFP4 divide them otherwise."""
    names = defaultdict(list)
    for is_micro, title in enumerate((op, f"{op} with MX and NVFP4")):
        for target, answers in by_target.items():
            own = {call: each for call, each in answers.items() if _has_micro(call[0]) == is_micro}
            if own:
                names[title, _table(op, own)].append(target.name)
    return "\n\n".join(
        f"## {title} on {', '.join(targets)}\n\n{table}"
        for (title, table), targets in names.items()
    )


def summaries(by_op: Mapping[str, Mapping[Target, Answers]]) -> list[str]:
    """For one layout of each op, a table of every target. Ops with the same answers share one."""
    ops = defaultdict(list)
    for op, by_target in by_op.items():
        ops[_summary(op, by_target)].append(op)
    return [f"## {', '.join(names)}\n\n{table}" for table, names in ops.items()]


def _summary(op: str, by_target: Mapping[Target, Answers]) -> str:
    roles, every = OP_ROLES[op], [target.name for target in by_target]
    values: dict[Row, tuple[Support, ...]] = {
        (*((_name_on(signature[role], target),) for role in roles), (target.name,)): tuple(
            _unsigned(each, signature) for each in supports
        )
        for target, answers in by_target.items()
        for (signature, _), supports in answers.items()
    }
    by_row = merged(values, axes=reversed(range(len(roles) + 1)))
    formats = [row[:-1] for row in values]
    rows = [
        ([*map(", ".join, row[:-1]), _targets_text(row[-1], every)], by_row[row])
        for row in sorted(by_row, key=lambda row: formats.index(tuple(s[:1] for s in row[:-1])))
    ]
    return _with_answers([*roles, "Targets"], rows)


def _targets_text(members: Sequence[str], asked: Sequence[str]) -> str:
    """A few are named, since "any" and "not" would seem to speak of those that were not asked."""
    return shortest_list(members, asked) if len(asked) > _FEW_TARGETS else ", ".join(members)


def _name_on(format: TensorFormat, target: Target) -> str:
    """`fp8_block` stands for each card's own e4m3, so that the cards can share a row."""
    named = (name for name in NAMED_FORMATS if format_on(name, target) == format)
    return next(named, spelled_out(format))


def _has_micro(signature: FormatSignature) -> bool:
    return any(is_microscaled(format) for _, format in signature.roles)


def _table(op: str, answers: Answers) -> str:
    values = {
        _row_of(signature, str(layout)): tuple(_unsigned(each, signature) for each in supports)
        for (signature, layout), supports in answers.items()
    }
    layouts = [*map(str, layouts_of(op))]
    header = ["a", "b", "Scales", "Layout"]
    rows = [
        ([*map(", ".join, row[:-1]), _layouts_text(row[-1], layouts)], supports)
        for row, supports in merged(values, axes=(3, 2, 1, 0)).items()
    ]
    if all(_has_micro(each) for each, _ in answers) and not any(cells[2] for cells, _ in rows):
        for cells in (header, *(cells for cells, _ in rows)):
            del cells[2]  # the names say it all
    return _with_answers(header, rows)


def _layouts_text(members: Sequence[str], asked: Sequence[str]) -> str:
    """Only what was put to every layout may be said of "any"."""
    return shortest_list(members, asked) if set(asked) == set(LAYOUTS) else ", ".join(members)


def _with_answers(
    header: Sequence[str], rows: Sequence[tuple[Sequence[str], Sequence[Support]]]
) -> str:
    reasons: list[str | None] = []
    lines = [[*cells, *(_cell(each, reasons) for each in supports)] for cells, supports in rows]
    table = _markdown([*header, *(f"M = {m}" for m in TOKENS.values())], lines)
    notes = "\n".join(f"{number}. {reason}" for number, reason in enumerate(reasons, 1))
    return f"{table}\n\n{notes}".rstrip()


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
