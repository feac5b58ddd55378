"""What programs can depend on, one fact a line. Run this file to record it in `public_api.txt`."""

import argparse
import dataclasses
import inspect
import os
import re
from pathlib import Path

import torch

import scalemul as sm
from scalemul import _cli
from scalemul._formats.swizzle import SCALE_LAYOUTS
from scalemul._formats.tensor_format import BLOCK_SIDES, ELEMENTS, NAMED_FORMATS, spelled_out
from scalemul._kernels.attention.rope_problem import STYLES
from scalemul._kernels.quantize.recipe import SCALE_RULES
from scalemul._ops.queries import QUERIES, usual_sizes
from scalemul._selection import plugins, registry, traits
from scalemul._selection.expert_problems import ACTIVATIONS
from scalemul._selection.layout_names import EVERY_LAYOUT
from scalemul._selection.problem import OP_ROLES
from scalemul._selection.route_problem import SCORINGS
from scalemul._selection.spec import BANDS
from scalemul._targets.instruction import FAMILIES
from scalemul._targets.table import FEATURES, GPUS
from scalemul._tools.bench.experts.settings import EXPERT_SUITES
from scalemul._tools.bench.model.report import SUITE as MODEL_SUITE
from scalemul._tools.bench.suites import GROUPS, SUITES
from scalemul._tools.bench.training.settings import TRAINING_SUITES
from scalemul._training.recipes import RECIPES

RECORD = Path(__file__).with_suffix(".txt")
DOCS = Path(__file__).parents[1] / "docs"
PACKAGES = sm, sm.nn, sm.compat, sm.compat.aiter
# Special methods that give a class some syntax.
PROTOCOLS = "__bool__", "__call__", "__contains__", "__getitem__", "__iter__", "__len__"


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "scalemul"


def parameters(name, function):
    """`#2` is a position. A parameter with neither `/` nor `*` may be given either way."""
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = (p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    yield f"{name} requires ({', '.join(p.name for p in named if p.default is p.empty)})"
    for index, each in enumerate(listed):
        if each.name.startswith("_"):
            continue
        form = {
            each.POSITIONAL_ONLY: f"#{index} {each.name} /",
            each.POSITIONAL_OR_KEYWORD: f"#{index} {each.name}",
            each.VAR_POSITIONAL: f"*{each.name}",
            each.KEYWORD_ONLY: f"*, {each.name}",
            each.VAR_KEYWORD: f"**{each.name}",
        }[each.kind]
        default = "<function>" if inspect.isfunction(each.default) else repr(each.default)
        yield f"{name}({form}{f'={default}' * (each.default is not each.empty)})"


def members(name, cls):
    """Leaves out what is inherited from PyTorch, which changes with its releases."""
    for base in filter(is_ours, cls.__mro__):
        for member in vars(base):
            if not member.startswith("_") or member in PROTOCOLS:
                yield f"{name}.{member}"
                if inspect.isroutine(method := getattr(cls, member)) and callable(method):
                    yield from parameters(f"{name}.{member}", method)


def attributes(name, instance):
    def held(value):
        stores = "_parameters", "_buffers", "_modules"
        return set(vars(value)).union(*(vars(value).get(store, ()) for store in stores))

    inherited = held(torch.nn.Module()) if isinstance(instance, torch.nn.Module) else set()
    yield from (f"{name}.{each}" for each in held(instance) - inherited if each[0] != "_")
    yield from members(name, type(instance))


def documented(value, page):
    """Of an object that also serves scalemul itself, only what its page names is public."""
    return set(dir(value)) & set(re.findall(r"`\.?(\w+)`", (DOCS / page).read_text("utf-8")))


def exports():
    for package in PACKAGES:
        for export in package.__all__:
            name, value = f"{package.__name__}.{export}", getattr(package, export)
            yield name
            if inspect.isclass(value):
                yield from members(name, value)
                for base in value.__mro__[1:-1]:
                    if not is_ours(base) or base.__name__ in sm.__all__:
                        yield f"{name} is a {base.__name__}"
                value = value.__init__
            if inspect.isfunction(value):
                yield from parameters(name, value)


def instances():
    """Of the public classes, and of those that only calls return."""
    call = {"target": "sm_90", "a": "bf16", "b": "nvfp4", "m": 1, "n": 128, "k": 128}
    w = sm.quantize(torch.ones(32, 32), "nvfp4")
    experts = sm.nn.QuantExperts(*(sm.quantize(torch.ones(2, 32, k), "nvfp4") for k in (32, 16)))
    signature = sm.format_signature(a="bf16", b="bf16")
    samples = {
        "FormatSignature": signature,
        "KernelSpec": sm.KernelSpec(name="a", op="matmul", signatures=[signature], build=print),
        "NoKernelFoundError": sm.NoKernelFoundError("none"),
        "QTensor": w,
        "ScaleFormat": w.format.scale,
        "Target": sm.Target("sm_90"),
        "TensorFormat": w.format,
        "explain()": sm.explain("matmul", **call),
        "infer_instruction()": sm.infer_instruction("sm_90", "bf16", "bf16"),
        "nn.GroupedLinear": sm.nn.GroupedLinear(1, 1, 1),
        "nn.Linear": sm.nn.Linear(1, 1),
        "nn.QuantExperts": experts,
        "nn.QuantLinear": sm.nn.QuantLinear(32, 32, format="nvfp4"),
        "select_kernel()": sm.select_kernel("matmul", **call),
        "supports()": sm.supports("matmul", **call),
    }
    for name, sample in samples.items():
        yield from attributes(f"scalemul.{name}", sample)
    stack = documented(experts.down, "models.md") - set(dir(torch.nn.Module()))
    yield from (f"scalemul.nn.QuantExperts.down.{name}" for name in stack)


def problem_attributes(op, problem):
    for name in documented(problem, "plugins.md"):
        yield f"op {op}: problem.{name}"
        if dataclasses.is_dataclass(part := getattr(problem, name)):
            yield from (f"problem.{name}.{each}" for each in documented(part, "plugins.md"))


def ops():
    """What `explain` and its like take for each op, and what a plugin's kernel is given."""
    for op, query in QUERIES.items():
        yield f"op {op} has the roles {', '.join(OP_ROLES[op])}"
        for kind in ("formats", "operands"):
            names = getattr(query, f"with_{kind}")
            yield from (f"op {op} with {kind} takes {name}" for name in names)
        yield from (f"op {op} has the kernel {spec.name}" for spec in registry.kernels_for(op))
        call = usual_sizes(op) | dict.fromkeys(OP_ROLES[op], "bf16") | {"m": 8}
        call |= {"page_size": 16} if query.takes("page_size") else {}
        yield from problem_attributes(op, sm.select_kernel(op, target="cpu", **call).problem)


def names():
    """The strings that arguments take."""
    yield from (f"format {name} is {spelled_out(each)}" for name, each in NAMED_FORMATS.items())
    yield from (f"priority {name} is {number}" for name, number in BANDS.items())
    choices = {
        "activation": ACTIVATIONS,
        "bench suite": [*SUITES, *GROUPS, *EXPERT_SUITES, MODEL_SUITE, *TRAINING_SUITES],
        "block side": BLOCK_SIDES,
        "element": ELEMENTS,
        "entry-point group": [plugins.GROUP],
        "feature": FEATURES,
        "instruction": FAMILIES,
        "layout": EVERY_LAYOUT,
        "recipe": RECIPES,
        "rope style": STYLES,
        "scale_layout": SCALE_LAYOUTS,
        "scale_rule": SCALE_RULES,
        "scoring": SCORINGS,
        "target": GPUS,
        "trait": traits._TRAITS,
    }
    yield from (f"{kind} {name}" for kind, each in choices.items() for name in each)


def variables():
    sources = (path.read_text("utf-8") for path in Path(sm.__file__).parent.rglob("*.py"))
    return {name for text in sources for name in re.findall(r'"((?:SCALEMUL|XDG)_\w+)"', text)}


def command_line(parser):
    yield f"$ {parser.prog}"
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from command_line(command)
        elif not isinstance(action, argparse._HelpAction):
            count = {None: "1 value", 0: "no value"}.get(action.nargs, f"{action.nargs} values")
            notes = [count, *["required"] * action.required]
            notes += ["repeatable"] * isinstance(action, argparse._AppendAction)
            notes += [f"default {action.default}"] * bool(action.nargs != 0 and action.default)
            for flag in action.option_strings or [f"#{positionals.index(action)}"]:
                yield f"$ {parser.prog} {flag}: {', '.join(notes)}"
                yield from (f"$ {parser.prog} {flag} {each}" for each in action.choices or ())


def schemas():
    """Exported programs call these, the ones with an underscore too."""
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("scalemul::"):
            name, arguments, result = re.fullmatch(r"(.*?)\((.*)\) -> (.*)", str(schema)).groups()
            yield f"{name} -> {result}"
            for index, argument in enumerate(re.split(r", (?![^\[]*\])", arguments)):
                yield f"{name}(#{index} {argument})"


def facts():
    lines = {*exports(), *instances(), *ops(), *names(), *schemas(), *command_line(_cli._parser())}
    lines |= {f"variable {name}" for name in variables()}
    return sorted(lines, key=lambda line: re.sub(r"#(\d)\b", r"#0\1", line).replace("*", "~"))


if __name__ == "__main__":
    os.environ[plugins.DISABLE_VARIABLE] = "*"
    RECORD.write_text("\n".join(facts()) + "\n")
