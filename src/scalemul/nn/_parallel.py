"""Styles for `torch.distributed.tensor.parallel.parallelize_module`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, parallel
from torch.nn import Embedding, Linear, Module

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import as_format, spelled_out
from scalemul._ops.act import AUTO
from scalemul.nn._parallel_act import WholeWeight
from scalemul.nn._parallel_layouts import Layouts, as_dtensor
from scalemul.nn._parallel_modules import (
    ColwiseQuantLinear,
    RowwiseQuantLinear,
    ShardedExperts,
    ShardedLinear,
    ShardedStack,
)
from scalemul.nn._parallel_share import COLUMNS, EXPERTS, ROWS, Share, keep_share
from scalemul.nn._quant_experts import QuantExperts
from scalemul.nn._quant_linear import QuantLinear


class ColwiseParallel(parallel.ColwiseParallel):
    """Gives each rank some of a `QuantLinear`'s output features. Dense layers get torch's style.

    By default the input is `Replicate()` and the output `Shard(-1)`, as a local tensor.
    """

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        return _shard_once(self, module, device_mesh, self._cut)

    def _cut(self, module: Module, mesh: DeviceMesh) -> None:
        if isinstance(module, Linear | Embedding):
            super()._apply(module, mesh)
        else:
            _shard_linear(self, module, mesh, ColwiseQuantLinear, ROWS)


class RowwiseParallel(parallel.RowwiseParallel):
    """Gives each rank some of a `QuantLinear`'s input features. Dense layers get torch's style.

    The ranks' products are summed in FP32 and rounded once. By default the input is `Shard(-1)` and
    the output `Replicate()`, as a local tensor.
    """

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        return _shard_once(self, module, device_mesh, self._cut)

    def _cut(self, module: Module, mesh: DeviceMesh) -> None:
        if not isinstance(module, Linear | Embedding):
            _shard_linear(self, module, mesh, RowwiseQuantLinear, COLUMNS)
            return
        if isinstance(module, Linear) and module.in_features % mesh.size():
            layout = self.input_layouts[0]  # torch would take the chunks of x for equal
            module.register_forward_pre_hook(
                lambda layer, inputs: as_dtensor(inputs[0], layout, mesh, layer.in_features)
            )
        super()._apply(module, mesh)


class ExpertParallel(parallel.ParallelStyle):
    """Gives each rank some of a `QuantExperts`' experts, and sums their results in FP32.

    `input_layouts` is that of the tokens, their ids and their weights alike. By default they and
    the output are `Replicate()`, as local tensors.
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        super().__init__()
        self.input_layouts = (input_layouts or Replicate(),)
        self.output_layouts = (output_layouts or Replicate(),)
        self.use_local_output = use_local_output

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        return _shard_once(self, module, device_mesh, self._cut)

    def _cut(self, module: Module, mesh: DeviceMesh) -> None:
        _check_plain(module, QuantExperts, "a QuantExperts, as quantize_model makes")
        assert isinstance(module, QuantExperts)
        layouts, share = _layouts_of(self), Share.of(module.num_experts, EXPERTS, mesh)
        for stack in module._stacks.values():
            keep_share(stack, ShardedStack, share, self.src_data_rank)
        module.__class__ = ShardedExperts
        vars(module).update(_layouts=layouts, _share=share, _first=share.start, _dense=None)


Style = ColwiseParallel | RowwiseParallel | ExpertParallel


class Sharding(NamedTuple):
    """A module's `_shard`, once it is sharded."""

    style: str
    mesh: DeviceMesh

    def __str__(self) -> str:
        return f"{self.style} on {self.mesh}"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sharding":
        return self


def _shard_once(
    style: Style, module: Module, mesh: DeviceMesh, shard: Callable[[Module, DeviceMesh], None]
) -> Module:
    """A plan meets a module once for each of its names."""
    if mesh.ndim != 1:
        raise FormatError(
            f"device_mesh has shape {list(mesh.shape)}; expected one dimension, such as mesh['tp']"
        )
    if style.src_data_rank not in (None, *range(mesh.size())):
        raise FormatError(
            f"src_data_rank is {style.src_data_rank!r}; expected None or one of {mesh.size()} ranks"
        )
    asked = Sharding(
        f"{type(style).__name__}(input_layouts={style.input_layouts[0]!r}, output_layouts="
        f"{style.output_layouts[0]!r}, use_local_output={style.use_local_output})",
        mesh,
    )
    if (applied := vars(module).get("_shard")) is None:
        shard(module, mesh)
        vars(module)["_shard"] = asked
    elif applied != asked:
        raise FormatError(
            f"{type(module).__name__} is already sharded by {applied}; expected a whole layer, for "
            f"{asked}. A layer with two names needs one style for both"
        )
    return module


def _shard_linear(
    style: Style, layer: Module, mesh: DeviceMesh, cls: type[ShardedLinear], unit: str
) -> None:
    _check_plain(layer, QuantLinear, "a QuantLinear, a Linear or an Embedding")
    assert isinstance(layer, QuantLinear)
    whole = WholeWeight(spelled_out(layer._format), layer.out_features, layer.in_features)
    layouts, share = _layouts_of(style), Share.of(whole.n if unit == ROWS else whole.k, unit, mesh)
    share.check_whole_bytes(layer._format, "the weight")
    if layer.act is not None and layer.act != AUTO:
        share.check_whole_bytes(as_format(layer.act), "x")
    vars(layer).update(_layouts=layouts, _whole=whole)
    keep_share(layer, cls, share, style.src_data_rank)


def _layouts_of(style: Style) -> Layouts:
    return Layouts(style.input_layouts[0], style.output_layouts[0], style.use_local_output)


def _check_plain(module: Module, cls: type, expected: str) -> None:
    """Sharding changes the module's class, which would drop whatever else it does."""
    found = f"a {type(module).__name__}"
    if not isinstance(module, cls):
        raise FormatError(f"the module is {found}; expected {expected}")
    if type(module) is not cls or "forward" in vars(module):
        raise FormatError(
            f"the module is {found} with code of its own, which sharding would drop; expected a "
            f"plain {cls.__name__}. Hooks are kept"
        )
