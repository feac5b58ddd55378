"""A language model's step for one token, over buffers that never move, as a CUDA graph."""

import abc
import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from scalemul._formats.blocks import ceil_div
from scalemul._models.library import import_transformers
from scalemul._tools.capturing import capturing
from scalemul._tools.generate import internals
from scalemul._tools.generate.checking import Rounding, compare, trial_tokens
from scalemul._tools.generate.shortcuts import Shortcuts

_CACHE_MULTIPLE = 16  # attention pads any other mask again in each layer


class NoGraphError(Exception):
    """This model's step cannot be captured. The message says why."""


class Steps(abc.ABC):
    """Of one sequence. On a CPU they run with no graph.

    `error` is how far their logits were from those of transformers' own step, over a few tokens.
    """

    def __init__(self, model: Any, takes_shortcuts: bool) -> None:
        self._model = model
        self._shortcuts = Shortcuts(model) if takes_shortcuts else None
        self._token = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
        self._position = torch.zeros_like(self._token)
        self._graph: torch.cuda.CUDAGraph | None = None

    @abc.abstractmethod
    def start(self, prompt: Tensor) -> Tensor:
        """Begins a sequence with `prompt` [1, T], and gives the logits [1, V] of its next token."""

    def step(self, token: Tensor) -> Tensor:
        """The logits after `token` [1, 1]. The next step overwrites them."""
        self._token.copy_(token)
        if self._graph is None:
            return self._run()
        self._graph.replay()
        return self._output

    @abc.abstractmethod
    def _run(self) -> Tensor:
        """The logits after `_token`, which stands at `_position`. That then moves on."""

    def _forward(self, tokens: Tensor, **options: Any) -> Tensor:
        with self._shortcuts.for_any_length() if self._shortcuts else contextlib.nullcontext():
            return self._model(input_ids=tokens, **options).logits

    def _warm_up(self, rounding: Rounding | None = None) -> None:
        """Compiles, captures and checks the step. `rounding` is the cache's, if it has any."""
        with blaming_the_model():
            first, *later = (tokens := trial_tokens(self._model)).split(1, dim=1)
            self.start(first)
            self._run()  # compiles its kernels
            if self._token.is_cuda:
                self._capture()
            self.start(first)
            found = torch.cat([self.step(token).clone() for token in later])
            self.error, is_rounding = compare(self._model, tokens, found, rounding)
        if not is_rounding:
            raise NoGraphError(f"its step is wrong by {self.error:.2g}, against transformers' own")

    def _capture(self) -> None:
        with torch.cuda.device(self._token.device), contextlib.ExitStack() as stack:
            # Tried first, since a capture that fails leaves the device in a poor state.
            if self._waits():
                stack.enter_context(internals.gathering_experts(self._model))
                if self._waits():
                    raise NoGraphError("its step reads a value on the host")
            graph = torch.cuda.CUDAGraph()
            with capturing(graph, torch.cuda.Stream()):
                self._output = self._run()
        self._graph = graph

    def _waits(self) -> bool:
        """Whether a step makes the host wait for the GPU."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            self._run()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode(before)
        return False


class Stepper(Steps):
    """For up to `length` tokens, over a static cache of transformers'."""

    def __init__(self, model: Any, length: int, takes_shortcuts: bool = True) -> None:
        if not internals.has_static_shapes(model):
            raise NoGraphError(f"{type(model).__name__} does not run on a static cache")
        if kind := internals.other_state(model):
            raise NoGraphError(f"it has layers of {kind!r}")
        super().__init__(model, takes_shortcuts)
        self._cache_argument = internals.cache_argument(model)
        self._windows = internals.attention_windows(model)
        length = ceil_div(length, _CACHE_MULTIPLE) * _CACHE_MULTIPLE
        self._slots = torch.arange(length, device=model.device).view(1, 1, 1, length)
        self._cache: Any = None
        self._warm_up()

    def start(self, prompt: Tensor) -> Tensor:
        # It needs no mask, and so gets flash attention.
        grown = import_transformers().DynamicCache()
        logits = self._logits(prompt, grown, logits_to_keep=1)
        if self._cache is None:
            sizes = len(grown.layers), self._slots.numel()
            self._cache = internals.fixed_cache(*sizes, self._position[0])
        for fixed, layer in zip(self._cache.layers, grown.layers, strict=True):
            fixed.fill(layer.keys, layer.values)
        self._position.fill_(prompt.shape[1])
        return logits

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
        return self._forward(tokens, use_cache=True, **options)[:, -1]


@contextlib.contextmanager
def blaming_the_model() -> Iterator[None]:
    """One that wants another mask or cache fails in any way, and so may a capture."""
    try:
        yield
    except NoGraphError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise NoGraphError(f"its step fails ({type(error).__name__}: {reason})") from error
