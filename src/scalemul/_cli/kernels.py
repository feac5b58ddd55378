"""The arguments of `scalemul kernels`."""

import argparse

from scalemul._cli.target_arguments import TARGET_HELP
from scalemul._tools.query.kernels import kernels


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "kernels",
        help="list the kernels, those of plugins too",
        description="Lists each op's registered kernels, best first, and any plugin that was "
        "skipped. A kernel is listed if one of its signatures passes every filter.",
        epilog="example: scalemul kernels --format fp8_block --target gfx942",
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("--op", help="only kernels of this op, such as matmul")
    add("--format", help="only kernels that take this format; fp8_block means either e4m3")
    add("--dtype", help="only kernels that take this storage dtype, such as float8_e4m3fnuz")
    add("--target", help=f"only kernels that can run there: {TARGET_HELP}")
    add("--json", action="store_true", help="print JSON instead of the list")


def _run(arguments: argparse.Namespace) -> int:
    kernels(
        op=arguments.op,
        format=arguments.format,
        dtype=arguments.dtype,
        target=arguments.target,
        as_json=arguments.json,
    )
    return 0
