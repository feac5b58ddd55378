"""Registers an op that has a gradient, with a way round the dispatcher for eager calls.

Through `torch.library` such a call takes the host longer than a large product takes an H100.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scalemul._ops.dispatch import is_ordinary, ops_are_intercepted


def register(
    library: torch.library.Library,
    name: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    gradients: Callable[..., Any],
    save: Callable[..., None] | None = None,
) -> Callable[..., Any]:
    """The result stands for the op. It must be given every argument, and by position."""
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"scalemul::{name}", fake, lib=library)
    torch.library.register_autograd(f"scalemul::{name}", gradients, setup_context=save, lib=library)
    op = getattr(torch.ops.scalemul, name)

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = run(*arguments)
        if save:
            save(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    eager: Any = type(f"scalemul{name}", (torch.autograd.Function,), methods)

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or _is_transformed():
            return op(*arguments)
        is_learnt = False
        for each in arguments:
            if isinstance(each, Tensor):
                if not is_ordinary(each):
                    return op(*arguments)
                is_learnt |= each.requires_grad
        if is_learnt and torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            return eager.apply(*arguments)
        return run(*arguments)

    return call


def _is_transformed() -> bool:
    return ops_are_intercepted() or torch._C._are_functorch_transforms_active()
