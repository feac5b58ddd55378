"""Fills safetensors files one after another, holding only the one that is being filled."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scalemul._checkpoints.exact_scales import encode_multipliers
from scalemul._errors import FormatError

DEFAULT_SHARD_SIZE = "2GB"
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{unit}": base**power
    for unit, base in (("b", 1000), ("ib", 1024))
    for power, prefix in enumerate("kmgt", 1)
}


def shard_bytes(size: int | str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([a-z]*)", str(size).strip().lower())
    if match and (nbytes := int(float(match[1]) * _UNITS.get(match[2], 0))):
        return nbytes
    raise FormatError(
        f"max_shard_size is {size!r}; expected a number of bytes, or a size such as '500MB' or "
        "'2GiB'"
    )


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n", encoding="utf-8")


class Shards:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self.nbytes = 0  # of all the tensors so far
        self._files: list[Path] = []
        self._shard_of: dict[str, int] = {}
        self._tensors: dict[str, Tensor] = {}
        self._multipliers: dict[str, float] = {}
        self._addresses: set[int] = set()
        self._held_bytes = 0

    def add(self, tensors: Mapping[str, Tensor], multipliers: Mapping[str, float]) -> None:
        """They stay together, even if they alone are over the limit."""
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        if self._tensors and self._held_bytes + nbytes > self.limit:
            self._write()
        for name, tensor in tensors.items():
            if name in self._shard_of:
                raise FormatError(f"{name} is given twice; expected one tensor of each name")
            self._shard_of[name], self._tensors[name] = len(self._files), self._own(tensor)
        self._multipliers.update(multipliers)
        self._held_bytes += nbytes
        self.nbytes += nbytes

    def finish(self) -> None:
        """Only now do the files get a checkpoint's names, which include their count."""
        self._write()
        if (count := len(self._files)) == 1:
            self._files[0].rename(self.folder / "model.safetensors")
            return
        names = [f"model-{index:05}-of-{count:05}.safetensors" for index in range(1, count + 1)]
        for file, name in zip(self._files, names, strict=True):
            file.rename(self.folder / name)
        weight_map = {tensor: names[index] for tensor, index in self._shard_of.items()}
        index = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
        write_json(self.folder / "model.safetensors.index.json", index)

    def _own(self, tensor: Tensor) -> Tensor:
        """safetensors takes no two tensors of one memory, and a view would keep its base alive."""
        tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
        storage = tensor.untyped_storage()
        is_whole = tensor.is_contiguous() and storage.nbytes() == tensor.nbytes
        if not is_whole or storage.data_ptr() in self._addresses:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        self._addresses.add(tensor.data_ptr())
        return tensor

    def _write(self) -> None:
        from safetensors.torch import save_file

        file = self.folder / f"{len(self._files)}.part"
        exact = encode_multipliers(self._multipliers) if self._multipliers else {}
        save_file(self._tensors, file, {"format": "pt"} | exact)
        # safetensors makes its files private, whatever the umask.
        (plain := self.folder / "mode").touch()
        shutil.copymode(plain, file)
        plain.unlink()
        self._files.append(file)
        self._tensors, self._multipliers, self._addresses, self._held_bytes = {}, {}, set(), 0
