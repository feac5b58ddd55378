"""Whether a stack of experts is stored as [E, N, K] or [E, K, N].

Producers keep whichever the model's own class has, under the same names, and no config says which.
"""

from collections.abc import Callable, Mapping

from scalemul._checkpoints.layer import shape_of
from scalemul._checkpoints.parts import Parts
from scalemul._formats.tensor_format import TensorFormat, transposed


def is_transposed(
    parts: Parts,
    layers: Mapping[str, Parts],
    format_of: Callable[[Parts], TensorFormat],
    hidden_size: object,
) -> bool:
    """Refuses a stack of which that cannot be told."""
    if len(parts.data.shape) != 3 or parts.naming.data:
        return False  # only a bare parameter, not a module's `weight`, can be either way
    parent, _, name = parts.module.rpartition(".")

    def sides(each: Parts, turned: bool) -> tuple[int, int]:
        format = transposed(format_of(each)) if turned else format_of(each)
        *_, rows, columns = shape_of(each, format)
        return (columns, rows) if turned else (rows, columns)

    gate_up, down = (layers.get(f"{parent}.{each}") for each in ("gate_up_proj", "down_proj"))
    fitting = []
    for turned in (False, True):
        if gate_up and down and name in ("gate_up_proj", "down_proj"):
            # [2I, H] with [H, I] cannot also be [H, 2I] with [I, H].
            hidden, inner = sides(down, turned)
            fits = sides(gate_up, turned) == (2 * inner, hidden)
        else:
            axis = {"down_proj": 0, "gate_up_proj": 1, "gate_proj": 1, "up_proj": 1}.get(name)
            fits = axis is not None and sides(parts, turned)[axis] == hidden_size
        fitting += [turned] * fits
    if len(fitting) != 1:
        raise parts.data.error(
            f"has shape {list(parts.data.shape)}, which does not show whether it is [E, N, K] or "
            "[E, K, N]",
            "a gate_up_proj and a down_proj that fit each other, or one side of hidden_size",
        )
    return fitting[0]
