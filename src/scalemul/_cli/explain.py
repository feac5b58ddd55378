"""The arguments of `scalemul explain`."""

import argparse

from scalemul._cli.arguments import LAYOUT_HELP, ROLES, count
from scalemul._cli.target_arguments import TARGET_HELP, add_versions, described_target
from scalemul._kernels.attention.rope_problem import STYLES
from scalemul._ops.queries import QUERIES, ROUND_SIZE
from scalemul._ops.query_attention import HEAD_DIM, HEADS, KV_HEADS, LENGTH, PAGE_SIZE
from scalemul._ops.query_experts import EXPERTS, TOP_K
from scalemul._selection.expert_problems import ACTIVATIONS, GROUPED_K
from scalemul._targets.instruction import FAMILIES
from scalemul._tools.query.explain import explain
from scalemul._tools.query.names import usual_text

_DEFAULT = " (default: %(default)s)"
_SIZES = {
    "m": "tokens: the rows of a or q (default: 1)",
    "n": f"outputs: the rows of a weight; moe's intermediate size (default: {ROUND_SIZE})",
    "k": f"inputs: the length of each sum; moe's hidden size (default: {ROUND_SIZE})",
}
_ATTENTION_COUNTS = {
    "heads": f"query heads (default: {HEADS})",
    "kv_heads": f"heads of keys and values (default: {KV_HEADS})",
    "head_dim": f"the size of a head (default: {HEAD_DIM})",
    "sequences": "that share the tokens (default: 1, or with pages one for each: decode)",
    "length": f"the keys of a sequence (default: its tokens; with pages {LENGTH})",
    "page_size": f"the slots of a page (default: {PAGE_SIZE}; rope has no dense cache without it)",
    "window": "the keys of a sliding window",
    "width": "the part of a head that rope turns (default: all)",
}
_ATTENTION_FLAGS = {
    "sinks": "with attention sinks",
    "return_lse": "with the log-sum-exp",
    "inplace": "for rope, in place",
}
# The arguments that the queries take under the same names.
_CALL = (
    *(*_SIZES, *ROLES, "experts", "top_k", "activation", "act", "instruction"),
    *(*_ATTENTION_COUNTS, *_ATTENTION_FLAGS, "logit_cap", "style", "causal"),
)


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
    for role, operand in ROLES.items():
        meaning = f"the format of {operand} (default: {usual_text(role)})"
        add(f"--{role}", *["--format"] * (role == "b"), metavar="FORMAT", help=meaning)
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
    _add_attention(parser)
    add_versions(parser)


def _add_attention(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for the attention ops and rope").add_argument
    for name, meaning in _ATTENTION_COUNTS.items():
        add(f"--{name.replace('_', '-')}", type=count, metavar="COUNT", help=meaning)
    add("--logit-cap", type=float, metavar="CAP", help="with this cap on the scores")
    add("--style", help=f"for rope, one of {', '.join(STYLES)} (default: {STYLES[0]})")
    add("--no-causal", dest="causal", action="store_const", const=False, help="with later keys too")
    for name, meaning in _ATTENTION_FLAGS.items():
        add(f"--{name.replace('_', '-')}", action="store_const", const=True, help=meaning)


def _run(arguments: argparse.Namespace) -> int:
    has_kernel = explain(
        arguments.op,
        described_target(
            arguments.target, arguments, card=arguments.card, processors=arguments.processors
        ),
        layout=arguments.layout,
        out_dtype=arguments.out_dtype,
        kernel=arguments.kernel,
        expects_table=arguments.card is not None,
        as_json=arguments.json,
        **{name: getattr(arguments, name) for name in _CALL},
    )
    return 0 if has_kernel else 1
