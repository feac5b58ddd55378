"""The arguments of `scalemul verify`."""

import argparse

from scalemul._cli.arguments import ROLES, count
from scalemul._errors import FormatError
from scalemul._ops.queries import QUERIES
from scalemul._targets.instruction import FAMILIES

MOST_PROBLEMS = 10**7


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "verify",
        help="check every kernel, plugins too, against float64",
        description="Runs each kernel on the signatures that it claims, or on a fixed sample if "
        "they are many, over hard shapes, views and values, and holds it to the accuracy contract. "
        "It also compares the device's quantizers with the CPU's. Exits with 1 if a check fails, a "
        "plugin is broken, or a named kernel, one of its signatures or the whole run got no check.",
        epilog="example: scalemul verify --kernel triton --format fp8_block",
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("--kernel", action="append", metavar="NAME", help="only this kernel, of any op; repeatable")
    ops = ", ".join(QUERIES)
    add("--op", action="append", help=f"only this op: {ops} or quantize; repeatable")
    add(
        "--format",
        action="append",
        help="only signatures with this format, such as fp8_block or e5m2[64x64]; repeatable",
    )
    for role, operand in ROLES.items():
        meaning = f"only signatures with this format of {operand}; repeatable"
        add(f"--{role}", action="append", metavar="FORMAT", help=meaning)
    add("--microscaled", action="store_true", help="only the run's MX and NVFP4 part")
    add("--instruction", metavar="FAMILY", help=f"force one of {', '.join(FAMILIES)}")
    add("--all", action="store_true", help="check every signature, and not a sample")
    add("--exhaustive", action="store_true", help="give every signature every case")
    add("--random", type=count, metavar="COUNT", help="check this many random problems instead")
    add("--seed", type=int, help="of the random problems (default: 0)")
    meaning = "check only the random problem of this number; repeatable"
    add("--problem", type=int, action="append", metavar="NUMBER", help=meaning)
    add("--device", help="such as cuda:1 or cpu (default: the GPU, if there is one)")
    add("--json", action="store_true", help="print JSON, with every failure, instead of the table")


def _run(arguments: argparse.Namespace) -> int:
    if arguments.random or arguments.problem:
        _run_random(arguments)
    elif arguments.seed is not None:
        raise FormatError("--seed is given alone; expected --random or --problem with it")
    else:
        _run_cases(arguments)
    return 0


def _run_random(arguments: argparse.Namespace) -> None:
    from scalemul._tools.verify.fuzz.run import verify_random

    for name in ("kernel", "format", *ROLES, "microscaled", "instruction", "all", "exhaustive"):
        if getattr(arguments, name):
            raise FormatError(f"--{name} is given for random problems; expected no filter but --op")
    if (arguments.random or 0) > MOST_PROBLEMS:
        raise FormatError(f"--random is {arguments.random}; expected at most {MOST_PROBLEMS}")
    indices = sorted(set(arguments.problem)) if arguments.problem else range(arguments.random)
    seed, ops = arguments.seed or 0, arguments.op or ()
    verify_random(indices, seed, ops, device=arguments.device, as_json=arguments.json)


def _run_cases(arguments: argparse.Namespace) -> None:
    from scalemul._tools.verify import verify
    from scalemul._tools.verify.claims import Scope

    scope = Scope(
        kernels=arguments.kernel or (),
        ops=arguments.op or (),
        formats=arguments.format or (),
        **{role: getattr(arguments, role) or () for role in ROLES},
        instruction=arguments.instruction,
        every_signature=arguments.all,
        exhaustive=arguments.exhaustive,
        microscaled=arguments.microscaled,
    )
    verify(scope, device=arguments.device, as_json=arguments.json)
