"""What `scalemul quantize` prints."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scalemul._checkpoints import companions
from scalemul._formats.blocks import WHOLE
from scalemul._formats.tensor_format import block_of, has_global_scale
from scalemul._ops.act import AUTO
from scalemul._tools.quantize.plan import Plan

WORST_SHOWN = 5


def report_of(plan: Plan, folder: Path, nbytes: int, errors: dict[str, float]) -> dict[str, Any]:
    return {
        "version": 1,
        "model": plan.checkpoint.name,
        "folder": str(folder),
        "format": plan.format,
        "act": plan.scheme.act and plan.act,
        "bytes_before": plan.source_bytes,
        "bytes_after": nbytes,
        "errors": dict(sorted(errors.items(), key=lambda item: -item[1])),
        "notes": list(_notes(plan, folder)),
    }


def _notes(plan: Plan, folder: Path) -> Iterator[str]:
    if not companions.files_like(folder, companions.VOCABULARIES):
        yield f"{plan.checkpoint.name} has no tokenizer to copy"
    if plan.act == AUTO:
        yield "act=auto is stored as weight-only; give it again when loading"
    weight = plan.scheme.weight
    is_fp8_in_parts = weight.element == "e4m3" and block_of(weight)[1] != WHOLE
    if has_global_scale(weight) and plan.experts:
        yield "transformers alone drops the global scales of nvfp4 experts; use sm.from_pretrained"
    elif any(is_fp8_in_parts or not plan.layout.keeps_experts_apart(e) for e in plan.experts):
        yield "transformers alone cannot load this model's experts; use sm.from_pretrained"
    if plan.scheme.act is not None and (group := block_of(plan.scheme.act)[1]) != WHOLE:
        for name, width in plan.widths.items():
            if width % group:
                yield (
                    f"compressed-tensors reads these weights but cannot run act={plan.act}, since "
                    f"{name} has {width} columns, which is not a multiple of {group}"
                )
                break


def as_text(report: dict[str, Any]) -> str:
    before, after, errors = report["bytes_before"], report["bytes_after"], report["errors"]
    act = f" with act={report['act']}" * (report["act"] is not None)
    worst = list(errors.items())[:WORST_SHOWN]
    return "\n".join(
        [
            f"Model    {report['model']}: {len(errors)} layers in {report['format']}{act}",
            f"Folder   {report['folder']}",
            f"Size     {_size(before)} -> {_size(after)} of weights ({after / before:.0%})",
            f"Error    {statistics.median(errors.values()):.2%} in the median layer; the worst:",
            *(f"         {error:.2%}  {name}" for name, error in worst),
            *(f"Note     {note}" for note in report["notes"]),
        ]
    )


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >> 30 else f"{nbytes / 2**20:.1f} MiB"
