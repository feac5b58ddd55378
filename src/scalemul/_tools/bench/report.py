"""What every suite's report holds."""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

import torch

from scalemul._tools.device import device_name

VERSION = 1  # of this layout; it rises when a field goes or changes its meaning


class Result(TypedDict):
    """One contender on one case. Only a result that is "ok" has figures, and others a reason."""

    status: Literal["ok", "skipped", "failed", "wrong"]
    reason: NotRequired[str]
    kernel: NotRequired[str]
    act: NotRequired[str]  # the format in which it multiplied X, unless that is BF16
    is_prepared: NotRequired[bool]  # where its weight is a QTensor
    held_bytes: NotRequired[int]  # for one weight, unless that is dense
    packed_bytes: NotRequired[int]  # of that weight's codes and scales
    error: NotRequired[float]  # relative Frobenius
    us: NotRequired[float]
    tb_per_s: NotRequired[float]
    tflop_per_s: NotRequired[float]
    share_of_limit: NotRequired[float | None]
    share_of_memory: NotRequired[float | None]  # in the expert suites: of weights read alone
    host_us: NotRequired[float]  # in the first case only
    ratios: NotRequired[dict[str, float]]  # ours only: each rival's time over this one
    set_aside: NotRequired[dict[str, float | str]]  # its other ways to run: their µs or fault
    spaced: NotRequired["Result"]  # timed again as a pair, with a small kernel before each call


class Band(TypedDict):
    ratio: float  # a geometric mean
    cases: int  # in which both were timed
    of: int


class Header(TypedDict):
    version: int
    device: str
    clock: Literal["cuda_graph", "cuda_events", "wall"]
    libraries: dict[str, str]


def header(
    device: torch.device,
    libraries: dict[str, str],
    gpu_clock: Literal["cuda_graph", "cuda_events"] = "cuda_graph",
) -> Header:
    return Header(
        version=VERSION,
        device=device_name(device),
        clock=gpu_clock if device.type == "cuda" else "wall",
        libraries=libraries,
    )


def early_stop(report: Mapping[str, Any]) -> list[str]:
    """As one of our faults, or none."""
    return [f"the run stopped early: {report['stopped']}"] if report["stopped"] else []
