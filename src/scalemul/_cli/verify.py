"""The arguments of `scalemul verify`."""

import argparse

from scalemul._targets.instruction import FAMILIES


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "verify",
        help="check every kernel, plugins too, against float64",
        description="Runs each kernel on each signature that it claims, over hard shapes, views "
        "and values, and holds it to the accuracy contract. Exits with 1 if a kernel fails, a "
        "plugin is broken, or a named kernel, one of its signatures or the whole run got no check.",
        epilog="example: scalemul verify --kernel triton --format fp8_block",
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("--kernel", action="append", metavar="NAME", help="only this kernel; repeatable")
    add("--op", action="append", help="only kernels of this op, such as matmul; repeatable")
    add(
        "--format",
        action="append",
        help="only signatures with this format, such as fp8_block or e5m2[64x64]; repeatable",
    )
    add("--instruction", metavar="FAMILY", help=f"force one of {', '.join(FAMILIES)}")
    add(
        "--exhaustive",
        action="store_true",
        help="give every block shape every case, not only those that depend on it",
    )
    add("--device", help="such as cuda:1 or cpu (default: the GPU, if there is one)")
    add("--json", action="store_true", help="print JSON, with every failure, instead of the table")


def _run(arguments: argparse.Namespace) -> int:
    from scalemul._tools.verify import verify

    verify(
        kernels=arguments.kernel or (),
        ops=arguments.op or (),
        formats=arguments.format or (),
        instruction=arguments.instruction,
        exhaustive=arguments.exhaustive,
        device=arguments.device,
        as_json=arguments.json,
    )
    return 0
