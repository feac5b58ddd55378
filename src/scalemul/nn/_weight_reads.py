"""Finds the submodules whose `weight` a module's forward uses itself, instead of calling them.

Such code needs a Tensor there. torch's attention and encoder layers do this, as do routers and
state-space layers in many models: too many to list, so the bytecode is asked.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType

# What a QTensor answers as a Tensor would.
_HARMLESS = ("device", "shape")


def weights_read_by(cls: type, harmless: tuple[str, ...] = _HARMLESS) -> set[str]:
    """Each `a.b` of a `self.a.b.weight` in `forward` or in a method that it reaches."""
    paths = set()
    for chain in _chains_of_forward(cls):
        if "weight" in chain[1:]:
            at = chain.index("weight", 1)
            if ".".join(chain[at + 1 : at + 2]) not in harmless:
                paths.add(".".join(chain[:at]))
    return paths


def used_whole_by(cls: type) -> set[str]:
    """Each `a.b` of a `self.a.b` there that is called or passed on, with no further attribute."""
    return set(map(".".join, _chains_of_forward(cls)))


def _chains_of_forward(cls: type) -> Iterator[list[str]]:
    methods = ["forward"]
    for method in methods:  # grows on the way
        for base in cls.__mro__:
            member = vars(base).get(method)
            function = member.fget if isinstance(member, property) else member
            if not inspect.isfunction(function):
                continue
            for chain in _chains_from_self(getattr(inspect.unwrap(function), "__code__", None)):
                if chain[0] not in methods:
                    methods.append(chain[0])
                yield chain


def _chains_from_self(code: object) -> Iterator[list[str]]:
    """["a", "b"] for each `self.a.b`, in nested functions too."""
    if not isinstance(code, CodeType):
        return
    chain: list[str] | None = None
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if name in ("LOAD_ATTR", "LOAD_METHOD") and chain is not None:
            chain.append(value)
        elif name != "EXTENDED_ARG":
            if chain:
                yield chain
            # From Python 3.13 one instruction can load two variables.
            loaded = value[-1] if isinstance(value, tuple) and value else value
            chain = [] if "LOAD" in name and loaded == "self" else None
    for constant in code.co_consts:
        yield from _chains_from_self(constant)
