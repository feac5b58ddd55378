"""The arguments of `scalemul tune`."""

import argparse
from pathlib import Path

from scalemul._cli.arguments import LAYOUT_HELP, count, shape
from scalemul._formats.tensor_format import DENSE_ELEMENTS
from scalemul._tools.bench.settings import STANDARD_TOKENS


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "tune",
        help="find the fastest kernel and tiles for your shapes, and store them for this card",
        description="Checks and times each configuration of each kernel on the given problems, "
        "and stores the best in this card's table, which later processes use. Exits with 1 if a "
        "kernel gives a wrong result.",
        epilog="example: scalemul tune --shape 4096x4096 4096x14336 --tokens 1 32 512",
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument_group("what to tune (one or more)").add_argument
    many = {"action": "extend", "nargs": "+", "default": []}
    add("--shape", type=shape, metavar="NxK", help="a weight's outputs x inputs", **many)
    add("--model", help="a model's folder or Hugging Face Hub name; only its config is read")
    add(
        "--shapes-file",
        type=Path,
        metavar="FILE",
        help="a CSV file with the columns m,n,k, or one that SCALEMUL_CAPTURE=FILE wrote",
        **many,
    )

    add = parser.add_argument_group("with --shape and --model").add_argument
    tokens = " ".join(map(str, STANDARD_TOKENS))
    add("--tokens", type=count, metavar="M", help=f"the rows of X (default: {tokens})", **many)
    add("--format", help="the format of the weights (default: fp8_block)")
    add(
        "--dtype",
        choices=list(DENSE_ELEMENTS),
        help="of the activations (default: bf16, or fp16 for an FP16 model)",
    )
    add(
        "--act",
        metavar="FORMAT",
        help="tune the products that run with this act=: a format such as fp8_group, or auto",
    )
    add("--layout", help=f"{LAYOUT_HELP} (default: forward, or as a model's layers would hold it)")

    add = parser.add_argument
    add("--kernel", action="append", metavar="NAME", help="search only this kernel; repeatable")
    add("--device", help="such as cuda:1, or cpu to time by wall clock (default: the GPU)")
    add("--dry-run", action="store_true", help="list the problems; compile and store nothing")
    add("--json", action="store_true", help="print JSON instead of text")


def _run(arguments: argparse.Namespace) -> int:
    from scalemul._tools.tune import tune
    from scalemul._tools.tune.sources import Sources

    sources = Sources(
        shapes=arguments.shape,
        model=arguments.model,
        files=arguments.shapes_file,
        tokens=arguments.tokens,
        format=arguments.format,
        dtype=arguments.dtype,
        act=arguments.act,
        layout=arguments.layout,
    )
    tune(
        sources,
        kernels=arguments.kernel or (),
        device=arguments.device,
        as_json=arguments.json,
        dry_run=arguments.dry_run,
    )
    return 0
