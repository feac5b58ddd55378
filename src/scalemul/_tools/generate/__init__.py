"""`scalemul generate`: loads or quantizes a language model, runs it and reports what that took."""

import sys
import time
from typing import Any

import torch
from torch import Tensor

from scalemul._checkpoints.reading import open_checkpoint
from scalemul._errors import FormatError
from scalemul._formats.tensor_format import as_scaled_format
from scalemul._models.filling import AS_STORED
from scalemul._models.library import blaming, import_transformers, model_config
from scalemul._models.loading import load_model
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
    with open_checkpoint(model) as checkpoint:
        config = model_config(checkpoint)
        with blaming(model, "a tokenizer beside the model"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                checkpoint.folder, config=config, trust_remote_code=False
            )
        tokens = _encode(tokenizer, prompt).to(where)
        _check_length(config, tokens.shape[1], max_new_tokens)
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
    count = len(decode(network, stepper, tokens, streamer, max_new_tokens=max_new_tokens))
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


def _encode(tokenizer: Any, prompt: str) -> Tensor:
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt")["input_ids"]
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )["input_ids"]


def _check_length(config: Any, prompt_length: int, max_new_tokens: int) -> None:
    if prompt_length == 0:
        raise FormatError("prompt has no tokens; expected text that the model's tokenizer knows")
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit and 0 < limit < prompt_length + max_new_tokens:
        raise FormatError(
            f"prompt has {prompt_length} tokens and max_new_tokens is {max_new_tokens}; expected "
            f"at most {limit} in all, the model's context"
        )
