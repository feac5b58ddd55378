"""The arguments of `scalemul generate`."""

import argparse

from scalemul._cli.arguments import add_format, count


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "generate",
        help="quantize a language model and generate text with it",
        description="Quantizes a transformers model's weights, then generates text with it.",
        epilog="example: scalemul generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt Hello",
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's name on the Hugging Face Hub, or its folder")
    add("--prompt", required=True, metavar="TEXT", help="the text that the model is given")
    add_format(parser)
    add(
        "--act",
        metavar="FORMAT",
        help="quantize the activations too: a format such as fp8_group, or auto for only where "
        "that is faster (default: leave them as they are)",
    )
    add(
        "--max-new-tokens",
        type=count,
        default=64,
        metavar="N",
        help="the most tokens to generate (default: %(default)s)",
    )
    add("--device", help="such as cuda:1 or cpu (default: the GPU if there is one)")


def _run(arguments: argparse.Namespace) -> int:
    from scalemul._tools.generate import generate

    generate(
        arguments.model,
        arguments.format,
        arguments.prompt,
        act=arguments.act,
        max_new_tokens=arguments.max_new_tokens,
        device=arguments.device,
    )
    return 0
