"""`from_pretrained`: builds a model with no weights, then streams each tensor to its place."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from tqdm import tqdm

from scalemul._checkpoints.reading import Checkpoint, open_checkpoint
from scalemul._errors import CheckpointError, FormatError
from scalemul._formats.tensor_format import (
    DENSE_FORMATS,
    FormatLike,
    as_scaled_format,
    dense_format,
)
from scalemul._models import glue
from scalemul._models.choosing import as_list
from scalemul._models.filling import Filler
from scalemul._models.heap import HeapTrimmer
from scalemul._models.library import (
    BUILDABLE,
    architecture,
    blaming,
    generation_config,
    import_transformers,
    model_config,
)
from scalemul._models.quantizing import Choice, choose_layers
from scalemul._models.source import AS_STORED
from scalemul._models.sources import Sources
from scalemul._ops.act import act_name
from scalemul._targets.detect import checked_device


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | Literal["auto"] | None = None,
    format: FormatLike | None = None,
    act: FormatLike | None = AS_STORED,
    skip: Iterable[str] | str = (),
    model_class: type | None = None,
    attn_implementation: str | None = None,
    progress: bool = True,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
) -> Any:
    """A transformers model whose quantized layers hold the checkpoint's own codes and scales.

    `device` is by default the GPU if there is one, and `dtype`, that of the dense tensors, the
    checkpoint's. `format` quantizes a dense checkpoint as `quantize_model` would, less `skip`.
    `act` is "checkpoint" to quantize activations as the producer did, static scales included;
    None for weight-only; or anything that `linear` takes.
    """
    import_transformers()
    where = checked_device(device)
    skip = as_list(skip)
    if not (isinstance(act, str) and act == AS_STORED):
        act_name(act)
    if format is not None:
        as_scaled_format(format)
    elif skip:
        raise FormatError(f"skip is {skip!r} and format is None; expected skip only with a format")
    if dtype not in (None, "auto"):
        dense_format(dtype, "the model (dtype)")  # type: ignore[arg-type]

    builders = "from_config", "_from_config"
    if model_class is not None and not any(hasattr(model_class, name) for name in builders):
        raise FormatError(
            f"model_class is {model_class!r}; expected a model or Auto class of transformers"
        )

    hub: dict[str, Any] = {"revision": revision, "token": token, "cache_dir": cache_dir}
    checkpoint = open_checkpoint(name_or_folder, local_files_only=local_files_only, **hub)
    options = model_class, attn_implementation, progress
    return load_model(checkpoint, where, dtype, format, act, skip, *options)


def load_model(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: Any,
    format: FormatLike | None,
    act: FormatLike | None,
    skip: Sequence[str] = (),
    model_class: type | None = None,
    attn_implementation: str | None = None,
    progress: bool = True,
) -> Any:
    if format is not None:
        refuse_quantized(checkpoint)
    model = empty_model(checkpoint, dtype, model_class, attn_implementation)
    sources = Sources(model, checkpoint)
    new_act = None if act == AS_STORED else act
    choice = Choice([], []) if format is None else choose_layers(model, format, new_act, list(skip))
    total = sum(entry.nbytes for entry in checkpoint.entries.values())
    shown = {"unit": "B", "unit_scale": True, "disable": not progress}
    with tqdm(desc="Loading", total=total, **shown) as bar, torch.no_grad():
        trimmer = HeapTrimmer()

        def advance(count: int) -> None:
            bar.update(count)
            trimmer.after_reading(count)

        Filler(model, sources, device, format, choice, act, advance).fill()
        bar.update(total - bar.n)  # what the model has no use for
    if model.can_generate() and (settings := generation_config(checkpoint)) is not None:
        model.generation_config = settings
    model._source_folder = checkpoint.folder.absolute()  # where saving finds the tokenizer
    return model.eval()


def refuse_quantized(checkpoint: Checkpoint) -> None:
    for entry in checkpoint.entries.values():
        if entry.format is not None:
            raise CheckpointError(
                f"{checkpoint.name} is already quantized ({entry.name} is {entry.format}); "
                "expected BF16, FP16 or FP32 weights for a format, since nothing is quantized twice"
            )


def empty_model(
    checkpoint: Checkpoint,
    dtype: Any = None,
    model_class: type | None = None,
    attn_implementation: str | None = None,
) -> Any:
    """On the meta device, with each tensor's dtype as it will be."""
    config = model_config(checkpoint)
    if dtype in (None, "auto"):
        stored = (entry.dtype for entry in checkpoint.entries.values() if entry.format is None)
        dense = list(DENSE_FORMATS)  # the config's may be any value, and so have no hash
        dtype = next((each for each in (config.dtype, *stored) if each in dense), None)
    options = {"attn_implementation": attn_implementation} if attn_implementation else {}
    with blaming(checkpoint.name, BUILDABLE):
        model_class, dtype = model_class or architecture(config), dtype or torch.bfloat16
        model = glue.meta_model(model_class, config, dtype=dtype, **options)
    if patterns := glue.kept_in_fp32(model, dtype):
        for key, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and any(re.search(each, key) for each in patterns):
                tensor.data = tensor.data.float()
    return model
