"""How the query commands read the names that they are given, and write those that they print."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from scalemul._errors import FormatError
from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import spelled_out
from scalemul._ops.queries import QUERIES
from scalemul._selection.problem import OP_ROLES, check_op
from scalemul._targets import Target
from scalemul._targets.target import LIBRARIES, dotted

# For a role that a command line leaves out.
_USUAL_FORMATS = {"a": "bf16", "b": "fp8_block", "q": "bf16"}
_FOLLOWS = {"kv": "q"}  # these have the format of another


def usual_format(role: str, formats: Mapping[str, Any]) -> Any:
    """For a role that is left out, beside the `formats` of those before it."""
    return formats.get(_FOLLOWS[role]) if role in _FOLLOWS else _USUAL_FORMATS.get(role)


def usual_text(role: str) -> str:
    return f"that of {_FOLLOWS[role]}" if role in _FOLLOWS else _USUAL_FORMATS[role]


def check_has_roles(op: str, names: Iterable[str]) -> None:
    """Those of `names` that are some op's role."""
    roles = {role for each in OP_ROLES.values() for role in each}
    if extra := [name for name in names if name in roles and name not in OP_ROLES[op]]:
        raise FormatError(
            f"--{extra[0]} is given for {op}; expected only {', '.join(OP_ROLES[op])}"
        )


def ops_named(op: str | None) -> list[str]:
    """That one, or all for None."""
    if op is None:
        return list(QUERIES)
    check_op(op)
    return [op]


def layouts_of(op: str) -> tuple[str | None, ...]:
    """Those that models run it in, the default first. None stands in if it has none."""
    return QUERIES[op].layouts or (None,)


def dtype_named(name: str, elements: Mapping[str, torch.dtype], operand: str) -> torch.dtype:
    """From "bfloat16", "torch.bfloat16" or the element's name, "bf16"."""
    dtypes = {dtype_name(dtype): dtype for dtype in elements.values()}
    if (dtype := dtypes.get(name.removeprefix("torch."), elements.get(name))) is None:
        raise FormatError(f"{operand} is {name!r}; expected one of {', '.join(dtypes)}")
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def signature_record(signature: FormatSignature) -> dict[str, str]:
    return {role: spelled_out(format) for role, format in signature.roles}


def target_record(target: Target) -> dict[str, Any]:
    versions = {library: getattr(target, library) for library in LIBRARIES}
    return {"name": target.name, "card": target.card, "processors": target.processors} | {
        library: version and dotted(version) for library, version in versions.items()
    }
