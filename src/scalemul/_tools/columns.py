"""Rows of text, printed in columns."""

from collections.abc import Container, Sequence


def aligned(rows: Sequence[Sequence[str]], left: Container[int]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [f"{'<' if index in left else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  " + "  ".join(map(format, row, specs)).rstrip() for row in rows)
