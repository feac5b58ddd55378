"""Which suite a `scalemul bench` command line runs, and which options that suite refuses."""

import argparse
from collections.abc import Callable

from scalemul._tools.bench import redraw
from scalemul._tools.bench.attention.cases import ATTENTION, checked_attention_settings
from scalemul._tools.bench.attention.run import bench_attention
from scalemul._tools.bench.experts.run import bench_experts
from scalemul._tools.bench.experts.settings import (
    DEFAULT_FORMAT,
    EXPERT_SUITES,
    checked_expert_settings,
)
from scalemul._tools.bench.model.report import SUITE as MODEL_SUITE
from scalemul._tools.bench.model.run import PROMPT_TOKENS, bench_model
from scalemul._tools.bench.products.run import bench
from scalemul._tools.bench.products.settings import PREPARED, WIDE_SHAPES, WIDE_TOKENS
from scalemul._tools.bench.quantizers import STANDARD_SHAPE
from scalemul._tools.bench.settings import STANDARD_SHAPES, STANDARD_TOKENS
from scalemul._tools.bench.suites import GROUPS, QUANTIZERS
from scalemul._tools.bench.suites.run import bench_suites
from scalemul._tools.bench.training.run import bench_training
from scalemul._tools.bench.training.settings import (
    TRAINING_SUITES,
    checked_training_settings,
)

_PRODUCTS_ONLY = ("product_only", "layout", "quantizer_shape", "plot", "wide", "spaced")


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    _runner_for(parser, arguments)(parser, arguments)
    return 0


def _runner_for(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace
) -> Callable[[argparse.ArgumentParser, argparse.Namespace], None]:
    suites = set(arguments.suite or ())
    if arguments.load:
        return _load
    if suites == {ATTENTION}:
        return _run_attention
    if arguments.case:
        parser.error(f"--case needs --suite {ATTENTION}, alone")
    if suites.intersection(TRAINING_SUITES):
        return _run_training
    if arguments.recipe:
        parser.error("--recipe needs --suite training")
    if MODEL_SUITE in suites:
        return _run_model
    if arguments.model:
        parser.error(f"--model needs --suite {MODEL_SUITE}")
    return _run_experts if suites.intersection(EXPERT_SUITES) else _run_products


def _load(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    others = (name for name in vars(arguments) if name not in ("run", "load", "plot"))
    if given := _given(arguments, *others):
        parser.error(f"--load takes only --plot; leave out {given}")
    redraw(arguments.load, arguments.plot)


def _run_products(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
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
        "invariant": arguments.invariant,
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
        bench(format, *cases, act=act, product_only=product_only, **options)
    elif against:
        parser.error("a suite names its own rivals; leave out --against")
    elif act or product_only or format != DEFAULT_FORMAT:
        parser.error("a suite names its own formats; leave out --format, --act and --product-only")
    else:
        matrix = arguments.quantizer_shape or STANDARD_SHAPE
        bench_suites(suites, *cases, quantizer_shape=matrix, layout=layout, **options)


def _run_experts(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    suite, *others = dict.fromkeys(arguments.suite)
    if others:
        parser.error(f"{' and '.join(EXPERT_SUITES)} each run alone; leave out the other suites")
    _refuse(parser, arguments, "shape", "act")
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
        invariant=arguments.invariant,
    )
    bench_experts(settings, jobs=arguments.jobs, as_json=arguments.json, save=arguments.save)


def _run_model(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if set(arguments.suite) != {MODEL_SUITE}:
        parser.error(f"{MODEL_SUITE} runs alone; leave out the other suites")
    others = "layer", "routing", "no_peers", "jobs", "invariant"
    _refuse(parser, arguments, "shape", "against", "kernel", *others)
    tokens, *more = arguments.tokens or [PROMPT_TOKENS]
    if more:
        parser.error(f"--suite {MODEL_SUITE} takes one --tokens, the length of the prompt")
    options = {"device": arguments.device, "as_json": arguments.json, "save": arguments.save}
    bench_model(arguments.model, arguments.format, arguments.act, tokens, **options)


def _run_training(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if not set(arguments.suite) <= set(TRAINING_SUITES):
        parser.error("the training suites run alone; leave out the other suites")
    _refuse(parser, arguments, "act", "against", "kernel", "model", "routing", "invariant")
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


def _run_attention(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    others = "model", "layer", "routing", "recipe", "no_peers", "invariant"
    _refuse(parser, arguments, "act", "against", "kernel", "shape", "tokens", *others)
    settings = checked_attention_settings(arguments.case or (), arguments.format, arguments.device)
    bench_attention(settings, jobs=arguments.jobs, as_json=arguments.json, save=arguments.save)


def _refuse(parser: argparse.ArgumentParser, arguments: argparse.Namespace, *unused: str) -> None:
    """For a suite with cases of its own."""
    if given := _given(arguments, *unused, *_PRODUCTS_ONLY):
        parser.error(f"--suite {arguments.suite[0]} takes no {given}")


def _given(arguments: argparse.Namespace, *names: str) -> str | None:
    """The first of these options that is on the command line."""
    return next(("--" + name.replace("_", "-") for name in names if getattr(arguments, name)), None)
