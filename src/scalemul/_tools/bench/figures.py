"""A time as rates, and as a share of the card's limit."""

import math

from scalemul._tools.bench.report import Result

# The best bytes, BF16 FLOP and 8-bit FLOP a second that were measured on a card: the H100 SXM.
PEAK_RATES = {"NVIDIA H100 80GB HBM3": (3.05e12, 816e12, 1476e12)}


def add_share(result: Result, moved: int, flop: int, device: str, is_8_bit: bool = False) -> None:
    """Adds its rates and its share of the limit, from the bytes and the FLOP of one call."""
    seconds = result["us"] / 1e6
    byte_rate, flop_rate = moved / seconds, flop / seconds
    result["tb_per_s"], result["tflop_per_s"] = byte_rate / 1e12, flop_rate / 1e12
    result["share_of_limit"] = None
    if peak := PEAK_RATES.get(device):
        memory, wide, narrow = peak
        arithmetic = narrow if is_8_bit else wide
        result["share_of_limit"] = max(byte_rate / memory, flop_rate / arithmetic)


BANDS = {"decode": 16, "batch": 1023, "prefill": math.inf}  # the most tokens in each


def band_of(m: int) -> str:
    return next(band for band, most in BANDS.items() if m <= most)
