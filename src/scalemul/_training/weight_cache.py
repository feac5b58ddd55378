"""Keeps each weight's quantized copies from one update to the next.

No one sign shows every update, so there are three:

- the version counter, for PyTorch's in-place operations. Under FSDP2 it is the shard's;
- the step of any optimizer, since fused ones leave the counter alone;
- a sample of the values, for writes that go around both: `.data`, a collective, a graph's replay.
  A GPU compares it for itself, and its quantizer ends at once if nothing has changed.

Entries go by storage and not by module, so that tied weights and compiled code share them, and a
model is copied and saved without them.
"""

import functools
import itertools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from scalemul._kernels.quantize.recipe import Controls
from scalemul._ops import quantize_eager
from scalemul._qtensor import QTensor
from scalemul._training.recipes import RECIPES, quantizing

SAMPLE_SIZE = 8192
_COLUMN_STEP = 1_000_003  # a prime, so a row's samples fall in different columns
_BOTH = (-1, -2)


class _Entry(NamedTuple):
    stamp: Hashable
    sample: Tensor
    copies: list[QTensor]  # for dim -1, and perhaps for -2
    storage: "weakref.ref[Any]"  # whose end removes the entry
    visit: int  # when the sample was taken


_entries: dict[Hashable, _Entry] = {}
visits = 0  # how many samples have been taken
_shard_versions = WeakIdKeyDictionary()  # of each FSDP2 shard, when it was last gathered


def forget(*hook_arguments: object) -> None:
    """It only assigns, which torch.compile can trace in an optimizer's step with no guard."""
    global _entries  # noqa: PLW0603
    _entries = {}


def follow_shard(shard: Any, weight: Tensor) -> None:
    """FSDP2 has gathered `weight` from the DTensor `shard`, which moves no version of its own."""
    if shard.is_inference() or shard._local_tensor.is_inference():
        return
    versions = shard._version, shard._local_tensor._version
    if _shard_versions.get(shard, versions) != versions and weight.ndim > 1:
        for view, recipe in itertools.product((weight, weight.mT), RECIPES):
            _entries.pop(_key_of(view, recipe), None)
    _shard_versions[shard] = versions


def for_forward(weight: Tensor, recipe: str, with_backward: bool) -> QTensor:
    """With blocks along K. `with_backward` has the same read make the other orientation."""
    if not _can_be_kept(weight):
        return afresh(weight, recipe, -1)
    _forget_at_each_step()
    key, stamp = _key_of(weight, recipe), _stamp_of(weight)
    entry = _entries.get(key)
    if entry and entry.stamp == stamp and len(entry.copies) > with_backward:
        entry = _refreshed(entry, weight, recipe)
    else:
        how = quantizing(recipe, "weight", _BOTH[: 1 + with_backward], weight.device)
        storage = weakref.ref(weight.untyped_storage(), lambda _: _entries.pop(key, None))
        sample = _sample_of(weight)
        entry = _Entry(stamp, sample, quantize_eager.run(weight, how), storage, visits)
    _entries[key] = entry
    return entry.copies[0]


def for_backward(weight: Tensor, recipe: str, visit: int | None) -> QTensor:
    """The transpose, with blocks along N. `visit` is `visits` after the forward pass, if known.

    A pass since that one may have met other values here, such as an average's, which are gone now.
    """
    key = _key_of(weight, recipe)
    entry = _entries.get(key) if _can_be_kept(weight) else None
    if not (entry and entry.stamp == _stamp_of(weight) and len(entry.copies) == 2):
        return afresh(weight, recipe, -2)
    if entry.visit != visit:
        entry = _entries[key] = _refreshed(entry, weight, recipe)
    return entry.copies[1]


def afresh(weight: Tensor, recipe: str, dim: int) -> QTensor:
    return quantize_eager.run(weight, quantizing(recipe, "weight", (dim,), weight.device))[0]


def _refreshed(entry: _Entry, weight: Tensor, recipe: str) -> _Entry:
    sample = _sample_of(weight)
    has_changed = (sample != entry.sample).any()
    if weight.is_cuda or has_changed:
        how = quantizing(recipe, "weight", _BOTH[: len(entry.copies)], weight.device)
        quantize_eager.run(weight, how, (), Controls(has_changed), entry.copies)
    return _Entry(entry.stamp, sample, entry.copies, entry.storage, visits)


def _sample_of(weight: Tensor) -> Tensor:
    global visits  # noqa: PLW0603
    visits += 1
    return weight.take(_sampled(weight.shape, weight.device))


def _can_be_kept(weight: Tensor) -> bool:
    """Only the default stream keeps copies, so no other can read one before it is written.

    That also leaves out CUDA graphs and their warm-up, which run on side streams. A graph must
    quantize in every replay, and torch.compile lets nothing stay behind in a graph's memory.
    """
    if weight.is_cuda and torch._C._cuda_getCurrentRawStream(weight.get_device()):
        return False
    return weight.numel() > 0 and not weight.is_inference()  # such a tensor has no version


def _key_of(weight: Tensor, recipe: str) -> Hashable:
    """Not by address, which FSDP2 changes each time that it gathers a weight."""
    place = id(weight.untyped_storage()), weight.storage_offset()
    return *place, weight.shape, weight.stride(), weight.dtype, recipe


def _stamp_of(weight: Tensor) -> Hashable:
    """Copies that were made in inference mode could not be written again outside it."""
    return weight._version, torch.is_inference_mode_enabled()


@functools.lru_cache(maxsize=256)
def _sampled(shape: torch.Size, device: torch.device) -> Tensor:
    """Positions that are spread evenly over the rows and the columns: all, in a small weight."""
    count, columns = min(shape.numel(), SAMPLE_SIZE), shape[-1]
    nth = torch.arange(count, device=device)
    return nth * shape[:-1].numel() // count * columns + nth * _COLUMN_STEP % columns


@functools.cache
def _forget_at_each_step() -> None:
    register_optimizer_step_post_hook(forget)
