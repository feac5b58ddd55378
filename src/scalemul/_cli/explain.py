"""The arguments of `scalemul explain`."""

import argparse

from scalemul._cli.arguments import LAYOUT_HELP, count
from scalemul._cli.target_arguments import TARGET_HELP, add_versions, described_target
from scalemul._ops.queries import ROUND_SIZE
from scalemul._targets.instruction import FAMILIES
from scalemul._tools.query.explain import explain

_DEFAULT = " (default: %(default)s)"
_SIZES = {
    "m": ("tokens: the rows of a", 1),
    "n": ("outputs: the rows of the weight", ROUND_SIZE),
    "k": ("inputs: the length of each sum", ROUND_SIZE),
}


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "explain",
        help="say which kernel a call gets on a card, and why no other does",
        description="Prints the kernel that a call gets, with its configuration and instruction, "
        "and each other kernel with its reason. A named target needs no GPU. Exits with 1 if no "
        "kernel takes the call.",
        epilog="example: scalemul explain --target sm_120 -m 64 -n 7168 -k 2048",
        allow_abbrev=False,  # --k is a size, so --ke should not be a kernel
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("op", nargs="?", default="matmul", metavar="OP", help="the operation" + _DEFAULT)
    add("--target", help=f"{TARGET_HELP} (default: this machine)")
    for size, (meaning, default) in _SIZES.items():
        add(f"-{size}", f"--{size}", type=count, default=default, help=meaning + _DEFAULT)
    add("--a", default="bf16", metavar="FORMAT", help="the format of the activations" + _DEFAULT)
    add(
        "--b",
        "--format",
        default="fp8_block",
        metavar="FORMAT",
        help="the format of the weight, such as bf16 or e5m2[64x64]" + _DEFAULT,
    )
    add("--act", metavar="FORMAT", help="quantize the activations first: a format, or auto")
    add("--layout", default="forward", help=LAYOUT_HELP + _DEFAULT)
    add(
        "--out-dtype", metavar="DTYPE", help="such as float32 (default: a dense operand's, or bf16)"
    )
    add("--kernel", metavar="NAME", help="ask for this kernel")
    add("--instruction", metavar="FAMILY", help=f"ask for one of {', '.join(FAMILIES)}")
    add("--card", metavar="NAME", help="use this card's tuned table, such as 'NVIDIA H200'")
    add(
        "--processors",
        type=count,
        metavar="COUNT",
        help="the card's SMs or compute units (default: those of the target's best-known card)",
    )
    add("--json", action="store_true", help="print JSON instead of the table")
    add_versions(parser)


def _run(arguments: argparse.Namespace) -> int:
    has_kernel = explain(
        arguments.op,
        described_target(
            arguments.target, arguments, card=arguments.card, processors=arguments.processors
        ),
        m=arguments.m,
        n=arguments.n,
        k=arguments.k,
        a=arguments.a,
        b=arguments.b,
        act=arguments.act,
        layout=arguments.layout,
        out_dtype=arguments.out_dtype,
        kernel=arguments.kernel,
        instruction=arguments.instruction,
        expects_table=arguments.card is not None,
        as_json=arguments.json,
    )
    return 0 if has_kernel else 1
