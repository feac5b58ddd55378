"""The `scalemul` command. It parses arguments; the work is in `_tools`."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from scalemul._errors import ScalemulError
from scalemul._tools import bench
from scalemul._tools.bench.report import package_version
from scalemul._tools.bench.settings import STANDARD_SHAPES, STANDARD_TOKENS

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except ScalemulError as error:
        print("scalemul: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scalemul",
        description="Low-precision matrix products for PyTorch.",
        epilog="`scalemul COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"scalemul {package_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_generate(commands)
    _add_bench(commands)
    return parser


def _add_generate(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "generate",
        help="quantize a language model and generate text with it",
        description="Quantizes a transformers model's weights, then generates text with it.",
        epilog="example: scalemul generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt Hello",
    )
    parser.set_defaults(run=_generate)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's name on the Hugging Face Hub, or its folder")
    add("--prompt", required=True, metavar="TEXT", help="the text that the model is given")
    _add_format(parser)
    add(
        "--max-new-tokens",
        type=_count,
        default=64,
        metavar="N",
        help="the most tokens to generate (default: %(default)s)",
    )
    add("--device", help="such as cuda:1 or cpu (default: the GPU if there is one)")


def _add_bench(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "bench",
        help="time scalemul against cuBLAS and the peers that are installed",
        description="Times Y[M, N] = X[M, K] @ W[N, K].T with BF16 activations: scalemul, cuBLAS "
        "on a BF16 weight, and Humming if it is installed. Each result is checked, then timed in "
        "a CUDA graph with a cold L2 cache. Exits with 1 if a scalemul kernel fails or is wrong.",
        epilog="example: scalemul bench --shape 8192x4096 --tokens 1 32 --kernel triton",
    )
    parser.set_defaults(run=_bench)
    add = parser.add_argument
    _add_format(parser)
    shapes = " ".join(f"{n}x{k}" for n, k in STANDARD_SHAPES)
    add(
        "--shape",
        type=_shape,
        action="extend",
        nargs="+",
        metavar="NxK",
        help=f"the weight's outputs x inputs; repeatable (default: {shapes})",
    )
    add(
        "--tokens",
        type=_count,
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


def _add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format", default="fp8_block", help="the format of the weights (default: %(default)s)"
    )


def _count(text: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]{0,17}", text):
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a whole number of 1 or more")
    return int(text)


def _shape(text: str) -> tuple[int, int]:
    try:
        n, k = map(_count, text.lower().split("x"))
    except (ValueError, argparse.ArgumentTypeError):
        message = f"got {text!r}; expected NxK with sizes of 1 or more, such as 4096x14336"
        raise argparse.ArgumentTypeError(message) from None
    return n, k


def _generate(arguments: argparse.Namespace) -> int:
    from scalemul._tools.generate import generate

    generate(
        arguments.model,
        arguments.format,
        arguments.prompt,
        max_new_tokens=arguments.max_new_tokens,
        device=arguments.device,
    )
    return 0


def _bench(arguments: argparse.Namespace) -> int:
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
