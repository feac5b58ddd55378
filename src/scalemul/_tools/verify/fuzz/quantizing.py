"""Random problems of `quantize`."""

from collections.abc import Sequence

from scalemul._formats.tensor_format import DENSE_FORMATS, TensorFormat, as_format
from scalemul._kernels.quantize.recipe import SCALE_RULES
from scalemul._tools.verify.fuzz.dice import Dice
from scalemul._tools.verify.quantizers import QuantizerCase

_DIMS: tuple[int | tuple[int, int], ...] = (-1, -1, -2, (-1, -2))


def quantizer(names: Sequence[str], dice: Dice) -> tuple[TensorFormat, QuantizerCase]:
    """A family keeps which sizes divide by 16, and the octave of each."""
    family, own = dice.family, dice.own
    format, dim, is_stack = as_format(family.pick(names)), family.pick(_DIMS), family.chance(0.25)
    octaves = family.pick(((32, 224), (288, 480))), family.pick(((288, 480), (544, 992)))
    sizes = [own.size(*each, 32) + family.pick((0, 2 * family.between(1, 7))) for each in octaves]
    scales = family.pick(("plain", "plain", "static" if dim == -1 else "plain", "power of two"))
    return format, QuantizerCase(
        "quantize",
        family.pick(list(DENSE_FORMATS)),
        family.pick((own.aligned_view(), family.any_view())),
        dim,
        is_static=scales == "static",
        power_of_two=scales == "power of two",
        is_finite=own.chance(0.8) or scales == "static",
        scale_rule=family.pick(SCALE_RULES),
        scale_layout=family.pick(("linear", "swizzled")),
        shape=(*[2] * is_stack, *sizes),
    )
