"""The arguments of `scalemul bench`."""

import argparse
from pathlib import Path

from scalemul._cli.arguments import add_format, count, shape
from scalemul._tools import bench
from scalemul._tools.bench.settings import STANDARD_SHAPES, STANDARD_TOKENS


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "bench",
        help="time scalemul against cuBLAS and the peers that are installed",
        description="Times Y[M, N] = X[M, K] @ W[N, K].T with BF16 activations: scalemul, cuBLAS "
        "on a BF16 weight, and Humming if it is installed. Each result is checked, then timed in "
        "a CUDA graph with a cold L2 cache. Exits with 1 if a scalemul kernel fails or is wrong.",
        epilog="example: scalemul bench --shape 8192x4096 --tokens 1 32 --kernel triton",
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add_format(parser)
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
        "--kernel",
        action="append",
        metavar="NAME",
        help="also time scalemul with this kernel forced, such as triton; repeatable",
    )
    add("--device", help="such as cuda:1, or cpu to time by wall clock (default: the GPU)")
    add("--json", action="store_true", help="print JSON instead of the tables")
    add("--plot", type=Path, metavar="FILE", help="chart the ratios in a .png, .svg or .pdf file")


def _run(arguments: argparse.Namespace) -> int:
    bench.bench(
        arguments.format,
        arguments.shape or STANDARD_SHAPES,
        arguments.tokens or STANDARD_TOKENS,
        kernels=arguments.kernel or (),
        device=arguments.device,
        as_json=arguments.json,
        plot=arguments.plot,
    )
    return 0
