"""The arguments of `scalemul bench`."""

import argparse
import functools
from pathlib import Path

from scalemul._cli.arguments import count, shape
from scalemul._cli.bench_dispatch import run
from scalemul._tools.bench.attention.cases import ATTENTION
from scalemul._tools.bench.experts.settings import (
    DEFAULT_FORMAT,
    EXPERT_SUITES,
    ROUTINGS,
    Sizes,
)
from scalemul._tools.bench.model.report import SUITE as MODEL_SUITE
from scalemul._tools.bench.products.settings import LAYOUTS, PREPARED, WIDE_SHAPES, WIDE_TOKENS
from scalemul._tools.bench.quantizers import STANDARD_SHAPE
from scalemul._tools.bench.settings import STANDARD_SHAPES, STANDARD_TOKENS
from scalemul._tools.bench.suites import GROUPS, SUITES
from scalemul._tools.bench.training.settings import TRAINING_SUITES
from scalemul._training.recipes import RECIPES

_LONE_SUITES = (*EXPERT_SUITES, MODEL_SUITE, *TRAINING_SUITES)


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "bench",
        help="time scalemul against cuBLAS and the peers that are installed",
        description="Times Y[M, N] = X[M, K] @ W[N, K].T: scalemul, cuBLAS in BF16, PyTorch's "
        "8-bit products, and Humming and DeepGEMM if they are installed. Each result is checked, "
        "then timed in a CUDA graph with a cold L2 cache. Exits with 1 if a scalemul kernel fails "
        "or is wrong.",
        epilog="example: scalemul bench --shape 8192x4096 --tokens 1 32 --kernel triton",
    )
    parser.set_defaults(run=functools.partial(run, parser))
    add = parser.add_argument
    add("--format", help=f"the format of the weights (default: {DEFAULT_FORMAT})")
    add("--act", metavar="FORMAT", help="quantize X inside each call, to a format or `auto`")
    add("--product-only", action="store_true", help="quantize X to --act before the timing")
    add(
        "--layout",
        choices=LAYOUTS,
        help="scalemul's weight: after prepare(), as stored, or both "
        f"(default: {PREPARED}, or the suite's own)",
    )
    add(
        "--against",
        action="append",
        metavar="FORMAT",
        help="also time scalemul on the weight in this format, as a rival; repeatable",
    )
    add(
        "--suite",
        action="extend",
        nargs="+",
        metavar="NAME",
        help=f"run these in place of one format: {', '.join([*SUITES, *GROUPS])}; repeatable. "
        f"Or one of {', '.join(_LONE_SUITES)}, alone",
    )
    add(
        "--model",
        metavar="NAME",
        help=f"for the {MODEL_SUITE} suite: a folder or Hub name whose config gives the shape "
        "(default: Llama-3-8B's)",
    )
    add(
        "--layer",
        type=_layer,
        action="extend",
        nargs="+",
        metavar="ExTxHxI[:FORMAT]",
        help="for an expert or training suite: experts x top-k x hidden x intermediate; repeatable",
    )
    add(
        "--routing",
        choices=ROUTINGS,
        action="extend",
        nargs="+",
        help="for an expert suite: how tokens choose their experts",
    )
    add(
        "--recipe",
        action="extend",
        nargs="+",
        metavar="NAME",
        help=f"for a training suite; repeatable (default: {' '.join(RECIPES)})",
    )
    add(
        "--case",
        action="extend",
        nargs="+",
        metavar="KIND:SIZES",
        help=f"for the {ATTENTION} suite, such as decode:32x8192 or prefill:4x4096:64; repeatable",
    )
    add(
        "--no-peers",
        action="store_true",
        help="leave Humming and DeepGEMM out of an expert suite, or torchao out of a training one",
    )
    shapes = " ".join(f"{n}x{k}" for n, k in STANDARD_SHAPES)
    add(
        "--shape",
        type=shape,
        action="extend",
        nargs="+",
        metavar="NxK",
        help=f"the weight's outputs x inputs; repeatable (default: {shapes})",
    )
    add(
        "--tokens",
        type=count,
        action="extend",
        nargs="+",
        metavar="M",
        help=f"the rows of X (default: {' '.join(map(str, STANDARD_TOKENS))})",
    )
    add(
        "--wide",
        action="store_true",
        help=f"default to {len(WIDE_SHAPES)} shapes at {len(WIDE_TOKENS)} values of M",
    )
    add(
        "--spaced",
        action="store_true",
        help="also time each product with a small ordinary kernel before every call",
    )
    add(
        "--invariant",
        action="store_true",
        help="also time a product or the experts inside batch_invariant(), and give its cost",
    )
    add(
        "--quantizer-shape",
        type=shape,
        metavar="NxK",
        help="what the quantizers suite reads (default: {}x{})".format(*STANDARD_SHAPE),
    )
    add(
        "--kernel",
        action="append",
        metavar="NAME",
        help="also time scalemul with this kernel forced, such as triton; repeatable",
    )
    add("--device", help="such as cuda:1, or cpu to time by wall clock (default: the GPU)")
    add("--jobs", type=count, metavar="N", help="processes that compile ahead; 1 starts none")
    add("--save", type=Path, metavar="FILE", help="also write the report to a JSON file")
    add("--json", action="store_true", help="print JSON instead of the tables")
    add("--plot", type=Path, metavar="FILE", help="chart the ratios in a .png, .svg or .pdf file")
    add("--load", type=Path, metavar="FILE", help="time nothing: print and --plot a saved report")


def _layer(text: str) -> tuple[Sizes, str | None]:
    sizes, _, format = text.partition(":")
    try:
        experts, top_k, hidden, intermediate = map(count, sizes.lower().split("x"))
    except (ValueError, argparse.ArgumentTypeError):
        message = f"got {text!r}; expected four sizes of 1 or more, such as 32x4x2880x2880:mxfp4"
        raise argparse.ArgumentTypeError(message) from None
    return (experts, top_k, hidden, intermediate), format or None
