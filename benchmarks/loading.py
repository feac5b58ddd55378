"""How the time and the peak memory of `from_pretrained` grow with a model's size. Linux only.

    python benchmarks/loading.py --format fp8_block --times 1 2 5 10

Each size is the model with random weights and enough layers for that many times its size. It is
loaded from BF16 with `format=`, and then from the quantized checkpoint, each in a new process.
"""

import argparse
import copy
import ctypes
import gc
import json
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors import safe_open

import scalemul as sm

MIB = 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="fp8_block")
    parser.add_argument("--times", type=float, nargs="+", default=[1, 2, 5, 10])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    config, format = transformers.AutoConfig.from_pretrained(arguments.model), arguments.format
    # The workers are forks of a process that has imported these, and has done nothing else.
    workers = multiprocessing.get_context("forkserver")
    workers.set_forkserver_preload(
        ["scalemul", transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__module__]
    )

    rows = []
    for times in arguments.times:
        with tempfile.TemporaryDirectory() as scratch:
            for name, layers in (("small", 1), ("large", layers_for(config, times))):
                save(config, layers, format, Path(scratch, name))
            for source, its_format in (("bf16", format), (format, None)):
                folders = (Path(scratch, name, source) for name in ("small", "large"))
                with workers.Pool(1) as pool:
                    row = pool.apply(measure, (*folders, its_format, arguments.device))
                rows.append({"times": times, "source": source} | row)
    print(json.dumps(rows, indent=1) if arguments.json else table(rows))


def build(config, layers: int):
    config = copy.deepcopy(config)
    config.num_hidden_layers = layers
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def layers_for(config, times: float) -> int:
    one, two = (build(config, layers).num_parameters() for layers in (1, 2))
    whole = one + (config.num_hidden_layers - 1) * (two - one)
    return 1 + round((times * whole - one) / (two - one))


def save(config, layers: int, format: str, folder: Path) -> None:
    model = build(config, layers).to_empty(device="cpu")
    model.tie_weights()
    for parameter in model.parameters():
        parameter.data.uniform_(-0.05, 0.05)
    model.save_pretrained(folder / "bf16")
    sm.save_pretrained(sm.quantize_model(model, format), folder / format)


def measure(small: Path, large: Path, format: str | None, device: str) -> dict:
    """One layer is loaded first, so that imports and compiling count for neither figure."""
    sm.from_pretrained(small, format=format, device=device, progress=False)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the load could reuse that memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    if is_gpu := device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
    before, start = resident("VmRSS"), time.perf_counter()
    model = sm.from_pretrained(large, format=format, device=device, progress=False)
    if is_gpu:
        torch.cuda.synchronize(device)
    seconds, host = time.perf_counter() - start, resident("VmHWM") - before
    return {
        "seconds": seconds,
        "packed": sum(t.nbytes for t in (*model.parameters(), *model.buffers())),
        "largest": largest_tensor(large),
        "peak": torch.cuda.max_memory_allocated(device) if is_gpu else host,
        "host": host,
    }


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def largest_tensor(folder: Path) -> int:
    sizes = []
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            sizes += [file.get_tensor(name).nbytes for name in file.offset_keys()]
    return max(sizes)


def table(rows: list[dict]) -> str:
    lines = ["times  from        seconds  packed MiB  peak MiB  limit MiB  host MiB"]
    for row in rows:
        sizes = row["packed"], row["peak"], row["packed"] + 2 * row["largest"], row["host"]
        figures = "".join(f"{size / MIB:11.0f}" for size in sizes)
        lines.append(f"{row['times']:5g}  {row['source']:10}{row['seconds']:9.2f}{figures}")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
