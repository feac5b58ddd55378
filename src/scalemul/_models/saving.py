"""`save_pretrained`: a model in memory as a compressed-tensors checkpoint."""

import contextlib
import copy
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import Module

from scalemul._checkpoints import companions
from scalemul._checkpoints.location import locate
from scalemul._checkpoints.reading import open_checkpoint
from scalemul._checkpoints.writing.shards import DEFAULT_SHARD_SIZE, shard_bytes
from scalemul._checkpoints.writing.staging import staged
from scalemul._checkpoints.writing.writer import Writer
from scalemul._errors import CheckpointError, FormatError
from scalemul._models import glue
from scalemul._models.experts import DenseExperts
from scalemul._models.saved_contents import Contents
from scalemul._models.saved_layout import Layout, saved_config
from scalemul.nn._quant_experts import QuantExperts
from scalemul.nn._quant_linear import QuantLinear
from scalemul.nn._quant_stack import Projection


def save_pretrained(
    model: Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    overwrite: bool = False,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
) -> None:
    """Writes `model`, with every code and scale as it is, as a compressed-tensors checkpoint.

    `folder` appears whole or not at all, and replaces a checkpoint only with `overwrite`. It gets
    the tokenizer's files from where the model was loaded, unless a `tokenizer` or processor is
    given. Of a module that is not a transformers model it holds only weights, for `load_weights`.
    """
    if not isinstance(model, Module) or isinstance(model, QuantLinear):
        raise FormatError(
            f"model is a {type(model).__name__}; expected a torch.nn.Module that holds its layers"
        )
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise FormatError(
            f"tokenizer is a {type(tokenizer).__name__}; expected a tokenizer, a processor or None"
        )
    limit, model = shard_bytes(max_shard_size), getattr(model, "_orig_mod", model)
    contents, config, layout = Contents(model), {}, Layout(model, None)
    if is_pretrained := _is_from_transformers(model):
        empty = _as_its_config_says(model)
        contents.fit_to(empty)
        config = saved_config(json.loads(empty.config.to_json_string()), contents.is_untied)
        layout = Layout(empty, glue.Names(model))
    quantized = {
        key.removesuffix(".weight")
        for key, item in contents.items.items()
        if isinstance(item, QuantLinear | QuantExperts)
    }
    ignore = list(layout.left_dense(quantized))

    with staged(folder, overwrite=overwrite, nbytes=contents.nbytes) as place:
        if is_pretrained:
            _write_companions(model, place, needs_tokenizer=tokenizer is None)
        if tokenizer is not None:
            tokenizer.save_pretrained(place)
        writer = Writer(place, limit)
        for key, item in contents.items.items():
            _write(writer, layout, key, item)
        writer.finish(config, ignore)
        _check_it_opens(place, folder)


def _check_it_opens(place: Path, folder: str | os.PathLike[str]) -> None:
    """A module's own tensor may pass for a stray scale, or for codes, which no reader accepts."""
    try:
        open_checkpoint(place)
    except CheckpointError as error:
        fault = str(error).replace(str(place), os.fspath(folder))
        raise FormatError(f"the checkpoint would not load, so it is not written: {fault}") from None


def _write(writer: Writer, layout: Layout, key: str, item: Any) -> None:
    if isinstance(item, Tensor):
        writer.add_dense(layout.key(key), item)
    elif isinstance(item, QuantLinear):
        layer = Projection(item.weight, None, item.act, item.input_scale)
        layout.write_layer(writer, key.removesuffix(".weight"), layer)
    elif isinstance(item, DenseExperts):
        layout.write_dense_experts(writer, key, item)
    else:
        for index, expert in enumerate(item._experts()):
            layout.write_expert(writer, key, index, expert)


def _is_from_transformers(model: Module) -> bool:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(model, transformers.PreTrainedModel)


def _as_its_config_says(model: Any) -> Any:
    """What a loader will build, on the meta device."""
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    return glue.meta_model(type(model), config, dtype=config.dtype)


def _write_companions(model: Any, place: Path, needs_tokenizer: bool) -> None:
    if (source := _source_folder(model, needs_tokenizer)) is not None:
        patterns = companions.PROCESSOR + companions.LEGAL + companions.TOKENIZER * needs_tokenizer
        companions.copy_companions(source, place, patterns)
    elif needs_tokenizer and model.name_or_path:
        warnings.warn(
            f"the checkpoint has no tokenizer, since {model.name_or_path} cannot be reached; pass "
            "tokenizer= to give it one",
            stacklevel=3,
        )
    if model.can_generate():
        # Its own `save_pretrained` refuses settings that many published models have.
        path = place / "generation_config.json"
        model.generation_config.to_json_file(path, keys_to_pop=["compile_config"])


def _source_folder(model: Any, needs_tokenizer: bool) -> Path | None:
    """Where the model was loaded from, if that is still there."""
    from huggingface_hub import try_to_load_from_cache

    if not (name := model.name_or_path):
        return None
    if (folder := Path(vars(model).get("_source_folder", name))).is_dir():
        return folder
    # Only a name that is in the cache is known to be the Hub's, and not a folder's that has gone.
    with contextlib.suppress(CheckpointError, ValueError):
        if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
            snapshot = Path(cached).parent
            if needs_tokenizer and not companions.files_like(snapshot, companions.VOCABULARIES):
                return locate(name, revision=snapshot.name).folder  # transformers took only weights
            return snapshot
    return None
