"""`scalemul generate`: loads or quantizes a language model, runs it and reports what that took."""

import sys
import time
from typing import Any

import torch

from scalemul._checkpoints.reading import open_checkpoint
from scalemul._errors import FormatError
from scalemul._formats.tensor_format import as_scaled_format
from scalemul._models.library import import_transformers, model_config
from scalemul._models.loading import load_model
from scalemul._models.source import AS_STORED
from scalemul._ops.act import act_name
from scalemul._targets import as_target
from scalemul._tools.device import checked_device
from scalemul._tools.generate.decoding import choosing_attention, decode
from scalemul._tools.generate.report import (
    describe_layers,
    describe_memory,
    recording_kernels,
    tally,
)
from scalemul._tools.generate.stepping import NoGraphError, Stepper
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
) -> None:
    """Prints the greedy continuation of `prompt`, then the memory, speed and kernels.

    With no `format` or `act`, a quantized checkpoint runs as it is stored.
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
    checkpoint = open_checkpoint(model)
    config = model_config(checkpoint)
    tokenizer = load_tokenizer(checkpoint, config)
    tokens = encode(tokenizer, prompt).to(where)
    check_tokens(config, tokens, max_new_tokens)
    network = load_model(
        checkpoint,
        where,
        torch.float16 if config.dtype == torch.float16 else torch.bfloat16,
        format or (None if checkpoint.dialect else DEFAULT_FORMAT),
        AS_STORED if act is None else None if act == WEIGHT_ONLY else act,
        model_class=transformers.AutoModelForCausalLM,
        progress=sys.stderr.isatty(),
    )

    # The warm-up meets every shape of product that the timed run will, so all compiles are in it.
    start = time.perf_counter()
    with recording_kernels(network) as passes:
        decode(network, None, tokens, min_new_tokens=2, max_new_tokens=2)
    stepper, manner = _stepper_for(network, tokens.shape[1] + max_new_tokens)
    warm_up, start = time.perf_counter() - start, time.perf_counter()
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    limits: dict[str, Any] = {"max_new_tokens": max_new_tokens}
    if strings := network.generation_config.stop_strings:
        limits["stopping_criteria"] = [transformers.StopStringCriteria(tokenizer, strings)]
    count = len(decode(network, stepper, tokens, streamer, **limits))
    seconds = time.perf_counter() - start

    print(
        f"\nModel    {model}: {describe_layers(network)}, on {as_target(where)}"
        f"\nMemory   {describe_memory(network)}"
        f"\nSpeed    {count / seconds:.1f} tokens a second: {count} in {seconds:.2f} s{manner}, "
        f"counting the prompt's pass but not {warm_up:.2f} s of warm-up"
        f"\nKernels  prompt ({tokens.shape[1]} tokens): {tally(passes[0])}"
        f"\n         each new token: {tally(passes[-1])}"
    )


def _stepper_for(network: Any, length: int) -> tuple[Stepper | None, str]:
    """And the words that say how it decodes."""
    if network.device.type != "cuda":
        return None, ""
    try:
        with torch.inference_mode(), choosing_attention():
            return Stepper(network, length), " under a CUDA graph"
    except NoGraphError as reason:
        return None, f" with no CUDA graph, since {reason}"
