"""Moves a sharded layer's input and output between layouts. DTensor does all but the usual ones."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from scalemul._errors import FormatError
from scalemul._ops.dispatch import needs_gradient
from scalemul.nn._parallel_share import Share, chunk_bounds


@dataclass(frozen=True)
class Layouts:
    """How a layer's caller holds the input, if it is no DTensor, and wants the output."""

    input: Placement
    output: Placement
    use_local_output: bool

    def __post_init__(self) -> None:
        for name, layout in (("input_layouts", self.input), ("output_layouts", self.output)):
            if type(layout) not in (Replicate, Shard):
                raise FormatError(f"{name} is {layout!r}; expected Replicate() or Shard(dim)")


def whole_input(x: Tensor, layouts: Layouts, mesh: DeviceMesh, features: int | None) -> Tensor:
    """All of x. Each rank gives a part of its gradient, and those are summed."""
    is_whole = not isinstance(x, DTensor) and isinstance(layouts.input, Replicate)
    if is_whole and not needs_gradient(x):
        return x
    whole = as_dtensor(x, layouts.input, mesh, features).redistribute(placements=[Replicate()])
    return whole.to_local(grad_placements=[Partial()])


def own_input(x: Tensor, layouts: Layouts, share: Share) -> Tensor:
    """This rank's columns of x."""
    if not isinstance(x, DTensor) and _is_last(layouts.input, len(x.shape)):
        _check_features(x, share.length, f"this rank's chunk of {share.size}")
        return x
    whole = as_dtensor(x, layouts.input, share.mesh, share.size)
    return whole.redistribute(placements=[Shard(x.ndim - 1)]).to_local()


def joined_output(y: Tensor, layouts: Layouts, share: Share) -> Tensor:
    """The output of which `y` is this rank's columns."""
    if layouts.use_local_output and _is_last(layouts.output, y.ndim):
        return y
    return _delivered(_from_chunk(y, share.mesh, y.ndim - 1, share.size), layouts, y.dtype)


def summed_output(part: Tensor, layouts: Layouts, mesh: DeviceMesh, dtype: torch.dtype) -> Tensor:
    """The sum of every rank's `part`, which it may overwrite, rounded to `dtype`."""
    is_usual = layouts.use_local_output and isinstance(layouts.output, Replicate)
    if is_usual and not needs_gradient(part):
        dist.all_reduce(part, group=mesh.get_group())
        return part.to(dtype)
    return _delivered(DTensor.from_local(part, mesh, [Partial()], run_check=False), layouts, dtype)


def as_dtensor(x: Tensor, layout: Placement, mesh: DeviceMesh, features: int | None) -> DTensor:
    """`features` is the size of the whole's last dimension, if only one will do."""
    if not isinstance(x, Tensor):
        raise FormatError(f"x is a {type(x).__name__}; expected a Tensor, to change its layout")
    if isinstance(x, DTensor):
        if x.device_mesh != mesh:
            raise FormatError(f"x is on {x.device_mesh}; expected {mesh}, where the layer is")
        whole = x
    elif not isinstance(layout, Shard):
        whole = DTensor.from_local(x, mesh, [layout], run_check=False)
    elif (dim := _dim_of(layout, x.ndim, "input_layouts")) == x.ndim - 1 and features is not None:
        bounds, rank = chunk_bounds(features, mesh.size()), mesh.get_local_rank()
        _check_features(x, bounds[rank + 1] - bounds[rank], f"this rank's chunk of {features}")
        whole = _from_chunk(x, mesh, dim, features)
    else:
        whole = _from_chunk(x, mesh, dim, _whole_length(x, dim, mesh))
    if features is not None:
        _check_features(whole, features, "the whole layer's in_features")
    return whole


def _delivered(y: DTensor, layouts: Layouts, dtype: torch.dtype) -> Tensor:
    layout = layouts.output
    if isinstance(layout, Shard):
        layout = Shard(_dim_of(layout, y.ndim, "output_layouts"))
    y = y.redistribute(placements=[layout])
    return (y.to_local() if layouts.use_local_output else y).to(dtype)


def _from_chunk(t: Tensor, mesh: DeviceMesh, dim: int, length: int) -> DTensor:
    """Unless it is given the shape, DTensor takes the chunks for equal."""
    if length % mesh.size() == 0:
        return DTensor.from_local(t, mesh, [Shard(dim)], run_check=False)
    shape = torch.Size((*t.shape[:dim], length, *t.shape[dim + 1 :]))
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(
        t.contiguous(), mesh, [Shard(dim)], run_check=False, shape=shape, stride=stride
    )


def _whole_length(x: Tensor, dim: int, mesh: DeviceMesh) -> int:
    """Only the other ranks know it, and a gather of unequal chunks would hang or mix them up."""
    if torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return x.shape[dim] * mesh.size()  # neither can wait for a value
    exchanged = torch.zeros(mesh.size(), dtype=torch.int64, device=x.device)
    exchanged[mesh.get_local_rank()] = x.shape[dim]
    dist.all_reduce(exchanged, group=mesh.get_group())
    lengths = exchanged.tolist()
    bounds = chunk_bounds(sum(lengths), mesh.size())
    if lengths != (chunks := [bounds[rank + 1] - bounds[rank] for rank in range(mesh.size())]):
        raise FormatError(
            f"x has {lengths} entries along dim {dim} on the ranks; expected {chunks}, as "
            "torch.chunk gives"
        )
    return bounds[-1]


def _check_features(x: Tensor, features: int, why: str) -> None:
    if x.shape[-1:] != (features,):
        raise FormatError(f"x has shape {list(x.shape)}; expected [..., {features}], {why}")


def _dim_of(layout: Shard, ndim: int, name: str) -> int:
    if not -ndim <= layout.dim < ndim:
        raise FormatError(f"{name} is Shard({layout.dim}); expected one of {ndim} dimensions")
    return layout.dim % ndim


def _is_last(layout: Placement, ndim: int) -> bool:
    return isinstance(layout, Shard) and layout.dim in (-1, ndim - 1)
