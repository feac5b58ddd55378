"""Greedy decoding, under the rules of the model's generation config."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from scalemul._tools.generate.stepping import Steps

# Over the generation config, which may ask for another search, or for a cache that transformers
# would compile the model for. Stop strings need the tokenizer, so they come as a criterion.
_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": None,
    "dola_layers": None,
    "prompt_lookup_num_tokens": None,
    "assistant_early_exit": None,
    "use_mtp": None,
    "token_healing": False,
    "use_cache": True,
    "cache_implementation": None,
    "stop_strings": None,
    "return_dict_in_generate": False,
}


def choosing_attention() -> AbstractContextManager[Any]:
    """Not cuDNN's: it plans anew for each length, which with a growing cache is each token."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(backends)


def decode(
    model: Any, stepper: Steps | None, prompt: Tensor, streamer: Any = None, **limits: Any
) -> Tensor:
    """The new tokens, on the CPU. With no stepper, transformers' own loop runs."""
    options: dict[str, Any] = _GREEDY | limits
    if stepper is not None:
        options["custom_generate"] = functools.partial(_loop, stepper, streamer)
    with torch.inference_mode(), choosing_attention():
        mask = torch.ones_like(prompt)
        tokens = model.generate(prompt, attention_mask=mask, streamer=streamer, **options)
    return tokens[0, prompt.shape[1] :].cpu()


def _loop(
    stepper: Steps,
    streamer: Any,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **_: Any,
) -> Tensor:
    """A step is launched before the host reads the token that feeds it, so the GPU never waits."""
    tokens, logits = input_ids, stepper.start(input_ids)
    while True:
        scores = logits_processor(tokens, logits.float())
        token = scores.argmax(-1, keepdim=True)
        tokens = torch.cat([tokens, token], dim=1)
        read = _reading(torch.cat([token[0], stopping_criteria(tokens, scores)]))
        if tokens.shape[1] < generation_config.max_length:
            logits = stepper.step(token)
        found, is_last = read().split(1)
        if streamer is not None:
            streamer.put(found)
        if is_last:
            break
    if streamer is not None:
        streamer.end()
    return tokens


def _reading(values: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. The result waits for that copy, and for nothing launched later."""
    if not values.is_cuda:
        return lambda: values
    copy, done = values.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record(torch.cuda.current_stream(values.device))

    def read() -> Tensor:
        done.synchronize()
        return copy

    return read
