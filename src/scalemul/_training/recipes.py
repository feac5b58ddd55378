"""The recipes: how each of a layer's three tensors is quantized. Adding one is adding a row."""

import functools
from typing import Literal, NamedTuple

import torch

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import as_format, block_of, twin_of
from scalemul._kernels.quantize.recipe import Recipe
from scalemul._targets.fp8_types import format_on_device

Role = Literal["activation", "weight", "gradient"]


class TrainingRecipe(NamedTuple):
    """Each format's blocks run along the axis that is summed, whichever that is."""

    activation: str
    weight: str
    gradient: str
    power_of_two: bool = False  # FP32 scales are rounded up to one


RECIPES = {
    "fp8_tensor": TrainingRecipe("fp8_tensor", "fp8_tensor", "e5m2[tensor]"),
    "fp8_row": TrainingRecipe("fp8_row", "fp8_row", "fp8_row", power_of_two=True),
    "fp8_block": TrainingRecipe("fp8_group", "fp8_block", "fp8_group", power_of_two=True),
    "mxfp8": TrainingRecipe("mxfp8", "mxfp8", "mxfp8"),
}
DEFAULT_RECIPE = "fp8_tensor"


def checked_recipe(recipe: object) -> str:
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise FormatError(f"recipe is {recipe!r}; expected one of {', '.join(RECIPES)}")
    return recipe


@functools.cache
def quantizing(recipe: str, role: Role, dims: tuple[int, ...], device: torch.device) -> Recipe:
    """What the quantizer is asked for. It uses the device's own e4m3 and e5m2."""
    row = RECIPES[recipe]
    format = as_format(getattr(row, role))
    if format_on_device("fp8_tensor", device) != as_format("fp8_tensor"):
        format = twin_of(format)
    isolates_rows = role == "activation" and block_of(format)[0] != 1
    return Recipe(format, dims, row.power_of_two, isolates_rows, for_products=True)
