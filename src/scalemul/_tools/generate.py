"""`scalemul generate`: quantizes a language model, runs it and reports what that took."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.attention import SDPBackend, sdpa_kernel

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import as_scaled_format
from scalemul._models.quantizing import quantize_model
from scalemul._ops.act import act_name
from scalemul._ops.queries import explain
from scalemul._targets import as_target
from scalemul._tools.dense_checkpoint import import_transformers, load_dense_model
from scalemul._tools.device import checked_device
from scalemul.nn import QuantLinear

MIB = 1 << 20

# cuDNN's attention is left out: it plans anew for each length of the cache, so for every token.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def generate(
    model: str,
    format: str,
    prompt: str,
    *,
    act: str | None = None,
    max_new_tokens: int = 64,
    device: str | None = None,
) -> None:
    """Prints the greedy continuation of `prompt`, then the memory, speed and kernels."""
    as_scaled_format(format)
    act_name(act)
    if max_new_tokens < 1:
        raise FormatError(f"max_new_tokens is {max_new_tokens}; expected 1 or more")
    if not prompt:
        raise FormatError("prompt is empty; expected some text")
    where = checked_device(device)
    network, tokenizer = load_dense_model(model)
    tokens = _encode(tokenizer, prompt).to(where)
    prompt_length = tokens.shape[1]
    _check_length(network.config, prompt_length, max_new_tokens)
    dense_bytes = _weight_bytes(network)
    # In this order the GPU never holds dense weights.
    quantize_model(network, format, act=act).to(where)

    # The warm-up meets every shape of product that the timed run will, so all compiles are in it.
    with _recording_kernels(network) as passes:
        _, warm_up = _run(network, tokens, min_new_tokens=2, max_new_tokens=2)
    streamer = import_transformers().TextStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True
    )
    count, seconds = _run(network, tokens, max_new_tokens=max_new_tokens, streamer=streamer)

    layers = sum(isinstance(module, QuantLinear) for module in network.modules())
    quantized_bytes = _weight_bytes(network)
    saved = dense_bytes - quantized_bytes
    formats = format if act is None else f"{format} with act={act}"
    print(
        f"\nModel    {model}: {layers} layers in {formats}, on {as_target(where)}"
        f"\nMemory   {dense_bytes / MIB:.1f} MiB -> {quantized_bytes / MIB:.1f} MiB of weights: "
        f"{saved / MIB:.1f} MiB saved ({saved / dense_bytes:.0%})"
        f"\nSpeed    {count / seconds:.1f} tokens a second: {count} in {seconds:.2f} s, counting "
        f"the prompt's pass but not {warm_up:.2f} s of warm-up"
        f"\nKernels  prompt ({prompt_length} tokens): {_tally(passes[0])}"
        f"\n         each new token: {_tally(passes[-1])}"
    )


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


def _weight_bytes(network: Module) -> int:
    return sum(tensor.nbytes for tensor in chain(network.parameters(), network.buffers()))


def _run(network: Any, tokens: Tensor, **options: Any) -> tuple[int, float]:
    """The number of new tokens, and the seconds that they took."""
    start = time.perf_counter()
    with torch.inference_mode(), sdpa_kernel(_ATTENTION):
        output = network.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            do_sample=False,
            num_beams=1,
            use_cache=True,
            return_dict_in_generate=False,
            **options,
        ).cpu()  # waits for the device
    return output.shape[1] - tokens.shape[1], time.perf_counter() - start


@contextlib.contextmanager
def _recording_kernels(network: Module) -> Iterator[list[Counter[str]]]:
    """Yields a list that gains, for each forward pass, the number of calls of each kernel."""
    passes: list[Counter[str]] = []

    # After the call, by when a kernel that failed to load has been passed over.
    def record(layer: QuantLinear, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if output.numel():  # an expert may get no tokens
            call = explain("matmul", a=inputs[0], b=layer.weight.T, act=layer.act)
            passes[-1][call.kernel if call.act is None else f"{call.kernel} ({call.act})"] += 1

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(network.register_forward_pre_hook(lambda *_: passes.append(Counter())))
        for module in network.modules():
            if isinstance(module, QuantLinear):
                hooks.enter_context(module.register_forward_hook(record))
        yield passes


def _tally(calls: Counter[str]) -> str:
    return ", ".join(f"{kernel} x {count}" for kernel, count in calls.most_common())
