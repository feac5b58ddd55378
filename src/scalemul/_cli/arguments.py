"""Arguments that several commands take."""

import argparse
import re

from scalemul._selection.layout_names import EVERY_LAYOUT

LAYOUT_HELP = f"one of {', '.join(EVERY_LAYOUT)}, or two such as input_gradient+swizzled"
ROLES = {
    "a": "the activations, or of route's logits or merge_attention's outputs",
    "b": "the weight",
    "q": "the queries",
    "kv": "the keys and values, or their cache",
}


def count(text: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]{0,17}", text):
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a whole number of 1 or more")
    return int(text)


def shape(text: str) -> tuple[int, int]:
    try:
        n, k = map(count, text.lower().split("x"))
    except (ValueError, argparse.ArgumentTypeError):
        message = f"got {text!r}; expected NxK with sizes of 1 or more, such as 4096x14336"
        raise argparse.ArgumentTypeError(message) from None
    return n, k
