"""A language model's steps with its rotary embedding and attention on a paged cache."""

from typing import Any

import torch
from torch import Tensor

from scalemul._kernels.attention.heads import CACHE_FORMAT_NAMES
from scalemul._ops.quantize import quantize
from scalemul._tools.generate import internals
from scalemul._tools.generate.checking import trial_tokens
from scalemul._tools.generate.families import check_paging, refusal
from scalemul._tools.generate.paged_cache import PagedCache
from scalemul._tools.generate.stepping import NoGraphError, Steps, blaming_the_model

_PIECE = 8192  # tokens of a prompt in one pass, or its activations would outweigh the cache


class PagedStepper(Steps):
    """For up to `length` tokens. `no_graph` says why a GPU runs its steps without one."""

    def __init__(self, model: Any, length: int, kv_format: str) -> None:
        check_paging(model.config, kv_format, model.dtype)
        super().__init__(model, takes_shortcuts=True)
        self.cache = PagedCache(model, length, kv_format)
        self.no_graph: str | None = None
        try:
            # The trial is against "eager", since "sdpa" leaves out a logit cap.
            with blaming_the_model(), internals.attending_by(model, "eager"):
                # A first token's values are tiny, so these set the least fp8_tensor scales.
                self.start(trial_tokens(model))
                self._warm_up(_to_fp8 if kv_format in CACHE_FORMAT_NAMES else None)
        except NoGraphError as reason:
            raise refusal(model.config, str(reason)) from reason

    def start(self, prompt: Tensor) -> Tensor:
        first, *later = prompt.split(_PIECE, dim=1)
        self.clear()
        logits = self._pass(first, is_first=True)
        for piece in later:
            logits = self.extend(piece)
        return logits

    def clear(self) -> None:
        self._position.zero_()

    def extend(self, tokens: Tensor, kept: int = 1) -> Tensor:
        """The logits after the last `kept` of `tokens` [1, T], which see only what is stored."""
        return self._pass(tokens, kept)

    def rehearse(self, prompt: Tensor) -> None:
        """The passes of a prompt and of one step, with the Python that a graph would not run."""
        self.start(prompt)
        self._run()

    def _run(self) -> Tensor:
        return self._pass(self._token, is_step=True)

    def _pass(self, tokens: Tensor, kept: int = 1, **kind: bool) -> Tensor:
        positions = self._position + torch.arange(tokens.shape[1], device=tokens.device)
        # With no mask, transformers would search the positions on the host for packed sequences.
        inputs = {
            "position_ids": positions,
            "attention_mask": torch.ones_like(tokens, dtype=torch.bool),
        }
        with internals.replacing_attention(self._model, self.cache.attending(positions[0], **kind)):
            logits = self._forward(tokens, use_cache=False, logits_to_keep=kept, **inputs)
        self._position += tokens.shape[1]
        return logits[0]

    def _capture(self) -> None:
        try:
            with blaming_the_model():
                super()._capture()
        except NoGraphError as reason:
            self.no_graph = str(reason)


def _to_fp8(t: Tensor) -> Tensor:
    return quantize(t, "fp8_row").dequantize(t.dtype)
