"""Compares a step with transformers' own, since a graph runs none of the model's Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scalemul._tools.generate import internals

Rounding = Callable[[Tensor], Tensor]  # what a cache makes of keys or values

_TRIAL_LENGTH = 6
_NUDGE = 2**-7  # one place of a BF16 number
_SMALL_ERROR, _MARGIN = 0.02, 4


def trial_tokens(model: Any) -> Tensor:
    """One sequence, from inside the vocabulary: special tokens lie at its ends."""
    words = model.config.get_text_config().vocab_size
    return (words // 4 + 3 * torch.arange(_TRIAL_LENGTH, device=model.device)[None]) % words


def compare(
    model: Any, tokens: Tensor, found: Tensor, rounding: Rounding | None = None
) -> tuple[float, bool]:
    """The error of the logits after each token but the first, and whether rounding explains it.

    How much it can depends on the model's depth and on how coarse its activations are, so that is
    measured: by how far the logits move when the embeddings change in their last place, and the
    keys and values by `rounding`.
    """
    expected = _own_logits(model, tokens)
    if (error := _distance(found, expected)) <= _SMALL_ERROR:
        return error, True
    with model.get_input_embeddings().register_forward_hook(_nudged):
        return error, error <= _MARGIN * _distance(_own_logits(model, tokens, rounding), expected)


def _own_logits(model: Any, tokens: Tensor, rounding: Rounding | None = None) -> Tensor:
    cache = {internals.cache_argument(model): internals.own_cache(model, rounding)}
    steps = (model(input_ids=token, use_cache=True, **cache) for token in tokens.split(1, dim=1))
    return torch.cat([step.logits[:, -1] for step in steps])[1:]


def _nudged(module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
    thirds = torch.arange(embeddings.shape[-1], device=embeddings.device) % 3 - 1
    return (embeddings * (1 + _NUDGE * thirds)).to(embeddings.dtype)


def _distance(found: Tensor, expected: Tensor) -> float:
    """The median step's, since one rounding can send a token to another expert."""
    found, expected = found.float(), expected.float()
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())
