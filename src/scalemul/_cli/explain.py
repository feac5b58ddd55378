"""The arguments of `scalemul explain`."""

import argparse

from scalemul._cli.arguments import LAYOUT_HELP, count
from scalemul._cli.target_arguments import TARGET_HELP, add_versions, described_target
from scalemul._ops.queries import QUERIES, ROUND_SIZE
from scalemul._ops.query_experts import EXPERTS, TOP_K
from scalemul._selection.expert_problems import ACTIVATIONS, GROUPED_K
from scalemul._targets.instruction import FAMILIES
from scalemul._tools.query.explain import explain
from scalemul._tools.query.names import USUAL_FORMATS

_DEFAULT = " (default: %(default)s)"
_SIZES = {
    "m": "tokens: the rows of a (default: 1)",
    "n": f"outputs: the rows of a weight; moe's intermediate size (default: {ROUND_SIZE})",
    "k": f"inputs: the length of each sum; moe's hidden size (default: {ROUND_SIZE})",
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
    parser.set_defaults(run=_run, m=1)
    add = parser.add_argument
    add(
        "op",
        nargs="?",
        default="matmul",
        metavar="OP",
        help=f"one of {', '.join(QUERIES)}" + _DEFAULT,
    )
    add("--target", help=f"{TARGET_HELP} (default: this machine)")
    for size, meaning in _SIZES.items():
        add(f"-{size}", f"--{size}", type=count, help=meaning)
    add(
        "--experts", type=count, metavar="COUNT", help=f"the groups or experts (default: {EXPERTS})"
    )
    add("--top-k", type=count, metavar="COUNT", help=f"the experts of a token (default: {TOP_K})")
    add("--activation", help=f"for moe, one of {', '.join(ACTIVATIONS)} (default: swiglu)")
    a, b = USUAL_FORMATS.values()
    add("--a", metavar="FORMAT", help=f"the format of the activations or logits (default: {a})")
    add(
        "--b",
        "--format",
        metavar="FORMAT",
        help=f"the format of the weight, such as bf16 or e5m2[64x64] (default: {b})",
    )
    add("--act", metavar="FORMAT", help="quantize the activations first: a format, or auto")
    add("--layout", help=f"{LAYOUT_HELP} (default: forward; weight_gradient for {GROUPED_K})")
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
        experts=arguments.experts,
        top_k=arguments.top_k,
        activation=arguments.activation,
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
