"""Which part of a weight a rank holds: cutting it out, and naming it in a state dict."""

from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from scalemul._errors import CheckpointError, FormatError, ScalemulError
from scalemul._formats.blocks import ceil_div
from scalemul._formats.tensor_format import TensorFormat, is_microscaled, long_axis
from scalemul._kernels.cuda.product import TRAITS
from scalemul._qtensor import QTensor
from scalemul._qtensor.reblock import by_rows, reblocked
from scalemul.nn._quant_stack import Projection
from scalemul.nn._quant_weight import QuantWeight
from scalemul.nn._stored_weight import as_integers

ROWS, COLUMNS, EXPERTS = "rows", "columns", "experts"
_DIMS = {EXPERTS: -3, ROWS: -2, COLUMNS: -1}
_TUNED_OFFSETS: Any = TRAITS["block_offset_multiple"]


@dataclass(frozen=True)
class Share:
    """Rank r of `mesh` holds the rows, columns or experts from bounds[r] to bounds[r + 1]."""

    mesh: DeviceMesh
    unit: str
    bounds: tuple[int, ...]
    rank: int

    @classmethod
    def of(cls, size: int, unit: str, mesh: DeviceMesh) -> Self:
        """Rows and columns are cut as DTensor cuts them, and experts as evenly as they can be."""
        ranks = mesh.size()
        if unit == EXPERTS:
            bounds = tuple(ceil_div(size * rank, ranks) for rank in range(ranks + 1))
        else:
            bounds = chunk_bounds(size, ranks)
        if len(set(bounds)) < len(bounds):
            raise FormatError(
                f"the weight has {size} {unit}, which leaves one of {ranks} ranks with none; "
                "expected some for each. Use fewer ranks, or leave this layer out of the plan"
            )
        return cls(mesh, unit, bounds, mesh.get_local_rank())

    @property
    def start(self) -> int:
        return self.bounds[self.rank]

    @property
    def stop(self) -> int:
        return self.bounds[self.rank + 1]

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def size(self) -> int:
        return self.bounds[-1]

    def check_whole_bytes(self, format: TensorFormat, operand: str) -> None:
        """Of every rank's share, so that all of them raise."""
        is_packed = format.element == "e2m1" and long_axis(format) == _DIMS[self.unit]
        if is_packed and any(bound % 2 for bound in self.bounds):
            raise FormatError(
                f"{operand} would be cut at {self.unit} {list(self.bounds)}; expected even "
                f"numbers, since {format} packs two values in a byte. Use another number of "
                "ranks, or leave this layer out of the plan"
            )

    def __str__(self) -> str:
        return f"{self.unit}_{self.start}_to_{self.stop}_of_{self.size}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise ScalemulError(
            f"a layer that holds {self} cannot be pickled, since any rank could load it; expected "
            "its state_dict() to be saved"
        )


def chunk_bounds(size: int, ranks: int) -> tuple[int, ...]:
    step = ceil_div(size, ranks)
    return tuple(min(rank * step, size) for rank in range(ranks + 1))


class ShardedWeight(QuantWeight):
    """Its entries lie under its share's name, so that nothing takes them for another rank's.

    torch.distributed.checkpoint would otherwise save one rank's and give them to every rank.
    """

    _share: Share

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, holds={self._share}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, f"{prefix}{self._share}.", keep_vars)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any
    ) -> None:
        own = f"{prefix}{self._share}."
        for key in state_dict:
            if key.startswith(prefix) and not key.startswith(own):
                raise CheckpointError(
                    f"{key} is not of this rank's shard; expected entries under {own[:-1]}. Load "
                    "each rank's own state dict, or a whole one before parallelize_module"
                )
        super()._load_from_state_dict(state_dict, own, local_metadata, *args)


def keep_share(
    layer: QuantWeight, cls: type[ShardedWeight], share: Share, source: int | None
) -> None:
    """Turns `layer` into a `cls` that holds only its share of the `source` rank's values."""
    one = _own_projection(layer, share, source)
    layer.__class__ = cls
    *stack, layer.out_features, layer.in_features = one.weight.shape
    vars(layer).update(_share=share, _stack=tuple(stack), _captured_at=None)
    layer._hold_best(_for_tuned_kernels(one.weight))
    layer.input_scale = one.input_scale
    if layer.bias is not None and one.bias is not None:
        layer.bias = torch.nn.Parameter(one.bias, layer.bias.requires_grad)


def _own_projection(layer: QuantWeight, share: Share, source: int | None) -> Projection:
    """Shares travel one at a time, so that no device ever holds the whole weight."""
    weight = layer.weight if share.unit == EXPERTS else layer.weight._standard()
    whole = Projection(weight, layer.bias, layer.act, layer.input_scale)
    is_meta = weight.device.type == "meta"
    device = weight.device if is_meta else torch.device(share.mesh.device_type)
    is_alone = source is None or is_meta

    def moved(t: Tensor) -> Tensor:
        copy = torch.empty(t.shape, dtype=t.dtype, device=device)
        if is_alone or source == share.rank:
            copy.copy_(t.detach())
        if not is_alone:
            # Not every backend knows the 8-bit floats.
            sent = as_integers(copy) if copy.itemsize == 1 else copy
            dist.broadcast(sent, group=share.mesh.get_group(), group_src=source)
        return copy

    for rank in [share.rank] if is_alone else range(share.mesh.size()):
        weight, bias, act, scale = _cut(whole, share, rank)
        weight = weight._with_parts(*map(moved, weight._parts))
        bias, scale = (None if t is None else moved(t) for t in (bias, scale))
        if rank == share.rank:
            own = Projection(weight, bias, act, scale)
    return own


def _cut(whole: Projection, share: Share, rank: int) -> Projection:
    weight, bias, act, scale = whole
    start, stop = share.bounds[rank : rank + 2]
    weight = weight.narrow(_DIMS[share.unit], start, stop - start)._standard()
    if bias is not None and share.unit != COLUMNS:
        bias = bias[start:stop]
    if scale is not None and share.unit == EXPERTS:
        scale = scale[start:stop]
    return Projection(weight, bias, act, scale)


def _for_tuned_kernels(weight: QTensor) -> QTensor:
    """A scale for each row is slower than one for a block of rows, but far faster than Triton."""
    rows, columns = weight._offset
    if rows % _TUNED_OFFSETS and not columns and not is_microscaled(weight.format):
        return reblocked(weight, by_rows(weight.format))
    return weight
