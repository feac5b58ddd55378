"""`scalemul quantize`: turns a dense checkpoint into a quantized one, a tensor at a time."""

import json
from collections.abc import Sequence

import torch
from tqdm import tqdm

from scalemul._checkpoints import companions
from scalemul._checkpoints.reading import open_checkpoint
from scalemul._checkpoints.writing.destination import check_destination, resolved
from scalemul._checkpoints.writing.schemes import scheme_of
from scalemul._checkpoints.writing.shards import DEFAULT_SHARD_SIZE, shard_bytes
from scalemul._checkpoints.writing.staging import reporting_failures, staged
from scalemul._checkpoints.writing.writer import Writer
from scalemul._models.library import import_transformers
from scalemul._models.loading import refuse_quantized
from scalemul._tools.device import checked_device
from scalemul._tools.quantize.conversion import Conversion
from scalemul._tools.quantize.plan import Plan
from scalemul._tools.quantize.report import as_text, report_of


def quantize_checkpoint(
    model: str,
    out: str,
    format: str,
    *,
    act: str | None = None,
    skip: Sequence[str] = (),
    device: str | None = None,
    overwrite: bool = False,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    as_json: bool = False,
) -> None:
    """Writes what `quantize_model` would make of `model`, and prints its size and errors."""
    where, limit, folder = checked_device(device), shard_bytes(max_shard_size), resolved(out)
    scheme_of("each layer", format, act)
    with reporting_failures(folder):  # before a download
        check_destination(folder, overwrite, [resolved(model)] if model else [])
    import_transformers()
    checkpoint = open_checkpoint(model)
    refuse_quantized(checkpoint)
    plan = Plan(checkpoint, format, act, list(skip))
    sources = {checkpoint.folder, *(entry.file for entry in checkpoint.entries.values())}
    with staged(folder, overwrite=overwrite, sources=sources, nbytes=plan.fewest_bytes) as place:
        companions.copy_companions(checkpoint.folder, place, companions.ALL)
        writer = Writer(place, limit)
        bar = tqdm(desc="Quantizing", total=plan.source_bytes, unit="B", unit_scale=True)
        with bar, torch.no_grad():
            errors = Conversion(plan, writer, where, bar.update).run()
            bar.update(plan.source_bytes - bar.n)
    report = report_of(plan, folder, writer.nbytes, errors)
    print(json.dumps(report, indent=2) if as_json else as_text(report))
