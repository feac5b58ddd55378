"""Trains a small Llama from scratch under BF16 and under each recipe, and compares their losses.

    python benchmarks/convergence.py --save convergence.json --plot convergence.png
    python benchmarks/convergence.py --load convergence.json --plot convergence.png

Every run has FP32 parameters, BF16 autocast and the same batches of bytes, none of them twice. All
start from the same weights but a second BF16 run, which shows how much a seed matters. It exits
with 1 if a recipe's final training loss or held-out loss is over 2% from BF16's.
"""

import argparse
import ast
import math
import multiprocessing
import statistics
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F

import scalemul as sm
from scalemul._cli.arguments import count
from scalemul._tools.bench.chart import COLOURS, GREY, check_chart_file, save_figure
from scalemul._tools.bench.files import check_report_file, read_report, write_report
from scalemul._tools.bench.report import VERSION
from scalemul._tools.columns import aligned
from scalemul._tools.device import checked_device, device_name
from scalemul._tools.errors import describe
from scalemul._tools.versions import library_versions
from scalemul._training.recipes import RECIPES

BF16, RESEEDED = "bf16", "bf16, second seed"
LIMIT = 0.02
LOSSES = {"training": "training loss", "held_out": "held-out loss"}
NOT_PROSE = {"encodings", "site-packages", "test"}  # among the standard library's folders


class Setup(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    heads: int
    length: int  # of a sequence
    batch: int  # sequences
    steps: int
    held_out: int  # batches
    rate: float  # the learning rate at its peak


FULL = Setup(4, 512, 1408, 8, length=256, batch=16, steps=300, held_out=16, rate=5e-4)
SHORT = Setup(1, 160, 288, 2, length=32, batch=5, steps=50, held_out=4, rate=2e-3)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--recipe", nargs="+", choices=RECIPES, default=list(RECIPES))
    add("--text", type=Path, metavar="FILE", help="read as bytes (default: Python's documentation)")
    add("--short", action="store_true", help="a tiny model for a few steps, which suits a CPU")
    add("--steps", type=count, help=f"default: {FULL.steps}, or {SHORT.steps} with --short")
    add("--device", help="default: the GPU, if there is one")
    add("--jobs", type=count, help="runs at a time (default: all on a GPU, and 1 on a CPU)")
    add("--save", type=Path, metavar="FILE", help="write the report, with its curves, as JSON")
    add("--load", type=Path, metavar="FILE", help="take a saved report, and train nothing")
    add("--plot", type=Path, metavar="FILE", help="draw the curves in a .png, .svg or .pdf file")
    arguments = parser.parse_args(argv)
    try:
        if arguments.save:
            check_report_file(arguments.save)
        if arguments.plot:
            check_chart_file(arguments.plot)
        report = load(arguments.load) if arguments.load else measure(arguments)
        print(table(report), flush=True)
        if arguments.save:
            write_report(report, arguments.save)
        if arguments.plot and "curve" in report["runs"][BF16]:
            save_figure(chart(report), arguments.plot)
        faults = faults_of(report)
    except (sm.ScalemulError, OSError) as error:
        faults = [str(error)]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


def load(path: Path) -> dict:
    if "setup" not in (report := read_report(path)):
        raise sm.ScalemulError(f"{path} is another kind of report; expected one from --save")
    return report


def measure(arguments: argparse.Namespace) -> dict:
    setup, device = SHORT if arguments.short else FULL, checked_device(arguments.device)
    setup = setup._replace(steps=arguments.steps or setup.steps)
    text = read_text(arguments.text, setup)
    names = [BF16, RESEEDED, *dict.fromkeys(arguments.recipe)]
    jobs = arguments.jobs or (len(names) if device.type == "cuda" else 1)
    if jobs == 1:
        runs = [attempt(name, setup, text, device) for name in names]
    else:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            futures = [pool.submit(attempt, name, setup, text, device) for name in names]
        runs = [{"error": describe(e)} if (e := f.exception()) else f.result() for f in futures]
    return {
        "version": VERSION,
        "device": device_name(device),
        "libraries": library_versions(device) | {"Python": sys.version.split()[0]},
        "text": arguments.text.name if arguments.text else "Python's documentation",
        "setup": setup._asdict(),
        "runs": dict(zip(names, runs, strict=True)),
    }


def read_text(path: Path | None, setup: Setup) -> bytes:
    size = (setup.steps + setup.held_out) * setup.batch * setup.length + 1
    if path:
        with path.open("rb") as file:
            text = file.read(size)
    else:
        seen, text = set(), bytearray()
        for paragraph in python_paragraphs():
            if paragraph not in seen:  # or a held-out one might have been trained on
                seen.add(paragraph)
                text += paragraph.encode(errors="replace") + b"\n"
            if len(text) >= size:
                break
    if len(text) < size:
        raise sm.ScalemulError(
            f"the text has {len(text):,} bytes; expected {size:,}, so that none is read twice. "
            "Give a longer --text or fewer --steps"
        )
    return bytes(text[:size])


def python_paragraphs() -> Iterator[str]:
    for document in python_documents():
        yield from filter(None, (" ".join(part.split()) for part in document.split("\n\n")))


def python_documents() -> Iterator[str]:
    """The language reference, and then the standard library's docstrings. It imports none."""
    yield from topics.values()
    root, kinds = Path(sysconfig.get_path("stdlib")), (ast.Module, ast.ClassDef, ast.FunctionDef)
    for path in sorted([*root.glob("*.py"), *root.glob("*/*.py")]):
        if path.parent.name not in NOT_PROSE and path.is_file():
            nodes = ast.walk(ast.parse(path.read_bytes()))
            yield from (ast.get_docstring(node) or "" for node in nodes if isinstance(node, kinds))


def batches_of(text: bytes, setup: Setup) -> torch.Tensor:
    """Shuffled. Each sequence has one more byte, the last that is predicted."""
    codes = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()
    sequences = codes.unfold(0, setup.length + 1, setup.length)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    return sequences[order].view(-1, setup.batch, setup.length + 1)


def build(name: str, setup: Setup) -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(int(name == RESEEDED))
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=setup.hidden,
        intermediate_size=setup.intermediate,
        num_hidden_layers=setup.layers,
        num_attention_heads=setup.heads,
        num_key_value_heads=setup.heads // 2,
        max_position_embeddings=setup.length,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    if name in RECIPES:
        sm.convert_for_training(model, name)
    return model


def attempt(name: str, setup: Setup, text: bytes, device: torch.device) -> dict:
    """One run's failure leaves the others their figures."""
    try:
        return train(build(name, setup).to(device), batches_of(text, setup).to(device), setup)
    except Exception as error:
        return {"error": describe(error)}


def train(model: torch.nn.Module, batches: torch.Tensor, setup: Setup) -> dict:
    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(batch.device.type, torch.bfloat16):
            logits = model(batch[:, :-1]).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())

    def share_of_rate(step: int) -> float:
        """A linear warm-up over a fifth of the run, under a cosine that ends at zero."""
        warmth = min(1, 5 * (step + 1) / setup.steps)
        return warmth * (1 + math.cos(math.pi * step / setup.steps)) / 2

    optimizer = torch.optim.AdamW(model.parameters(), setup.rate, (0.9, 0.95), fused=True)
    schedule, losses = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_rate), []
    for batch in batches[: setup.steps]:
        loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad():
        held_out = torch.stack([loss_of(batch) for batch in batches[setup.steps :]])
    curve = [round(loss, 5) for loss in torch.stack(losses).tolist()]
    final = statistics.fmean(curve[-math.ceil(setup.steps / 10) :])
    return {"training": final, "held_out": held_out.mean().item(), "curve": curve}


def excess(report: dict, name: str, loss: str) -> float:
    """As a share of BF16's loss."""
    return report["runs"][name].get(loss, math.nan) / report["runs"][BF16].get(loss, math.nan) - 1


def faults_of(report: dict) -> list[str]:
    runs = report["runs"]
    return [f"{name} failed: {run['error']}" for name, run in runs.items() if "error" in run] or [
        f"{name}'s {title} is {share:+.2%} from BF16's; expected at most {LIMIT:.0%}"
        for name in runs
        for loss, title in LOSSES.items()
        if name in RECIPES and not abs(share := excess(report, name, loss)) <= LIMIT  # or NaN
    ]


def heading(report: dict) -> str:
    setup = Setup(**report["setup"])
    return (
        f"A {setup.layers}-layer Llama, {setup.hidden} wide, on {report['device']}\n"
        f"{setup.steps} steps of {setup.batch * setup.length} bytes of {report['text']}"
    )


def table(report: dict) -> str:
    rows = [["", *(cell for title in LOSSES.values() for cell in (title, "from BF16"))]]
    for name, run in report["runs"].items():
        pairs = [(f"{run.get(s, math.nan):.4f}", f"{excess(report, name, s):+.2%}") for s in LOSSES]
        rows.append([name, *pairs[0], *pairs[1]])
    return f"{heading(report)}\n{aligned(rows, left=(0,))}"


def chart(report: dict):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    losses, differences = figure.subplots(1, 2, sharex=True)
    window = math.ceil(report["setup"]["steps"] / 30)
    curves = {
        name: torch.tensor(run["curve"]).unfold(0, window, 1).mean(1)
        for name, run in report["runs"].items()
        if "curve" in run
    }
    colours = {BF16: "black", RESEEDED: GREY} | dict(zip(RECIPES, COLOURS, strict=False))
    for name, curve in curves.items():
        steps = range(window, window + len(curve))
        style = {"color": colours.get(name), "linestyle": ":" if name == RESEEDED else "-"}
        losses.plot(steps, curve.tolist(), label=name, linewidth=1.2, **style)
        differences.plot(steps, (100 * (curve / curves[BF16] - 1)).tolist(), linewidth=1.2, **style)
    differences.axhspan(-100 * LIMIT, 100 * LIMIT, color="#f0f0f0", zorder=0)
    losses.set_ylabel(f"training loss, nats a byte (mean of {window} steps)")
    differences.set_ylabel(f"difference from BF16, % (shaded: within {LIMIT:.0%})")
    for axes in (losses, differences):
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
    losses.legend(frameon=False)
    figure.suptitle(heading(report))
    return figure


if __name__ == "__main__":
    sys.exit(main())
