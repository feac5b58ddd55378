"""`scalemul generate`: loads or quantizes a language model, runs it and reports what that took."""

import sys
import time
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._checkpoints.reading import open_checkpoint
from scalemul._errors import FormatError
from scalemul._formats.tensor_format import as_scaled_format
from scalemul._models.library import config_of, import_transformers, model_config
from scalemul._models.loading import load_model
from scalemul._models.source import AS_STORED
from scalemul._ops.act import act_name
from scalemul._targets import as_target
from scalemul._tools.device import checked_device
from scalemul._tools.generate.decoding import choosing_attention, decode
from scalemul._tools.generate.families import check_paging
from scalemul._tools.generate.paged_stepping import PagedStepper
from scalemul._tools.generate.report import (
    describe_cache,
    describe_layers,
    describe_memory,
    recording_kernels,
    tally,
)
from scalemul._tools.generate.stepping import NoGraphError, Stepper, Steps
from scalemul._tools.generate.tokenizing import check_tokens, encode, load_tokenizer

DEFAULT_FORMAT = "fp8_block"
WEIGHT_ONLY = "none"  # as an `act`


def generate(
    model: str,
    format: str | None,
    prompt: str,
    *,
    act: str | None = None,
    max_new_tokens: int = 64,
    device: str | None = None,
    kv_format: str | None = None,
) -> None:
    """Prints the greedy continuation of `prompt`, then the memory, speed and kernels.

    With no `format` or `act`, a quantized checkpoint runs as it is stored. With a `kv_format`,
    attention runs on a paged cache.
    """
    if format is not None:
        as_scaled_format(format)
    if act != WEIGHT_ONLY:
        act_name(act)
    if max_new_tokens < 1:
        raise FormatError(f"max_new_tokens is {max_new_tokens}; expected 1 or more")
    if not prompt:
        raise FormatError("prompt is empty; expected some text")
    where, transformers = checked_device(device), import_transformers()
    if kv_format is not None:
        settings = config_of(model)  # before any weight is downloaded
        check_paging(settings, kv_format, _dtype_of(settings))
    checkpoint = open_checkpoint(model)
    config = model_config(checkpoint)
    tokenizer = load_tokenizer(checkpoint, config)
    tokens = encode(tokenizer, prompt).to(where)
    check_tokens(config, tokens, max_new_tokens)
    network = load_model(
        checkpoint,
        where,
        _dtype_of(config),
        format or (None if checkpoint.dialect else DEFAULT_FORMAT),
        AS_STORED if act is None else None if act == WEIGHT_ONLY else act,
        model_class=transformers.AutoModelForCausalLM,
        progress=sys.stderr.isatty(),
    )

    # The warm-up meets every shape of product that the timed run will, so all compiles are in it.
    start, length = time.perf_counter(), tokens.shape[1] + max_new_tokens
    if kv_format is None:
        stepper, no_graph, passes = _warm_up(network, tokens, length)
    else:
        stepper, no_graph, passes = _warm_up_paged(network, tokens, length, kv_format)
    warm_up, start = time.perf_counter() - start, time.perf_counter()
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    limits: dict[str, Any] = {"max_new_tokens": max_new_tokens}
    if strings := network.generation_config.stop_strings:
        limits["stopping_criteria"] = [transformers.StopStringCriteria(tokenizer, strings)]
    count = len(decode(network, stepper, tokens, streamer, **limits))
    seconds = time.perf_counter() - start

    manner = f" with no CUDA graph, since {no_graph}" if no_graph else " under a CUDA graph"
    manner *= where.type == "cuda"
    *prompt_passes, token_pass = passes
    cache = describe_cache(stepper.cache) if isinstance(stepper, PagedStepper) else None
    print(
        f"\nModel    {model}: {describe_layers(network)}, on {as_target(where)}"
        f"\nMemory   {describe_memory(network)}"
        + (f"\nCache    {cache}" if cache else "")
        + f"\nSpeed    {count / seconds:.1f} tokens a second: {count} in {seconds:.2f} s{manner}, "
        f"counting the prompt's pass but not {warm_up:.2f} s of warm-up"
        f"\nKernels  prompt ({tokens.shape[1]} tokens): {tally(sum(prompt_passes, Counter()))}"
        f"\n         each new token: {tally(token_pass)}"
    )


def _dtype_of(config: Any) -> torch.dtype:
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16


class _Warm(NamedTuple):
    stepper: Steps | None  # or transformers' own loop runs
    no_graph: str | None  # why a GPU has none
    passes: list[Counter[str]]  # the kernels of the prompt's passes, then of one token's


def _warm_up(network: Any, prompt: Tensor, length: int) -> _Warm:
    with recording_kernels(network) as passes:
        decode(network, None, prompt, min_new_tokens=2, max_new_tokens=2)
    passes = [passes[0], passes[-1]]
    if network.device.type != "cuda":
        return _Warm(None, None, passes)
    try:
        with torch.inference_mode(), choosing_attention():
            return _Warm(Stepper(network, length), None, passes)
    except NoGraphError as reason:
        return _Warm(None, str(reason), passes)


def _warm_up_paged(network: Any, prompt: Tensor, length: int, kv_format: str) -> _Warm:
    with torch.inference_mode(), choosing_attention():
        stepper = PagedStepper(network, length, kv_format)
        with recording_kernels(network, stepper.cache) as passes:
            stepper.rehearse(prompt)
    return _Warm(stepper, stepper.no_graph, passes)
