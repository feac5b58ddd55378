"""Shapes files: CSV lists of problems, typed or captured. Every later release must read them."""

import csv
import io
import itertools
import json
import os
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path

import torch

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import DENSE_ELEMENTS, DENSE_FORMATS, spelled_out
from scalemul._selection.layout_names import described_problem, layout_name
from scalemul._selection.problem import Problem
from scalemul._targets import Target

VERSION = 1
COLUMNS = ("version", "op", "a", "b", "m", "n", "k", "out", "bias", "layout")
NOTE_COLUMNS = ("name", "note", "notes", "comment", "remarks")  # any other may be a slip
MAX_BYTES, MAX_LINES, MAX_TITLE_LINES, MAX_COLUMNS = 16 << 20, 100_000, 20, 64

_DELIMITERS = ",;\t| "
# A spreadsheet's #N/A or #REF! is a fault in a row, and no comment.
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")
# Three zeros after up to three digits may be a thousands group, as may a leading zero.
_WHOLE_NUMBER = re.compile(r"(?!\d{1,3}[.,]000$)([1-9][0-9]{0,18})(?:[.,]0+)?")
_NUMBER = re.compile(r"[0-9][0-9.,e+]*")

Cells = list[str]


def read_shapes(path: str | os.PathLike[str], target: Target) -> list[Problem]:
    """The file's distinct problems, in its order."""
    problems: dict[Problem, None] = {}
    header: Cells = []
    for line, cells in _rows(path):
        try:
            if header and _COMMENT.match(cells[0].upper()):
                _check_comment(header, cells)
            elif _is_header(cells):  # files may be joined, and two processes may start one at once
                header = cells
            else:
                problems[_problem(header, cells, target)] = None
        except FormatError as error:
            raise FormatError(f"{path}, line {line}: {error}") from None
    if not problems:
        raise FormatError(f"{path} has no row under its header; expected one such as 1,4096,4096")
    return list(problems)


def row_of(problem: Problem) -> str:
    """The line that describes `problem` under COLUMNS."""
    formats = (spelled_out(problem.signature[role]) for role in "ab")
    out = DENSE_FORMATS[problem.out_dtype]
    bias = DENSE_FORMATS[problem.bias_dtype] if problem.bias_dtype else "none"
    sizes = problem.m, problem.n, problem.k
    cells = VERSION, problem.op, *formats, *sizes, out, bias, layout_name(problem)
    return ",".join(map(str, cells))


def _lines(path: str | os.PathLike[str]) -> list[str]:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise FormatError(f"cannot read {path} ({reason}); expected a shapes file") from None
    if len(data) > MAX_BYTES:
        raise FormatError(f"{path} is over {MAX_BYTES >> 20} MiB; expected a smaller shapes file")
    text = data.decode(json.detect_encoding(data), "replace")
    if "\0" in text:
        raise FormatError(f"{path} is binary; expected a shapes file saved as CSV")
    lines = list(itertools.islice(io.StringIO(text, newline=None), MAX_LINES + 1))
    if len(lines) > MAX_LINES:
        raise FormatError(f"{path} has over {MAX_LINES} lines; expected a smaller shapes file")
    return [line.rstrip("\n") + "\n" for line in lines]


def _rows(path: str | os.PathLike[str]) -> Iterator[tuple[int, Cells]]:
    """The header and each later row that says something, with the line on which it starts."""
    lines = _lines(path)
    start, delimiter = _find_header(path, ["" if _COMMENT.match(text) else text for text in lines])
    while start < len(lines):
        try:
            cells, end = _row_at(lines, start, delimiter)
        except csv.Error as error:
            raise FormatError(f"{path}, line {start + 1}: {error}; expected a row of CSV") from None
        if cells:
            yield start + 1, cells
        start = end


def _row_at(lines: list[str], start: int, delimiter: str) -> tuple[Cells, int]:
    """Its cells, and the index of the line after it."""
    if _COMMENT.match(lines[start]):  # one line, since a quote in it would run on into the rows
        return _cells_of(lines[start], delimiter), start + 1
    rest = (lines[index] for index in range(start, len(lines)))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
    row = next(reader)
    end = start + reader.line_num
    if row and row[-1].endswith("\n") and end == len(lines):
        raise csv.Error("a quote is never closed")
    if any(_has_sizes(_cells_of(text, delimiter)) for text in lines[start + 1 : end]):
        raise csv.Error("a quote runs on into the next rows")
    return _tidied(row), end


def _has_sizes(cells: Cells) -> bool:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= 3


def _check_comment(header: Cells, cells: Cells) -> None:
    if header[0] in NOTE_COLUMNS and _has_sizes(cells[1:]):
        raise FormatError(
            f"{reprlib.repr(cells[0])} may start a comment or be a {header[0]}; expected the row "
            "to lose its #, or to be deleted"
        )


def _find_header(path: str | os.PathLike[str], lines: list[str]) -> tuple[int, str]:
    """Its index and its delimiter. What stands above it is a title, unless it holds sizes."""
    written = (index for index, line in enumerate(lines) if line.strip(f"{_DELIMITERS}\n"))
    indices = list(itertools.islice(written, MAX_TITLE_LINES + 1))
    if not indices:
        raise FormatError(f"{path} is empty; expected the header m,n,k and a row under it")
    header, blamed = None, indices[0]
    for index in indices:
        readings = {delimiter: _cells_of(lines[index], delimiter) for delimiter in _DELIMITERS}
        # A title may name the sizes too, so a later line takes over unless this one is sound.
        header = next(((index, d) for d, cells in readings.items() if _is_header(cells)), header)
        if any(map(_has_sizes, readings.values())):
            blamed = index
            break
        if header and set(readings[header[1]]) <= {"", *COLUMNS, *NOTE_COLUMNS}:
            break
    if header:
        return header
    raise FormatError(
        f"{path}, line {blamed + 1}: found {reprlib.repr(lines[blamed].strip())}; expected a "
        "header with the columns m, n and k above the first row"
    )


def _cells_of(line: str, delimiter: str) -> Cells:
    line = line[: csv.field_size_limit()]
    return _tidied(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))


def _tidied(row: Cells) -> Cells:
    cells = [cell.replace("\ufeff", "").strip().lower() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_header(cells: Cells) -> bool:
    return {"m", "n", "k"} <= set(cells)


def _problem(header: Cells, cells: Cells, target: Target) -> Problem:
    row = {name: cell for name, cell in zip(header, cells, strict=False) if cell}
    _check_version(row)  # first, since a newer file may have columns that this release lacks
    _check_columns(header, cells)
    if (op := row.get("op", "matmul")) != "matmul":  # the columns can describe no other
        raise FormatError(
            f"op is {reprlib.repr(op)}; expected matmul, the only op of a shapes file"
        )
    for column in ("a", "b", "layout"):  # their errors quote them whole
        if len(name := row.get(column, "")) > 100:
            raise FormatError(f"{column} is {reprlib.repr(name)}; expected a name")
    return described_problem(
        op,
        target,
        a=row.get("a", "bf16"),
        b=row.get("b", "fp8_block"),
        m=_whole_number(row, "m"),
        n=_whole_number(row, "n"),
        k=_whole_number(row, "k"),
        layout=row.get("layout", "forward"),
        out_dtype=_dtype(row, "out"),
        bias_dtype=None if row.get("bias") == "none" else _dtype(row, "bias"),
    )


def _check_version(row: dict[str, str]) -> None:
    if "version" in row and (version := _whole_number(row, "version")) != VERSION:
        raise FormatError(f"version is {version}; expected {VERSION}. Upgrade scalemul to read it")


def _check_columns(header: Cells, cells: Cells) -> None:
    if len(header) > MAX_COLUMNS:
        raise FormatError(f"its header has {len(header)} columns; expected at most {MAX_COLUMNS}")
    # A margin or a data frame's index has no name.
    names = list(itertools.dropwhile(lambda name: not name, header))
    for name in names:
        if name not in COLUMNS + NOTE_COLUMNS:
            raise FormatError(
                f"its header has the column {reprlib.repr(name)}; expected some of "
                f"{', '.join(COLUMNS + NOTE_COLUMNS)}"
            )
        if name in COLUMNS and names.count(name) > 1:
            raise FormatError(f"its header has the column {name!r} twice; expected it once")
    # A captured row is always whole, so a short one was cut off, perhaps inside a number.
    is_cut_off = tuple(header) == COLUMNS and len(cells) < len(header)
    if is_cut_off or len(cells) > len(header):
        hint = ", and sizes with no thousands separator" * (not is_cut_off)
        raise FormatError(
            f"the row {','.join(cells)[:100]!r} has {len(cells)} cells; expected the header's "
            f"{len(header)}{hint}"
        )


def _whole_number(row: dict[str, str], column: str) -> int:
    if match := _WHOLE_NUMBER.fullmatch(row.get(column, "")):
        return int(match[1])
    found = reprlib.repr(row[column]) if column in row else "missing"
    raise FormatError(
        f"{column} is {found}; expected a whole number of 1 or more in plain digits, such as 4096"
    )


def _dtype(row: dict[str, str], column: str) -> torch.dtype | None:
    if column not in row:
        return None
    if row[column] not in DENSE_ELEMENTS:
        names = ", ".join(DENSE_ELEMENTS) + ", none" * (column == "bias")
        raise FormatError(f"{column} is {reprlib.repr(row[column])}; expected one of {names}")
    return DENSE_ELEMENTS[row[column]]
