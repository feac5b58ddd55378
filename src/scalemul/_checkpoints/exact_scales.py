"""The exact multipliers behind divisors, in a safetensors file's metadata.

compressed-tensors stores NVFP4's global scales as divisors, and in FP32 1 / (1 / g) is not always
g. Other readers ignore this record. Every later release must read what this writes.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from scalemul._checkpoints.settings import parse_settings

KEY, VERSION = "scalemul", 1
_TOLERANCE = 2.0**-22  # two units in FP32's last place


def encode_multipliers(multipliers: Mapping[str, float]) -> dict[str, str]:
    """Metadata for the file that holds these divisors. The keys are their stored names."""
    return {KEY: json.dumps({"version": VERSION, "multipliers": dict(multipliers)})}


def decode_multipliers(metadata: Mapping[str, str], file: Path) -> dict[str, float]:
    if KEY not in metadata:
        return {}
    record = parse_settings(metadata[KEY], file, f"__metadata__.{KEY}")
    record.check_version(VERSION)
    multipliers = record.section("multipliers")
    for name, value in multipliers.values.items():
        if type(value) not in (int, float):
            raise multipliers.error(name, "a number")
    return multipliers.values


def multiplier_for(divisor: float, recorded: float | None) -> float:
    """A record that does not fit is stale: another tool has changed the tensor since."""
    exact = 1 / divisor
    if recorded is not None and exact * (1 - _TOLERANCE) <= recorded <= exact * (1 + _TOLERANCE):
        return recorded
    return exact
