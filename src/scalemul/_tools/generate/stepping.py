"""A language model's step for one token, over buffers that never move, as a CUDA graph."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from scalemul._formats.blocks import ceil_div
from scalemul._models.library import import_transformers
from scalemul._tools.generate import internals
from scalemul._tools.generate.shortcuts import Shortcuts

_CACHE_MULTIPLE = 16  # attention pads any other mask again in each layer


class NoGraphError(Exception):
    """This model's step cannot be captured. The message says why."""


class Stepper:
    """For one sequence of up to `length` tokens. On a CPU it runs the same step with no graph."""

    def __init__(self, model: Any, length: int, takes_shortcuts: bool = True) -> None:
        self._model, self._cache_argument = model, internals.cache_argument(model)
        self._shortcuts = Shortcuts(model) if takes_shortcuts else None
        self._windows = _checked_windows(model)
        length, device = ceil_div(length, _CACHE_MULTIPLE) * _CACHE_MULTIPLE, model.device
        self._token = torch.zeros(1, 1, dtype=torch.int64, device=device)
        self._position = torch.zeros_like(self._token)
        self._slots = torch.arange(length, device=device).view(1, 1, 1, length)
        self._cache: Any = None
        self._graph: torch.cuda.CUDAGraph | None = None

        self.start(self._token)
        self._run()  # compiles its kernels
        if device.type == "cuda":
            self._capture()

    def start(self, prompt: Tensor) -> Tensor:
        """Begins a sequence with `prompt` [1, T], and gives the logits [1, V] of its next token."""
        grown = (
            import_transformers().DynamicCache()
        )  # it needs no mask, and so gets flash attention
        logits = self._logits(prompt, grown, logits_to_keep=1)
        if self._cache is None:
            sizes = len(grown.layers), self._slots.numel()
            self._cache = internals.fixed_cache(*sizes, self._position[0])
        for fixed, layer in zip(self._cache.layers, grown.layers, strict=True):
            fixed.fill(layer.keys, layer.values)
        self._position.fill_(prompt.shape[1])
        return logits

    def step(self, token: Tensor) -> Tensor:
        """The logits after `token` [1, 1]. The next step overwrites them."""
        self._token.copy_(token)
        if self._graph is None:
            return self._run()
        self._graph.replay()
        return self._output

    def _run(self) -> Tensor:
        masks = tree_map(self._mask, self._windows)
        with self._shortcuts.for_one_token() if self._shortcuts else contextlib.nullcontext():
            inputs = {"position_ids": self._position, "attention_mask": masks}
            logits = self._logits(self._token, self._cache, **inputs)
        self._position += 1
        return logits

    def _mask(self, window: int | None) -> Tensor:
        age, dtype = self._position - self._slots, self._model.dtype
        is_hidden = age < 0 if window is None else (age < 0) | (age >= window)
        return torch.zeros_like(age, dtype=dtype).masked_fill_(is_hidden, torch.finfo(dtype).min)

    def _logits(self, tokens: Tensor, cache: Any, **options: Any) -> Tensor:
        options[self._cache_argument] = cache
        with self._shortcuts.for_any_length() if self._shortcuts else contextlib.nullcontext():
            return self._model(input_ids=tokens, use_cache=True, **options).logits[:, -1]

    def _capture(self) -> None:
        with torch.cuda.device(self._token.device):
            with _refusing_to_wait():  # a capture that fails leaves the device in a poor state
                self._run()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                self._output = self._run()
        self._graph = graph


def _checked_windows(model: Any) -> dict[str, int | None] | int | None:
    transformers = import_transformers()
    if not internals.has_static_shapes(model):
        raise NoGraphError(f"{type(model).__name__} does not run on a static cache")
    try:
        windows = internals.attention_windows(model)
    except KeyError as kind:
        raise NoGraphError(f"it has layers of {kind}") from None
    plain = transformers.DynamicLayer, transformers.cache_utils.DynamicSlidingWindowLayer
    for layer in transformers.DynamicCache(config=model.config).layers:
        if type(layer) not in plain:
            raise NoGraphError(f"its cache has a {type(layer).__name__}")
    return windows


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        raise NoGraphError("its step reads a value on the host") from None
    finally:
        torch.cuda.set_sync_debug_mode(before)
