"""Random problems of `moe` and `route`."""

from dataclasses import replace

import torch

from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import DENSE_ELEMENTS, DENSE_FORMATS
from scalemul._qtensor import STANDARD
from scalemul._selection.expert_problems import ACTIVATIONS, Activation
from scalemul._tools.verify.experts.layer_cases import LayerCase, Routing
from scalemul._tools.verify.experts.route_cases import Logits, RouteCase
from scalemul._tools.verify.fuzz.dice import Dice
from scalemul._tools.verify.fuzz.products import Drawn, Pairing, formats, k_step, packing

_QUANTIZED = (("fp8_group", "fp8_block"), ("int8_group", "int8_block"), ("fp8_row", "fp8_row"))
_ROUTINGS: tuple[Routing, ...] = ("even", "even", "skewed", "one expert", "twice", "none local")
_LOGITS: tuple[Logits, ...] = ("random", "random", "ties", "masked", "NaN")


def layer(pairing: Pairing, tokens: tuple[int, int], experts: tuple[int, int], dice: Dice) -> Drawn:
    family, own = dice.family, dice.own
    signature, _ = formats(dice, pairing)
    is_quantized = pairing in ("8-bit", "act")
    if is_quantized:
        a, b = dice.in_turn(_QUANTIZED)
        signature = format_signature(a=a, b=b)
    act = signature["a"] if pairing == "act" else None
    dtype = torch.bfloat16 if is_quantized else signature["a"].dtype
    name, top_k = dice.in_turn(ACTIVATIONS), family.pick((1, 2, 3, 3, 4))
    activation = Activation(name)
    if name == "clamped_swiglu":
        drawn = own.between(4, 8) / 4, own.between(3, 14) / 2
        # Under other limits, an h that is always clamped may lie at a tie of its rounding.
        activation = Activation(name, *((1.25, 1.5) if is_quantized else drawn))
    layout, step = packing(dice, signature, act), k_step(signature)
    count, k = own.size(*experts), own.size(64, 400 if is_quantized else 700, step)
    most = max(32, 2**19 // (count * k))
    inner = own.size(32, min(most, 200), step)
    if is_quantized and count < 8 and own.chance(0.5):  # h may then be quantized in the epilogue
        inner = own.pick((128, 256))
    routing = own.pick(_ROUTINGS)
    if top_k == 3 and own.chance(0.4):
        routing = own.pick(("local", "wild" if dice.on_gpu else "local"))
    case = LayerCase(
        pairing,
        own.size(*tokens),
        inner,
        k,
        experts=count,
        top_k=top_k,
        routing=routing,
        activation=activation,
        values="not finite" if own.chance(0.1) else "random",
        packing=layout,
        bias_dtype=own.pick((None, dtype)),
        out_dtype=dtype,
        act=act,
        ids_dtype=family.pick((torch.int32, torch.int64)),
        weights_dtype=family.pick((torch.float32, dtype)),
    )
    if layout == STANDARD:
        case = replace(case, views=(own.aligned_view(), own.aligned_view(), own.aligned_view()))
    return signature, case


def route(is_grouped: bool, dice: Dice) -> Drawn:
    family, own = dice.family, dice.own
    groups = family.between(2, 8) if is_grouped else 1
    size, top_groups = family.size(4, 400 // groups), family.between(1, groups)
    bias_dtype = family.pick((None, *DENSE_FORMATS))
    return format_signature(a=family.pick(list(DENSE_ELEMENTS))), RouteCase(
        "route",
        own.size(1, 600),
        groups * size,
        family.between(1, min(10, size * top_groups)),
        logits=own.pick((*_LOGITS, "random" if bias_dtype else "large")),
        scoring="sigmoid" if bias_dtype else family.pick(("softmax", "sigmoid")),
        renormalize=family.chance(0.5),
        groups=groups if is_grouped else None,
        top_groups=top_groups if is_grouped else None,
        scale=own.between(1, 12) / 4,
        views=(own.any_view(), "whole", "whole"),
        bias_dtype=bias_dtype,
        bias_view=own.pick(("whole", "step")),
    )
