"""Builds each model on the device, checks its captured step, and times it."""

import gc
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scalemul._errors import FormatError, ScalemulError
from scalemul._formats.tensor_format import as_scaled_format
from scalemul._models.glue import meta_model
from scalemul._models.library import blaming, config_of, import_transformers
from scalemul._models.quantizing import quantize_model
from scalemul._ops.act import act_name
from scalemul._tools.bench.files import check_report_file, write_report
from scalemul._tools.bench.model.report import SUITE, ModelReport, Run, Timing, model_table
from scalemul._tools.bench.report import header
from scalemul._tools.bench.settings import timed_device
from scalemul._tools.bench.timing import ROUNDS
from scalemul._tools.generate.decoding import choosing_attention, decode
from scalemul._tools.generate.report import weight_bytes
from scalemul._tools.generate.stepping import NoGraphError, Stepper
from scalemul._tools.versions import library_versions, package_version

STANDARD_RUNS = (("fp8_block", None), ("fp8_block", "auto"), ("mxfp4", None))
PROMPT_TOKENS, CONTEXT, NEW_TOKENS = 4096, 128, 128
_LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def bench_model(
    model: str | None = None,
    format: str | None = None,
    act: str | None = None,
    prompt_tokens: int = PROMPT_TOKENS,
    *,
    device: str | None = None,
    as_json: bool = False,
    save: Path | None = None,
) -> None:
    """`model` gives only a config. With no `format` or `act`, it times the standard runs."""
    runs = STANDARD_RUNS if format is None and act is None else ((format or "fp8_block", act),)
    for each, its_act in runs:
        as_scaled_format(each)
        act_name(its_act)
    check_report_file(save)
    where = timed_device(device)
    config = config_of(model) if model else import_transformers().LlamaConfig(**_LLAMA_3_8B)
    name = model or "Llama-3-8B's shape"
    context, count = min(CONTEXT, prompt_tokens), max(2, min(NEW_TOKENS, prompt_tokens))
    _check_fits(name, config, max(prompt_tokens, context + count), where)
    report = ModelReport(
        **header(
            where, library_versions(where) | {"transformers": package_version("transformers")}
        ),
        suite=SUITE,
        model=name,
        context=context,
        new_tokens=count,
        prompt_tokens=prompt_tokens,
        runs=[],
    )
    for each, its_act in (("bf16", None), *runs):
        try:
            report["runs"].append(_measure(config, each, its_act, where, report))
        except (NoGraphError, torch.OutOfMemoryError) as reason:
            raise ScalemulError(f"cannot time {name} in {each}: {reason}") from None
        gc.collect()  # so that the next model has the room
    print(json.dumps(report, indent=1) if as_json else model_table(report), flush=True)
    if save:
        write_report(report, save)


def _check_fits(name: str, config: Any, length: int, device: torch.device) -> None:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit and 0 < limit < length:
        raise FormatError(
            f"the longest sequence would have {length} tokens; expected at most {limit}, the "
            "model's context. Give --tokens a smaller number"
        )
    with blaming(name, "a causal language model's config.json"):
        causal = import_transformers().AutoModelForCausalLM
        needed = weight_bytes(meta_model(causal, config, dtype=torch.bfloat16))
    if device.type == "cuda" and needed > (free := torch.cuda.mem_get_info(device)[0]):
        raise ScalemulError(
            f"{name} takes {needed / 2**30:.1f} GiB in BF16; expected at most the "
            f"{free / 2**30:.1f} GiB that are free. Give --model a smaller one"
        )


def _measure(config: Any, format: str, act: str | None, device: torch.device, report: Any) -> Run:
    transformers = import_transformers()
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config = transformers.GenerationConfig()  # no token ends the text
    if format != "bf16":
        quantize_model(model, format, act=act)
    words = config.get_text_config().vocab_size
    prompt = torch.randint(words, (1, report["prompt_tokens"]), device=device)
    context, count = prompt[:, : report["context"]], report["new_tokens"]

    errors, timings = [], []
    with torch.inference_mode(), choosing_attention():
        for takes_shortcuts in (True, False):
            stepper = Stepper(model, context.shape[1] + count, takes_shortcuts)
            errors.append(stepper.error)
            token_ms = _token_ms(model, stepper, context, count)
            stepper = Stepper(model, prompt.shape[1] + 1, takes_shortcuts)
            timings.append(Timing(token_ms=token_ms, prompt_ms=_prompt_ms(stepper, prompt)))
    held, (fused, plain) = weight_bytes(model), timings
    return Run(
        format=format, act=act, weight_bytes=held, error=max(errors), fused=fused, plain=plain
    )


class _Stopwatch:
    """A streamer, which is given the prompt and then each token as the host learns of it."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _token_ms(model: Any, stepper: Stepper, context: Tensor, count: int) -> float:
    def run() -> float:
        decode(model, stepper, context, watch := _Stopwatch(), max_new_tokens=count)
        _, first, *later = watch.times
        return (later[-1] - first) / len(later)

    return _median_ms(run)


def _prompt_ms(stepper: Stepper, prompt: Tensor) -> float:
    def run() -> float:
        start = time.perf_counter()
        stepper.start(prompt).argmax().item()  # waits for the device
        return time.perf_counter() - start

    return _median_ms(run)


def _median_ms(run: Callable[[], float]) -> float:
    run()  # compiles
    return 1e3 * statistics.median(run() for _ in range(ROUNDS))
