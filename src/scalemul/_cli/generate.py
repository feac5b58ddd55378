"""The arguments of `scalemul generate`."""

import argparse

from scalemul._cli.arguments import count


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "generate",
        help="generate text with a quantized language model",
        description="Loads a quantized checkpoint, or quantizes a dense one, and streams its text. "
        "On a GPU each new token is one CUDA graph.",
        epilog="example: scalemul generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt Hello",
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's name on the Hugging Face Hub, or its folder")
    add("--prompt", required=True, metavar="TEXT", help="the text that the model is given")
    add(
        "--format",
        help="the format to quantize a dense checkpoint to (default: fp8_block); a quantized one "
        "runs as it is stored",
    )
    add(
        "--act",
        metavar="FORMAT",
        help="quantize the activations too: a format such as fp8_group, auto for only where "
        "that is faster, or none (default: as the checkpoint says)",
    )
    add(
        "--kv-format",
        metavar="FORMAT",
        help="run attention on a paged KV cache in fp8_row, fp8_tensor or the model's own bf16 or "
        "fp16 (default: transformers' own attention and cache)",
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
        kv_format=arguments.kv_format,
    )
    return 0
