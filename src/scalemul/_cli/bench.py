"""The arguments of `scalemul bench`."""

import argparse
import functools
from pathlib import Path

from scalemul._cli.arguments import count, shape
from scalemul._tools import bench
from scalemul._tools.bench.attention.cases import ATTENTION, checked_attention_settings
from scalemul._tools.bench.attention.run import bench_attention
from scalemul._tools.bench.experts.run import bench_experts
from scalemul._tools.bench.experts.settings import (
    DEFAULT_FORMAT,
    EXPERT_SUITES,
    ROUTINGS,
    Sizes,
    checked_expert_settings,
)
from scalemul._tools.bench.model.report import SUITE as MODEL_SUITE
from scalemul._tools.bench.model.run import PROMPT_TOKENS, bench_model
from scalemul._tools.bench.quantizers import STANDARD_SHAPE
from scalemul._tools.bench.settings import (
    LAYOUTS,
    PREPARED,
    STANDARD_SHAPES,
    STANDARD_TOKENS,
    WIDE_SHAPES,
    WIDE_TOKENS,
)
from scalemul._tools.bench.suites import GROUPS, QUANTIZERS, SUITES
from scalemul._tools.bench.training.run import bench_training
from scalemul._tools.bench.training.settings import (
    TRAINING_SUITES,
    checked_training_settings,
)
from scalemul._training.recipes import RECIPES

_LONE_SUITES = (*EXPERT_SUITES, MODEL_SUITE, *TRAINING_SUITES)


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "bench",
        help="time scalemul against cuBLAS and the peers that are installed",
        description="Times Y[M, N] = X[M, K] @ W[N, K].T: scalemul, cuBLAS in BF16, PyTorch's "
        "8-bit products, and Humming and DeepGEMM if they are installed. Each result is checked, "
        "then timed in a CUDA graph with a cold L2 cache. Exits with 1 if a scalemul kernel fails "
        "or is wrong.",
        epilog="example: scalemul bench --shape 8192x4096 --tokens 1 32 --kernel triton",
    )
    parser.set_defaults(run=functools.partial(_run, parser))
    add = parser.add_argument
    add("--format", help=f"the format of the weights (default: {DEFAULT_FORMAT})")
    add("--act", metavar="FORMAT", help="quantize X inside each call, to a format or `auto`")
    add("--product-only", action="store_true", help="quantize X to --act before the timing")
    add(
        "--layout",
        choices=LAYOUTS,
        help="scalemul's weight: after prepare(), as stored, or both "
        f"(default: {PREPARED}, or the suite's own)",
    )
    add(
        "--against",
        action="append",
        metavar="FORMAT",
        help="also time scalemul on the weight in this format, as a rival; repeatable",
    )
    add(
        "--suite",
        action="extend",
        nargs="+",
        metavar="NAME",
        help=f"run these in place of one format: {', '.join([*SUITES, *GROUPS])}; repeatable. "
        f"Or one of {', '.join(_LONE_SUITES)}, alone",
    )
    add(
        "--model",
        metavar="NAME",
        help=f"for the {MODEL_SUITE} suite: a folder or Hub name whose config gives the shape "
        "(default: Llama-3-8B's)",
    )
    add(
        "--layer",
        type=_layer,
        action="extend",
        nargs="+",
        metavar="ExTxHxI[:FORMAT]",
        help="for an expert or training suite: experts x top-k x hidden x intermediate; repeatable",
    )
    add(
        "--routing",
        choices=ROUTINGS,
        action="extend",
        nargs="+",
        help="for an expert suite: how tokens choose their experts",
    )
    add(
        "--recipe",
        action="extend",
        nargs="+",
        metavar="NAME",
        help=f"for a training suite; repeatable (default: {' '.join(RECIPES)})",
    )
    add(
        "--case",
        action="extend",
        nargs="+",
        metavar="KIND:SIZES",
        help=f"for the {ATTENTION} suite, such as decode:32x8192 or prefill:4x4096:64; repeatable",
    )
    add(
        "--no-peers",
        action="store_true",
        help="leave Humming and DeepGEMM out of an expert suite, or torchao out of a training one",
    )
    shapes = " ".join(f"{n}x{k}" for n, k in STANDARD_SHAPES)
    add(
        "--shape",
        type=shape,
        action="extend",
        nargs="+",
        metavar="NxK",
        help=f"the weight's outputs x inputs; repeatable (default: {shapes})",
    )
    add(
        "--tokens",
        type=count,
        action="extend",
        nargs="+",
        metavar="M",
        help=f"the rows of X (default: {' '.join(map(str, STANDARD_TOKENS))})",
    )
    add(
        "--wide",
        action="store_true",
        help=f"default to {len(WIDE_SHAPES)} shapes at {len(WIDE_TOKENS)} values of M",
    )
    add(
        "--spaced",
        action="store_true",
        help="also time each product with a small ordinary kernel before every call",
    )
    add(
        "--quantizer-shape",
        type=shape,
        metavar="NxK",
        help="what the quantizers suite reads (default: {}x{})".format(*STANDARD_SHAPE),
    )
    add(
        "--kernel",
        action="append",
        metavar="NAME",
        help="also time scalemul with this kernel forced, such as triton; repeatable",
    )
    add("--device", help="such as cuda:1, or cpu to time by wall clock (default: the GPU)")
    add("--jobs", type=count, metavar="N", help="processes that compile ahead; 1 starts none")
    add("--save", type=Path, metavar="FILE", help="also write the report to a JSON file")
    add("--json", action="store_true", help="print JSON instead of the tables")
    add("--plot", type=Path, metavar="FILE", help="chart the ratios in a .png, .svg or .pdf file")
    add("--load", type=Path, metavar="FILE", help="time nothing: print and --plot a saved report")


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    suites = arguments.suite or []
    if arguments.load:
        if given := _given(
            arguments, *(n for n in vars(arguments) if n not in ("run", "load", "plot"))
        ):
            parser.error(f"--load takes only --plot; leave out {given}")
        bench.redraw(arguments.load, arguments.plot)
        return 0
    is_lone = set(suites) == {ATTENTION} or any(name in _LONE_SUITES for name in suites)
    if is_lone and (given := _given(arguments, "wide", "spaced")):
        parser.error(f"--suite {suites[0]} takes no {given}")
    if set(suites) == {ATTENTION}:
        return _run_attention(parser, arguments)
    if arguments.case:
        parser.error(f"--case needs --suite {ATTENTION}, alone")
    if any(name in TRAINING_SUITES for name in suites):
        return _run_training(parser, arguments)
    if arguments.recipe:
        parser.error("--recipe needs --suite training")
    if MODEL_SUITE in suites:
        return _run_model(parser, arguments)
    if arguments.model:
        parser.error(f"--model needs --suite {MODEL_SUITE}")
    if any(name in EXPERT_SUITES for name in suites):
        return _run_experts(parser, arguments)
    return _run_products(parser, arguments)


def _run_products(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    suites = arguments.suite or ()
    if given := _given(arguments, "layer", "routing", "no_peers"):
        parser.error(f"{given} needs --suite {' or '.join(EXPERT_SUITES)}")
    has_quantizers = any(QUANTIZERS in GROUPS.get(name, [name]) for name in suites)
    if arguments.quantizer_shape and not has_quantizers:
        parser.error(f"--quantizer-shape needs --suite {QUANTIZERS}")
    shapes, tokens = (
        (WIDE_SHAPES, WIDE_TOKENS) if arguments.wide else (STANDARD_SHAPES, STANDARD_TOKENS)
    )
    cases = arguments.shape or shapes, arguments.tokens or tokens
    options = {
        "spaced": arguments.spaced,
        "kernels": arguments.kernel or (),
        "device": arguments.device,
        "jobs": arguments.jobs,
        "as_json": arguments.json,
        "save": arguments.save,
        "plot": arguments.plot,
    }
    format = DEFAULT_FORMAT if arguments.format is None else arguments.format
    act, product_only = arguments.act, arguments.product_only
    layout, against = arguments.layout, arguments.against or ()
    if not suites:
        options |= {"layout": layout or PREPARED, "against": against}
        bench.bench(format, *cases, act=act, product_only=product_only, **options)
    elif against:
        parser.error("a suite names its own rivals; leave out --against")
    elif act or product_only or format != DEFAULT_FORMAT:
        parser.error("a suite names its own formats; leave out --format, --act and --product-only")
    else:
        matrix = arguments.quantizer_shape or STANDARD_SHAPE
        bench.bench_suites(suites, *cases, quantizer_shape=matrix, layout=layout, **options)
    return 0


def _run_experts(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    suite, *others = dict.fromkeys(arguments.suite)
    if others:
        parser.error(f"{' and '.join(EXPERT_SUITES)} each run alone; leave out the other suites")
    unused = "shape", "act", "product_only", "layout", "quantizer_shape", "plot"
    if given := _given(arguments, *unused):
        parser.error(f"--suite {suite} takes no {given}")
    settings = checked_expert_settings(
        suite,
        layers=arguments.layer or (),
        format=arguments.format,
        tokens=arguments.tokens or (),
        routings=arguments.routing or (),
        kernels=arguments.kernel or (),
        against=arguments.against or (),
        with_peers=not arguments.no_peers,
        device=arguments.device,
    )
    bench_experts(settings, jobs=arguments.jobs, as_json=arguments.json, save=arguments.save)
    return 0


def _run_model(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if set(arguments.suite) != {MODEL_SUITE}:
        parser.error(f"{MODEL_SUITE} runs alone; leave out the other suites")
    unused = "shape", "product_only", "layout", "against", "kernel", "quantizer_shape", "plot"
    if given := _given(arguments, *unused, "layer", "routing", "no_peers", "jobs"):
        parser.error(f"--suite {MODEL_SUITE} takes no {given}")
    tokens, *others = arguments.tokens or [PROMPT_TOKENS]
    if others:
        parser.error(f"--suite {MODEL_SUITE} takes one --tokens, the length of the prompt")
    options = {"device": arguments.device, "as_json": arguments.json, "save": arguments.save}
    bench_model(arguments.model, arguments.format, arguments.act, tokens, **options)
    return 0


def _run_training(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if not set(arguments.suite) <= set(TRAINING_SUITES):
        parser.error("the training suites run alone; leave out the other suites")
    unused = "act", "product_only", "layout", "against", "kernel", "quantizer_shape", "plot"
    if given := _given(arguments, *unused, "model", "routing"):
        parser.error(f"--suite {arguments.suite[0]} takes no {given}")
    settings = checked_training_settings(
        arguments.suite,
        shapes=arguments.shape or (),
        layers=arguments.layer or (),
        tokens=arguments.tokens or (),
        recipes=arguments.recipe or (),
        format=arguments.format,
        with_peers=not arguments.no_peers,
        device=arguments.device,
    )
    bench_training(settings, jobs=arguments.jobs, as_json=arguments.json, save=arguments.save)
    return 0


def _run_attention(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    unused = "act", "product_only", "layout", "against", "kernel", "quantizer_shape", "plot"
    others = "shape", "tokens", "model", "layer", "routing", "recipe", "no_peers"
    if given := _given(arguments, *unused, *others):
        parser.error(f"--suite {ATTENTION} takes no {given}")
    settings = checked_attention_settings(arguments.case or (), arguments.format, arguments.device)
    bench_attention(settings, jobs=arguments.jobs, as_json=arguments.json, save=arguments.save)
    return 0


def _given(arguments: argparse.Namespace, *names: str) -> str | None:
    """The first of these options that is on the command line."""
    return next(("--" + name.replace("_", "-") for name in names if getattr(arguments, name)), None)


def _layer(text: str) -> tuple[Sizes, str | None]:
    sizes, _, format = text.partition(":")
    try:
        experts, top_k, hidden, intermediate = map(count, sizes.lower().split("x"))
    except (ValueError, argparse.ArgumentTypeError):
        message = f"got {text!r}; expected four sizes of 1 or more, such as 32x4x2880x2880:mxfp4"
        raise argparse.ArgumentTypeError(message) from None
    return (experts, top_k, hidden, intermediate), format or None
