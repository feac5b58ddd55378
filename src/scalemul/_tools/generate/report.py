"""What a model holds, and which kernels it ran."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch.nn import Module

from scalemul._ops.queries import explain
from scalemul._tools.generate.paged_cache import PagedCache
from scalemul.nn import QuantExperts, QuantLinear
from scalemul.nn._input_scale import quantize_rows
from scalemul.nn._quant_weight import QuantWeight

MIB = 1 << 20


def describe_layers(network: Module) -> str:
    kinds: Counter[tuple[str, str]] = Counter()
    for module in network.modules():
        if isinstance(module, QuantLinear | QuantExperts):
            first: Any = module if isinstance(module, QuantLinear) else next(module.children())
            act = f" with act={first.act}" * (first.act is not None)
            act += " (static)" * (first.input_scale is not None)
            noun = "layers" if module is first else "layers of experts"
            kinds[noun, f"{first.weight.format}{act}"] += 1
    counts = (f"{count} {noun} in {formats}" for (noun, formats), count in kinds.items())
    return ", ".join(counts) or "no quantized layer"


def weight_bytes(network: Module) -> int:
    return sum(tensor.nbytes for tensor in chain(network.parameters(), network.buffers()))


def describe_memory(network: Module) -> str:
    """Against the same model with 16-bit weights."""
    weights = (module.weight for module in network.modules() if isinstance(module, QuantWeight))
    held, saved = weight_bytes(network), sum(2 * w.shape.numel() - w.nbytes for w in weights)
    return (
        f"{(held + saved) / MIB:.1f} MiB -> {held / MIB:.1f} MiB of weights: "
        f"{saved / MIB:.1f} MiB saved ({saved / (held + saved):.0%})"
    )


def describe_cache(cache: PagedCache) -> str:
    """Against the same pages in 16 bits."""
    held, wide = cache.nbytes, sum(2 * each.shape.numel() for each in cache.tensors)
    text = f"{cache.format} for {cache.capacity} tokens: {_size(held)}"
    if held != wide:
        text += f", {held / wide:.0%} of the {_size(wide)} in 16 bits"
    if count := cache.count_saturated():
        text += f"; {count} values reached the end of its range, as none would in fp8_row"
    return text


def _size(count: int) -> str:
    return f"{count / MIB:.1f} MiB" if count >= MIB else f"{count / 1024:.1f} KiB"


@contextlib.contextmanager
def recording_kernels(
    network: Module, cache: PagedCache | None = None
) -> Iterator[list[Counter[str]]]:
    """Yields a list that gains, for each forward pass, the number of calls of each kernel."""
    passes: list[Counter[str]] = []

    # After the call, by when a kernel that failed to load has been passed over.
    def record(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if output.numel():  # an expert may get no tokens
            name = _linear_kernel if isinstance(layer, QuantLinear) else _experts_kernel
            passes[-1][name(layer, *inputs)] += 1

    def record_op(op: str, **operands: Any) -> None:
        passes[-1][f"{op} on {explain(op, **operands).kernel}"] += 1

    with contextlib.ExitStack() as hooks:
        if cache is not None:
            hooks.enter_context(patch.object(cache, "after_op", record_op))
        hooks.enter_context(network.register_forward_pre_hook(lambda *_: passes.append(Counter())))
        for module in network.modules():
            if isinstance(module, QuantLinear | QuantExperts):
                hooks.enter_context(module.register_forward_hook(record))
        yield passes


def _linear_kernel(layer: Any, x: Tensor) -> str:
    if layer.input_scale is None:
        return _named(explain("matmul", a=x, b=layer.weight.T, act=layer.act))
    codes, _ = quantize_rows(x.flatten(0, -2), layer.act, layer.input_scale)
    kernel = explain("matmul", a=codes, b=layer.weight.T, out_dtype=x.dtype).kernel
    return f"{kernel} (static {layer.act})"


def _experts_kernel(layer: Any, x: Tensor, *routing: Tensor) -> str:
    if reason := layer._why_not_one_call():
        return f"experts as grouped products ({reason})"
    ids = routing[0] if routing else x.new_zeros(len(x), 1).long()  # Llama 4 has one for each row
    options = {"down": layer.down.weight, "ids": ids, "activation": layer._gating.name}
    call = explain("moe", a=x, b=layer.gate_up.weight, act=layer.act, **options)
    return f"moe on {_named(call)}"


def _named(call: Any) -> str:
    return call.kernel if call.act is None else f"{call.kernel} ({call.act})"


def tally(calls: Counter[str]) -> str:
    return ", ".join(f"{kernel} x {count}" for kernel, count in calls.most_common())
