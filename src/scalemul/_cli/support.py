"""The arguments of `scalemul support`."""

import argparse

from scalemul._cli.arguments import ROLES
from scalemul._cli.target_arguments import TARGET_HELP, add_versions, described_target
from scalemul._targets.table import GPUS
from scalemul._tools.query.names import usual_text
from scalemul._tools.query.support import support


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "support",
        help="print what each card can run, natively or by emulation",
        description="For each op, usual pair of formats and operand layout, prints the kernel that "
        "takes few tokens and many, and whether the hardware has the number types, or why no "
        "kernel does. A named target needs no GPU.",
        epilog="example: scalemul support --target sm_120 --cuda 12.6",
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add(
        "--target",
        action="extend",
        nargs="+",
        help=f"{TARGET_HELP}; repeatable (default: every listed GPU, and cpu)",
    )
    add("--op", help="only this op, such as moe, with all its usual pairs and layouts")
    add("--kernel", metavar="NAME", help="only what this kernel claims, and whether it takes it")
    for role, operand in ROLES.items():
        meaning = f"ask only about these formats of {operand} (else {usual_text(role)})"
        add(f"--{role}", action="extend", nargs="+", default=[], metavar="FORMAT", help=meaning)
    add("--json", action="store_true", help="print JSON, with every weight format and no merging")
    add_versions(parser)


def _run(arguments: argparse.Namespace) -> int:
    targets = [described_target(name, arguments) for name in arguments.target or (*GPUS, "cpu")]
    support(
        targets,
        op=arguments.op,
        kernel=arguments.kernel,
        as_json=arguments.json,
        **{role: getattr(arguments, role) for role in ROLES},
    )
    return 0
