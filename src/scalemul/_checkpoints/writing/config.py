"""The `quantization_config` that tells other loaders which layer has which scheme."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from scalemul._checkpoints.writing.schemes import Scheme

_ONE_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.(.+)")


def quantization_config(
    layers: Mapping[str, Scheme | None], with_partial_groups: set[Scheme]
) -> dict[str, Any]:
    """`layers` has None for each module that a loader could take for a quantized Linear."""
    targets = _targets(layers)
    ignore = targets.pop(None, [])
    groups = {
        # With several groups none says "Linear": vLLM tries that before the names of what it fuses.
        f"group_{index}": {"targets": names if len(targets) > 1 else ["Linear"]}
        | scheme.config(scheme in with_partial_groups)
        for index, (scheme, names) in enumerate(targets.items())
        if scheme is not None
    }
    storages = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": ignore,
        "kv_cache_scheme": None,
    }


def _targets(layers: Mapping[str, Scheme | None]) -> dict[Scheme | None, list[str]]:
    """Experts that are alike get one pattern, by which transformers also finds their group."""
    alike = defaultdict(list)
    for name in layers:
        alike[_pattern(name)].append(name)
    targets: dict[Scheme | None, list[str]] = defaultdict(list)
    for pattern, names in alike.items():
        is_uniform = len({layers[name] for name in names}) == 1
        for name in names[:1] if is_uniform else names:
            targets[layers[name]].append(pattern if is_uniform else name)
    return targets


def _pattern(name: str) -> str:
    match = _ONE_EXPERT.fullmatch(name)
    return rf"re:{re.escape(match[1])}\.\d+\.{re.escape(match[2])}$" if match else name
