"""The inputs of a module of experts, whether it is quantized or trains."""

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._ops.moe_problem import check_id_values, check_routing
from scalemul._qtensor import check_tensor


def check_routed(x: Tensor, ids: Tensor, weights: Tensor, hidden: int, experts: int | None) -> None:
    """`experts` is None where an id that the module lacks is no error."""
    for name, tensor in (("x", x), ("ids", ids), ("weights", weights)):
        check_tensor(tensor, name)
    if x.shape[-1:] != (hidden,):
        raise FormatError(f"x has shape {list(x.shape)}; expected [..., {hidden}]")
    check_routing(x, weights, ids)
    if experts is not None and ids.is_cpu and not torch.compiler.is_compiling():
        check_id_values(ids, experts)


def routed_copies(copies: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, ids and weights for Llama 4's rows [E * T, H], which hold each token E times."""
    rows = copies.reshape(experts, copies.shape[:-1].numel() // experts, copies.shape[-1])
    every = torch.arange(experts, device=rows.device)[:, None, None]
    # With no bias, the zeros of an expert that was not chosen need no product.
    ids = torch.where(rows.ne(0).any(-1, keepdim=True), every, -1).flatten(0, 1)
    return rows.flatten(0, 1), ids, torch.ones_like(ids, dtype=torch.float32)
