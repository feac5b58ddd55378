"""`scalemul explain`: the kernel for one described call, or every reason why there is none."""

import dataclasses
import json
import sys
from typing import Any

from scalemul._errors import NoKernelFoundError
from scalemul._formats.tensor_format import DENSE_ELEMENTS, spelled_out
from scalemul._kernels.experts.layer import LayerConfig
from scalemul._ops import queries
from scalemul._selection import tuned_table
from scalemul._selection.explanation import Explanation
from scalemul._selection.problem import OP_ROLES, Problem
from scalemul._targets import Target
from scalemul._tools.chatter import stdout_to_stderr
from scalemul._tools.query.names import (
    check_has_roles,
    dtype_name,
    dtype_named,
    layouts_of,
    signature_record,
    target_record,
    usual_format,
)
from scalemul._tools.query.version import VERSION


def explain(
    op: str,
    target: Target,
    *,
    layout: str | None,
    out_dtype: str | None,
    kernel: str | None,
    expects_table: bool,
    as_json: bool,
    **call: Any,
) -> bool:
    """Prints the answer for a `call` as `sm.explain` takes it. True if a kernel takes it."""
    dtype = None if out_dtype is None else dtype_named(out_dtype, DENSE_ELEMENTS, "out-dtype")
    given = {name: value for name, value in call.items() if value is not None}
    call = queries.usual_sizes(op) | given
    check_has_roles(op, given)
    for role in OP_ROLES[op]:
        call.setdefault(role, usual_format(role, call))
    layout = layouts_of(op)[0] if layout is None else layout
    call |= {"target": target, "layout": layout, "out_dtype": dtype}
    answer: Explanation | NoKernelFoundError
    try:
        with stdout_to_stderr():  # plugins may print
            answer = queries.explain(op, kernel=kernel, **call)
    except NoKernelFoundError as refusal:
        if not refusal.rejected:  # no kernel was asked, since the name is unknown
            raise
        answer = refusal
    if expects_table and not (path := tuned_table.path_for(target)).exists():
        hint = "its name ends in the card's --processors"
        print(f"scalemul: there is no tuned table at {path}; {hint}", file=sys.stderr)
    if as_json:
        choice = queries.choice_asked(op, kernel=kernel, **call)
        act = {"act": choice.format and spelled_out(choice.format), "act_reason": choice.reason}
        record = _problem_record(choice.problem, layout) | act | _answer_record(answer)
        print(json.dumps({"version": VERSION} | record, indent=2))
    else:
        print(answer)
    return isinstance(answer, Explanation)


def _problem_record(problem: Problem, layout: str | None) -> dict[str, Any]:
    return {
        "op": problem.op,
        "target": target_record(problem.target),
        "signature": signature_record(problem.signature),
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        **queries.QUERIES[problem.op].details(problem),
        "layout": layout,
        "out_dtype": dtype_name(problem.out_dtype),
    }


def _answer_record(answer: Explanation | NoKernelFoundError) -> dict[str, Any]:
    choice: dict[str, Any] = dict.fromkeys(("kernel", "config", "instruction"))
    choice |= {"tuned": False, "restored": []}
    if isinstance(answer, Explanation):
        choice = {
            "kernel": answer.kernel,
            "config": _config_record(answer.config),
            "instruction": answer.instruction and dataclasses.asdict(answer.instruction),
            "tuned": answer.tuned,
            "restored": list(answer.restored),
        }
    return choice | {"rejected": answer.rejected}


def _config_record(config: Any) -> Any:
    """A layer's configuration holds its products' plans, of which only their own is news."""
    if isinstance(config, LayerConfig):
        config = {"first": config.first.config, "second": config.second.config}
    return tuned_table.stored_form(config)
