"""Finds each weight of a model in a checkpoint. Every refusal here needs only the headers."""

import warnings
from collections import defaultdict
from typing import Any

from torch import Tensor

from scalemul._checkpoints.entry import Entry
from scalemul._checkpoints.reading import Checkpoint
from scalemul._errors import CheckpointError
from scalemul._models import glue
from scalemul._models.experts import DenseExperts
from scalemul._models.source import Converted, Source
from scalemul._models.stored_experts import Part, StoredExperts, expert_part


class Sources:
    """`tensors` has the source of each key of the model's state dict, but those of `experts`.

    Of keys that are tied, it has only those that the checkpoint stores.
    """

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self._model, self._checkpoint, self.names = model, checkpoint, glue.Names(model)
        self._wanted: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self._converted: dict[tuple[str, ...], Converted] = {}
        self.tensors: dict[str, Source] = {}
        self.experts = {
            name: StoredExperts(name, dense, checkpoint)
            for name, module in model.named_modules()
            if (dense := DenseExperts.of(module))
        }
        cache_scales = set(checkpoint.cache_scales)
        entries = (entry for entry in checkpoint.entries.values() if entry.name not in cache_scales)
        self.unused = [entry for entry in entries if not self._place(entry)]
        self._check_complete()
        self._report(self.unused)
        if cache_scales:
            warnings.warn(
                f"{checkpoint.name} has scales for a quantized KV cache, such as "
                f"{min(cache_scales)}; scalemul does not use them",
                stacklevel=3,
            )

    def tied_keys(self) -> list[list[str]]:
        """The keys of each tensor outside the experts: one, unless it is tied."""
        keys = defaultdict(list)
        for key, tensor in self._wanted.items():
            if key.rpartition(".")[0] not in self.experts:
                keys[id(tensor)].append(key)
        return list(keys.values())

    def _place(self, entry: Entry) -> bool:
        renamed = self.names.renamed(entry.name)
        source = Source(self._checkpoint, entry)
        key = self._in_model(renamed)
        conversion = self.names.conversion(renamed)
        part = self._expert_part(key or "")
        if conversion is not None:
            # The readers give a quantized stack as [E, N, K], whichever way it is stored.
            is_turned = entry.format is not None and conversion.only_turns_misfits
            is_ready = part is not None and (part.index is not None or is_turned)
            if not is_ready and self._convert(source, conversion):
                return True
        if key := key or self._in_model(entry.name):
            self._assign(key, source)
        return key is not None

    def _in_model(self, name: str) -> str | None:
        """A base model's checkpoint fits a model with a head, and the other way round."""
        prefix = f"{self._model.base_model_prefix}."
        for key in (name, name.removeprefix(prefix), prefix + name):
            if key in self._wanted or self._expert_part(key):
                return key
        return None

    def _expert_part(self, key: str) -> Part | None:
        part = expert_part(key)
        return part if part is not None and part.module in self.experts else None

    def _convert(self, source: Source, conversion: glue.Conversion) -> bool:
        keys = [self._in_model(target) for target in conversion.targets]
        if not all(keys):
            return False
        if source.entry.format is not None:
            raise source.error(
                f"is quantized, and {type(self._model).__name__} joins, splits or reorders it into "
                f"{keys[0]}; expected it dense, as scalemul does that only for plain experts"
            )
        if conversion.targets not in self._converted:
            group = self._converted[conversion.targets] = Converted(self.names, self._checkpoint)
            for key, target in zip(keys, conversion.targets, strict=True):
                self._assign(str(key), source._replace(group=group, target=target))
        self._converted[conversion.targets].inputs.append((conversion, source.entry))
        return True

    def _assign(self, key: str, source: Source) -> None:
        if part := self._expert_part(key):
            self.experts[part.module].add(part, source)
            return
        if key in self.tensors:
            raise source.error(f"is {key}, and so is {self.tensors[key].entry.name}; expected one")
        source.expect(self._wanted[key].shape)
        self.tensors[key] = source

    def _check_complete(self) -> None:
        missing = [
            keys[0]
            for keys in self.tied_keys()
            if not any(key in self.tensors for key in keys)
            and (
                self._wanted[keys[0]].requires_grad or not glue.may_be_missing(self._model, keys[0])
            )
        ]
        missing += [key for experts in self.experts.values() for key in experts.missing()]
        if missing:
            raise CheckpointError(
                f"{self._checkpoint.name} lacks {len(missing)} of its tensors, {missing[0]} first; "
                f"expected all that {type(self._model).__name__} has"
            )
        for experts in self.experts.values():
            experts.check_alike()

    def _report(self, unused: list[Entry]) -> None:
        model = type(self._model).__name__
        unused = [
            e for e in unused if not glue.may_be_unused(self._model, self.names.renamed(e.name))
        ]
        for entry in unused:
            is_scale = self._checkpoint.dialect and "scale" in entry.name.rpartition(".")[2]
            if entry.format is not None or is_scale:
                raise Source(self._checkpoint, entry).error(
                    f"has no place in {model}; expected no scale that nothing uses"
                )
        if unused:
            warnings.warn(
                f"{model} has no place for {len(unused)} tensors of {self._checkpoint.name}, "
                f"{unused[0].name} first",
                stacklevel=4,
            )
