"""The arguments of `scalemul quantize`."""

import argparse

from scalemul._checkpoints.writing.shards import DEFAULT_SHARD_SIZE


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "quantize",
        help="turn a dense checkpoint into a quantized one",
        description="Quantizes a transformers model's weights, a tensor at a time, and writes them "
        "with its tokenizer as a compressed-tensors checkpoint.",
        epilog="example: scalemul quantize HuggingFaceTB/SmolLM2-135M-Instruct out --format nvfp4",
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's name on the Hugging Face Hub, or its folder")
    add("out", metavar="OUT", help="the folder to write")
    add("--format", default="fp8_block", help="the format of the weights (default: %(default)s)")
    add(
        "--act",
        metavar="FORMAT",
        help="have loaders quantize the activations too, to a format such as fp8_group "
        "(default: weight-only)",
    )
    add(
        "--skip",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="modules to leave dense, such as lm_head or 'layers.0.*.down_proj'",
    )
    add("--device", help="where to quantize, such as cpu (default: the GPU if there is one)")
    add("--overwrite", action="store_true", help="replace the checkpoint that OUT holds")
    add(
        "--max-shard-size",
        default=DEFAULT_SHARD_SIZE,
        metavar="SIZE",
        help="the size of a file, and of what is held in memory (default: %(default)s)",
    )
    add("--json", action="store_true", help="print JSON, with every layer's error")


def _run(arguments: argparse.Namespace) -> int:
    from scalemul._tools.quantize import quantize_checkpoint

    quantize_checkpoint(
        arguments.model,
        arguments.out,
        arguments.format,
        act=arguments.act,
        skip=arguments.skip,
        device=arguments.device,
        overwrite=arguments.overwrite,
        max_shard_size=arguments.max_shard_size,
        as_json=arguments.json,
    )
    return 0
