"""Launches every CUDA kernel once, on shapes that compute-sanitizer can finish: docs/verify.md.

Most run as if the card had one or two SMs, so that rings wrap and a block takes several tiles.
Inputs and oracles are made on the CPU.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import scalemul as sm
from scalemul._formats.tensor_format import as_format
from scalemul._kernels.cuda import compiler
from scalemul._qtensor import PREPARED, SWIZZLED
from scalemul._selection.expert_problems import Activation
from scalemul._selection.plan import candidates_for
from scalemul._selection.problem import OP_ROLES
from scalemul._tools.verify import guarded
from scalemul._tools.verify.attention.cases import AttentionCase
from scalemul._tools.verify.cases import Case
from scalemul._tools.verify.experts.grouped_cases import GroupedCase
from scalemul._tools.verify.experts.layer_cases import LayerCase
from scalemul._tools.verify.retiled import retiled
from scalemul._tools.verify.suites import SUITES

BF16, FP32 = torch.bfloat16, torch.float32


def default(configs):
    return configs[0]


def _size(config):
    tile = getattr(config, "tile", config)
    return tile.tokens * tile.rows


def _plain(configs):
    return [c for c in configs if getattr(c, "splits", 1) == getattr(c, "sharers", 1) == 1]


def small(configs):
    return min(_plain(configs), key=_size)


def middling(configs):
    return min(_plain(configs), key=lambda config: abs(_size(config) - 128 * 128))


def large(configs):
    return max(_plain(configs), key=_size)


def split(configs):
    return min((c for c in configs if c.cluster > c.sharers), key=lambda c: (c.splits, _size(c)))


def split_widely(configs):
    return max((c for c in configs if c.splits > 2), key=lambda c: (c.splits, _size(c)))


def teamed(configs):
    return max(configs, key=lambda config: (config.teams, config.cluster == 2, _size(config)))


def within_a_block(configs):
    return max((c for c in configs if c.splits == c.teams == 2), key=_size)


def paired(configs):
    return max((config for config in configs if config.sharers > 1), key=_size)


class Run(NamedTuple):
    op: str
    kernel: str
    formats: str
    case: Case
    pick: Callable[[list], Any] = default
    processors: int | None = 1  # None is the whole card, which a split of K needs

    def __str__(self):
        return f"{self.op} {self.kernel}, {self.formats}, {self.case.name}, {self.pick.__name__}"

    @property
    def signature(self):
        return sm.format_signature(
            **dict(zip(OP_ROLES[self.op], self.formats.split(), strict=True))
        )

    def registered(self):
        (spec,) = candidates_for(self.op, self.kernel)
        return retiled(spec, self.processors, self.pick)

    def trial(self, on_gpu):
        return SUITES[self.op].trial(self.signature, self.case, on_gpu)


def prepared(case):
    return replace(case, name=f"{case.name}, prepared", packing=PREPARED)


def strays(case):
    return replace(case, name=f"{case.name}, stray scales", values="small scale bytes of b")


def _runs(op, kernel, *rows):
    return [Run(op, kernel, *row) for row in rows]


_FEW, _SIXTEEN = Case("5 tokens", 5, 48, 6176, bias_dtype=BF16), Case("13 tokens", 13, 48, 6176)
_SHORT, _TALL = Case("30 tokens", 30, 272, 1184, bias_dtype=BF16), Case("tall", 270, 208, 672)
_DEEP, _WIDE = Case("deep", 30, 80, 4384), Case("70 tokens", 70, 80, 2080, bias_dtype=BF16)
_UNSTREAMED = Case("FP32 output", 70, 77, 672, out_dtype=FP32)
_PRESHUFFLED = replace(_SHORT, name="preshuffled", is_tiled=True)
_TURNED = Case("backward", 130, 144, 300, views=("transposed", "transposed", "whole"))
_FAR = Case("exact rows", 20, 48, 288, values="small scale bytes of a")

_GROUPS = GroupedCase("groups", 200, 208, 672, ends=(5, 5, 185, 190), length=200, bias_dtype=BF16)
_THIN = GroupedCase("thin groups", 24, 48, 2080, ends=(3, 3, 21, 22), length=24)
_COLUMNS = GroupedCase("groups of K", 136, 80, 1200, ends=(5, 5, 1100), length=1200, cuts_k=True)

_LAYER = LayerCase("40 tokens", 40, 96, 416, routing="skewed", out_dtype=BF16)
_CLAMPED = Activation("clamped_swiglu", alpha=1.25, limit=1.5)
_BRIEF_LAYER = replace(_LAYER, name="6 tokens", m=6, bias_dtype=BF16, activation=_CLAMPED)
_LONG_LAYER = replace(_LAYER, name="130 tokens", m=130, n=64, k=288)
_LONE = LayerCase("one token", 1, 160, 1056, experts=12, out_dtype=BF16)
_FUSED = replace(_LAYER, name="h quantized in the epilogue", n=128, act=as_format("fp8_group"))

_PACKED = AttentionCase("prefill", 409, 2, 128, kv_heads=1, keys=(5, 0, 400, 1))
_CROSS = AttentionCase("heads of 64", 75, 2, 64, kv_heads=1, queries=(70, 5), keys=(650, 9))
_OPTIONS = {"window": 70, "logit_cap": 3.0, "bias_dtype": FP32}
_DECODE = AttentionCase("decode", 4, 8, 128, keys=(1, 0, 600, 129), page_size=16)
_EXTEND = AttentionCase("extend", 45, 8, 128, queries=(40, 0, 3), keys=(400, 9, 17), page_size=16)

RUNS = [
    *_runs(
        "matmul",
        "cuda_decode",
        ("bf16 fp8_block", _FEW),
        ("fp16 int8_group", prepared(_SIXTEEN)),
        ("bf16 nvfp4", prepared(_FEW)),
        ("bf16 mxfp4", strays(_SIXTEEN)),
        ("fp8_group fp8_block", _FEW),
    ),
    *_runs(
        "matmul",
        "cuda_tiled",
        ("bf16 fp8_block", _SHORT, small),
        ("bf16 fp8_block", _TALL, large),
        ("bf16 fp8_block", prepared(_TALL), paired, 2),
        ("bf16 fp8_block", _DEEP, split, None),
        ("bf16 fp8_block", _WIDE, within_a_block),
        ("bf16 mxfp4", prepared(_DEEP), teamed, None),
        ("bf16 fp8_block", _PRESHUFFLED, small),
        ("fp16 int8_group", _UNSTREAMED, middling),
        ("bf16 fp8_row", _TALL, middling),
        ("bf16 nvfp4", _SHORT, small),
        ("bf16 nvfp4", prepared(_TALL), large),
        ("bf16 mxfp4", prepared(_WIDE), split_widely, None),
        ("bf16 mxfp8", strays(_SHORT), small),
    ),
    *_runs(
        "matmul",
        "cuda_tiled8",
        ("fp8_group fp8_block", _SHORT, small),
        ("fp8_group fp8_block", _TALL, large),
        ("fp8_group fp8_group", _TALL, paired, 2),
        ("fp8_group fp8_block", _DEEP, split, None),
        ("int8_row int8_row", _WIDE, split_widely, None),
        ("fp8_row fp8_row", prepared(_TALL), middling),
        ("fp8_tensor fp8_tensor", _UNSTREAMED, middling),
    ),
    *_runs(
        "matmul",
        "cuda_widened",
        ("nvfp4 nvfp4", replace(_FEW, packing=SWIZZLED)),
        ("mxfp8 mxfp4", _FAR),
        ("mxfp8 mxfp8", _TURNED),
    ),
    *_runs(
        "grouped_linear",
        "cuda_decode",
        ("bf16 fp8_block", _THIN),
        ("bf16 mxfp4", prepared(_THIN)),
    ),
    *_runs(
        "grouped_linear",
        "cuda_tiled",
        ("bf16 fp8_block", _GROUPS, small),
        ("bf16 nvfp4", prepared(_GROUPS), middling),
        ("bf16 fp8_row", _GROUPS, paired, 2),
    ),
    *_runs(
        "grouped_linear",
        "cuda_tiled8",
        ("fp8_group fp8_block", _GROUPS, small),
        ("int8_row int8_row", _GROUPS, large),
        ("fp8_group fp8_block", _GROUPS, paired, 2),
    ),
    *_runs(
        "grouped_linear_k",
        "cuda_tiled8",
        ("fp8_group fp8_group", _COLUMNS, middling),
        ("fp8_row fp8_row", replace(_COLUMNS, out_dtype=FP32), small),
    ),
    *_runs("moe", "cuda_unsorted", ("bf16 fp8_block", _LONE), ("bf16 mxfp4", prepared(_LONE))),
    *_runs("moe", "cuda_decode", ("bf16 fp8_block", _BRIEF_LAYER)),
    *_runs(
        "moe",
        "cuda_tiled",
        ("bf16 mxfp4", prepared(_BRIEF_LAYER), default, 2),
        ("bf16 fp8_block", _LAYER, default, 2),
        ("bf16 nvfp4", _LONG_LAYER, default, 2),
    ),
    *_runs(
        "moe",
        "cuda_tiled8",
        ("fp8_group fp8_block", _FUSED, default, 2),
        ("fp8_row fp8_row", _BRIEF_LAYER, default, 2),
    ),
    *_runs(
        "attention",
        "cuda_tiled",
        ("bf16 bf16", _PACKED),
        ("fp16 fp16", _CROSS),
        ("bf16 bf16", replace(_PACKED, name="heads of 256, options", n=1, k=256, **_OPTIONS)),
    ),
    *_runs(
        "paged_attention",
        "cuda_decode",
        ("bf16 bf16", _DECODE),
        ("bf16 fp8_row", _DECODE, default, 2),
        ("fp16 fp8_tensor", replace(_DECODE, name="options", n=24, k=64, page_size=5, **_OPTIONS)),
    ),
    *_runs(
        "paged_attention",
        "cuda_tiled",
        ("bf16 bf16", _EXTEND),
        ("bf16 fp8_row", _EXTEND),
        ("fp16 fp8_tensor", replace(_EXTEND, name="heads of 256", n=2, k=256, page_size=5)),
    ),
]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names have all of these")
    parser.add_argument("--shard", default="0/1", metavar="I/N", help="every Nth case, from I on")
    parser.add_argument("--device", default="cuda", help="with cpu, the reference kernels run")
    parser.add_argument("--for-racecheck", action="store_true", help="every lane meets barriers")
    arguments = parser.parse_args(argv)
    if arguments.for_racecheck:
        compiler.OPTIONS += (b"-DFOR_RACECHECK=1",)
    first, step = map(int, arguments.shard.split("/"))
    device = torch.empty(0, device=arguments.device).device
    runs = [run for run in RUNS if all(word in str(run) for word in arguments.words)]
    if not runs:
        parser.error("no case has those words")
    failures = 0
    for run in runs[first::step]:
        print(f"start  {run}", flush=True)
        start = time.monotonic()
        try:
            with run.registered() as kernel:
                name = kernel if device.type == "cuda" else "reference"
                run.trial(device.type == "cuda").check(name, None, device, again="no")
        except Exception as error:
            failures += 1
            print(f"FAILED {run}: {type(error).__name__}: {error}", flush=True)
        else:
            print(f"passed {run} in {time.monotonic() - start:.1f} s", flush=True)
    print(f"shard {arguments.shard} is done, with {failures} failures", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    guarded.GUARD = 0  # memcheck sees only what leaves an allocation
    torch.set_num_threads(1)
    sys.exit(main())
