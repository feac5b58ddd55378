"""What an op tells `select_kernel`, `explain` and `supports` about its arguments."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scalemul._selection.problem import Problem


@dataclass(frozen=True)
class Query:
    """The two ways to state a call. Each takes a Target, then the roles and options by keyword.

    Their parameters are the arguments that the op's queries accept. One that the caller leaves out,
    or gives as None, is not passed.
    """

    described: Callable[..., Problem]  # from formats and sizes
    of_operands: Callable[..., Problem]
    layouts: tuple[str, ...] = ()  # those that models run it in, the default first
    takes_act: bool = True
    # What `scalemul explain --json` says of a problem beside its m, n and k.
    details: Callable[[Any], dict[str, Any]] = lambda problem: {}

    @functools.cached_property
    def with_formats(self) -> tuple[str, ...]:
        return _keywords(self.described)

    @functools.cached_property
    def with_operands(self) -> tuple[str, ...]:
        return _keywords(self.of_operands)

    def takes(self, argument: str) -> bool:
        is_act = self.takes_act and argument == "act"
        return is_act or argument in self.with_formats or argument in self.with_operands


def _keywords(function: Callable[..., Problem]) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values()
    return tuple(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
